"""A progress bar for a long batch."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

bars = Progress(
    *Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True), redirect_stdout=False
)


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call as each item is done. The bar shows at a terminal, in place of the run's steps."""
    task = bars.add_task(escape(label), total=total)
    if bars.console.is_terminal:
        bars.start()
    try:
        yield lambda: bars.advance(task)
    finally:
        if len(bars.tasks) == 1 and bars.live.is_started:
            bars.stop()
        bars.remove_task(task)
