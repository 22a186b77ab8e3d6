"""Picks topics, writes posts in the user's style, makes their covers, and after approval publishes and watches them."""

from .config import Config
from .flow import make

__all__ = ["Config", "make"]
