"""The work that every contender does: read a log one page a step, then answer."""

import hashlib

MODEL = "deepseek-flash"
KEY = "loopback-only"
INSTRUCTIONS = "Read the log one page at a time, then say what you read."


def question(log: int, steps: int) -> str:
    """A step is one model call. The last one answers, so it reads no page."""
    return f"Read log {log}, which has {steps - 1} pages."


def answer(log: int, steps: int) -> str:
    return f"I read all {steps - 1} pages of log {log}."


def page_text(log: int, page: int) -> str:
    return hashlib.shake_128(f"{log}/{page}".encode()).hexdigest(512)


async def read_page(log: int, page: int) -> str:
    """Return one page of a log."""
    return page_text(log, page)
