"""A runtime for LLM agents that cannot overspend, repeat no side effect, and pick up where they crashed."""

from importlib import import_module

# Each name is loaded on first use, so a program pays only for what it uses. `__init__.pyi` repeats them.
_MODULES = {
    "agent.agent": "Agent",
    "agent.context": "Context",
    "agent.setup": "DEFAULT_INSTRUCTIONS",
    "errors": (
        "AlreadyDecided BadKey Block ConfigError ContentFiltered ContextOverflow Diverged HandOff "
        "JournalError NoOutput OutOfCredit ProviderError RunConflict RunFailed RunNotFound SessionBusy "
        "StepFailed StepRefused TightreinError ToolError "
    ),
    "flows.copies": "NearCopies",
    "flows.corroboration": "corroborate",
    "flows.evidence": "Claim evidence supported",
    "flows.figures": "figures",
    "flows.graph": "Graph",
    "flows.graph_edges": "END Branch",
    "flows.nocode": "load_yaml",
    "flows.parallel": "each",
    "flows.planner": "planner",
    "flows.register": "Register",
    "flows.retry": "retrying",
    "flows.schedule": "Schedule",
    "flows.self_check": "self_check",
    "flows.starts": "start",
    "flows.steps": "step",
    "flows.teams": "hand_to team",
    "flows.verdicts": "Verdict",
    "flows.voting": "confident vote",
    "flows.waits": "ask sleep",
    "flows.workflow": "Workflow this_call workflow",
    "gate.budget": "Budget",
    "gate.call": "Call",
    "gate.caps": "Cap",
    "gate.pending": "Pending",
    "gate.rates": "Rate",
    "gate.run": "Run Saving Step ToolStep",
    "images": "image",
    "insight.telemetry": "Telemetry",
    "knowledge.document": "document",
    "knowledge.embeddings": "Embeddings",
    "knowledge.knowledge": "Hit Knowledge",
    "knowledge.memory": "Memory",
    "messages": "Image",
    "models.model": "Model",
    "models.routing": "Cascade Fallback FreshStart StepDown Tiers",
    "models.rules": "Rules",
    "money": "Money Price Usage",
    "tools.channel": "Channel",
    "tools.declare": "Tool tool",
    "tools.mcp": "McpServer",
    "tools.ready": "hand_off",
    "tools.sandbox": "Sandbox",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = ["events", *_HOMES]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f".{_HOMES.get(name, name)}", __name__)
    globals()[name] = value = module if name == "events" else getattr(module, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
