"""The keys of inbox.yaml."""

import contextlib
import re
import ssl
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from tightrein import ConfigError
from tightrein.kit import AppConfig, Read, Section, Written
from tightrein.kit.tables import Table

ADDRESS = r"[A-Za-z0-9_+'&=#$*/^~{}-][A-Za-z0-9_.+'&=#$*/^~{}-]{0,63}@[A-Za-z0-9][A-Za-z0-9.-]{0,252}"
_EXTRA = 'extra "inbox": pip install ".[inbox]"'


@contextlib.contextmanager
def naming_the_extra() -> Iterator[None]:
    """One install then brings all that this app may miss."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(re.sub(r'extra "\w+": pip install "\S+"', _EXTRA, str(error))) from None


def _address(text: str) -> str:
    if not re.fullmatch(ADDRESS, text):
        raise ValueError("must be one bare address, such as help@example.com.")
    return text


Address = Annotated[str, AfterValidator(_address)]


class Server(Section):
    host: str
    port: int | None = Field(None, ge=1, le=65535)
    tls: Literal["implicit", "starttls", "none"] = "implicit"
    ca_file: Read | None = None
    user: str = ""  # by default the shop's address
    password: SecretStr | None = None

    @model_validator(mode="after")
    def _private(self) -> Self:
        if self.tls == "none" and self.host not in ("localhost", "127.0.0.1", "::1"):
            raise ValueError("tls: none would show the password and the mail to the network. It is only for localhost.")
        if self.password and not re.fullmatch(r"[ -~]+", self.password.get_secret_value()):
            raise ValueError("the password must be printable ASCII. Use the provider's app password.")
        return self

    def context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self.ca_file)

    def why(self, error: Exception) -> str:
        said = f"{self.host}: {error}"
        return said.replace(self.password.get_secret_value(), "***") if self.password else said


class Imap(Server):
    password: SecretStr
    mailbox: str = "INBOX"
    days: int = Field(3, ge=0, le=36_500)  # how far the very first run looks back


class Config(AppConfig):
    address: Address
    name: str = Field("", pattern=r"^[^\r\n]*$")
    own: list[Address] = Field([])  # the shop's other addresses
    notes: str = ""  # all that a reply may say besides the orders
    folder: Read | None = None
    imap: Imap | None = None
    outbox: Written | None = None
    smtp: Server | None = None
    orders: Table | None = None
    notify: SecretStr | None = None

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if bool(self.folder) == bool(self.imap):
            raise ValueError("Give one of folder: and imap:, for where the mail comes from.")
        if bool(self.outbox) == bool(self.smtp):
            raise ValueError("Give one of outbox: and smtp:, for where the replies go.")
        return self
