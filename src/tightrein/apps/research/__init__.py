"""A keyword becomes a report on a market, in which code checks every figure against the pages that were read."""

from .config import Config
from .flow import make

__all__ = ["Config", "make"]
