"""`show --step`: one model call as it was sent, and its reply."""

from collections.abc import Iterator
from typing import Any

import msgspec

from ..errors import ConfigError
from ..gate.run import Run
from ..insight.requests import request
from . import render

_INEXACT = {
    False: "This is NOT exactly what was sent: it does not match the recorded digest. An earlier turn or an image may "
    "be gone from the journal, or another release wrote it.",
    None: "This request has no recorded digest to check against: it is in flight, was not sent, or its process died.",
}


def show_step(run: Run[Any], step: str, *, full: bool, json: bool) -> None:
    run, step = _locate(run, step)
    sent, taken = request(run, step), run.step(step)
    body, exact, reply = sent.body, sent.exact, sent.attempt.result and sent.attempt.result.reply
    if json:
        facts = {"id": run.id, "step": step, "model": taken.model, "exact": exact, "request": msgspec.Raw(body)}
        render.answer(msgspec.json.encode(facts | {"reply": reply, "errors": taken.errors}).decode())
    else:
        render.out.print(render.step_line(taken))
        shown = {"request": msgspec.json.decode(body)} | ({"errors": list(taken.errors)} if taken.errors else {})
        shown["reply"] = msgspec.json.decode(msgspec.json.encode(reply))
        print(render.safe("\n".join(_lines(shown, full))))
    if not exact:
        render.say(_INEXACT[exact], "yellow")


def _locate(run: Run[Any], step: str) -> tuple[Run[Any], str]:
    """In "helper/2" a child goes by its key, by the step that it ran in, or by its name."""
    if not run.children or step in run._record.requests:
        return run, step
    keyed = [(child._record.started.step, child) for child in run.children]
    for names in (
        keyed,
        [(key.rpartition("/")[0], child) for key, child in keyed],
        [(child.agent, child) for child in run.children],
    ):
        found = [(child, step[len(name) + 1 :]) for name, child in names if step.startswith(f"{name}/")]
        if len(found) == 1:
            return _locate(*found[0])
    choices = ", ".join([*run._record.requests, *(f"{key}/STEP" for key, _ in keyed)])
    raise ConfigError(f"{step!r} does not name one model call of run {run.id!r}. Use one of: {choices}.")


def _lines(value: dict[str, Any] | list[Any], full: bool) -> Iterator[str]:
    """An outline. Each line of a text stands behind a bar, so that none can pass for a field or another message."""
    pairs = [(f"{key}:", each) for key, each in value.items()] if isinstance(value, dict) else [("-", v) for v in value]
    for label, each in pairs:
        if isinstance(each, str) and len(each) > 200 and not full and _is_image(value, label, each):
            yield f"{label} {each[:40]}… ({len(each):,} characters)"
        elif isinstance(each, str) and "\n" in each:
            yield from (label, *(f"  | {line}" for line in each.split("\n")))
        elif isinstance(each, dict | list) and each and label not in ("parameters:", "input_schema:", "schema:"):
            inner = [f"  {line}" for line in _lines(each, full)]
            yield from [f"-{inner[0][1:]}", *inner[1:]] if label == "-" else [label, *inner]
        else:
            yield f"{label} {each if isinstance(each, str) else msgspec.json.encode(each).decode()}"


def _is_image(parent: object, label: str, text: str) -> bool:
    if label in ("url:", "image_url:"):
        return text.startswith("data:")
    return label == "data:" and isinstance(parent, dict) and parent.get("type") == "base64"
