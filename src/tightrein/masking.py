"""Keeps credentials out of error text, which reaches models, logs and the journal."""

import os
import re
from collections.abc import Iterable

_NAME = r"key|token|secret|passw(?:or)?d|pwd|credentials?|signature|authorization|cookie|密码|密钥"
_SHAPES = (
    r"(://[^/\s:@]{0,256}:)[^/\s]{1,512}(?=@)",
    r"(?i)(\b(?:bearer|basic) +)(?=[a-z]{0,64}(?-i:[^a-z\s]))[\w.~+/=-]{8,}",
    rf"(?i)((?:{_NAME})[\"']? *[=:：] *)(?:\"[^\"]*\"|'[^']*'|[^\s&,;\"')}}]+)",
    r"()\b(?:[sr]k[-_]|gh[pousr]_|github_pat_|xox[a-z]-|hf_|AKIA|LTAI|AIza|eyJ)[\w.-]{8,}",
)


def mask(text: str, secrets: Iterable[str] = ()) -> str:
    """Replaces the given secrets, those in the environment, and whatever has a credential's shape."""
    named = (value for name, value in os.environ.items() if re.search(rf"(?i)({_NAME})$", name) and name[-3:] != "PWD")
    for secret in sorted({*secrets, *(value for value in named if len(value) >= 8)}, key=len, reverse=True):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    for shape in _SHAPES:
        text = re.sub(shape, r"\1***", text)
    return text


def describe(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """An exception's type and its masked message, at a length fit for a prompt."""
    message = mask(str(error)[:20_000], secrets)[:2_000].encode(errors="replace").decode()
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
