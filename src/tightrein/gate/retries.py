"""Which failures of a tool are worth another try, and how long to wait before one."""

import random

# By name, so that no client library has to be imported: httpx, requests, aiohttp, urllib and the model SDKs.
_TRANSIENT = {
    "ConnectionError",
    "TimeoutError",
    "Timeout",
    "TransportError",
    "ClientConnectionError",
    "ClientPayloadError",
    "APIConnectionError",
    "URLError",
    "gaierror",
}


def is_transient(error: BaseException) -> bool:
    holder = getattr(error, "response", error)
    status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    return any(kind.__name__ in _TRANSIENT for kind in type(error).__mro__)


def backoff(tries: int, first: float) -> float:
    """Doubles with each try. The jitter keeps runs that failed together from returning together."""
    return min(first * 2.0 ** (tries - 1), 16) * random.uniform(0.5, 1)
