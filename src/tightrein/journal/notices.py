"""The side tables of what was sent to webhooks and channels."""

TABLES: tuple[str, ...] = ()
