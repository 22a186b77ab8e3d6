"""What a provider's refusal means. The status alone misleads, so the body's words are read first."""

import re
import time
from collections.abc import Iterable, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

import msgspec

from ..errors import BadKey, ContentFiltered, ContextOverflow, OutOfCredit, ProviderError
from ..masking import mask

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
        r"content exists risk|data_?inspection_?failed|content_filter|content_policy|invalid_prompt|敏感内容",
        "The provider's content filter refused it, so sending it again will not help.",
    ),
    (
        ContextOverflow,
        (413,),
        r"maximum context length|context_length_exceeded|range of input length|exceeded model token limit"
        r"|token length too long|prompt is too long|exceed_context_size|input token count",
        "The request does not fit the model's window. Set Model(..., window=) to its real size, or send less.",
    ),
    (BadKey, (401, 403), r"invalid_api_key|api key not valid", "Check the API key, then resume the run."),
)


def failure(where: str, status: int, body: bytes, headers: Mapping[str, str], secrets: Iterable[str]) -> ProviderError:
    """The error for a reply that holds no choices. Some gateways send their errors under status 200."""
    said = mask(_words(body), secrets)[:500]
    message = f"{where} answered {status}: {said.rstrip('.') or 'no reason given'}."
    for kind, statuses, words, advice in _KINDS:
        if status in statuses or (status < 500 and re.search(words, said, re.IGNORECASE)):
            return kind(f"{message} {advice}", status=status)
    wait = _retry_after(headers)
    if wait:
        message += f" It asks for a wait of {wait:g} s."
    if status == 404 or 300 <= status < 400:
        message += " Check the model's name and base_url, which often ends in /v1."
    transient = (status in (200, 408, 409, 429) or status >= 500) and headers.get("x-should-retry") != "false"
    return ProviderError(message, status=status, transient=transient, retry_after=wait, billed=status == 200)


def _words(body: bytes) -> str:
    try:
        error = msgspec.json.decode(body)
        error = error[0] if isinstance(error, list) else error
        error = error.get("error", error)
        labels = dict.fromkeys(str(error[key]) for key in ("code", "type") if error.get(key))
        return f"{'/'.join(labels)} - " * bool(labels) + str(error["message"])[:20_000]
    except (ValueError, LookupError, AttributeError, RecursionError):
        return " ".join(body[:20_000].decode(errors="replace").split())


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
