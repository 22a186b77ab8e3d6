"""Usage as providers report it, and prices as they list them."""

from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
import pytest
from loopback import says

from tightrein import Agent, Budget, Model, Price, RunFailed, Usage
from tightrein.models.catalogue import catalogue
from tightrein.models.providers import HOSTED

COUNTS = {"prompt_tokens": 100, "completion_tokens": 20}
MONDAY, SATURDAY = 4, 2


def at(day, hour, minute=0):
    return datetime(2027, 1, day, hour, minute, tzinfo=UTC)


def price(name, tokens, start, seconds=0):
    model = Model(name, base_url="http://127.0.0.1:1")
    return model.price_of(tokens, start.timestamp(), start.timestamp() + seconds)


@pytest.mark.parametrize(
    ("reported", "counted", "micros"),
    [
        ({"prompt_tokens_details": None, "total_tokens": 120}, (100, 20), 300),
        ({"prompt_tokens": 100.0}, (100, 20), 300),
        ({"prompt_tokens_details": {"cached_tokens": 80}}, (100, 20, 80), 220),
        ({"prompt_cache_hit_tokens": 80, "prompt_cache_miss_tokens": 20}, (100, 20, 80), 220),
        ({"prompt_tokens_details": {"cache_write_tokens": 50}}, (100, 20, 0, 50), 350),
        ({"prompt_tokens_details": {"cache_creation_input_tokens": 50}}, (100, 20, 0, 50), 350),
        ({"completion_tokens_details": {"reasoning_tokens": 15}}, (100, 20, 0, 0, 15), 300),
        pytest.param({"total_tokens": 150}, (100, 50), 450, id="thinking only in the total"),
    ],
)
def test_each_dialect_of_usage_is_counted_and_billed(serve, reported, counted, micros):
    model = serve([says("ok", usage=COUNTS | reported)]).model(price=Price(2, 5, cached=1, cache_write=3))
    run = Agent(model).run("go")
    assert (run.usage, run.cost) == (Usage(*counted, requests=1), Decimal(micros) / 10**6)


@pytest.mark.parametrize(
    "usage", [{"cost": 1}, (0, 0), (100, None), (-1, -1), COUNTS | {"prompt_tokens_details": "none"}]
)
def test_a_reply_without_usable_counts_is_kept_and_charged_at_its_reservation(serve, usage):
    run = Agent(serve([says("ok", usage=usage)]).model(max_tokens=500)).run("go")
    assert (run.output, run.usage.requests, run.usage.estimated, run.usage.output_tokens) == ("ok", 1, 1, 500)
    assert run.cost == Price(1, 2).of(run.usage)


@pytest.mark.parametrize("tokens", [1_000, 100_000, 100_001, 272_000, 272_001])
@pytest.mark.parametrize(
    ("name", "provider"),
    [
        ("gpt-6.2-sol", "openai"),
        ("claude-haiku-5-5", "anthropic"),
        ("deepseek-v4-pro", "deepseek"),
        ("kimi-k3", None),
        ("glm-5.3", "zai"),
    ],
)
def test_a_price_by_name_agrees_with_the_listing_in_every_tier(name, provider, tokens):
    usage = genai_prices.Usage(input_tokens=tokens, output_tokens=700, cache_read_tokens=300)
    listed = genai_prices.calc_price(usage, name, provider_id=provider, genai_request_timestamp=at(MONDAY, 2))
    assert price(name, tokens, at(MONDAY, 2)).of(Usage(tokens, 700, 300)) == listed.total_price


@pytest.mark.parametrize(
    ("start", "seconds", "share"),
    [
        (at(MONDAY, 7), 0, 1),
        (at(MONDAY, 5), 600, 0.5),
        (at(MONDAY, 0, 55), 0, 0.5),
        (at(MONDAY, 0, 55), 600, 1),
        (at(MONDAY, 9, 55), 600, 1),
        (at(MONDAY, 12), float("inf"), 1),
        (at(SATURDAY, 2), 600, 0.5),
    ],
)
def test_deepseek_is_half_price_only_if_the_whole_request_is_off_peak(start, seconds, share):
    peak = price("deepseek:deepseek-flash", 1000, at(MONDAY, 2))
    assert price("deepseek:deepseek-flash", 1000, start, seconds).output == peak.output * share > 0


@pytest.mark.parametrize(
    ("name", "tokens", "listed"),
    [
        ("qwen-intl:qwen3.7-plus", 256_000, Price(0.4, 1.6, 0.08, 0.5)),
        ("qwen-intl:qwen3.7-plus", 256_001, Price(1.2, 4.8, 0.24, 1.5)),
        ("qwen:qwen3.7-plus", 0, Price(0.276, 1.101, 0.0552, 0.345)),
        pytest.param("qwen:qwen4-max", 9, Price(1.5, 4.5, 0.075, 1.875), id="no mainland price, so Singapore's"),
        ("qwen4-max", 9, Price(1.5, 4.5, 0.075, 1.875)),
        ("qwen:qwen9-unheard-of", 9, None),
        ("glm:glm-5.4", 9, Price(1.4, 4.4, 0.26)),
        *((f"{server}:gpt-6.2-sol", 9, Price(0, 0)) for server in ("ollama", "vllm", "llama-server")),
    ],
)
def test_prices_that_the_listing_lacks(name, tokens, listed):
    assert price(name, tokens, at(MONDAY, 2)) == listed


def test_the_catalogue_prices_the_default_model_of_every_provider():
    rows = {name: (window, listed) for name, window, listed in catalogue()}
    assert [row.name for row in HOSTED if not rows[f"{row.name}:{row.default_model}"][1]] == []
    assert rows["qwen:qwen4-max"] == (Model("qwen:qwen4-max").known_window, Price(1.5, 4.5, 0.075, 1.875))


def test_a_run_on_any_server_is_billed_by_the_name_of_its_model(serve):
    run = Agent(serve([says("ok", usage=(100, 20))]).model("gpt-6.2-sol", price=None)).run("go")
    assert run.cost == price("gpt-6.2-sol", 100, datetime.now(UTC)).of(run.usage) > 0


@pytest.mark.parametrize("name", ["my-own-model", "deepseek:not-listed"])
def test_an_unknown_price_is_never_zero(serve, name):
    server = serve(["ok"])
    agent = Agent(server.model(name, price=None))
    with pytest.raises(RunFailed, match="price="):
        agent.run("go", budget=Budget(cost=1))
    assert (agent.run("go").cost, len(server.requests)) == (None, 1)
