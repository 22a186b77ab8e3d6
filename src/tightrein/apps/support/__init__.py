"""Customer support for a small shop."""

from .front_desk import customer_text, desk, make_desk
from .lost_parcel import parcel

app = desk

__all__ = ["app", "customer_text", "desk", "make_desk", "parcel"]
