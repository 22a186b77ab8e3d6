"""A shop's mailbox: rules, then a model, sort the mail, and a checked reply goes out once a person approves it."""

from .config import Config
from .flow import make

__all__ = ["Config", "make"]
