"""Readers of the journal."""
