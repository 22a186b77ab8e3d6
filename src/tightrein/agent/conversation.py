"""What is sent of a run and the turns before it: their blocks, as the journal says that they were compacted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from ..gate.run import Run
from ..journal.entries import Masked, TaskState, Told
from ..messages import Reply, Result
from ..models.model import Model
from ..models.prompt import Mark, Opening, Prompt
from ..models.replay import reworded
from .history import Block, Turn, ended_turn
from .task_state import pinned


@dataclass(slots=True)
class _View:
    """One model's encoding of the blocks, with a mark before each."""

    prompt: Prompt
    marks: list[Mark] = field(default_factory=list)


class Conversation:
    """`opening` takes a model, and whether a handle is in view, so that the tool which reads it must be offered."""

    def __init__(self, turn: Turn, past: Sequence[Run[Any]], opening: Callable[[Model, bool], Opening]) -> None:
        self.turn, self._past, self._opening = turn, past, opening
        self._records = [*(run._record for run in past), turn.record]
        self._views: dict[int, _View] = {}
        self._steps: list[str] = []
        self.rebuild()

    def rebuild(self) -> None:
        """Reads everything from the entries again, after one that changes where the conversation begins."""
        batches = sorted((batch for record in self._records for batch in record.masked), key=lambda batch: batch.at)
        self._stubs = {handle: stub for batch in batches for handle, stub in batch.stubs.items()}
        self._masked_before = {f"{handle.rpartition('.')[0]}.0" for handle in self._stubs}
        self._compacted = max(
            filter(None, (record.compacted for record in reversed(self._records))), key=lambda c: c.at, default=None
        )
        self.state = self._compacted.state if self._compacted else TaskState()
        self.blocks: list[Block] = []
        self.has_handles = bool(self._compacted and self._compacted.handles)
        self.hidden = 0  # bytes that masks keep out of each request
        self.masked_until = 0  # an index into the blocks
        self.fixed = self.turn.input().size  # bytes that no summary takes away: this input, and the pinned block
        self._changed(0)
        for run in self._past:
            if not self._compacted or run._row.turn >= self._compacted.turn:
                for block in ended_turn(run):
                    self._append(block)
        self._append(self.turn.input())
        for step in self._steps:
            self._append(self.turn.step(step, self.turn.record.told.get(step)))

    def add(self, step: str) -> None:
        """Takes in a step of this run that has all its results."""
        self._steps.append(step)
        self._append(self.turn.step(step, self.turn.record.told.get(step)))

    def retell(self, told: Told) -> None:
        """Shows the newest step in another way."""
        self.blocks.pop()
        self._changed(len(self.blocks))
        self._append(self.turn.step(told.step, told))

    def mask(self, batch: Masked, start: int, end: int) -> None:
        self._stubs |= batch.stubs
        changed = [index for index in range(start, end) if self._mask(index)]
        self._changed(changed[0] if changed else len(self.blocks))

    def prompt(self, model: Model) -> Prompt:
        opening, view = self._opening(model, self.has_handles), self._views.get(id(model))
        if view is None or view.prompt.opening is not opening:
            earlier, view = view, _View(Prompt(opening))
            self._views[id(model)] = view
            if earlier:
                # Only the tools differ, so the provider's count still bounds the rest.
                for each in (earlier, view):
                    self._encode(each, len(earlier.marks))
                new, old = view.prompt, earlier.prompt
                added = max(opening.mark.input_bound - old.opening.mark.input_bound, 0)
                new.input_bound, new.last_count = min(new.input_bound, old.input_bound + added), old.last_count
        self._encode(view, len(self.blocks))
        return view.prompt

    def sizes(self, model: Model) -> list[int]:
        """The bytes that each block adds to a request, with its reasoning and the wire's own."""
        end = self.prompt(model).size
        return [b - a for a, b in pairwise([*(mark.size for mark in self._views[id(model)].marks), end])]

    def _encode(self, view: _View, end: int) -> None:
        """Adds the blocks before `end`, and takes the provider's count wherever a reply came with one."""
        prompt, marks = view.prompt, view.marks
        for index, block in enumerate(self.blocks[len(marks) : end + 1], len(marks)):
            if block.counted:
                prompt.counted(block.counted.digest, block.counted.usage)
            if index < end:
                marks.append(prompt.mark())
                prompt.extend(block.messages)

    def _append(self, block: Block | None) -> None:
        compacted = self._compacted
        if block is None:
            return
        if compacted and 0 < block.step <= compacted.upto and block.turn.record.started.nonce == compacted.run:
            return
        if compacted and not self.blocks:
            # In the first message, since some chat templates refuse two from the user in a row.
            first = block.messages[0]
            state = pinned(self.state, first.text)
            block.messages[0] = replace(first, text=f"{state}\n\n{first.text}")
            block.summarised = compacted.upto > 0 and block.turn.record.started.nonce == compacted.run
            self.fixed += len(state.encode())
        self.blocks.append(block)
        self.has_handles |= block.has_handle
        if block.handle(0) in self._masked_before:
            self._mask(len(self.blocks) - 1)

    def _mask(self, index: int) -> bool:
        block, stubs = self.blocks[index], self._stubs
        reply, messages = block.messages[0], list(block.messages)
        if not (isinstance(reply, Reply) and reply.calls):
            return False
        calls, before = [], block.size
        for position, call in enumerate(reply.calls, 1):
            calls.append(replace(call, arguments=stubs.get(f"{block.handle(position)}a", call.arguments)))
            stub = stubs.get(block.handle(position))
            messages[position] = Result(calls[-1], stub) if stub else replace(messages[position], call=calls[-1])
        messages[0] = replace(reworded(reply, stubs.get(block.handle(0), reply.text)), calls=(*calls,))
        if messages == block.messages:
            return False
        block.messages, self.has_handles = messages, True
        self.hidden += before - block.size
        self.masked_until = max(self.masked_until, index + 1)
        return True

    def _changed(self, index: int) -> None:
        for view in self._views.values():
            if index < len(view.marks):
                view.prompt.rewind(view.marks[index])
                del view.marks[index:]
