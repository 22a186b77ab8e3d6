"""The keys of inspection.yaml."""

from pathlib import Path

from pydantic import Field

from tightrein.kit import AModel, AppConfig, Read, Written
from tightrein.kit.tables import Table


class Config(AppConfig):
    history: Table
    standards: Table | None = None
    photos: Read | None = None
    reports: Written = Path("reports")
    request: str = "Top defects of last month"
    vision_model: AModel | None = None
    voters: list[AModel] = Field(default=[])
    spellings: dict[str, list[str]] = Field(default={})
