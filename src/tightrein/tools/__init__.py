"""Declaring tools, and turning what a model asks for into a validated call."""
