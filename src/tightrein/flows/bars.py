"""Where a run's progress bars go. The command line draws them; a service or an eval has none."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TypeAlias

Bar: TypeAlias = AbstractContextManager[Callable[[], None]]

drawing: ContextVar[Callable[[str, int], Bar] | None] = ContextVar("drawing", default=None)
