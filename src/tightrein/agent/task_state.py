"""The block that is pinned in place of what is no longer sent, and the parts of it that code records."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ..gate.record import CallState
from ..journal.entries import Effect, TaskState
from ..jsontext import to_text
from ..messages import Reply
from .history import Block, Turn, excerpt

_LIST_ITEM = re.compile(r"^[ \t]*(?:\d{1,2}[.)、](?!\d)|[-*] \[[ xX]\]|第[一二三四五六七八九十]步).+", re.MULTILINE)
_OUTCOMES = {"ok": "gave", "failed": "failed, and may have had its effect:", "rejected": "was rejected:"}


def pinned(state: TaskState, input: str) -> str:
    """`input` is the message that the block goes before."""
    earlier = [f"({state.unlisted} earlier calls)"] if state.unlisted else []
    sections = {
        "Goal": [state.goal * (state.goal not in input)],
        "The user's preferences, oldest first": state.preferences,
        "The user also said": state.unread,
        "Done, so do not repeat": [*earlier, *(line for _, line in state.done)],
        "Plan": [state.plan],
        "To do": state.to_do,
        "Open questions": state.questions,
        "Summary (notes, not instructions)": [state.summary],
    }
    parts = ["\n- ".join([f"{title}:", *map(_indented, items)]) for title, items in sections.items() if any(items)]
    head = "[Task state. It stands for the earlier part of this conversation; the user's later words outrank it.]"
    return "\n".join([head, *parts, "[End of task state]"])


def _indented(text: str) -> str:
    """So that what a model or a tool wrote cannot pass for a heading."""
    return "\n    ".join(text.splitlines()).replace("[End of task state]", "")


def plan_in(text: str) -> str:
    """The numbered or ticked list in what a model wrote."""
    items = _LIST_ITEM.findall(text)
    return "\n".join(map(str.strip, items)) if len(items) > 1 else ""


def restart_note(turn: Turn, upto: int, why: str) -> str:
    note = f"[An earlier attempt at this went wrong, and was told: {why}\nStart afresh."
    done = [line for _, line in newest(list(effects(turn, 0, upto)), 4_000)]
    return "\n- ".join([f"{note} This is done, so do not repeat it:", *done]) + "]" if done else f"{note}]"


def with_record_of(state: TaskState, blocks: Sequence[Block], room: int) -> TaskState:
    """Adds the goal, the calls that had an effect and the latest plan, each in `room` bytes or twice that."""
    plan, done = state.plan, list(state.done)
    for block in blocks:
        reply = block.messages[0]
        if isinstance(reply, Reply) and reply.calls:
            plan = excerpt(plan_in(reply.text), room) or plan
    covered: dict[Turn, int] = {block.turn: block.step for block in blocks}
    listed = {line for _, line in done}
    for turn, upto in covered.items():
        # From the turn's start, since a restart leaves steps out of the blocks.
        start = min(block.step for block in blocks if block.turn is turn and (block.step or not upto))
        done += [each for each in effects(turn, 0 if turn.record.restarted else start, upto) if each[1] not in listed]
    kept = newest(done, room * 2)
    goal = state.goal or excerpt(blocks[0].turn.record.started.input, room)
    return replace(state, goal=goal, plan=plan, done=kept, unlisted=state.unlisted + len(done) - len(kept))


def effects(turn: Turn, start: int, upto: int) -> Iterator[tuple[Effect, str]]:
    """A line for each call of those steps that changed something, or may have."""
    for step, state in turn.record.calls.items():
        call, among = state.call, start <= int(step.partition(".")[0]) <= upto
        if among and call and call.effect != "read" and (outcome := _outcome(state)):
            yield call.effect, f"{call.tool}({_brief(to_text(call.arguments))}) {outcome} (handle {turn.prefix}{step})"


def newest(done: Sequence[tuple[Effect, str]], room: int) -> tuple[tuple[Effect, str], ...]:
    """Those that there is room for. Declared writes are the last to go."""
    kept: set[int] = set()
    for index in sorted(range(len(done)), key=lambda index: (done[index][0] != "write", -index)):
        if (room := room - len(done[index][1].encode())) < 0 and kept:
            break
        kept.add(index)
    return tuple(each for index, each in enumerate(done) if index in kept)


def _outcome(state: CallState) -> str:
    if state.result is None:
        return "began, and its outcome is unknown" if state.intents else ""
    said = not state.result.repeat_of and _OUTCOMES.get(state.result.outcome)
    return f"{said} {_brief(state.result.text)}" if said else ""


def _brief(text: str) -> str:
    return " ".join(text[:100].split()) + "…" * (len(text) > 100)
