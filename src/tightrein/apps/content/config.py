"""The keys of the config file, and of the selector file that describes a site."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, model_validator

from tightrein.kit import AppConfig, Read, Section, Written

Kind = Literal["image", "video"]
Word = Annotated[str, Field(pattern=r"\S")]
Address = Annotated[str, Field(pattern=r"^https?://[^/\s]+/")]  # the slash ends the host, so a prefix names one site


class Source(Section):
    """A feed, or with `titles` a hot-search list."""

    url: SecretStr | None = None
    file: Read | None = None
    titles: Word | None = None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.url is None) == (self.file is None):
            raise ValueError("A source has either a url or a file.")
        return self


class Limits(Section):
    """Xiaohongshu's, by default."""

    title: int = Field(default=20, ge=4, le=100)
    body: int = Field(default=1_000, ge=50, le=20_000)  # with its tags
    tags: int = Field(default=10, ge=0, le=30)
    reply: int = Field(default=280, ge=10, le=2_000)
    banned: list[Word] = Field(default=[])


class ImageApi(Section):
    url: Address
    key: SecretStr
    model: str
    size: str = "1024x1536"
    style: str = "A bright, natural photograph with a calm, empty upper half."
    per_post: int = Field(default=1, ge=1, le=4)
    per_day: int = Field(default=10, ge=1, le=500)


class Covers(Section):
    pictures: Read | None = None
    api: ImageApi | None = None
    font: Read | None = None
    font_index: int = Field(default=0, ge=0)
    width: int = Field(default=1080, ge=300, le=3_000)
    height: int = Field(default=1440, ge=300, le=3_000)


class Site(Section):
    selectors: Read = Path(__file__).with_name("xiaohongshu.yaml")
    profile: Written
    browser: str | None = None
    headless: bool = False
    wait_seconds: float = Field(default=30, gt=0, le=60)


class Rule(Section):
    """With no `reply`, a comment that has one of the keywords goes to a person."""

    keywords: list[Word] = Field(min_length=1)
    notes: Kind | Literal["all"] = "all"
    reply: Word | None = None


class Watch(Section):
    hours: float = Field(default=24, ge=0, le=168)
    every_minutes: float = Field(default=30, ge=5)
    most_comments: int = Field(default=20, ge=1, le=200)
    rules: list[Rule] = Field(default=[])


class Config(AppConfig):
    samples: Read
    sources: list[Source] = Field(default=[], max_length=50)
    keywords: list[Word] = Field(default=[])
    exclude: list[Word] = Field(default=[])
    posts: int = Field(default=1, ge=1, le=5)
    drafts: Written = Path("drafts")
    limits: Limits = Limits()
    covers: Covers = Covers()
    site: Site | None = None
    watch: Watch = Watch()


class Selectors(Section):
    """xiaohongshu.yaml says what each is."""

    login_page: Address
    logged_out: Word
    captcha: Word
    publish_page: Address
    first_click: list[Word] = Field(default=[])
    upload: Word
    uploaded: Word
    title: Word
    body: Word
    publish: Word
    published: Word
    link: Word | None = None
    note_pages: Address
    note: Word
    own_note: Word
    video: Word
    likes: Word
    comment: Word
    comment_id: Word
    author: Word
    text: Word
    own: Word
    reply: Word
    replying_to: Word
    reply_box: Word
    reply_send: Word
    reply_shown: Word

    def is_note(self, address: str) -> bool:
        return bool(re.fullmatch(rf"{re.escape(self.note_pages)}\S+", address)) and ".." not in address
