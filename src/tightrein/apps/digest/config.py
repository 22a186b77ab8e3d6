"""The keys of digest.yaml."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, Field, PlainValidator, SecretStr, TypeAdapter, ValidationInfo, WithJsonSchema

from tightrein import Channel
from tightrein.kit import AppConfig, Read, Written

FOLDER = "folder"  # the folder's name among the channels


def _source(given: Any, info: ValidationInfo) -> SecretStr | Path:
    if re.match(r"https?://", text := str(given).strip(), re.IGNORECASE):
        return SecretStr(text)  # a private feed's address holds its token
    if "://" in text:
        raise ValueError("A feed is an http(s) address or a file's path.")
    return TypeAdapter[Path](Read).validate_python(text, context=info.context)


def _usable(url: SecretStr) -> SecretStr:
    Channel(url.get_secret_value())
    return url


_Source = Annotated[SecretStr | Path, PlainValidator(_source), WithJsonSchema({"type": "string"})]


class Config(AppConfig):
    name: str = Field("digest", pattern=r"^[\w-]{1,60}$")
    title: str = Field("", max_length=60)
    feeds: list[_Source] = Field([])
    opml: Read | None = None
    keywords: list[str] = Field([])
    exclude: list[str] = Field([])
    interests: str = Field("", max_length=1_000)
    summarise: bool = True
    folder: Written | None = None
    channels: dict[str, Annotated[SecretStr, AfterValidator(_usable)]] = Field({})
    max_items: int = Field(20, ge=1, le=200)
    max_judged: int = Field(200, ge=1, le=5_000)
    batch: int = Field(10, ge=1, le=50)
    days: int = Field(3, ge=1, le=36_500)
    wait_days: int = Field(14, ge=1, le=365)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Its name defaults to the file's, since two digests with one name would send each other's items."""
        config = super().read(path)
        return config if "name" in config.model_fields_set else config.model_copy(update={"name": Path(path).stem})

    @pydantic.model_validator(mode="after")
    def _whole(self) -> Self:
        if not (self.feeds or self.opml):
            raise ValueError("There is nothing to read. Give feeds: or opml:.")
        if not self.outlets:
            raise ValueError("There is nowhere to send the digest. Give folder: or channels:.")
        if FOLDER in self.channels or not all(re.fullmatch(r"[\w -]{1,40}", name) for name in self.channels):
            raise ValueError(f"A channel's name is up to 40 letters, digits, spaces or dashes, and not {FOLDER!r}.")
        if len(set(self.channels.values())) < len(self.channels):
            raise ValueError("Two channels have the same address, which would get every item twice.")
        return self

    @property
    def outlets(self) -> list[str]:
        return [FOLDER] * bool(self.folder) + [*self.channels]
