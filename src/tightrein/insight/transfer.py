"""A run as one JSON file, with all that reading and replaying it need, and that file's way into another journal."""

import hashlib
import json
import re
import secrets
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ..errors import ConfigError, RunConflict, TightreinError
from ..gate.children import child_identity
from ..gate.claims import Claim
from ..gate.record import fold
from ..gate.run import Run
from ..journal.database import Connection
from ..journal.entries import Entry, Imported, Noted, Opened, Status
from ..journal.store import Row, Store
from ..jsontext import to_text
from ..models.opening import Terms
from ..tools.identity import checksum
from . import notes
from .personal import Masker

FORMAT, VERSION = "tightrein run", 1
MOST_BYTES = 200_000_000


class _Run(msgspec.Struct):
    id: str
    agent: str
    session: str | None
    turn: int
    status: Status
    parent: int | None  # its position among the file's runs
    entries: list[dict[str, Any]]


class Bundle(msgspec.Struct):
    id: str
    scope: str
    runs: list[_Run]
    openings: dict[str, str]
    images: dict[str, bytes]
    order: list[int]  # for each entry, as they were committed, its run's position
    masked: bool = False


def export(run: Run[Any], masker: Masker | None = None) -> bytes:
    if run._row.parent:
        raise ConfigError(f"Run {run.id!r} is a child, which cannot be replayed alone. Export its root.")
    bundle = run._store.database.read(lambda db: _gather(run._store, db, run._row))
    body = msgspec.to_builtins(_masked(bundle, masker) if masker else bundle)
    data = msgspec.json.encode({"format": FORMAT, "version": VERSION, "checksum": _checksum(body), "run": body})
    if len(data) > MOST_BYTES:
        raise ConfigError(f"Run {run.id!r} comes to {len(data):,} bytes, and a file may have {MOST_BYTES:,}.")
    return data + b"\n"


def _gather(store: Store, db: Connection, root: Row) -> Bundle:
    found: dict[int | None, tuple[Row, list[str]]] = {}
    left = [store.find(db, root.scope, root.id) or root]
    while left:
        if (top := left.pop()).key not in found:
            for row, bodies in store.tree(db, top):
                found[row.key] = row, bodies
                left += [] if row.session is None or (row is top and top.key != root.key) else _before(store, db, row)
    positions: dict[int | None, int] = {}
    bundle = Bundle(root.id, root.scope, [], {}, {}, [])
    order: list[tuple[int, int]] = []
    for row, bodies in sorted(found.values()):
        store.decode_run(bodies)  # so that a damaged entry is named here, and not in the other journal
        entries = [msgspec.json.decode(body) for body in bodies]
        entries[0].pop("target", None)
        copied: dict[str, Any] = next((each for each in entries if each["kind"] == "imported"), {})
        bundle.masked |= copied.get("masked", False)
        numbers = db.execute("SELECT seq FROM entries WHERE run = ? ORDER BY seq", (row.key,)).fetchall()
        order += [(seq, len(bundle.runs)) for (seq,), each in zip(numbers, entries, strict=True) if each is not copied]
        entries = [each for each in entries if each is not copied]
        place = copied.get("session", row.session), row.turn, row.status, positions.get(row.parent)
        positions[row.key] = len(bundle.runs)
        bundle.runs.append(_Run(row.id, row.agent, *place, entries))
    bundle.order = [position for _, position in sorted(order)]
    for table, column, digest in set(_named(bundle)):
        for (value,) in db.execute(f"SELECT {column} FROM {table} WHERE digest = ?", (digest,)).fetchall():
            getattr(bundle, table)[digest] = value
    return bundle


def _before(store: Store, db: Connection, row: Row) -> Iterator[Row]:
    """The turns that it saw. One that was resumed since has gone to the back of the session."""
    for other in store.turns_before(db, row._replace(turn=2**31 - 1)):
        entries = store.decode(store.bodies(db, other.key)) if other.turn > row.turn else ()
        if next((each.turn for each in entries if isinstance(each, Opened)), other.turn) < row.turn:
            yield other


def _named(bundle: Bundle) -> Iterator[tuple[str, str, str]]:
    """The shared rows that the entries name."""
    for entry in (entry for run in bundle.runs for entry in run.entries):
        yield from (("images", "data", picture["digest"]) for picture in entry.get("images", ()))
        yield from [("openings", "body", entry["opening"])] if entry.get("opening") else ()


def _masked(bundle: Bundle, masker: Masker) -> Bundle:
    masker.name("SCOPE", bundle.scope)
    body = msgspec.to_builtins(msgspec.structs.replace(bundle, images={}, masked=True))
    masked = _rehashed(bundle, msgspec.convert(masker.mask(body), Bundle))
    # An opening is known by its content. Under its old digest it would stand in for the real one in another journal.
    renamed = {old: _digest(text.encode())[:16] for old, text in masked.openings.items()}
    masked.openings = {renamed[old]: text for old, text in masked.openings.items()}
    for entry in (entry for run in masked.runs for entry in run.entries if entry.get("opening") in renamed):
        entry["opening"] = renamed[entry["opening"]]
    return masked


def _rehashed(real: Bundle, masked: Bundle) -> Bundle:
    """A short number could be found from its hash by trying them all. A step's key holds the start of that hash."""
    children = {(run.parent, run.entries[0].get("step")): run for run in masked.runs}
    keys: dict[str, str] = {}
    for position, (before, run) in enumerate(zip(real.runs, masked.runs, strict=True)):
        for old, entry in zip(before.entries, run.entries, strict=True):
            for was, call in ((old[name], entry[name]) for name in ("call", "cached", "refused") if name in entry):
                if call["effect"] == "child" and (child := children.get((position, entry["step"]))):
                    call["identity"] = child_identity(child.agent, child.entries[0]["input"], [], child.session)
                elif (arguments := call["arguments"]) != was["arguments"]:
                    is_question = call["effect"] == "question"
                    call["identity"] = checksum(call["tool"], arguments["question"] if is_question else arguments)
                if call["identity"] != was["identity"]:
                    keys[was["identity"][:6]] = call["identity"][:6]
    text = re.sub(r"(?<=-)[\da-f]{6}(?=-\d)", lambda old: keys.get(old[0], old[0]), to_text(masked))
    return msgspec.json.decode(text, type=Bundle)


def read(path: Path) -> Bundle:
    """The file's content, once all of it has been checked."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise ConfigError(f"{path} is over {MOST_BYTES:,} bytes, which is the most that an exported run may have.")
    try:
        file = json.loads(data)
        if not isinstance(file, dict) or file.get("format") != FORMAT:
            raise ConfigError(f"{path} is not a file that `tightrein export` wrote.")
        if (version := msgspec.convert(file["version"], int)) > VERSION:
            raise ConfigError(
                f"{path} has format {version}, which is newer than this release reads. Upgrade tightrein."
            )
        if _checksum(file["run"]) != file["checksum"]:
            raise ValueError("its checksum does not match, so it was changed after the export")
        return msgspec.convert(file["run"], Bundle)
    except ConfigError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"{path} is damaged or cut short: {error}. Export the run again.") from None


def restore(store: Store, bundle: Bundle, scope: str | None = None) -> Run[Any]:
    """Adds all of the runs or none. They can be read and replayed, and can never be continued."""
    scope, trial = bundle.scope if scope is None else scope, Store(":memory:")
    try:  # where a mistake leaves no trace, not even a new journal
        trial.database.write(lambda db: _insert(trial, db, bundle, scope))
    except (TightreinError, ValueError, LookupError, TypeError, OverflowError, msgspec.DecodeError) as error:
        raise ConfigError(f"The file does not hold a whole run, so nothing was imported: {error}") from None
    finally:
        trial.database.retire()
    return store.database.write(lambda db: _insert(store, db, bundle, scope))


def _insert(store: Store, db: Connection, bundle: Bundle, scope: str) -> Run[Any]:
    keys: dict[int | None, int | None] = {None: None}
    left: dict[int, tuple[int, Iterator[Entry]]] = {}
    mark = secrets.token_hex(4)  # a session of its own, which no live turn is in
    for position, run in enumerate(bundle.runs):
        Claim(run.agent, run.id, scope, session=run.session)
        if store.find(db, scope, run.id) or store.was_pruned(db, scope, run.id):
            raise RunConflict(
                f"The journal {store.path} already knows a run {run.id!r}, so nothing was imported. "
                "Give another --scope or --db."
            )
        # `resume` loads the code that a target names, which a file must not choose.
        entries = store.decode_run([json.dumps(each | {"target": ""}) for each in run.entries])
        session = run.session and f"{run.session} (imported {mark})"
        [(key,)] = db.execute(
            """INSERT INTO runs (scope, id, agent, session, turn, status, created, parent, epoch, expires)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0, 0) RETURNING key""",
            (scope, run.id, run.agent, session, run.turn, run.status, entries[0].at, keys[run.parent]),
        ).fetchall()
        keys[position], left[position] = key, (key, iter([*entries, Imported(run.session, bundle.masked)]))
    if Counter(bundle.order) != {position: len(run.entries) for position, run in enumerate(bundle.runs)}:
        raise ValueError("entries are missing")
    for key, rest in (left[position] for position in [*bundle.order, *left]):
        notes.keep(store, db, key, entry) if isinstance(entry := next(rest), Noted) else store._insert(db, key, entry)
    for table, _, digest in set(_named(bundle)):
        value = getattr(bundle, table)[digest]
        if table == "openings":
            msgspec.json.decode(value, type=Terms)
        if digest != (_digest(value) if table == "images" else _digest(value.encode())[:16]):
            raise ValueError(f"one of its {table} does not match its digest")
        db.execute(f"INSERT INTO {table} VALUES (?, ?) ON CONFLICT DO NOTHING", (digest, value))
    runs: dict[str, Run[Any]] = {}
    for row in (store.find(db, scope, run.id) for run in bundle.runs if run.parent is None):
        if row:
            runs[row.id] = whole = Run(store, row, fold(store, store.tree(db, row)))
            whole.calls, whole.text, whole.cost  # noqa: B018  (entries that do not add up fail here)
    return runs[bundle.id]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(body: object) -> str:
    """Of the values, so that it survives another encoding, layout or order of keys."""
    return _digest(json.dumps(body, sort_keys=True).encode())
