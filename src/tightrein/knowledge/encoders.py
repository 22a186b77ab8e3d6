"""Where vectors come from: a provider's /embeddings, or an ONNX model in this process."""

import asyncio
import importlib.util
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from ..errors import ConfigError, ProviderError
from ..gate.budget import Budget, Limits
from ..gate.retries import backoff
from ..masking import describe
from ..models.apis import APIS
from ..models.model import Model
from ..models.prices import price_list
from ..models.transport import refuse_if_switched_off
from ..money import Price, Usage

_FRAMING = 4  # tokens that a model may add to each text
_LONGEST_WAIT = 30


class OverBudget(ProviderError):
    """The next request might pass the ceiling, so it was not sent."""


class _Item(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class _Counted(msgspec.Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _Reply(msgspec.Struct):
    data: list[_Item]
    usage: _Counted | None = None


class Hosted:
    def __init__(self, model: Model, budget: Budget) -> None:
        from ..models.http import Endpoint

        _need("numpy")
        url, api = model.base_url or model.provider.base_url, APIS["chat"]._replace(marker=b'"embedding"')
        self._endpoint = Endpoint(model.name, url, "embeddings", model.api_key, model.provider, api)
        self._model, self._limits, self._lock = model, Limits(budget), threading.Lock()
        self.name = f"{model.id} at {url.partition('?')[0].rpartition('@')[2]}"  # it is stored, so with no secret
        self.batch = 10 if model.provider.name.startswith("qwen") else 32
        self.price, self.usage = model.price_of(0, time.time(), time.time()) or _listed(model), Usage()
        if self._limits.needs_price and not self.price:
            raise ConfigError(
                f'No price is known for "{model.name}", so a cost budget cannot hold. '
                "Pass Model(..., price=Price(input=..., output=0))."
            )

    def encode(self, texts: list[str]) -> Any:
        # A token is at least a byte, so this is the most that the request can be billed.
        worst = Usage(sum(len(text.encode()) + _FRAMING for text in texts), requests=1, estimated=1)
        release, tries = Usage(-worst.input_tokens, requests=-1, estimated=-1), 0
        body = msgspec.json.encode({"model": self._model.id, "input": texts})
        timeout = self._model.timeout or (10 if len(texts) == 1 else 120)  # a search is waiting for a single text
        while True:
            self._charge(worst)
            try:
                with ThreadPoolExecutor(1) as pool:  # the caller's thread may be running a loop
                    reply = pool.submit(lambda: asyncio.run(self._post(body, timeout))).result()
                break
            except ProviderError as error:
                if not error.billed:
                    self._charge(release)
                tries += 1
                if not error.transient or tries > self._model.retries or (error.retry_after or 0) > _LONGEST_WAIT:
                    raise
                time.sleep((error.retry_after or 0) + backoff(tries, 0.5))
        if (tokens := reply.usage and (reply.usage.prompt_tokens or reply.usage.total_tokens)) and tokens > 0:
            self._charge(release + Usage(tokens, requests=1))
        vectors = [item.embedding for item in sorted(reply.data, key=lambda item: item.index)]
        if len(vectors) != len(texts) or len(set(map(len, vectors))) != 1 or not vectors[0]:
            raise ProviderError(f'"{self._model.name}" did not send one vector for each text, all of one size.')
        return vectors

    async def _post(self, body: bytes, timeout: float) -> _Reply:
        try:
            async with asyncio.timeout(timeout):
                return msgspec.json.decode(await self._endpoint.post(body), type=_Reply)
        except TimeoutError:
            raise ProviderError(f'"{self._model.name}" did not answer in time.', transient=True, billed=True) from None
        except msgspec.DecodeError as error:
            raise ProviderError(f'"{self._model.name}" did not send embeddings: {error}', billed=True) from None

    def _charge(self, usage: Usage) -> None:
        with self._lock:
            after, cost, tokens = self.usage + usage, self._limits.cost, self._limits.tokens
            too_dear = cost is not None and self.price and self.price.of(after) > cost
            if usage.requests > 0 and (too_dear or (tokens is not None and after.input_tokens > tokens)):
                raise OverBudget(
                    f'"{self._model.name}" has reached its budget of {cost if too_dear else f"{tokens:,} tokens"}. '
                    "Raise it with Embeddings(..., budget=Budget(...))."
                )
            self.usage = after


class Local:
    batch, price, usage = 8, Price(0, 0), Usage()

    def __init__(self, source: str) -> None:
        _need("numpy", "onnxruntime", "tokenizers", "huggingface_hub")
        refuse_if_switched_off(f"local:{source}")
        import onnxruntime
        from tokenizers import Padding, Tokenizer, Truncation

        try:
            weights = _file(source, "onnx/model.onnx") or _file(source, "model.onnx")
            if not (weights and (words := _file(source, "tokenizer.json"))):
                raise FileNotFoundError("model.onnx and tokenizer.json were not found in a folder or on Hugging Face")
            onnxruntime.disable_telemetry_events()
            self._session = onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])
            tokenizer = Tokenizer.from_file(str(words))
            tokenizer.padding, tokenizer.truncation = Padding(), Truncation(512)
            self._tokenizer = tokenizer.compile()
            pooling = _file(source, "1_Pooling/config.json")
            self._first = pooling and msgspec.json.decode(pooling.read_bytes()).get("pooling_mode_cls_token")
        except Exception as error:  # both libraries raise a bare Exception
            raise ConfigError(f'The embedding model "{source}" cannot be loaded. {describe(error)}') from None
        self.name = f"{weights.resolve()} {weights.stat().st_size}"

    def encode(self, texts: list[str]) -> Any:
        import numpy

        encoded = self._tokenizer.encode_batch(texts)
        ids = numpy.array([each.ids for each in encoded], numpy.int64)
        mask = numpy.array([each.attention_mask for each in encoded], numpy.int64)
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": numpy.zeros_like(ids)}
        states = self._session.run(None, {each.name: given[each.name] for each in self._session.get_inputs()})[0]
        if states.ndim == 2:
            return states
        return states[:, 0] if self._first else (states * mask[..., None]).sum(1)


def _file(source: str, name: str) -> Path | None:
    if (folder := Path(source).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except errors.EntryNotFoundError:
        return None


def _listed(model: Model) -> Price | None:
    """A chat model's look-up wants an output rate, which these have not."""
    try:
        listed_as = model.provider.listed_as if model.provider.name else "openai"  # as a gateway would pass it on
        rate = price_list().find_provider_model(model.id, None, listed_as, None)[1].prices
        return Price(rate.input_mtok, 0)  # type: ignore[union-attr, arg-type]
    except (LookupError, AttributeError, ConfigError):
        return None


def _need(*modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise ConfigError('Embeddings need the extra "embeddings": pip install ".[embeddings]" in the checkout.')
