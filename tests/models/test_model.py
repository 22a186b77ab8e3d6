"""`Model`: its settings, and where its requests and its key go."""

import os
import socket
from dataclasses import replace

import pytest
from loopback import Raw

from tightrein import Agent, BadKey, ConfigError, Model, ProviderError
from tightrein.models.providers import PROVIDERS

URL = "http://127.0.0.1:1/v1"


@pytest.mark.parametrize(
    ("name", "options", "told"),
    [
        ("", {}, "does not name a model"),
        ("deepseek:", {}, "does not name a model"),
        (None, {}, "does not name a model"),
        ("nobody:gpt-6-luna", {}, "no known provider.*base_url"),
        ("local:m", {"tool_mode": "native"}, '"text" for a local model'),
        ("local:m", {"base_url": URL}, "takes no base_url"),
        *(("m", {"base_url": url}, "base_url") for url in ("localhost:8080", "ftp://h", "http://", "http://h:x", 80)),
        *(
            ("deepseek:m", {option: value}, f"{option} must be")
            for option, values in {
                "price": [0.5],
                "api": ["grpc"],
                "tool_mode": ["react"],
                "retries": [-1],
                "window": [0, "8k"],
                "max_tokens": [1.5, True],
                "timeout": [-1, float("nan")],
                "temperature": ["0", -1, float("nan")],
            }.items()
            for value in values
        ),
        ("deepseek:m", {"api_key": b"secret"}, "must be a str, not a bytes"),
    ],
)
def test_a_wrong_setting_is_named(name, options, told):
    with pytest.raises(ConfigError, match=told):
        Model(name, **options)


@pytest.mark.parametrize(
    ("variables", "name", "base_url"),
    [
        ({}, "local:", None),
        ({"OPENAI_API_KEY": "k", "DEEPSEEK_API_KEY": " "}, "openai:", None),
        ({"OPENAI_API_KEY": "k", "DASHSCOPE_API_KEY": "k"}, "qwen:", None),
        ({"DEEPSEEK_API_KEY": "k"}, "deepseek:deepseek-flash", None),
        ({"DEEPSEEK_API_KEY": "k", "TIGHTREIN_MODEL": "local:mine"}, "local:mine", None),
        ({"TIGHTREIN_MODEL": "qwen3:8b", "TIGHTREIN_BASE_URL": URL}, "qwen3:8b", URL),
    ],
)
def test_from_env_takes_the_named_model_then_a_provider_with_a_key_then_the_local_one(
    monkeypatch, variables, name, base_url
):
    for variable in variables.items():
        monkeypatch.setenv(*variable)
    model = Model.from_env()
    assert model.name.startswith(name) and model.base_url == base_url


def test_from_env_refuses_an_address_without_a_model(monkeypatch):
    monkeypatch.setenv("TIGHTREIN_BASE_URL", URL)
    with pytest.raises(ConfigError, match="without TIGHTREIN_MODEL"):
        Model.from_env()


@pytest.mark.parametrize("path", ["/v1", "/v1/", "/v1/chat/completions"])
def test_a_request_holds_the_name_the_settings_and_nothing_unasked(serve, path):
    server = serve(["ok"])
    url = f"{server.url.removesuffix('/v1')}{path}?v=2"
    Agent(server.model("qwen3:8b", base_url=url, temperature=0, max_tokens=50), instructions="").run("go")
    caps, messages = {"max_tokens": 50, "max_completion_tokens": 50}, [{"role": "user", "content": "go"}]
    assert server.requests == [{"model": "qwen3:8b", "temperature": 0, "messages": messages, **caps}]
    assert server.paths == ["/v1/chat/completions?v=2"] and "Authorization" not in server.headers[0]


def test_the_cap_leaves_room_in_the_window_for_the_input(serve):
    server = serve(["ok"])
    Agent(server.model(window=4096)).run("x" * 2000)
    assert 1000 < server.requests[0]["max_tokens"] <= 4096 - 2000


@pytest.fixture
def home(serve, monkeypatch):
    """A loopback server at the DeepSeek preset's own address."""
    server = serve(lambda _: "ok")
    monkeypatch.setitem(PROVIDERS, "deepseek", replace(PROVIDERS["deepseek"], base_url=server.url))
    return server


def test_the_key_of_a_provider_goes_only_to_its_own_address(serve, home, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "from-env\n")
    other = serve(lambda _: "ok")
    for url in (None, other.url):
        for key in (None, "given"):
            Agent(Model("deepseek:deepseek-flash", base_url=url, api_key=key)).run("go")
    assert [headers["Authorization"] for headers in home.headers] == ["Bearer from-env", "Bearer given"]
    assert [headers["Authorization"] for headers in other.headers] == [None, "Bearer given"]


@pytest.mark.parametrize(("key", "told"), [(None, "Set DEEPSEEK_API_KEY"), ("a\nb", "line break"), ("密钥", "ASCII")])
def test_a_missing_or_damaged_key_fails_before_any_request(home, key, told):
    with pytest.raises(BadKey, match=told) as caught:
        Agent(Model("deepseek:deepseek-flash", api_key=key)).run("go")
    assert (home.requests, caught.value.run.cost) == ([], 0)


@pytest.mark.parametrize("status", [307, 308])
def test_a_redirect_is_not_followed(serve, status):
    elsewhere = serve(["ok"])
    with pytest.raises(ProviderError, match=f"{status}.*base_url"):
        Agent(serve([Raw(status, headers={"Location": elsewhere.url})]).model()).run("go")
    assert elsewhere.requests == []


@pytest.mark.parametrize(
    ("host", "variable", "no_proxy", "answer"),
    [
        ("models.test", "http_proxy", "", "proxied"),
        ("models.test", "ALL_PROXY", "other.test", "proxied"),
        ("models.test", "https_proxy", "", "direct"),
        ("models.test", "http_proxy", "models.test", "direct"),
        ("models.test", "http_proxy", "models.test:{}", "direct"),
        ("127.0.0.1", "http_proxy", "", "direct"),
        ("localhost", "ALL_PROXY", "", "direct"),
    ],
)
def test_proxy_variables_are_honoured_but_not_for_loopback(serve, monkeypatch, host, variable, no_proxy, answer):
    server, proxy, resolve = serve(["direct"]), serve(["proxied"]), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **named: resolve("127.0.0.1", *rest, **named))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(variable, f"127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("no_proxy", no_proxy.format(server.server_port))
    assert Agent(server.model(base_url=f"http://{host}:{server.server_port}/v1")).run("go").output == answer
