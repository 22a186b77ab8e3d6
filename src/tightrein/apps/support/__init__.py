"""Customer support for a small shop."""

from .front_desk import Config, customer_text, make

__all__ = ["Config", "customer_text", "make"]
