"""A model in this process, run by mistral.rs. Its weights come from Hugging Face or from a path."""

import asyncio
import functools
import hashlib
import importlib.util
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec

from ..errors import ContextOverflow, ProviderError
from ..gate.attempt import Attempt
from ..masking import describe
from .transport import Feed, Transport, refuse_if_switched_off

_QUANTISE_ABOVE = 1 << 30
_FILES = ["*.json", "*.jinja", "*.safetensors", "tokenizer.model"]

log = logging.getLogger("tightrein")


class LocalModel(Transport):
    window: int | None = None

    def __init__(self, source: str) -> None:
        self._source = source
        self._runner: Any = None
        self._lock = threading.Lock()  # requests take turns: side by side they would only share the same cores

    def prepare(self) -> Awaitable[None] | None:
        refuse_if_switched_off(f"local:{self._source}")
        return None if self._runner else self._off_loop(self._load)

    async def post(self, body: bytes, feed: Feed | None = None) -> bytes:
        request, unwanted, loop = msgspec.json.decode(body), threading.Event(), asyncio.get_running_loop()
        if not all(isinstance(message["content"], str) for message in request["messages"]):
            raise ProviderError(f'"local:{self._source}" cannot take images. Use a hosted or served model with vision.')
        failures: list[Exception] = []

        def deliver(chunk: bytes) -> None:
            try:
                if feed and not unwanted.is_set():
                    feed(chunk)
            except Exception as error:  # raised below: from a callback it would only be logged
                failures.append(error)
                unwanted.set()

        hand_over = (lambda chunk: loop.call_soon_threadsafe(deliver, chunk)) if feed else None
        try:
            whole: bytes = await self._off_loop(functools.partial(self._complete, request, unwanted, hand_over))
        finally:
            unwanted.set()
        if failures:
            raise failures[0]
        return b"" if feed else whole

    async def _off_loop(self, work: Any) -> Any:
        value, error = await Attempt(work, is_async=False).wait()
        if isinstance(error, ProviderError):
            raise error
        if error:
            kind = ContextOverflow if "sequence length is greater" in str(error) else ProviderError
            raise kind(f'The local model "{self._source}" failed: {describe(error)}')
        return value

    def _load(self) -> None:
        if not importlib.util.find_spec("mistralrs"):
            raise ProviderError(
                'A local model needs the extra "local": pip install ".[local]" in the checkout. '
                "For a hosted model, set DEEPSEEK_API_KEY or TIGHTREIN_MODEL instead."
            )
        os.environ.setdefault("RUST_LOG", "off")
        with self._lock:
            if not self._runner:
                runner = _open(_fetch(self._source))
                self.window, self._runner = runner.max_sequence_length(), runner

    def _complete(
        self, request: dict[str, Any], unwanted: threading.Event, hand_over: Callable[[bytes], object] | None
    ) -> bytes:
        import mistralrs

        schema = request.get("response_format", {}).get("json_schema", {}).get("schema")
        # Left free, a small model can pad its JSON with white space until the cap.
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        asked = mistralrs.ChatCompletionRequest(
            messages=[{"role": each["role"], "content": each["content"]} for each in request["messages"]],
            model="default",
            max_tokens=request["max_tokens"],
            temperature=request.get("temperature", 0.0),
            grammar=schema and msgspec.json.encode(schema | {"x-guidance": spacing}).decode(),
            grammar_type=schema and "json_schema",
            stream=True,
        )
        text, reply = "", dict[str, Any]()
        with self._lock:
            for chunk in () if unwanted.is_set() else self._runner.send_chat_completion_request(asked):
                if unwanted.is_set():
                    break
                choice = chunk.choices[0]
                piece = choice.delta.content or ""
                text += piece
                said = {"delta": {"content": piece}} if hand_over else {"message": {"content": text}}
                reply["choices"] = [{**said, "finish_reason": choice.finish_reason}]
                if usage := chunk.usage:
                    reply["usage"] = {
                        "prompt_tokens": usage.prompt_tokens,
                        "completion_tokens": usage.completion_tokens,
                    }
                if hand_over:
                    hand_over(msgspec.json.encode(reply))
        return msgspec.json.encode(reply)


@functools.cache
def local_model(source: str) -> LocalModel:
    """One copy of each model serves the whole process."""
    return LocalModel(source)


def _fetch(source: str) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path.resolve()
    if source.startswith((".", "~", os.sep)) or path.suffix == ".gguf":
        raise ProviderError(f"There is no model at {path}.")
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(source, allow_patterns=_FILES, ignore_patterns=["*/*"]))


def _open(path: Path) -> Any:
    from huggingface_hub import cached_assets_path
    from mistralrs import Runner, Which

    which: Any = Which
    if path.is_file():
        return Runner(which.GGUF(quantized_model_id=str(path.parent), quantized_filename=path.name))
    weights = [(file.name, file.stat().st_size, file.stat().st_mtime) for file in sorted(path.glob("*.safetensors"))]
    if not weights:
        raise ProviderError(f"{path} holds no .safetensors weights. For a GGUF model, give the file's own path.")
    if sum(size for _, size, _ in weights) <= _QUANTISE_ABOVE:
        return Runner(which.Plain(model_id=str(path)))
    cache = cached_assets_path("tightrein", subfolder="q4k")
    kept = cache / hashlib.sha256(repr((path, weights)).encode()).hexdigest()[:16]
    if not kept.exists():
        log.info("Quantising the model to 4 bits. This is done once, and takes about a minute.")
        scratch = Path(tempfile.mkdtemp(dir=cache))
        try:
            Runner(which.Plain(model_id=str(path), write_uqff=str(scratch / "model.uqff")), in_situ_quant="Q4K")
            if not kept.exists():
                scratch.rename(kept)  # whole or not at all
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return Runner(which.Plain(model_id=str(kept), from_uqff=sorted(file.name for file in kept.glob("*.uqff"))))
