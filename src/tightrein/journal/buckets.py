"""The side tables of rate limits."""

TABLES: tuple[str, ...] = ()
