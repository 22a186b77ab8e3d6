"""What differs between providers, as rows of data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Provider:
    name: str
    base_url: str = ""
    key_variable: str = ""
    default_model: str = ""  # for ready apps
    # The parameters that really cap output. Servers ignore the one they do not know, so an unknown server gets both.
    cap_parameters: tuple[str, ...] = ("max_tokens", "max_completion_tokens")
    default_cap: int = 8_192
    timeout: float = 300.0
    json_schema: bool = True  # whether a reply can be constrained to one
    always_reasoning: bool = False  # whether every assistant message must carry `reasoning_content`


COMPATIBLE = Provider("")
LOCAL = Provider(
    "local",
    default_model="HuggingFaceTB/SmolLM2-1.7B-Instruct",
    cap_parameters=("max_tokens",),
    default_cap=1_024,
    timeout=600.0,
)
HOSTED = (
    Provider(
        "deepseek",
        "https://api.deepseek.com",
        "DEEPSEEK_API_KEY",
        default_model="deepseek-flash",
        cap_parameters=("max_tokens",),
        default_cap=32_768,
        timeout=600.0,
        json_schema=False,
        always_reasoning=True,
    ),
)
PROVIDERS = {provider.name: provider for provider in (*HOSTED, LOCAL)}
