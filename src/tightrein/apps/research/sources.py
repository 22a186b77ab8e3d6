"""The agent's two tools. It can read only what a search returned, or what such a page links to."""

import asyncio
import functools
import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from tightrein import Call, Knowledge, Register, Tool, ToolError, tool
from tightrein.kit import web

from . import engines, pages
from .config import Config

_LEADS = Register("research-leads")  # in the journal, since a resume does not repeat the search that gave them


def _key(call: Call, address: str) -> str:
    return hashlib.sha256(repr((call.run_id, address.strip())).encode()).hexdigest()


class Sources:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.search: Tool[..., Any] = tool(self._search, name="search", effect="read")
        self.read: Tool[..., Any] = tool(self._read, name="read", effect="read")
        if config.search:
            pages.extractor()  # a missing extra is said before anything is paid for

    @functools.cached_property
    def _knowledge(self) -> Knowledge:
        return Knowledge(self._config.folder or [])

    def prepare(self) -> list[str]:
        """Indexes the folder, and says which of its files cannot be read."""
        _LEADS.drop(older_than="30d")
        if not self._config.folder:
            return []
        self._knowledge.refresh()
        return [f"{self._name(file)} {why}" for file, why in self._knowledge.unread.items()]

    def _name(self, file: str) -> str:
        return Path(file).relative_to(self._config.folder or "").as_posix()

    def _search_folder(self, query: str) -> list[engines.Result]:
        best: dict[str, engines.Result] = {}
        for hit in self._knowledge.search(query, k=4 * self._config.results):
            best.setdefault(hit.source, engines.result(self._name(hit.source), hit.heading, hit.text))
        return [*best.values()][: self._config.results]

    async def _search(self, query: Annotated[str, Field(max_length=400)], call: Call) -> list[engines.Result]:
        """Find pages by keywords."""
        config = self._config
        files = await asyncio.to_thread(self._search_folder, query) if config.folder else []
        found = await engines.ask(config.search, query, config.results) if config.search else []
        found = [each for each in found if pages.is_web(each.address)]
        leads = {_key(call, each.address): kind for kind, some in (("page", found), ("file", files)) for each in some}
        await asyncio.to_thread(_LEADS.put, leads)
        return files + found

    async def _read(self, address: str, call: Call) -> pages.Page:
        """Read a page that a search found, or one of its links."""
        address, key = address.strip(), _key(call, address)
        kind = (await asyncio.to_thread(_LEADS.get, [key])).get(key)
        if not kind:
            raise ToolError("Only an address from a search, or from the links of a page that it found, can be read.")
        if kind == "file":
            return await asyncio.to_thread(pages.from_file, Path(self._config.folder or "", address), address)
        page = await asyncio.to_thread(pages.from_web, await web.fetch(address, allow=self._config.allow))
        if kind == "citation":
            return replace(page, links={})
        await asyncio.to_thread(_LEADS.claim, {_key(call, link): "citation" for link in page.links})
        return page
