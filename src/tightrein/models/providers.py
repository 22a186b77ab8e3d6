"""What differs between providers, as rows of data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias
from urllib.parse import urlsplit

from ..errors import ContentFiltered, ContextOverflow, OutOfCredit, ProviderError

Api: TypeAlias = Literal["chat", "responses", "messages"]
# An error class, the status that it comes under (None for any), and a pattern in the body. ProviderError is a throttle.
ErrorRule: TypeAlias = tuple[type[ProviderError], int | None, str]


@dataclass(frozen=True)
class Provider:
    name: str
    base_url: str = ""
    key_variable: str = ""
    default_model: str = ""  # for ready apps
    api: Api = "chat"
    other_hosts: str = ""  # a pattern of the provider's further HTTPS hosts
    headers: Mapping[str, str] = field(default_factory=dict)
    timeout: float = 300.0
    errors: tuple[ErrorRule, ...] = ()  # read before the common rules
    listed_as: str = ""  # in genai-prices
    free: bool = False
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # changes, by a pattern of the model's id

    # The parameters that really cap a chat's output. Servers ignore one they do not know, so an unknown one gets both.
    cap_parameters: tuple[str, ...] = ("max_tokens", "max_completion_tokens")
    thinking_cap: str = ""  # the parameter for thinking, where those leave it uncapped
    overshoot: int = 0  # tokens that may be billed beyond the cap
    default_cap: int = 8_192
    temperature: bool = True  # whether one may be set
    image_scale: int = 1  # for a model that counts a picture as many times the usual tokens

    json_mode: Literal["json_schema", "json_object"] = "json_schema"  # the strongest hold on a reply's text
    json_with_tools: bool = False  # whether the model is known to still call tools under that hold
    most_tools: int | None = None
    shortest_tool_name: int = 1
    follows_refs: bool = True
    type_beside_any_of: bool = True  # or beside `$ref`

    # The rest is for chat completions only.
    fields: Mapping[str, Any] = field(default_factory=dict)
    tool_fields: Mapping[str, Any] = field(default_factory=dict)  # for a request with tools
    stream_fields: Mapping[str, Any] = field(default_factory=lambda: {"stream_options": {"include_usage": True}})
    reasoning_field: str = "reasoning_content"  # where a model's reasoning goes back
    no_reasoning: str | None = None  # what stands there for a reply without any, if something must
    no_signature: Any = None  # the `extra_content` of a call that this model did not sign, if it must have one
    omits_finish: bool = False  # whether a whole stream may lack a finish reason
    truncates: bool = False  # whether it cuts a long prompt without saying so
    drops_tools: bool = False  # whether it may ignore `tools` without saying so

    def for_model(self, id: str) -> "Provider":
        row = self
        for pattern, changes in self.variants.items():
            if re.match(pattern, id, re.IGNORECASE):
                row = replace(row, **changes)
        return row

    def is_at(self, url: str) -> bool:
        scheme, host, port = origin = _origin(url)
        elsewhere = self.other_hosts and (scheme, port) == ("https", 443) and re.fullmatch(self.other_hosts, host)
        return bool(host) and (origin == _origin(self.base_url) or bool(elsewhere))


def _origin(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    host = "localhost" if parts.hostname == "127.0.0.1" else parts.hostname or ""
    return parts.scheme, host, parts.port or (443 if parts.scheme == "https" else 80)


COMPATIBLE = Provider("")
LOCAL = Provider(
    "local",
    default_model="HuggingFaceTB/SmolLM2-1.7B-Instruct",
    free=True,
    cap_parameters=("max_tokens",),
    default_cap=1_024,
    timeout=600.0,
)
_DEEPSEEK = Provider(
    "deepseek",
    "https://api.deepseek.com",
    "DEEPSEEK_API_KEY",
    "deepseek-flash",
    timeout=600.0,
    listed_as="deepseek",
    cap_parameters=("max_tokens",),
    default_cap=32_768,
    json_mode="json_object",
    no_reasoning="",
)
_QWEN = Provider(
    "qwen",
    "https://dashscope.aliyuncs.com/compatible-mode/v1",
    "DASHSCOPE_API_KEY",
    "qwen3.8-flash",
    other_hosts=r"[a-z0-9-]+\.cn-beijing\.maas\.aliyuncs\.com",
    timeout=600.0,
    errors=((ProviderError, 429, ""), (ProviderError, 200, "insufficient_quota")),  # a quota for the minute
    variants={
        # Every model from before `max_completion_tokens`, and every one that is not known to take it.
        r"(?!qwen([4-9]|3\.[7-9]|3\.[56]-(plus|flash)))": {
            "cap_parameters": ("max_tokens", "max_completion_tokens"),
            "thinking_cap": "thinking_budget",
            "default_cap": 16_384,
            "json_mode": "json_object",
        },
    },
    cap_parameters=("max_completion_tokens",),
    overshoot=10,
    default_cap=32_768,
    fields={"preserve_thinking": True},
    tool_fields={"parallel_tool_calls": True},
)
_KIMI = Provider(
    "kimi",
    "https://api.moonshot.cn/v1",
    "MOONSHOT_API_KEY",
    "kimi-k3.2-flash",
    timeout=600.0,
    errors=((OutOfCredit, 403, ""),),
    listed_as="moonshotai",
    cap_parameters=("max_completion_tokens",),
    default_cap=32_768,
    temperature=False,
    most_tools=128,
    shortest_tool_name=3,
    type_beside_any_of=False,
    no_reasoning=" ",  # an empty one may count as missing
)
_GLM = Provider(
    "glm",
    "https://open.bigmodel.cn/api/paas/v4",
    "ZAI_API_KEY",
    "glm-5.3-flash",
    timeout=600.0,
    errors=(
        (ProviderError, None, r"^13(02|03|05|12)\b"),
        (OutOfCredit, None, r"^(1113|130[489]|131[013-9]|132[01])\b"),
        (ContextOverflow, None, r"^1261\b"),
        (ContentFiltered, None, r"^1301\b"),
    ),
    listed_as="zai",  # for the mainland too, whose own list has only each model's cheapest tier
    cap_parameters=("max_tokens",),
    default_cap=32_768,
    json_mode="json_object",
    most_tools=128,
    follows_refs=False,
    fields={"thinking": {"type": "enabled", "clear_thinking": False}},
    stream_fields={},  # usage comes unasked
)
_OPENAI = Provider(
    "openai",
    "https://api.openai.com/v1",
    "OPENAI_API_KEY",
    "gpt-6-luna",
    api="responses",
    timeout=600.0,
    listed_as="openai",
    variants={
        r"gpt-(3|4)": {"temperature": True, "default_cap": 4_096},
        r"gpt-4o-mini": {"image_scale": 12},
    },
    cap_parameters=("max_completion_tokens",),
    default_cap=32_768,
    temperature=False,  # refused while the model reasons
    json_with_tools=True,
    fields={"service_tier": "default"},  # the project's own setting may be one that costs double
    reasoning_field="",
)
_ANTHROPIC = Provider(
    "anthropic",
    "https://api.anthropic.com/v1",
    "ANTHROPIC_API_KEY",
    "claude-haiku-5-5",
    api="messages",
    headers={"anthropic-beta": "thinking-binding-controls-2026-08-01"},
    timeout=600.0,
    errors=((OutOfCredit, None, "billing_error"),),
    listed_as="anthropic",
    cap_parameters=("max_tokens",),
    default_cap=16_384,
    temperature=False,
    json_with_tools=True,
    reasoning_field="",
)
_GEMINI = Provider(
    "gemini",
    "https://generativelanguage.googleapis.com/v1beta/openai",
    "GEMINI_API_KEY",
    "gemini-4-hydrogen",
    timeout=600.0,
    errors=((OutOfCredit, 429, "PerDay"), (ProviderError, 429, "")),
    listed_as="google",
    cap_parameters=("max_tokens",),
    default_cap=32_768,
    reasoning_field="",
    no_signature={"google": {"thought_signature": "skip_thought_signature_validator"}},
)
_OPENROUTER = Provider(
    "openrouter",
    "https://openrouter.ai/api/v1",
    "OPENROUTER_API_KEY",
    "deepseek/deepseek-v4.1-flash",
    timeout=600.0,
    errors=((ContentFiltered, 403, "flagged|moderation"),),
    listed_as="openrouter",
    variants={"~?anthropic/": {"fields": {"cache_control": {"type": "ephemeral"}}}},
    cap_parameters=("max_tokens",),
    default_cap=16_384,
    reasoning_field="reasoning",
)
_OLLAMA = Provider(
    "ollama",
    "http://localhost:11434/v1",
    timeout=600.0,
    free=True,
    cap_parameters=("max_tokens",),
    reasoning_field="reasoning",
    omits_finish=True,
    truncates=True,
)
HOSTED = (
    _DEEPSEEK,
    _QWEN,
    replace(
        _QWEN,
        name="qwen-intl",
        base_url="https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        other_hosts=r"dashscope-us\.aliyuncs\.com|[a-z0-9-]+\.(?!cn-beijing\.)[a-z0-9-]+\.maas\.aliyuncs\.com",
    ),
    _KIMI,
    replace(_KIMI, name="kimi-intl", base_url="https://api.moonshot.ai/v1"),
    _GLM,
    replace(_GLM, name="glm-intl", base_url="https://api.z.ai/api/paas/v4"),
    _OPENAI,
    _ANTHROPIC,
    _GEMINI,
    _OPENROUTER,
)
_SERVERS = (
    Provider("vllm", "http://localhost:8000/v1", timeout=600.0, free=True, cap_parameters=("max_tokens",)),
    Provider(
        "llama-server",
        "http://localhost:8080/v1",
        timeout=600.0,
        free=True,
        cap_parameters=("max_tokens",),
        drops_tools=True,
    ),
)
PROVIDERS = {provider.name: provider for provider in (*HOSTED, _OLLAMA, *_SERVERS, LOCAL)}


def provider_at(url: str) -> Provider | None:
    """The row whose address this is. Ports 8000 and 8080 select none: a gateway to paid models may listen there."""
    return next((row for row in (*HOSTED, _OLLAMA) if row.is_at(url)), None)
