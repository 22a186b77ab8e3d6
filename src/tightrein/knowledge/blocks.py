"""What a reader finds in a file, and how it is cut into chunks for searching."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# In UTF-8 bytes, which make a Chinese and an English passage with the same content about the same size.
_SMALL, _LARGEST, _OVERLAP = 240, 2_400, 400
SENTENCE_END = r"(?<=[.!?;])(?=\s)|(?<=[。！？；])"


class Block(NamedTuple):
    """A paragraph, list or table, or a heading of `level` 1 or deeper."""

    text: str
    level: int = 0
    page: int | None = None


class Chunk(NamedTuple):
    text: str
    heading: str
    page: int | None


def table(rows: Iterable[Iterable[str]]) -> Block:
    cells = ([" ".join(cell.split()) for cell in row] for row in rows)
    return Block("\n".join(f"| {' | '.join(row)} |" for row in cells if any(row)))


def chunks(blocks: Iterable[Block]) -> Iterator[Chunk]:
    """A chunk for each paragraph. Short ones join the next in their section, and long ones are split."""
    above: list[Block] = []
    held: Chunk | None = None
    for block in blocks:
        if block.level:
            bare = bool(above) and above[-1].level < block.level and held is not None and held.text == above[-1].text
            if held and not bare:
                yield from _split(held)
            above = [*(outer for outer in above if outer.level < block.level), block]
        heading = " > ".join(outer.text[:200] for outer in above)
        if block.level or held is None or (above and held.text == above[-1].text):
            held = Chunk(block.text, heading, block.page)  # a heading stands as text only if nothing comes under it
        elif held.page == block.page and _size(held.text) < _SMALL and _size(block.text) < _LARGEST - _SMALL:
            held = held._replace(text=f"{held.text}\n\n{block.text}")
        else:
            yield from _split(held)
            held = Chunk(block.text, heading, block.page)
    if held:
        yield from _split(held)


def _split(chunk: Chunk) -> Iterator[Chunk]:
    size = _size(chunk.text)
    if size <= _LARGEST:
        yield chunk
        return
    is_table = chunk.text.startswith("|")
    parts = chunk.text.splitlines(keepends=True) if is_table else re.split(SENTENCE_END, chunk.text)
    aim = size / -(-size // (_LARGEST - _OVERLAP))  # even pieces, so that the last is not a scrap
    text = last = ""
    for part in itertools.chain.from_iterable(map(_within_limit, parts)):
        if text and (_size(text) >= aim or _size(text + part) > _LARGEST):
            yield chunk._replace(text=text.strip())
            # A row means little without its header, and a sentence may lean on the one before.
            lead = parts[0] if is_table else last
            text = lead if _size(lead) <= _OVERLAP else ""
        text, last = text + part, part
    yield chunk._replace(text=text.strip())


def _within_limit(sentence: str) -> list[str]:
    if _size(sentence) <= _LARGEST - _OVERLAP:
        return [sentence] if sentence else []
    return re.findall(r"(?s).{1,499}\n|.{1,499}\s|.{1,500}", sentence)


def _size(text: str) -> int:
    return len(text.encode())
