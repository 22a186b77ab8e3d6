"""Every error that tightrein raises.

TightreinError
├── ConfigError         a declaration or an argument is wrong; nothing was started
├── JournalError        the journal cannot be read or written
├── RunNotFound
├── RunConflict         the id belongs to a run with another input, agent or session
├── SessionBusy         an earlier turn of the session is unfinished
├── AlreadyDecided
├── NoOutput            `.output` of a run that is not done
├── ToolError           raised by a tool, read by the model
├── StepFailed          raised by `step`, for a call that raised
│   └── StepRefused     nothing happened; it is also a ToolError
├── Block, HandOff      raised by a guard or a workflow, to end the run
└── RunFailed           carries `.run`, which can be resumed
    ├── Diverged
    └── ProviderError
        ├── BadKey
        ├── OutOfCredit
        ├── ContentFiltered
        └── ContextOverflow
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .gate.run import Run
    from .money import Usage


class TightreinError(Exception):
    """The root of the tree."""


class ConfigError(TightreinError, ValueError):
    """A declaration or an argument is wrong."""


class JournalError(TightreinError):
    """The journal cannot be read or written. No effect starts without it."""


class RunNotFound(TightreinError, LookupError):
    """The journal holds no run with that id in that scope."""


class RunConflict(TightreinError):
    """The id belongs to a run with another input, agent or session, or to one that was pruned."""


class SessionBusy(TightreinError):
    """An earlier turn of the session, `.run`, must be resumed or cancelled first."""

    run: Run[Any]


class AlreadyDecided(TightreinError):
    """Someone decided this pending first, or its run was cancelled."""


class NoOutput(TightreinError):
    """The run is not done, so it has no answer. Its `.text` holds what there is."""

    run: Run[Any] | None = None


class ToolError(TightreinError):
    """Raise it in a tool to tell the model why the call did nothing."""


class StepFailed(TightreinError):
    """A step's function raised. It is the same on a resume, which the function's own exception could not be."""

    step = ""
    rejected = False  # by a person


class StepRefused(StepFailed, ToolError):
    """A step did nothing: it raised `ToolError`, its arguments were invalid, or a person rejected it."""


class Block(TightreinError):
    """Raise it in a guard or a workflow to stop the run. Its message becomes the run's text."""

    reason = "guard"


class HandOff(TightreinError):
    """Raise it in a guard or a workflow to pass the run to a person. Its message becomes the run's reason and text."""


class RunFailed(TightreinError):
    """A provider or configuration failure ended the run. `.run` keeps the paid work and can be resumed."""

    reason = "config"
    run: Run[Any]


class Diverged(RunFailed):
    """The code no longer matches a call that the journal recorded."""

    reason = "diverged"


class ProviderError(RunFailed):
    """A model call failed. `.status` is the HTTP status, where there was one."""

    reason = "provider"

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        transient: bool = False,
        retry_after: float | None = None,
        billed: bool = False,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.transient = transient
        self.retry_after = retry_after
        self.billed = billed
        self.usage = usage


class BadKey(ProviderError):
    """The API key is missing or was refused."""

    reason = "key"


class OutOfCredit(ProviderError):
    """The account has no credit left, or has reached a spending limit at the provider."""

    reason = "credit"


class ContentFiltered(ProviderError):
    """The provider's content filter refused the request or the reply."""

    reason = "filter"


class ContextOverflow(ProviderError):
    """The request does not fit the model's window."""

    reason = "overflow"
