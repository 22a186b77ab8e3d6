"""Finding the feeds, and reading them all."""

import asyncio
import re
from dataclasses import dataclass
from pathlib import Path

from tightrein import ConfigError
from tightrein.kit import feeds, progress

from .config import Config

_AT_ONCE = 16


@dataclass
class Source:
    address: str | Path
    label: str  # fit to show, as the address may not be
    feed: feeds.Feed | None = None


async def read_all(config: Config) -> tuple[list[Source], list[str]]:
    """Every source, with its feed unless it is dead, and what went wrong."""
    listed = [(each if isinstance(each, Path) else each.get_secret_value(), "") for each in config.feeds]
    problems, slots = list[str](), asyncio.Semaphore(_AT_ONCE)
    if config.opml:
        try:
            listed += feeds.opml(config.opml.read_bytes())
        except (OSError, feeds.FeedError) as error:
            problems.append(f"{config.opml.name}: {getattr(error, 'strerror', error)}")
    sources = [Source(address, _label(n, address, name)) for n, (address, name) in enumerate(dict(listed).items(), 1)]

    async def read(source: Source) -> list[str]:
        async with slots:
            try:
                source.feed = await feeds.read(source.address)
            except ConfigError:
                raise
            except Exception as error:  # whatever one feed does to its parser, the rest must go out
                return [str(error) if isinstance(error, feeds.FeedError) else f"It raised {type(error).__name__}."]
            finally:
                advance()
        return source.feed.problems[:3]

    with progress("Feeds", len(sources)) as advance:
        found = await asyncio.gather(*map(read, sources))
    return sources, problems + [
        f"{each.label}: {why}" for each, whys in zip(sources, found, strict=True) for why in whys
    ]


def _label(number: int, address: str | Path, name: str) -> str:
    if isinstance(address, Path):
        return address.name
    host = re.match(r"\w+://(?:[^/]*@)?([\w.-]*)", address)
    return name or f"{host[1] if host else 'Feed'} (#{number})"
