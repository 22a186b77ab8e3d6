"""A runtime for LLM agents that cannot overspend, repeat no side effect, and pick up where they crashed."""

from .agent.agent import Agent
from .agent.runner import DEFAULT_INSTRUCTIONS
from .errors import (
    AlreadyDecided,
    BadKey,
    ConfigError,
    ContentFiltered,
    ContextOverflow,
    Diverged,
    JournalError,
    NoOutput,
    OutOfCredit,
    ProviderError,
    RunConflict,
    RunFailed,
    RunNotFound,
    SessionBusy,
    TightreinError,
    ToolError,
)
from .gate.budget import Budget
from .gate.call import Call
from .gate.pending import Pending
from .gate.run import Run, Step, ToolStep
from .models.model import Model
from .money import Money, Price, Usage
from .tools.declare import Tool, tool
from .tools.ready import hand_off

__all__ = [
    "DEFAULT_INSTRUCTIONS",
    "Agent",
    "AlreadyDecided",
    "BadKey",
    "Budget",
    "Call",
    "ConfigError",
    "ContentFiltered",
    "ContextOverflow",
    "Diverged",
    "JournalError",
    "Model",
    "Money",
    "NoOutput",
    "OutOfCredit",
    "Pending",
    "Price",
    "ProviderError",
    "Run",
    "RunConflict",
    "RunFailed",
    "RunNotFound",
    "SessionBusy",
    "Step",
    "TightreinError",
    "Tool",
    "ToolError",
    "ToolStep",
    "Usage",
    "hand_off",
    "tool",
]
