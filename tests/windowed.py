"""A loopback model that enforces a window, bills a cached prefix, and tells the agent's requests from its asides."""

import json
import math
import random
from bisect import bisect
from collections import defaultdict
from functools import cache
from itertools import pairwise

from loopback import Raw, calls, says

from tightrein import Budget, tool

LIFTED = Budget(tokens=math.inf, steps=math.inf)
OVERFLOW = Raw(400, {"error": {"code": "context_length_exceeded", "message": "The prompt is too long."}})
DOWN = Raw(400, {"error": {"message": "This model is not available."}})
_KINDS = {"You keep the notes": "summary", "Say in two sentences": "step", "A message is too long": "part"}
_WORDS = {
    "en": ["the", "crate", "was", "left", "at", "a", "depot", "and", "no", "one", "came", "for", "it"],
    "zh": list("货箱留在仓库里没有人来取"),
}


@cache
def prose(size, language="en", seed=0):
    """About `size` bytes, with no names in it."""
    pick, words = random.Random(seed).choices, _WORDS[language]
    if language == "zh":
        return "".join("".join(pick(words, k=15)) + "。" for _ in range(size // 48))
    return "".join(" ".join(pick(words, k=12)) + ". " for _ in range(size // 50))


def pages(size=3_000, language="en"):
    @tool(effect="read")
    def page(n: int) -> str:
        """Read a page."""
        return f"{prose(size // 2, language, n)} REF-{n:04} {prose(size // 2, language, -n)}"

    return page


def reading(steps, *then):
    """A script that reads so many pages, and answers."""
    return [*(calls("page", n=n) for n in range(1, steps + 1)), *then, "Done."]


def notes(summary="Pages were read.", **fields):
    return json.dumps({"preferences": [], "withdrawn": [], "summary": summary, "to_do": [], "questions": []} | fields)


def text_of(request):
    return json.dumps([request.get("tools"), request["messages"]], ensure_ascii=False)


def tokens(request):
    return len(text_of(request).encode()) // 4


def kind_of(system):
    return next((kind for start, kind in _KINDS.items() if start in system), "agent")


def breaks(requests):
    """The positions of the requests that do not begin with all of the one before."""
    pairs = enumerate(pairwise(text_of(request).removesuffix("]]") for request in requests), 1)
    return [position for position, (before, after) in pairs if not after.startswith(before)]


class Windowed:
    """`script` answers the agent. `summary`, `step` and `part` each take an aside's text, and answer it."""

    def __init__(self, serve, script, window=10**9, **asides):
        self._script = script if callable(script) else lambda _, lines=iter(script): next(lines)  # noqa: B008
        self._asides = {"summary": lambda _: notes(), "step": lambda _: "A page.", "part": lambda _: "Nothing."}
        self._asides |= asides
        self.window, self.taken, self.refused, self._cached = window, defaultdict(list), [], b""
        self.server = serve(self._answer)
        self.sent = self.taken["agent"]

    def model(self, **options):
        return self.server.model(**{"window": self.window, "retries": 0} | options)

    @property
    def last(self):
        return text_of(self.sent[-1])

    @property
    def pinned(self):
        return self.sent[-1]["messages"][1]["content"].partition("[End of task state]")[0]

    def asked(self, kind):
        return [request["messages"][-1]["content"] for request in self.taken[kind]]

    def _answer(self, request):
        if tokens(request) > self.window:
            self.refused.append(request)
            return OVERFLOW
        self.taken[kind := kind_of(request["messages"][0]["content"])].append(request)
        reply = self._script(request) if kind == "agent" else self._asides[kind](request["messages"][-1]["content"])
        reply = says(reply) if isinstance(reply, str) else reply
        if isinstance(reply, Raw) or reply["usage"]:
            return reply
        before, self._cached = self._cached, text_of(request).encode()
        shared = bisect(range(len(before)), False, key=lambda end: before[: end + 1] != self._cached[: end + 1])
        details = {"cached_tokens": shared // 4}
        usage = {"prompt_tokens": tokens(request), "completion_tokens": 20, "prompt_tokens_details": details}
        return reply | {"usage": usage}
