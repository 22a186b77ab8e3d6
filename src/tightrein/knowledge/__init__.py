"""Documents, search and long-term memory."""
