"""A digest of what is new in some feeds, pushed once to each channel."""

from .config import Config
from .flow import make

__all__ = ["Config", "make"]
