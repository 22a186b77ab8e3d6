"""A change as a diff, and applying exactly that diff, any number of times."""

import difflib
import hashlib
import io
import os
import re
import shutil
import tokenize
from pathlib import Path

from pydantic import BaseModel

from tightrein import ToolError


class Patch(BaseModel):
    diff: str = ""
    digests: dict[str, str] = {}  # each file's, before and after

    def add(self, path: str, old: bytes | None, new: str, context: int = 3) -> None:
        before, after = (text.removesuffix("\n").split("\n") if text else [] for text in (decoded(old), new))
        if old is None or before != after:
            lines = difflib.unified_diff(before, after, f"a/{path}", f"b/{path}", n=context, lineterm="")
            self.diff += f"diff --git a/{path} b/{path}\n" + (part := "".join(f"{line}\n" for line in lines))
            self.digests[path] = f"{digest(old)} {digest(_patched(old, part))}"

    def apply(self, root: Path) -> None:
        """Files that are already as they should be are passed over, so this also completes an interrupted call."""
        _, *parts = re.split(r"^diff --git a/(.+) b/\1\n", self.diff, flags=re.MULTILINE)
        todo, done, changed = {}, [], []
        for path, part in zip(parts[::2], parts[1::2], strict=True):
            before, after = self.digests[path].split()
            if (now := digest(old := read(root, path))) == after:
                done.append(path)
            elif now == before:
                todo[root / path] = _patched(old, part)
            else:
                changed.append(path)
        if changed:
            state = f"Only {', '.join(done)} are as the diff has them." if done else "Nothing was written."
            raise ToolError(f"{', '.join(changed)} changed after the diff was made. {state} Start a new run.")
        for file, data in todo.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            (draft := file.with_name(f".{file.name}.draft")).unlink(missing_ok=True)
            with draft.open("xb") as stream:
                if file.exists():
                    shutil.copymode(file, draft)
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(file)


def inside(root: Path, path: str) -> Path:
    if (root / path).resolve() != root.resolve() / path:
        raise ToolError(f"{path} is, or lies behind, a symbolic link, and scaffold follows none.")
    return root / path


def read(root: Path, path: str) -> bytes | None:
    return file.read_bytes() if (file := inside(root, path)).exists() else None


def digest(data: bytes | None) -> str:
    return "none" if data is None else hashlib.sha256(data).hexdigest()[:16]


def encoding(data: bytes | None) -> str:
    return tokenize.detect_encoding(io.BytesIO(data or b"").readline)[0]


def decoded(data: bytes | None) -> str:
    return io.TextIOWrapper(io.BytesIO(data or b""), encoding(data)).read()


def _patched(old: bytes | None, part: str) -> bytes:
    """Lines that stay keep their bytes. New ones get the file's encoding and its first line ending."""
    lines = io.TextIOWrapper(io.BytesIO(old or b""), encoding(old), newline="").readlines()
    ending = (lines and lines[0][len(lines[0].rstrip("\r\n")) :]) or "\n"
    new, at = list[str](), 0
    for line in part.split("\n")[2:-1]:
        if hunk := re.match(r"@@ -(\d+)(,0)?", line):
            start = int(hunk[1]) - (not hunk[2])
            new, at = new + lines[at:start], start
        elif line[0] == "+":
            new.append(line[1:] + ending)
        else:
            new += [lines[at]] if line[0] == " " else []
            at += 1
    new += lines[at:]
    ended = [line if line[-1] in "\r\n" else line + ending for line in new[:-1]]
    return "".join(ended + new[-1:]).encode(encoding(old))
