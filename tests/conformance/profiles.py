"""What each provider demands and how it answers, from its documents and SDK. Nothing here is read from tightrein."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Error:
    status: int
    body: object


@dataclass(frozen=True)
class Stop:
    """A failure that is reported under HTTP 200, as the reason why the reply ended."""

    reason: str


def error(status, message, **fields):
    return Error(status, {"error": {"message": message, **fields}})


def claude(status, kind, message, **fields):
    return Error(status, {"type": "error", "error": {"type": kind, "message": message, **fields}})


def google(status, name, message, **fields):
    return Error(status, [{"error": {"code": status, "status": name, "message": message, **fields}}])


def quota(name):
    return [{"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": name}]}]


@dataclass(frozen=True)
class Profile:
    model: str
    errors: dict  # "retry", or the reason of the failed run -> the shapes in which it arrives
    wire: str = "chat"
    caps: tuple = ("max_tokens",)  # any other cap parameter is silently ignored
    overshoot: int = 0
    extras: tuple = ()  # request fields that the SDK lacks
    thought: str = "reasoning_content"
    returns: str | None = None  # the field of its own tool-calling message that must come back unchanged
    thought_on: str | None = None  # "every" assistant message, or those with "calls", whoever wrote them
    keeps_thoughts: dict = field(default_factory=dict)  # without these, returned reasoning is thrown away
    temperature: bool = True
    forced: tuple = ()  # of "required" and "named"
    json_schema: bool = True
    schema_gags_tools: bool = False  # a grammar covers the whole reply, so no call can be written
    writes: str | None = None  # the usage field for cache writes
    usage_at: str = "own chunk"  # or "finish", "choice", "every chunk"
    quirks: tuple = ()


TOO_LONG = "This model's maximum context length is 131072 tokens. However, you requested 140000 tokens."
SPENT = "You exceeded your current quota, please check your plan and billing details."

DEEPSEEK = Profile(
    "deepseek-flash",
    extras=("reasoning_content", "thinking"),
    returns="reasoning_content",
    thought_on="every",
    json_schema=False,
    usage_at="finish",
    quirks=("hit and miss", "keep-alive"),
    errors={
        "retry": [error(429, "Rate limit reached"), Stop("insufficient_system_resource"), Stop("aborted")],
        "credit": [error(402, "Insufficient Balance", type="unknown_error", code="invalid_request_error")],
        "key": [error(401, "Authentication Fails", type="authentication_error")],
        "overflow": [error(400, TOO_LONG, type="invalid_request_error")],
        "filter": [error(400, "Content Exists Risk", type="invalid_request_error"), Stop("content_filter")],
    },
)
QWEN = Profile(
    "qwen3.8-flash",
    caps=("max_completion_tokens",),
    overshoot=10,
    extras=("reasoning_content", "preserve_thinking", "enable_thinking", "thinking_budget", "cache_control"),
    returns="reasoning_content",
    keeps_thoughts={"preserve_thinking": True},
    writes="cache_creation_input_tokens",
    quirks=("empty ids", "writes need a mark"),
    errors={
        "retry": [error(429, SPENT, type="insufficient_quota", code="insufficient_quota")],
        "credit": [error(400, "Access denied, please make sure your account is in good standing.", code="Arrearage")],
        "key": [error(401, "Incorrect API key provided.", code="invalid_api_key")],
        "overflow": [error(400, "Range of input length should be [1, 129024]", code="invalid_parameter_error")],
        "filter": [
            error(400, "Input data may contain inappropriate content.", code=code)
            for code in ("data_inspection_failed", "DataInspectionFailed")
        ],
    },
)
KIMI = Profile(
    "kimi-k3",
    caps=("max_completion_tokens", "max_tokens"),
    extras=("reasoning_content", "thinking"),
    returns="reasoning_content",
    thought_on="calls",
    temperature=False,
    forced=("required",),
    writes="cache_write_tokens",
    usage_at="choice",
    quirks=("no type beside anyOf",),
    errors={
        "retry": [
            error(429, "Try again later", type=t) for t in ("rate_limit_reached_error", "engine_overloaded_error")
        ],
        "credit": [
            error(429, "Your account is suspended", type="exceeded_current_quota_error"),
            error(403, "Your account is not active", type="exceeded_current_quota_error"),
        ],
        "key": [error(401, "Invalid Authentication", type="invalid_authentication_error")],
        "overflow": [
            error(400, message, type="invalid_request_error")
            for message in ("Your request exceeded model token limit: 262144", "Input token length too long")
        ],
        "filter": [error(400, "The request was rejected because it was considered high risk", type="content_filter")],
    },
)
GLM = Profile(
    "glm-5.3",
    extras=("reasoning_content", "thinking", "tool_stream"),
    returns="reasoning_content",
    keeps_thoughts={"thinking": {"clear_thinking": False}},
    json_schema=False,
    usage_at="finish",
    quirks=("no $ref", "only auto"),
    errors={
        "retry": [*(error(429, "请稍后再试", code=code) for code in ("1302", "1305", "1312")), Stop("network_error")],
        "credit": [error(429, "请求未被受理", code=code) for code in ("1113", "1304", "1308", "1311", "1313", "1321")],
        "key": [error(401, "身份验证失败", code="1000")],
        "overflow": [error(400, "Prompt 超长", code="1261"), Stop("model_context_window_exceeded")],
        "filter": [error(400, "输入或生成内容可能包含不安全内容", code="1301"), Stop("sensitive")],
    },
)
OPENAI = Profile(
    "gpt-6.2-sol",
    wire="responses",
    caps=("max_output_tokens",),
    temperature=False,
    forced=("required", "named"),
    writes="cache_write_tokens",
    errors={
        "retry": [
            error(429, "Rate limit reached", code="rate_limit_exceeded"),
            error(500, "Oops"),
            Stop("server_error"),
        ],
        "credit": [
            error(429, "The request was not accepted.", code=code)
            for code in (
                "insufficient_quota",
                "credit_balance_exhausted",
                "project_spend_limit_exceeded",
                "organization_usage_limit_exceeded",
            )
        ],
        "key": [error(401, "Incorrect API key provided", code="invalid_api_key")],
        "overflow": [error(400, "Your input is too large for this model.", code="context_length_exceeded")],
        "filter": [Stop("invalid_prompt"), Stop("bio_policy"), Stop("content_filter")],
    },
)
ANTHROPIC = Profile(
    "claude-sonnet-5-6",
    wire="messages",
    extras=("block_binding",),
    temperature=False,
    writes="cache_creation_input_tokens",
    quirks=("writes need a mark",),
    errors={
        "retry": [claude(429, "rate_limit_error", "Rate limited"), claude(529, "overloaded_error", "Overloaded")],
        "credit": [
            claude(402, "billing_error", "Payment is needed"),
            claude(400, "invalid_request_error", "Your credit balance is too low to access the Anthropic API."),
            claude(400, "invalid_request_error", "You have reached your specified API usage limits."),
            claude(429, "rate_limit_error", "Not accepted", details={"error_code": "workspace_spend_limit_reached"}),
        ],
        "key": [claude(401, "authentication_error", "invalid x-api-key")],
        "overflow": [claude(400, "invalid_request_error", "prompt is too long: 1000512 tokens > 1000000 maximum")],
        "filter": [Stop("refusal")],
    },
)
GEMINI = Profile(
    "gemini-4-neon",
    extras=("extra_content", "extra_body"),
    thought="",
    usage_at="every chunk",
    quirks=("signs calls", "no index", "thinking only in the total"),
    errors={
        "retry": [
            google(429, "RESOURCE_EXHAUSTED", SPENT, details=quota("GenerateRequestsPerMinutePerProjectPerModel")),
            google(503, "UNAVAILABLE", "The model is overloaded."),
        ],
        "credit": [
            google(402, "RESOURCE_EXHAUSTED", "Your prepayment is used up."),
            google(429, "RESOURCE_EXHAUSTED", SPENT, details=quota("GenerateRequestsPerDayPerProjectPerModel")),
        ],
        "key": [google(400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key.")],
        "overflow": [google(400, "INVALID_ARGUMENT", "The input token count (1200000) exceeds the maximum allowed.")],
        "filter": [Stop("content_filter")],
    },
)
OPENROUTER = Profile(
    "deepseek/deepseek-flash",
    caps=("max_tokens", "max_completion_tokens"),
    extras=("reasoning", "reasoning_content", "reasoning_details", "provider", "usage", "cache_control"),
    thought="reasoning",
    returns="reasoning_details",
    writes="cache_write_tokens",
    quirks=("keep-alive",),
    errors={
        "retry": [error(429, "Rate limit exceeded", code=429), Error(200, error(502, "Upstream error", code=502).body)],
        "credit": [error(402, "Insufficient credits", code=402)],
        "key": [error(401, "No auth credentials found", code=401)],
        "overflow": [error(400, "This endpoint's maximum context length is 131072 tokens.", code=400)],
        "filter": [
            error(403, "This model requires moderation. Your input was flagged.", code=403, metadata={"reasons": ["x"]})
        ],
    },
)
OLLAMA = Profile(
    "qwen3:8b",
    extras=("reasoning",),
    thought="reasoning",
    schema_gags_tools=True,
    quirks=("no index", "no cache"),
    errors={
        "retry": [error(503, "server busy, please try again", type="api_error")],
        "overflow": [error(400, "the input length exceeds the context length", type="invalid_request_error")],
    },
)
VLLM = Profile(
    "Qwen/Qwen3-8B",
    caps=("max_completion_tokens", "max_tokens"),
    extras=("reasoning", "reasoning_content", "chat_template_kwargs"),
    thought="reasoning",
    forced=("required", "named"),
    schema_gags_tools=True,
    quirks=("no cache",),
    errors={
        "retry": [error(500, "EngineCore encountered an issue.", type="InternalServerError", code=500)],
        "key": [Error(401, {"error": "Unauthorized"})],
        "overflow": [error(400, TOO_LONG, type="BadRequestError", code=400)],
    },
)
LLAMA_SERVER = Profile(
    "model.gguf",
    caps=("max_tokens", "max_completion_tokens"),
    extras=("reasoning_content", "chat_template_kwargs", "cache_prompt"),
    forced=("required",),
    schema_gags_tools=True,
    errors={
        "retry": [error(503, "Loading model", type="unavailable_error", code=503)],
        "key": [error(401, "Invalid API Key", type="authentication_error", code=401)],
        "overflow": [error(400, "try increasing it", type="exceed_context_size_error", code=400)],
    },
)

PROFILES = {
    "deepseek": DEEPSEEK,
    "qwen": QWEN,
    "qwen-intl": QWEN,
    "kimi": KIMI,
    "kimi-intl": replace(KIMI, usage_at="own chunk"),
    "glm": GLM,
    "glm-intl": GLM,
    "openai": OPENAI,
    "anthropic": ANTHROPIC,
    "gemini": GEMINI,
    "openrouter": OPENROUTER,
    "ollama": OLLAMA,
    "vllm": VLLM,
    "llama-server": LLAMA_SERVER,
}
