import re
import subprocess
import sys
from pathlib import Path

import tightrein
from tightrein import errors, testing

VALUES = """Agent Budget Call Cap DEFAULT_INSTRUCTIONS Image McpServer Model Money Pending Price Run Sandbox Saving Step
    Tool ToolStep Usage events hand_off image tool
    Context Cascade Fallback FreshStart Rules StepDown Tiers Memory Knowledge Hit Embeddings document
    Claim NearCopies Verdict confident corroborate evidence figures self_check start supported vote
    Graph Branch END load_yaml Rate Telemetry Schedule Channel Register
    each retrying planner team hand_to
    Workflow workflow step ask sleep this_call"""
ERRORS = """AlreadyDecided BadKey ConfigError ContentFiltered ContextOverflow Diverged JournalError NoOutput OutOfCredit
    ProviderError RunConflict RunFailed RunNotFound SessionBusy TightreinError ToolError Block HandOff
    StepFailed StepRefused"""


def test_the_public_names_are_these():
    assert set(tightrein.__all__) == {*VALUES.split(), *ERRORS.split()}
    assert all(hasattr(tightrein, name) for name in tightrein.__all__) and not hasattr(tightrein, "Agnet")
    stub = Path(tightrein.__file__).with_suffix(".pyi").read_text()
    assert set(re.findall(r" as (\w+)", stub)) == set(tightrein.__all__)
    assert testing.__all__ == [
        "ScriptedModel",
        "call",
        "check",
        "each_case",
        "injection_cases",
        "no_requests",
        "replay",
    ]


def test_every_error_is_public_and_under_one_root():
    kinds = {name: kind for name, kind in vars(errors).items() if getattr(kind, "__module__", "") == errors.__name__}
    assert set(kinds) == set(ERRORS.split())
    assert all(issubclass(kind, tightrein.TightreinError) for kind in kinds.values())


def test_importing_the_package_loads_nothing_heavy_and_writes_nothing(folder):
    loaded = subprocess.check_output(
        [sys.executable, "-c", "import sys; from tightrein import *; print(*sys.modules)"], text=True
    )
    heavy = {"pydantic", "aiohttp", "genai_prices", "jsonschema", "typer", "rich", "mistralrs", "mcp", "PIL", "yaml"}
    assert heavy & set(loaded.split()) == set() and list(folder.iterdir()) == []
