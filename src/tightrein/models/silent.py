"""Failures that a server does not report: a prompt that it cut, and tools that it never showed to the model."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from ..errors import ContextOverflow, ProviderError
from ..messages import Reply
from ..money import Usage
from .opening import Opening

# No usual tokeniser packs much more than one of these into a token.
_PIECE = re.compile(r"[A-Za-z]{1,12}|\d{1,3}|[\u3040-\u9fff\uac00-\ud7af]{1,2}|[^\W\d_]{1,8}")
_SMALLEST_WINDOW = 2_048
_FRAMING = 32


def check_not_truncated(name: str, items: Sequence[bytes], usage: Usage) -> None:
    """Ollama's only sign of a cut is a count below the fewest tokens that the prompt could be."""
    counted = usage.input_tokens
    messages = [msgspec.json.decode(item) for item in items]
    texts = [_text(message) for message in messages]
    whole = "\n".join(texts)
    if counted >= _fewest(whole) or _most(whole) < _SMALLEST_WINDOW:
        return
    # Some versions count only what their prompt cache lacked: next to nothing, or what followed the last reply.
    roles = [message["role"] for message in messages]
    last = max((n for n, role in enumerate(roles) if role in ("assistant", "system")), default=-1)
    fresh = "\n".join(texts[last + 1 :])
    since = texts[last] + fresh if roles[last] == "assistant" else fresh  # a template may rewrite that reply
    if not usage.cached_tokens and (counted <= _FRAMING or _fewest(fresh) <= counted <= _most(since) + _FRAMING):
        return
    raise ContextOverflow(
        f'"{name}" read only {counted:,} tokens of a prompt of at least {_fewest(whole):,}: Ollama cut it to fit its '
        "window. Restart Ollama with a larger one, such as OLLAMA_CONTEXT_LENGTH=32768, and give Model(..., window=) "
        "the same number.",
        status=200,
        billed=True,
        usage=usage,
    )


async def check_tools_shown(opening: Opening, items: Sequence[bytes], reply: Reply, usage: Usage | None) -> None:
    """llama-server leaves `tools` out when the model's chat template has no place for them."""
    model = opening.model
    if not reply.calls and "tools" not in model.confirmed:
        about = await model.transport.describe()
        abilities = about.get("chat_template_caps")
        shown = abilities.get("supports_tools") if isinstance(abilities, dict) else None
        if shown is None and usage:
            tools = opening.head.decode().partition('"tools":')[2]
            shown = usage.input_tokens >= _fewest("\n".join([tools, *(_text(msgspec.json.decode(i)) for i in items)]))
        if shown is False:
            raise ProviderError(
                f'"{model.name}" never saw its tools, because its chat template has no place for them. Pass '
                'Model(..., tool_mode="text"), or start llama-server with a --chat-template-file that has tools.',
                status=200,
                billed=True,
                usage=usage,
            )
    model.confirmed.add("tools")


def _text(message: dict[str, Any]) -> str:
    """What any template must show. It may leave out reasoning."""
    content = message["content"]
    parts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return "\n".join([*parts, *(call["function"]["arguments"] for call in message.get("tool_calls", ()))])


def _fewest(text: str) -> int:
    return min(len(_PIECE.findall(text)) * 3 // 4, len(text.encode()) // 6)


def _most(text: str) -> int:
    """A high estimate for ordinary text, not a bound."""
    return len(text.encode()) // 2
