"""A defect's description and photo become a quality report, and a month becomes its top three defects."""

from .config import Config
from .graph import make

__all__ = ["Config", "make"]
