"""The public names, for type checkers. `__init__.py` loads each on first use."""

from . import events as events
from .agent.agent import Agent as Agent
from .agent.context import Context as Context
from .agent.setup import DEFAULT_INSTRUCTIONS as DEFAULT_INSTRUCTIONS
from .errors import (
    AlreadyDecided as AlreadyDecided,
    BadKey as BadKey,
    Block as Block,
    ConfigError as ConfigError,
    ContentFiltered as ContentFiltered,
    ContextOverflow as ContextOverflow,
    Diverged as Diverged,
    HandOff as HandOff,
    JournalError as JournalError,
    NoOutput as NoOutput,
    OutOfCredit as OutOfCredit,
    ProviderError as ProviderError,
    RunConflict as RunConflict,
    RunFailed as RunFailed,
    RunNotFound as RunNotFound,
    SessionBusy as SessionBusy,
    StepFailed as StepFailed,
    StepRefused as StepRefused,
    TightreinError as TightreinError,
    ToolError as ToolError,
)
from .flows.copies import NearCopies as NearCopies
from .flows.corroboration import corroborate as corroborate
from .flows.evidence import Claim as Claim, evidence as evidence, supported as supported
from .flows.figures import figures as figures
from .flows.graph import Graph as Graph
from .flows.graph_edges import END as END, Branch as Branch
from .flows.nocode import load_yaml as load_yaml
from .flows.parallel import each as each
from .flows.planner import planner as planner
from .flows.register import Register as Register
from .flows.retry import retrying as retrying
from .flows.schedule import Schedule as Schedule
from .flows.self_check import self_check as self_check
from .flows.starts import start as start
from .flows.steps import step as step
from .flows.teams import hand_to as hand_to, team as team
from .flows.verdicts import Verdict as Verdict
from .flows.voting import confident as confident, vote as vote
from .flows.waits import ask as ask, sleep as sleep
from .flows.workflow import Workflow as Workflow, this_call as this_call, workflow as workflow
from .gate.budget import Budget as Budget
from .gate.call import Call as Call
from .gate.caps import Cap as Cap
from .gate.pending import Pending as Pending
from .gate.rates import Rate as Rate
from .gate.run import Run as Run, Saving as Saving, Step as Step, ToolStep as ToolStep
from .images import image as image
from .insight.telemetry import Telemetry as Telemetry
from .knowledge.document import document as document
from .knowledge.embeddings import Embeddings as Embeddings
from .knowledge.knowledge import Hit as Hit, Knowledge as Knowledge
from .knowledge.memory import Memory as Memory
from .messages import Image as Image
from .models.model import Model as Model
from .models.routing import (
    Cascade as Cascade,
    Fallback as Fallback,
    FreshStart as FreshStart,
    StepDown as StepDown,
    Tiers as Tiers,
)
from .models.rules import Rules as Rules
from .money import Money as Money, Price as Price, Usage as Usage
from .tools.channel import Channel as Channel
from .tools.declare import Tool as Tool, tool as tool
from .tools.mcp import McpServer as McpServer
from .tools.ready import hand_off as hand_off
from .tools.sandbox import Sandbox as Sandbox
