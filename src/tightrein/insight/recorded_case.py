"""A recorded run as a case."""

import re
from itertools import pairwise
from typing import Any

import yaml

from ..errors import ConfigError
from ..flows.nocode.nodes import State
from ..gate.record import CHANGES, Record
from ..gate.run import Run, read_run
from ..jsontext import to_text
from .assertions import answer_in, is_valid, made_by

_DECISIONS = {"approved": "approve", "rejected": "reject"}
_OWN = ("check_answer",)  # it looks at the new run, so an old result would be wrong


def case_from(run: Run[Any], name: str | None = None) -> str:
    """YAML that asserts what the run did, or only that it gets done if it did not. Earlier turns come with it."""
    store = run._store
    earlier = store.database.read(lambda db: store.turns_before(db, run._row)) if run.session else []
    runs = [*(read_run(store, row.scope, row.id) for row in earlier if row.agent == run.agent), run]
    if run.status in ("queued", "running"):
        raise ConfigError(f"Run {run.id!r} is {run.status}. Make a case of it once it has ended.")
    if any(each._record.started.images for each in runs):
        raise ConfigError(f"Run {run.id!r} was given images, which a case cannot hold.")
    said, made = [_as_given(each.input) for each in runs], [one for each in runs for one in made_by(each)]
    # Only a read is entered in an eval, so what was inside any other tool will not be called.
    hidden = {id(inner) for each in made if each.effect in CHANGES for inner in each.inside}
    calls, results, answers, decisions = list[Any](), list[Any](), list[Any](), set[str]()
    for each in (each for each in made if id(each) not in hidden and is_valid(each)):
        call, state, is_tool = each.call, each.state, each.effect in ("read", *CHANGES)
        steady = _steady(call.arguments, said) if is_tool else {}
        pattern = {"tool": call.tool} | ({"arguments": steady} if steady else {})
        calls.append(pattern if steady else call.tool)
        if each.effect == "question" and call.result:
            answers.append(answer_in(call.result))
        if is_tool and 0 in state.asked:
            decisions.add(_DECISIONS[state.decided[0].verdict] if 0 in state.decided else "wait")
        is_entered = each.effect == "read" and (each.inside or (state.result and state.result.ends))
        if is_tool and call.status in ("ok", "error", "failed") and not is_entered and call.tool not in _OWN:
            results.append(pattern | {"result" if call.status == "ok" else "error": call.result})
    if len(decisions) > 1:
        raise ConfigError(f"Run {run.id!r} has approvals that went different ways, and a case has one decide for all.")
    case: dict[str, Any] = {"name": name or run.id, "note": f"It was {run.status}: {run.text[:300]}"}
    case |= {"turns": said} if len(said) > 1 else {"input": said[0]}
    case |= {"scope": run.scope, "decide": next(iter(decisions), None), "answers": answers, "results": results}
    case["status"] = "done"
    if run.status in ("done", "waiting", "handed_off") or run.reason == "guard":
        is_whole = all(_is_in_order(record) for each in runs for record in each._record.family())
        case |= {"status": run.status, "calls": calls, "order": "exact" if is_whole else None}
        if run.status == "done" and run._ended and run._ended.output:
            case |= _steady({"output": answer_in(run._ended.output)}, [])
    given = {key: value for key, value in case.items() if value is not None and value != []}
    # Through JSON, so that nothing is shared and gets an anchor, which a second case in the file would repeat.
    return yaml.safe_dump(answer_in(to_text([given])), allow_unicode=True, sort_keys=False, width=120)


def _as_given(input: str) -> str:
    """A YAML file's graph records its first state, and takes only the message in it."""
    state = answer_in(input)
    return str(state["input"]) if isinstance(state, dict) and state.keys() == vars(State("")).keys() else input


def _is_in_order(record: Record) -> bool:
    """Steps that overlapped may begin in another order next time, and a cached answer hides the calls that made it."""
    pairs = (pair for states in record.under.values() for pair in pairwise(states) if not record.requests)
    overlap = any(b.intents and (not a.result or b.intents[0].at < a.result.at) for a, b in pairs)
    return not overlap and all(saved.measure != "answer cache" for saved in record.saved)


def _steady(fields: dict[str, Any], said: list[str]) -> dict[str, Any]:
    """Numbers, ids, labels and the user's own words. A model words all else anew each time."""
    kept: dict[str, Any] = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            kept |= {key: inner} if (inner := _steady(value, said)) else {}
        elif isinstance(value, list):
            kept |= {key: value} if all(_steady({key: each}, said) == {key: each} for each in value) else {}
        elif not isinstance(value, str) or re.fullmatch(r"[!-~]{1,40}|\w{1,6}", value) or any(value in s for s in said):
            kept[key] = value
    return kept
