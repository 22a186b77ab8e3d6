import importlib
import importlib.util
import os

import pytest

POLICY = """# Shop

## Refunds

A refund reaches your card within five working days.

## Shipping

Parcels leave the warehouse in Leeds every morning.

## Warranty

Kettles are guaranteed for two years.
"""


@pytest.fixture
def docs(folder):
    """A folder with one small Markdown file."""
    (folder / "docs").mkdir()
    (folder / "docs/policy.md").write_text(POLICY)
    return folder / "docs"


@pytest.fixture
def needs():
    """Imports a module of an extra. Without it the test is skipped, or fails in CI."""

    def module(name):
        if not importlib.util.find_spec(name) and not os.environ.get("CI"):
            pytest.skip(f"needs {name}")
        return importlib.import_module(name)

    return module
