"""The `tightrein` command. Answers go to standard output, and progress to standard error."""

from .commands import main

__all__ = ["main"]
