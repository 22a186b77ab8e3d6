"""What a provider's refusal means. The status alone misleads, so the body's words are read first."""

import re
import time
from collections.abc import Iterable, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

import msgspec

from ..errors import BadKey, ContentFiltered, ContextOverflow, OutOfCredit, ProviderError
from ..masking import mask
from .providers import ErrorRule

_KINDS: tuple[tuple[type[ProviderError], tuple[int, ...], str, str], ...] = (
    (
        OutOfCredit,
        (402,),
        r"insufficient[_ ](quota|balance)|credit[_ ]balance|spend_limit|usage_limit_exceeded|arrearage"
        r"|exceeded_current_quota|api usage limits|余额不足|欠费",
        "Add credit to the account, then resume the run.",
    ),
    (
        ContentFiltered,
        (),
        r"content exists risk|data_?inspection_?failed|content_filter|content_policy|invalid_prompt"
        r"|bio_policy|敏感内容",
        "The provider's content filter refused it, so sending it again will not help.",
    ),
    (
        ContextOverflow,
        (413,),
        r"maximum context length|context_length_exceeded|range of input length|exceeded model token limit"
        r"|token length too long|prompt is too long|exceed_context_size|input token count"
        r"|exceeds the context (window|length)",
        "The request does not fit the model's window. Set Model(..., window=) to its real size, or send less.",
    ),
    (BadKey, (401, 403), r"invalid_api_key|api key not valid", "Check the API key, then resume the run."),
)


def failure(
    where: str,
    status: int,
    body: bytes,
    headers: Mapping[str, str],
    secrets: Iterable[str],
    rules: Iterable[ErrorRule] = (),
) -> ProviderError:
    """The error for a body that holds no reply. Streams and some gateways send their errors under status 200."""
    words, details = _words(body)
    said = mask(words, secrets)[:500]
    message = f"{where} answered {status}: {said.rstrip('.') or 'no reason given'}."
    evidence = f"{words} {details}"
    ruled = next((kind for kind, under, mark in rules if under in (None, status) and re.search(mark, evidence)), None)
    for kind, statuses, pattern, advice in _KINDS:
        if kind is ruled or (
            not ruled and (status in statuses or (status < 500 and re.search(pattern, evidence, re.IGNORECASE)))
        ):
            return kind(f"{message} {advice}", status=status)
    wait = _retry_after(headers)
    if wait:
        message += f" It asks for a wait of {wait:g} s."
    if status == 404 or 300 <= status < 400:
        message += " Check the model's name and base_url, which often ends in /v1."
    if status == 400 and re.search("does not support tools|enable-auto-tool-choice", said):
        message += ' Model(..., tool_mode="text") works without tool calling.'
    passing = ruled is not None or status in (200, 408, 409, 429) or status >= 500
    transient = passing and headers.get("x-should-retry") != "false"
    return ProviderError(message, status=status, transient=transient, retry_after=wait, billed=status == 200)


def _words(body: bytes) -> tuple[str, str]:
    """The error's code, type and message, and then its details, where Gemini and Anthropic name a spent quota."""
    try:
        error = msgspec.json.decode(body)
        error = error[0] if isinstance(error, list) else error
        error = error.get("error") or error
        labels = dict.fromkeys(str(error[key]) for key in ("code", "type") if error.get(key))
        message = error.get("message", "") if labels else error["message"]
        words = " - ".join(filter(None, ["/".join(labels), str(message)[:20_000]]))
        return words, str(error.get("details", ""))[:20_000]
    except (ValueError, LookupError, AttributeError, RecursionError):
        return " ".join(body[:20_000].decode(errors="replace").split()), ""


def _retry_after(headers: Mapping[str, str]) -> float | None:
    value = headers.get("Retry-After", "")
    for text, unit in ((headers.get("retry-after-ms", ""), 0.001), (value, 1)):
        if re.fullmatch(r"\d+(\.\d+)?", text):
            return float(text) * unit
    try:
        when = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return None
    return max(when.replace(tzinfo=when.tzinfo or UTC).timestamp() - time.time(), 0)
