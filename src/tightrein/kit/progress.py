"""A progress bar for a long batch."""

import contextlib

from ..flows.bars import Bar, drawing


def progress(label: str, total: int) -> Bar:
    """Gives a function to call as each item is done. The command line shows the bar in place of the run's steps."""
    draw = drawing.get()
    return draw(label, total) if draw and total else contextlib.nullcontext(lambda: None)
