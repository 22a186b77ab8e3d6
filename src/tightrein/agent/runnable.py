"""The ways to run an agent or a workflow, which are the same for both."""

import secrets
from collections.abc import AsyncGenerator, Generator
from functools import partial
from typing import Any, Generic, TypeVar

from ..errors import ConfigError, ToolError
from ..events import Event
from ..gate.budget import Budget
from ..gate.children import refuse_to_block, run_child
from ..gate.claims import Claim
from ..gate.effects import Unusable
from ..gate.frames import current
from ..gate.run import Out, Run, load_run
from ..gate.stand_in import refuse_if_stray
from ..images import Content, content
from ..journal.store import Location, open_store
from ..tools.declare import Tool, tool
from .blocking import block
from .driver import Driver
from .streaming import Emit, Feed, blocking_events, events

In = TypeVar("In", contravariant=True)


class Runnable(Generic[In, Out]):
    """Run inside another run, it is that run's child."""

    name: str
    description: str
    budget: Budget
    journal: Location
    _driver: Driver

    @property
    def _input_type(self) -> Any:
        return str

    @property
    def _usual_input(self) -> object:
        """What the command line and a schedule give it where nobody says, if anything."""
        return None

    async def arun(
        self,
        input: In,
        *,
        id: str | None = None,
        session: str | None = None,
        scope: str | None = None,
        budget: Budget | None = None,
        deps: object = None,
    ) -> Run[Out]:
        """Runs until it ends or must wait for a person.

        An agent's input is text, or a list of texts and images. Anything else is sent as JSON.

        Args:
            id: The same id returns the finished run, or resumes it.
            session: Carries a conversation across runs.
            scope: A user or tenant. Ids and sessions never cross it.
            budget: Limits for this run, over its own.
            deps: Reaches tools as `Call.deps`, and is not recorded.
        """
        return await self._advance(self._claim(input, id, session, scope, budget, deps))

    def run(
        self,
        input: In,
        *,
        id: str | None = None,
        session: str | None = None,
        scope: str | None = None,
        budget: Budget | None = None,
        deps: object = None,
    ) -> Run[Out]:
        """`arun`, blocking. It also works where an event loop is running, as in Jupyter."""
        _refuse_to_block()
        return block(self.arun(input, id=id, session=session, scope=scope, budget=budget, deps=deps))

    def astream(
        self,
        input: In,
        *,
        id: str | None = None,
        session: str | None = None,
        scope: str | None = None,
        budget: Budget | None = None,
        deps: object = None,
    ) -> AsyncGenerator[Event, None]:
        """`arun`, as `tightrein.events`. Closing the stream early interrupts the run, which can be resumed."""
        return events(partial(self._advance, self._claim(input, id, session, scope, budget, deps)))

    def stream(
        self,
        input: In,
        *,
        id: str | None = None,
        session: str | None = None,
        scope: str | None = None,
        budget: Budget | None = None,
        deps: object = None,
    ) -> Generator[Event, None, None]:
        """`astream`, blocking."""
        _refuse_to_block()
        return blocking_events(partial(self._advance, self._claim(input, id, session, scope, budget, deps)))

    async def aresume(
        self, id: str, *, scope: str | None = None, budget: Budget | None = None, deps: object = None
    ) -> Run[Out]:
        """Continues a waiting, failed, crashed or stopped run. `budget` is the new total, not an addition."""
        return await self._advance(Claim(self.name, id, scope_key(scope), budget=budget, deps=deps))

    def resume(
        self, id: str, *, scope: str | None = None, budget: Budget | None = None, deps: object = None
    ) -> Run[Out]:
        """`aresume`, blocking."""
        refuse_if_stray(self.name)
        return block(self.aresume(id, scope=scope, budget=budget, deps=deps))

    async def aget(self, id: str, *, scope: str | None = None) -> Run[Out]:
        """Reads a run as it stands, without advancing it: to decide its pendings from another process, say."""
        claim = Claim(self.name, id, scope_key(scope))
        return self._driver.typed(await load_run(open_store(self.journal), claim.scope, claim.id))

    def get(self, id: str, *, scope: str | None = None) -> Run[Out]:
        """`aget`, blocking."""
        return block(self.aget(id, scope=scope))

    async def acancel(self, id: str, *, scope: str | None = None) -> Run[Out]:
        """Cancels a run for good, from any process. No new effect starts; a running write finishes and is recorded."""
        # Checked first: a value that SQLite refuses would fail the commit that other runs share.
        store, key = open_store(self.journal), Claim(self.name, id, scope_key(scope)).scope
        if store.database.exists():
            await store.commits.submit(lambda db: store.cancel(db, key, id), synced=True)
        return await self.aget(id, scope=scope)

    def cancel(self, id: str, *, scope: str | None = None) -> Run[Out]:
        """`acancel`, blocking."""
        return block(self.acancel(id, scope=scope))

    def _claim(
        self, input: object, id: str | None, session: str | None, scope: str | None, budget: Budget | None, deps: object
    ) -> Claim:
        text, images = self._content(input)
        id = new_id() if id is None else id
        return Claim(self.name, id, scope_key(scope), text, session, budget, deps, images=images)

    def _content(self, input: object) -> Content:
        if isinstance(input, list | tuple) and input and all(isinstance(part, str) for part in input):
            return content("\n\n".join(input))  # such as a question and a document
        return content("" if input is None else input)

    async def _advance(self, claim: Claim, emit: Emit | None = None) -> Run[Out]:
        if (frame := current.get()) is None:
            refuse_if_stray(self.name)
            return await self._driver.advance(open_store(self.journal), claim, emit)
        if claim.input is None:
            raise ConfigError(f"Run {claim.id!r} cannot be resumed from inside {frame.owner}.")
        run = self._driver.typed(await run_child(frame, claim, self._driver.advance))
        if emit:
            Feed(emit, frozenset()).ended(run)
        return run

    def as_tool(self) -> Tool[..., Any]:
        """This as a tool that runs it as a child. Listing it in `tools=` does the same."""

        async def delegate(input: Any) -> str:
            if (frame := current.get()) is None:
                raise ConfigError(f"The tool {self.name!r} works only inside a run.")
            try:
                claim = self._claim(input, None, None, None, None, None)
                run = await run_child(frame, claim, self._driver.advance, as_tool=True, once=self._driver.is_workflow)
            except ConfigError as error:
                raise ToolError(str(error)) from None
            if run.status != "done":
                raise Unusable(f"{self.name} did not finish: it is {run.status} ({run.reason}). It has: {run.text}")
            return run.text

        delegate.__annotations__["input"] = self._input_type
        vars(delegate)["runnable"] = self  # for a check that must know whether it can write
        about = self.description or f"Give a task to {self.name}, with all that it needs to know."
        # To the gate it is a read: it can be entered again, and the child's own calls pass the gate one by one.
        return tool(delegate, effect="read", name=self.name, description=about)


def _refuse_to_block() -> None:
    refuse_if_stray("A run")
    if frame := current.get():
        refuse_to_block(frame)


def new_id() -> str:
    return secrets.token_hex(8)


def scope_key(scope: str | None) -> str:
    if scope is not None and not scope:
        # An empty tenant id is a bug upstream, and would put the run among the unscoped ones.
        raise ConfigError(f"scope={scope!r} is empty. Give a user or tenant id as a string, or leave scope out.")
    return scope or ""
