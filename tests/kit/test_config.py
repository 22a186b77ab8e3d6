from pathlib import Path
from typing import Literal

import pytest
from pydantic import Field, SecretStr

from tightrein import Budget, ConfigError, Price, workflow
from tightrein.kit import AppConfig, Read, Section, Written


class Feed(Section):
    url: str
    most: int = Field(5, ge=1)


class Config(AppConfig):
    feeds: list[str | Feed] = Field(default_factory=list)
    mode: Literal["fast", "slow"] = "fast"
    password: SecretStr | None = None
    docs: Read | None = None
    output: Written = Path("out")
    weights: dict[str, float] = Field(default_factory=dict)
    first: Feed | None = None
    notify: list[SecretStr] = Field(default_factory=list)


CLEAN = """\
app: digest
model: {name: m, base_url: "http://127.0.0.1:1/v1", price: {input: ¥2, output: ¥8}}
budget: {cost: ¥1}
feeds:
  - no
  - {url: 010, most: 2}
password: ${SECRET}
docs: 文档
weights: {a: 0.5}
schedule: {cron: 0 8 * * *, zone: Asia/Shanghai}
"""


def read(text, encoding="utf-8"):
    (path := Path("project", "app.yaml")).parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return Config.read(path)


@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_a_config_reads_the_same_however_it_was_saved(folder, monkeypatch, ending, encoding):
    monkeypatch.setenv("SECRET", "hunter2")
    config = read(CLEAN.replace("\n", ending), encoding)
    assert (config.feeds, config.weights) == (["no", Feed(url="010", most=2)], {"a": 0.5})
    assert (config.docs, config.output) == (folder / "project" / "文档", folder / "project" / "out")
    assert (config.budget, config.password.get_secret_value()) == (Budget(cost="¥1"), "hunter2")
    cheap = config.model_at(0.1, cheap=True)
    assert (cheap.name, cheap.temperature, cheap.price) == ("m", 0.1, Price("¥2", "¥8"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("app: a\nfeds: []", "line 2: .*no key 'feds'.*feeds"),
        ("app: a\nfirst:\n  url: u\n  most: 0", "line 4: most: .*greater than or equal to 1"),
        ("app: a\nfirst: {most: 1}", "line 2: first needs url"),
        ("app: a\nmode: quick", "line 2: .*fast or slow"),
        ("app: a\nmode：fast", "line 2: .*full-width colon"),
        ("app: a\npassword: ${NOT_SET}", "line 2: .*NOT_SET is not set"),
        ("app: a\nfeeds:\n- url: u\n  most: 0", "line 4: most: .*greater than or equal to 1"),
        ("app: a\nnotify: [${HOME}]", "line 2: .*put a variable in quotes"),
        ("app: a\nmodel: nobody:m", "line 2: .*no known provider"),
        ("app: a\nbudget: {cost: lots}", "line 2: .*not an amount"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)


def test_a_variable_can_be_a_number_and_stays_text_where_text_is_wanted(monkeypatch):
    monkeypatch.setenv("N", "7")
    monkeypatch.setenv("ODD", "null # ${N}")
    config = read("first:\n  url: ${N}/$${N}\n  most: ${N}\npassword: ${ODD}\nbudget:\n  steps: ${N}")
    assert (config.first, config.budget.steps) == (Feed(url="7/${N}", most=7), 7)
    assert config.password.get_secret_value() == "null # ${N}"


@pytest.mark.parametrize(
    "text",
    [
        "first:\n  url: u\n  most: ${LONG}",
        "mode: ${LONG}",
        "model: nobody:${LONG}",
        "budget:\n  cost: ${LONG}",
        "notify: ${LONG}",
        "notify: https://example.com/hook/hunter2",
        "password: *hunter2",
        "password:hunter2\nmode: fast",
    ],
)
def test_no_error_shows_a_secret(monkeypatch, text):
    monkeypatch.setenv("LONG", "hunter2\\" * 30)
    with pytest.raises(ConfigError, match="line") as raised:
        read(text)
    assert "hunter" not in str(raised.value)


def test_a_schedule_takes_the_workflows_default_input():
    @workflow
    async def usual(topic: str = "news") -> str:
        return topic

    @workflow
    async def needy(topic: str) -> str:
        return topic

    config = read("schedule: {cron: 0 8 * * *}")
    assert [(each.agent, each.input) for each in config.schedules(usual)] == [(usual, "news")]
    with pytest.raises(ConfigError, match="needs an input"):
        config.schedules(needy)


def test_the_language_is_the_files_or_else_the_users():
    texts = [("42", "电动车 EV"), ("Scooters", "电动车"), ("電動スクーター",), ()]
    assert [Config().language_of(*each) for each in texts] == ["zh", "en", "en", "en"]
    assert Config(language="zh").language_of("Scooters") == "zh"
