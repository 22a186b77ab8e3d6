"""A runtime for LLM agents that cannot overspend, repeat no side effect, and pick up where they crashed."""

from . import events
from .agent.agent import Agent
from .agent.context import Context
from .agent.setup import DEFAULT_INSTRUCTIONS
from .errors import (
    AlreadyDecided,
    BadKey,
    Block,
    ConfigError,
    ContentFiltered,
    ContextOverflow,
    Diverged,
    HandOff,
    JournalError,
    NoOutput,
    OutOfCredit,
    ProviderError,
    RunConflict,
    RunFailed,
    RunNotFound,
    SessionBusy,
    StepFailed,
    StepRefused,
    TightreinError,
    ToolError,
)
from .flows.copies import NearCopies
from .flows.corroboration import corroborate
from .flows.evidence import Claim, evidence, supported
from .flows.graph import Graph
from .flows.graph_edges import END, Branch
from .flows.nocode import load as load_yaml
from .flows.parallel import each
from .flows.planner import planner
from .flows.retry import retrying
from .flows.self_check import self_check
from .flows.steps import step
from .flows.teams import hand_to, team
from .flows.verdicts import Verdict
from .flows.voting import confident, vote
from .flows.waits import ask, sleep
from .flows.workflow import Workflow, this_call, workflow
from .gate.budget import Budget
from .gate.call import Call
from .gate.pending import Pending
from .gate.run import Run, Saving, Step, ToolStep
from .images import image
from .knowledge.document import document
from .knowledge.embeddings import Embeddings
from .knowledge.knowledge import Hit, Knowledge
from .knowledge.memory import Memory
from .messages import Image
from .models.model import Model
from .models.routing import Cascade, Fallback, FreshStart, StepDown, Tiers
from .models.rules import Rules
from .money import Money, Price, Usage
from .tools.declare import Tool, tool
from .tools.mcp import McpServer
from .tools.ready import hand_off
from .tools.sandbox import Sandbox

__all__ = [
    "DEFAULT_INSTRUCTIONS",
    "END",
    "Agent",
    "AlreadyDecided",
    "BadKey",
    "Block",
    "Branch",
    "Budget",
    "Call",
    "Cascade",
    "Claim",
    "ConfigError",
    "ContentFiltered",
    "Context",
    "ContextOverflow",
    "Diverged",
    "Embeddings",
    "Fallback",
    "FreshStart",
    "Graph",
    "HandOff",
    "Hit",
    "Image",
    "JournalError",
    "Knowledge",
    "McpServer",
    "Memory",
    "Model",
    "Money",
    "NearCopies",
    "NoOutput",
    "OutOfCredit",
    "Pending",
    "Price",
    "ProviderError",
    "Rules",
    "Run",
    "RunConflict",
    "RunFailed",
    "RunNotFound",
    "Sandbox",
    "Saving",
    "SessionBusy",
    "Step",
    "StepDown",
    "StepFailed",
    "StepRefused",
    "Tiers",
    "TightreinError",
    "Tool",
    "ToolError",
    "ToolStep",
    "Usage",
    "Verdict",
    "Workflow",
    "ask",
    "confident",
    "corroborate",
    "document",
    "each",
    "events",
    "evidence",
    "hand_off",
    "hand_to",
    "image",
    "load_yaml",
    "planner",
    "retrying",
    "self_check",
    "sleep",
    "step",
    "supported",
    "team",
    "this_call",
    "tool",
    "vote",
    "workflow",
]
