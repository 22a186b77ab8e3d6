"""Writes a Django app from a requirement, tests it in the sandbox, and applies the diff after approval."""

from .config import Config
from .flow import make

__all__ = ["Config", "make"]
