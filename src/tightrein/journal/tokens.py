"""The side tables of the service's bearer tokens."""

TABLES: tuple[str, ...] = ()
