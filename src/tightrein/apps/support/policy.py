"""Policy answers. A model says whether a passage answers; the customer gets the passage, so nothing is invented."""

import functools
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal

from tightrein import Agent, Budget, ConfigError, Hit, Knowledge, Model, step, tool

from .sentences import in_chinese, say

INSTRUCTIONS = "Does the passage answer the customer's question? Say yes or no."

_FLOOR = 0.3  # above the default: a hand-off is better than a passage on another subject
_RIVAL = 0.6  # the share of the best score that a passage needs to be shown to the model
# Left in the query, the words that make it a question would find any other question.
_ASKING = re.compile(
    r"\b(?:hi|hello|please|thanks|how|what|when|which|who|do|does|can|could|will|would|is|are|have|i|me|my|you|your"
    r"|it|there|an?|the|to|for|of)\b(?:'s)?|你好|您好|请问|你们|我的?|怎么样?|怎样|如何|什么|可以|是否|支持|[能是有吗呢的]",
    re.IGNORECASE,
)


def make_policy(model: Model, root: Path) -> Callable[[str, bool], Awaitable[str | None]]:
    """A function from a question, and whether to reply in Chinese, to the reply. None if the documents do not say."""
    if not root.is_dir():
        raise ConfigError(f"There is no folder {root}. Set policies: to the folder that holds the documents.")
    # Opened at the first question, so that making the app writes no index.
    documents = functools.cache(lambda: Knowledge(root, floor=_FLOOR))
    # The passage is part of its input, so an edited document is never answered for from the cache.
    reader: Agent[Literal["yes", "no"]] = Agent(
        model,
        name="policy",
        instructions=INSTRUCTIONS,
        output=Literal["yes", "no"],
        budget=Budget(steps=2),
        cache="7d",
    )

    @tool(effect="read")
    def search_policies(question: str) -> list[Hit]:
        """The passages that may answer a question, in its language if any are."""
        hits = documents().search(_ASKING.sub(" ", question), k=6)
        hits = [hit for hit in hits if in_chinese([hit.text]) == in_chinese([question])] or hits
        return [
            Hit(hit.text, Path(hit.source).relative_to(root).as_posix(), round(hit.score, 2), hit.heading, hit.page)
            for hit in hits[:3]
            if hit.score >= _RIVAL * hits[0].score
        ]

    async def answers(hit: Hit, question: str) -> bool:
        if _gist(question) and _gist(question) == _gist(_section(hit)):
            return True
        run = await reader.arun(f"Passage: {_section(hit)} {hit.text}\nQuestion: {question}")
        return run.status == "done" and run.output == "yes"

    async def answer(question: str, chinese: bool) -> str | None:
        # One at a time, best first: asked to choose from a list, a small model tends to take the last.
        for hit in await step(search_policies, question):
            if await answers(hit, question):
                where = filter(None, [hit.source, hit.page and f"p. {hit.page}", _section(hit)])
                return say("policy", chinese, text=hit.text, source=", ".join(map(str, where)))
        return None

    return answer


def _section(hit: Hit) -> str:
    return hit.heading.rpartition(" > ")[2]


def _gist(question: str) -> str:
    """The same for "How long do refunds take" as for the heading "How long does a refund take?"."""
    return re.sub(r"s\b|\W", "", _ASKING.sub(" ", question).lower())
