"""What a tool can know about the call that it serves."""

from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

Deps = TypeVar("Deps", default=Any)


@dataclass(frozen=True)
class Call(Generic[Deps]):
    """Annotate a tool's parameter with `Call` or `Call[YourDeps]` to receive it. The model never sees it.

    `key` is an idempotency key, the same across retries and resumes.
    `said` holds the user's own messages so far, oldest first, for checking an argument against them.
    """

    key: str
    deps: Deps = field(repr=False)
    run_id: str
    scope: str | None = None
    said: tuple[str, ...] = field(default=(), repr=False)
    session: str | None = None
