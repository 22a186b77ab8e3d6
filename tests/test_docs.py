"""Every Python block of the README and the manual runs. The blocks of a page share a namespace."""

import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest

from tightrein.testing import no_requests

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, monkeypatch):
    text, module = page.read_text(encoding="utf-8"), ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses and pydantic look classes up by module
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a block is not closed, or its fence is not on a line of its own"
    with no_requests():
        for block in blocks:
            # Padded, so that a traceback names the line of the page.
            source = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
            exec(compile(source, page, "exec"), vars(module))
    for name, example in list(vars(module).items()):
        if name.startswith("test_"):
            with no_requests():
                example()
