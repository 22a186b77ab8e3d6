"""The file tools. This program runs inside the sandbox, so a path cannot lead out of it, whatever it links to."""

import codecs
import json
import os
import stat
import sys
from collections.abc import Callable

REFUSED = 64  # the exit code that means nothing was changed


class Refused(Exception):
    pass


def read(path: str, offset: int, size: int) -> str:
    if not stat.S_ISREG(os.stat(path).st_mode):  # a pipe would block
        raise Refused("It is not a regular file.")
    with open(path, "rb") as file:
        file.seek(offset)
        data, total = file.read(size), os.fstat(file.fileno()).st_size
    if b"\0" in data:
        raise Refused(f"It is a binary file of {total} bytes.")
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = decoder.decode(data, final=offset + len(data) >= total)
    end = offset + len(data) - len(decoder.getstate()[0])  # a character cut in two starts the next part
    return text if end >= total else f"{text}\n[{total - end} more bytes: read on with offset={end}]"


def write(path: str, text: str) -> str:
    exists = os.path.exists(path)
    if exists and not os.path.isfile(path):
        raise Refused("It is not a regular file.")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    # Swapped in whole, so that a failure leaves the old file.
    draft = os.path.join(os.path.dirname(path), f".draft-{os.urandom(8).hex()}")
    try:
        with open(draft, "xb") as file:
            size = file.write(text.encode(errors="replace"))
        if exists:
            os.chmod(draft, os.stat(path).st_mode & 0o777)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)
    return f"Wrote {size} bytes."


def entries(path: str) -> str:
    def line(entry: "os.DirEntry[str]") -> str:
        if entry.is_symlink():
            return f"{entry.name} -> {os.readlink(entry.path)}"
        return f"{entry.name}/" if entry.is_dir() else f"{entry.name} ({entry.stat().st_size} bytes)"

    with os.scandir(path) as found:
        return "\n".join(sorted(map(line, found)))


_ACTIONS: dict[str, Callable[..., str]] = {"read": read, "write": write, "entries": entries}


def main() -> int:
    request = json.load(sys.stdin)
    action, folder, code = request.pop("action"), os.getcwd(), 0
    try:
        path = os.path.realpath(request.pop("path"))
        if os.path.commonpath([folder, path]) != folder:
            raise Refused(f"It is outside {folder}. Give a path within that folder.")
        said = _ACTIONS[action](path, **request)
    except (Refused, OSError, ValueError, OverflowError) as error:
        said, code = getattr(error, "strerror", None) or str(error), REFUSED
    sys.stdout.buffer.write(said.encode(errors="replace"))
    return code


if __name__ == "__main__":
    sys.exit(main())
