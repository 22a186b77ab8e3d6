"""Customer support for a small shop."""

from .front_desk import customer_text, desk, make_desk
from .lost_parcel import parcel as parcel  # not in __all__, so that a service's callers all pass the desk

app = desk

__all__ = ["app", "customer_text", "desk", "make_desk"]
