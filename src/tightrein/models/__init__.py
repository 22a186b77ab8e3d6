"""Models: where they are, what they charge, and how to speak to them."""
