"""One question to a search engine."""

import json
from dataclasses import dataclass
from typing import Any

from yarl import URL

from tightrein import ToolError
from tightrein.kit import web

from .config import Search

_ADDRESSES = {"tavily": "https://api.tavily.com/search", "bocha": "https://api.bochaai.com/v1/web-search"}
_SNIPPET = 240


@dataclass(frozen=True)
class Result:
    address: str
    title: str
    snippet: str


def result(address: str, title: object, snippet: object) -> Result:
    return Result(address, str(title or "")[:_SNIPPET], str(snippet or "")[:_SNIPPET])


async def ask(search: Search, query: str, count: int) -> list[Result]:
    url, body = URL(str(search.url or _ADDRESSES[search.engine])), None
    if search.engine == "searxng":
        url = (url if url.name == "search" else url / "search").update_query(q=query, format="json")
    else:
        body = {"query": query, "max_results" if search.engine == "tavily" else "count": count}
    headers = {"Authorization": f"Bearer {search.key.get_secret_value()}"} if search.key else {}
    try:
        page = await web.fetch(str(url), private=True, headers=headers, json=body)  # the user gave this address
    except web.WebError as error:
        off = search.engine == "searxng" and "HTTP 403" in str(error)
        raise ToolError(f"{error}{' Add json to search.formats in its settings.yml.' * off}") from None
    try:
        return [each for each in _results(search.engine, json.loads(page.data)) if each.address][:count]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ToolError(f"{url.host} did not answer with {search.engine}'s list of results.") from None


def _results(engine: str, answer: Any) -> list[Result]:
    if engine == "bocha":
        if str(answer["code"]) != "200":
            raise ToolError(f"Bocha refused the search with the code {answer['code']!s:.10}.")
        pages = (answer["data"].get("webPages") or {}).get("value") or []
        return [result(str(each.get("url") or ""), each.get("name"), each.get("snippet")) for each in pages]
    if not answer["results"] and answer.get("unresponsive_engines"):
        raise ToolError(f"SearXNG's engines did not answer: {answer['unresponsive_engines']!s:.200}")
    return [result(str(each.get("url") or ""), each.get("title"), each.get("content")) for each in answer["results"]]
