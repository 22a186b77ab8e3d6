"""The keys of research.yaml."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, HttpUrl, SecretStr, field_validator, model_validator

from tightrein.kit import AppConfig, Read, Section, Written


class Search(Section):
    engine: Literal["searxng", "tavily", "bocha"]
    url: HttpUrl | None = None
    key: SecretStr | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.engine == "searxng" and not self.url:
            raise ValueError("searxng needs url:, the address of your instance.")
        if self.engine != "searxng" and not self.key:
            raise ValueError(f"{self.engine} needs key: ${{{self.engine.upper()}_API_KEY}}.")
        return self


class Config(AppConfig):
    topic: str = ""
    search: Search | None = None
    folder: Read | None = None
    allow: list[str] = Field(default_factory=list)
    results: Annotated[int, Field(ge=1, le=20)] = 5
    facts: Annotated[int, Field(ge=1, le=20)] = 8
    steps: Annotated[int, Field(ge=1, le=50)] = 8
    out: Written = Path("reports")

    @field_validator("allow")
    @classmethod
    def _hosts(cls, given: list[str]) -> list[str]:
        for each in given:
            if "/" in each or not each.rpartition(":")[2].isdigit():
                raise ValueError(f"{each!r} must be host:port, such as wiki.example.com:443.")
        return given

    @model_validator(mode="after")
    def _has_sources(self) -> Self:
        if not (self.search or self.folder):
            raise ValueError("There is nothing to search. Give search:, folder:, or both.")
        if self.folder and not self.folder.is_dir():
            raise ValueError(f"folder: there is no folder {self.folder}.")
        if self.folder and self.out.resolve().is_relative_to(self.folder.resolve()):
            raise ValueError("out: lies in folder:, where a report would count as a source. Put it elsewhere.")
        return self
