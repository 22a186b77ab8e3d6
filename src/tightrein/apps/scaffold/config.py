"""The keys of scaffold.yaml."""

from pathlib import Path

from pydantic import Field

from tightrein.kit import AppConfig, Read, Written


class Config(AppConfig):
    project: Read
    requirement: str = ""
    name: str | None = Field(None, pattern=r"^[a-z][a-z0-9_]*(\.[a-z][a-z0-9_]*)*$")
    python: Read | None = None
    env: dict[str, str] = Field(default_factory=dict)
    exclude: list[str] = Field(default_factory=list)
    tests: list[str] = Field(default_factory=list)
    mends: int = Field(4, ge=0, le=20)
    seconds: int = Field(120, gt=0)
    out: Written = Path("scaffold-out")
    copy_to: Written | None = None
