"""The work that every contender does: read a log one page a step, then answer."""

import hashlib

MODEL = "deepseek-flash"
WIRES = {"chat": f"deepseek:{MODEL}", "responses": "openai:gpt-6-luna", "messages": "anthropic:claude-haiku-5-5"}
KEY = "loopback-only"
INSTRUCTIONS = "Read the log one page at a time, then say what you read."


def question(log: int, steps: int) -> str:
    """A step is one model call. The last one answers, so it reads no page."""
    return f"Read log {log}, which has {steps - 1} pages."


def answer(log: int, steps: int) -> str:
    return f"I read all {steps - 1} pages of log {log}."


def recital(log: int, chunks: int) -> str:
    return f"Recite log {log} in {chunks} pieces."


def pieces(log: int, chunks: int) -> list[str]:
    """A streamed answer, about a token to a chunk."""
    return [f" {page_text(log, number)[: 2 + number % 4]}" for number in range(chunks)]


def page_text(log: int, page: int) -> str:
    return hashlib.shake_128(f"{log}/{page}".encode()).hexdigest(512)


async def read_page(log: int, page: int) -> str:
    """Return one page of a log."""
    return page_text(log, page)
