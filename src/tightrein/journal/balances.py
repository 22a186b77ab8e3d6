"""The side tables of standing budgets."""

TABLES: tuple[str, ...] = ()
