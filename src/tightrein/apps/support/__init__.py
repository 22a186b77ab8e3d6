"""Customer support for a small shop."""

from .lost_parcel import parcel

__all__ = ["parcel"]
