"""`Model`: which model to call, where, and on what terms."""

import math
import os
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Literal
from urllib.parse import urlsplit

from ..errors import ConfigError
from ..gate.rates import Rate, key_of
from ..gate.stand_in import then
from ..money import Price
from .apis import APIS
from .prices import Listing, look_up
from .providers import COMPATIBLE, HOSTED, LOCAL, PROVIDERS, Api, Provider, provider_at
from .transport import Transport
from .wire import Wire

_FREE = Price(0, 0)


@dataclass
class Outage:
    until: float = 0.0  # by the monotonic clock
    cause: str = ""


@dataclass(frozen=True)
class Model:
    """`Model("deepseek:deepseek-flash")`, `Model("local:HUB_NAME_OR_PATH")`, or `Model("name", base_url=...)`.

    Args:
        base_url: Any server that speaks `api`, such as "http://localhost:8080/v1". A provider's address selects it.
        api_key: By default the provider's own variable, which is sent only to that provider's address.
        price: By default the listed price of the model's name.
        window: The context window in tokens. By default the listed one.
        api: The wire format: "chat", "responses" or "messages". By default the provider's, or else "chat".
        tool_mode: "text" for a model without tool calling. It is the default for `local:` models.
        max_tokens: The output cap of one call. A budget may lower it.
        timeout: The total deadline of one request, in seconds.
        retries: How many times a request that failed for a passing cause is sent again. A 429 uses up none.
        rate: Limits on requests and tokens, and the longest wait. Without limits, the pace is learnt from 429s.
    """

    name: str
    _: KW_ONLY
    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    price: Price | None = None
    window: int | None = None
    api: Api | None = None
    tool_mode: Literal["native", "text"] | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    timeout: float | None = None
    retries: int = 3
    rate: Rate = field(default=Rate(), repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.id:
            raise ConfigError(f'{self.name!r} does not name a model. Write, for one, "deepseek:deepseek-flash".')
        if self.base_url is not None and not _is_http(self.base_url):
            raise ConfigError(f'The base_url of "{self.name}" must be like http://host:port/v1 or https://host/v1.')
        if self.provider is COMPATIBLE and not self.base_url and type(self) is Model:
            raise ConfigError(
                f'"{self.name}" names no known provider. Begin it with one of {" ".join(f"{p}:" for p in PROVIDERS)} '
                "or pass Model(name, base_url=...) for a server that speaks chat completions."
            )
        local = self.provider is LOCAL
        if local and self.base_url:
            raise ConfigError(f'"{self.name}" runs in this process, so it takes no base_url. Drop one or the other.')
        if not isinstance(self.api_key, str | None):
            raise ConfigError(f'The api_key of "{self.name}" must be a str, not a {type(self.api_key).__name__}.')
        wrong = {
            "temperature": self.temperature is not None
            and not (isinstance(self.temperature, int | float) and 0 <= self.temperature < math.inf)
            and "a number, zero or more",
            "price": not isinstance(self.price, Price | None) and "a Price",
            "api": self.api not in (None, *(["chat"] if local else APIS))
            and ('"chat" for a local model' if local else '"chat", "responses" or "messages"'),
            "tool_mode": self.tool_mode not in (None, "text", *["native"] * (not local))
            and ('"text" for a local model' if local else '"native" or "text"'),
            "retries": not (isinstance(self.retries, int) and self.retries >= 0) and "a whole number, zero or more",
            "rate": not (isinstance(self.rate, Rate) and self.rate.starts is None)
            and 'like Rate(requests="600/min", tokens="1,000,000/min"). Starts are an Agent\'s',
        }
        for name, kind in (("window", int), ("max_tokens", int), ("timeout", int | float)):
            value = getattr(self, name)
            wrong[name] = (
                value is not None
                and not (isinstance(value, kind) and value > 0 and value is not True)
                and "a positive number"
            )
        for name, right in wrong.items():
            if right:
                raise ConfigError(f'Model("{self.name}", {name}={getattr(self, name)!r}): {name} must be {right}.')
        if self.max_tokens and self.max_tokens < self.least_cap:
            raise ConfigError(f'Model("{self.name}", max_tokens={self.max_tokens}): the least is {self.least_cap}.')

    @classmethod
    def from_env(cls, *, temperature: float | None = None) -> "Model":
        """`TIGHTREIN_MODEL` (at `TIGHTREIN_BASE_URL`), else the first provider with a key set, else the local model."""
        env = os.environ
        name, base_url = env.get("TIGHTREIN_MODEL", "").strip(), env.get("TIGHTREIN_BASE_URL", "").strip()
        if base_url and not name:
            raise ConfigError("TIGHTREIN_BASE_URL is set without TIGHTREIN_MODEL. Set that to the model's name.")
        if name:
            return cls(name, base_url=base_url or None, api_key=env.get("TIGHTREIN_API_KEY"), temperature=temperature)
        provider = next((provider for provider in HOSTED if env.get(provider.key_variable, "").strip()), LOCAL)
        return cls(f"{provider.name}:{provider.default_model}", temperature=temperature)

    @cached_property
    def provider(self) -> Provider:
        prefix, colon, _ = self.name.partition(":")
        named = PROVIDERS.get(prefix, COMPATIBLE) if colon else COMPATIBLE
        if self.base_url and named is not LOCAL:
            named = provider_at(self.base_url) or named
        return named.for_model(self.id)

    @cached_property
    def id(self) -> str:
        """The name that the server knows."""
        prefix, colon, rest = self.name.partition(":")
        return (rest if colon and prefix in PROVIDERS else self.name).strip()

    @cached_property
    def speaks(self) -> Api:
        return self.api or self.provider.api

    def wire(self) -> Wire:
        return APIS[self.speaks].wire(self.name, self.id, self.provider)

    @cached_property
    def cap_parameters(self) -> tuple[str, ...]:
        return APIS[self.speaks].cap_parameters or self.provider.cap_parameters

    @cached_property
    def least_cap(self) -> int:
        """The lowest output cap that the model can be held to."""
        return APIS[self.speaks].least_cap + self.provider.overshoot + bool(self.provider.thinking_cap)

    @property
    def uses_text(self) -> bool:
        return self.tool_mode == "text" or self.provider is LOCAL

    @cached_property
    def transport(self) -> Transport:
        if self.provider is LOCAL:
            from .local import local_model

            return local_model(self.id)
        from .http import Endpoint

        url = self.base_url or self.provider.base_url
        return Endpoint(self.name, url, self.wire().path, self.api_key, self.provider, APIS[self.speaks])

    @cached_property
    def bucket(self) -> str:
        """Names its rate limit: the provider's address, without credentials, and the model."""
        url = urlsplit(self.base_url or self.provider.base_url)
        return key_of(url.hostname, url.port, url.path.rstrip("/"), self.id)

    @cached_property
    def refused(self) -> set[str]:
        """Optional request fields that this server has turned down."""
        return set()

    @cached_property
    def confirmed(self) -> set[str]:
        """Request fields that this server might have ignored, and has been seen not to."""
        return set()

    @property
    def outage(self) -> Outage:
        """The last one, so that other runs need not each wait to find it out."""
        return Outage(past.down_until) if (past := then(self.name)) else self._outage

    @cached_property
    def _outage(self) -> Outage:
        return Outage()

    @cached_property
    def _listing(self) -> Listing | None:
        return None if self.provider.free else look_up(self.provider.name, self.id)

    def price_of(self, input_tokens: int, start: float, end: float) -> Price | None:
        if self.price or self.provider.free:
            return self.price or _FREE
        if past := then(self.name):
            start, end = past.at, past.at + end - start
        return self._listing.price(input_tokens, start, end) if self._listing else None

    @property
    def known_window(self) -> int | None:
        if self.window:
            return self.window
        loaded = past.window if (past := then(self.name)) else self.transport.window
        return loaded or (self._listing.window if self._listing else None)


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except (ValueError, AttributeError):
        return False
