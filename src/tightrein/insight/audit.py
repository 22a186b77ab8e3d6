"""Every call that may have changed something, with its outcome and who approved it."""

import csv
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import IO, Any

from ..errors import JournalError
from ..gate.record import CHANGES, fold
from ..gate.run import Run
from ..gate.tally import tallies
from ..journal.database import Connection
from ..journal.store import Store
from ..jsontext import to_text

_COLUMNS = (
    *("time", "scope", "run", "agent", "step", "tool", "effect", "arguments", "outcome", "tries"),
    *("approval", "approver", "decided", "settled_by", "result"),
)


def audit(store: Store, file: IO[str], *, as_csv: bool, since: float, scope: str | None) -> int:
    """Writes the rows as they are read, and gives their number."""

    begun: list[Connection] = []

    def write(db: Connection) -> int:
        if begun:  # a second try would write the rows twice
            raise JournalError(f"The connection to {store.path} was cut, so the export is not whole. Run it again.")
        begun.append(db)
        count, sheet = 0, csv.writer(file, quoting=csv.QUOTE_ALL)  # quoted, or a semicolon could start a cell
        sheet.writerow(_COLUMNS) if as_csv else file.write("[")
        for count, row in enumerate(_writes(store, db, since, scope), 1):
            if as_csv:
                sheet.writerow(map(_cell, row))
            else:
                file.write("," * (count > 1) + "\n" + to_text(dict(zip(_COLUMNS, row, strict=True))))
        file.write("" if as_csv else "\n]\n")
        return count

    return store.database.read(write)


def _writes(store: Store, db: Connection, since: float, scope: str | None) -> Iterator[tuple[Any, ...]]:
    for row, _, tally in tallies(store, db, scope):
        # Someone may have decided on a call after the run's own last entry.
        if not tally.writes or (tally.last < since and row.status == "done"):
            continue
        run: Run[Any] = Run(store, row, record := fold(store, store.tree(db, row)))
        for key, state in record.calls.items():
            events = [*state.intents, *state.asked.values(), *state.decided.values(), *filter(None, [state.result])]
            if not state.call or state.call.effect not in CHANGES or max(each.at for each in events) < since:
                continue
            shown, first = run.call(key), state.decided.get(0)
            approval = first.verdict if first else "undecided" if 0 in state.asked else "not needed"
            settlers = [f"{each.verdict} by {each.by or '?'}" for tries, each in state.decided.items() if tries]
            yield (
                *(_time((state.intents or events)[0].at), row.scope, row.id, row.agent, key),
                *(state.call.tool, state.call.effect, state.call.arguments, shown.status, len(state.intents)),
                *(approval, first and first.by, first and _time(first.at), ", ".join(settlers), shown.result),
            )


def _time(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")


def _cell(value: object) -> str:
    """A spreadsheet runs a cell that begins like a formula, and holds no more than 32,767 characters in one."""
    text = "" if value is None else to_text(value)
    text = text if len(text) <= 16_000 else f"{text[:16_000]}… (cut; the JSON export has it all)"
    return f"'{text}" if text.lstrip().startswith((*"=+-@＝＋－＠",)) or text.startswith(("\t", "\r")) else text
