"""Workflows, and the patterns that are built on them."""
