"""Keeps credentials out of error text, which reaches models, logs and the journal."""

import functools
import os
import re
from collections.abc import Iterable

_SURE = (
    r"(?:api|access|secret|private|auth|session|refresh|subscription)[-_ ]?(?:key|token)"
    r"|secret|passw(?:or)?d|passphrase|pwd|credentials?|密码|密钥"
)
# These also name a dict's key or a parser's token, so their value must look like a credential.
_UNSURE = r"key|token|signature"
_IS = r"[\"']? *+[=:：] *+"
_VALUE = r"(?:\"[^\"]*\"?|'[^']*'?|[^\s&,;\"')}]+)"
_SHAPES = (
    r"(://[^/\s:@]{0,256}:)[^/\s]{1,512}(?=@)",
    r"(?s)(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)[^-]*",
    rf"(?i)((?:authorization|cookie){_IS})(?:\"[^\"]*\"|'[^']*'|[^\n]+)",
    r"(?i)(\b(?:bearer|basic) +)(?=[a-z]{0,64}(?-i:[^a-z\s]))[\w.~+/=-]{8,}",
    rf"(?i)((?:{_SURE}){_IS}|[?&][\w-]{{0,32}}(?:{_UNSURE}|sig)=){_VALUE}",
    rf"(?i)((?:{_UNSURE}){_IS})(?=[\"']?(?:(?=[\w.~+/=-]{{0,64}}\d)[\w.~+/=-]{{12}}|[a-z+/=]{{20}})){_VALUE}",
    r"()\b(?:[sr]k[-_]|gh[pousr]_|github_pat_|xox[a-z]-|hf_|AKIA|LTAI|AIza|eyJ)(?=[\w.-]{0,64}[A-Z\d])[\w.-]{8,}",
)
_VARIABLE = rf"(?i)(?:{_SURE}|{_UNSURE}|authorization|cookie|_pass)$"


def names_a_credential(name: object) -> bool:
    return isinstance(name, str) and _is_credential(name)


@functools.lru_cache(1024)
def _is_credential(name: str) -> bool:
    return bool(re.search(rf"(?i)(?:{_SURE}|token|authorization|cookie)$", name[-40:]))


def in_environment() -> list[str]:
    named = (name for name in os.environ if re.search(_VARIABLE, name) and name not in ("PWD", "OLDPWD"))
    return [value for name in named if len(value := os.environ.get(name, "")) >= 8]


def credentials(text: str) -> list[str]:
    """The parts of a text that have a credential's shape."""
    return [match[0][len(match[1]) :].strip("\"' \n") for shape in _SHAPES for match in re.finditer(shape, text)]


def mask(text: str, secrets: Iterable[str] = ()) -> str:
    """Replaces the given secrets, those in the environment, and whatever has a credential's shape."""
    for secret in sorted({*secrets, *in_environment()}, key=len, reverse=True):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    for shape in _SHAPES:
        text = re.sub(shape, r"\1***", text)
    return text


def describe(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """An exception's type and its masked message, at a length fit for a prompt."""
    try:
        said = str(error)
    except Exception:  # a broken __str__ must not hide the failure that it was to describe
        said = ""
    message = mask(said[:20_000], secrets)[:2_000].encode(errors="replace").decode()
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
