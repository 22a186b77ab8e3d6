import pytest

from tightrein import Agent
from tightrein.masking import describe, mask
from tightrein.testing import ScriptedModel, call


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("postgresql://app:p@ss@db/shop", "postgresql://app:***@db/shop"),
        ("GET /v1?key=abc&page=2", "GET /v1?key=***&page=2"),
        ("/blob?sv=1&sig=abc%3D", "/blob?sv=1&sig=***"),
        ("host=db password=horse port=1", "host=db password=*** port=1"),
        ("{'api_key': 'a b', 'n': 1}", "{'api_key': ***, 'n': 1}"),
        ('{"client_secret": "cut of', '{"client_secret": ***'),
        ("bad token: FAKE-0042-FAKE", "bad token: ***"),
        ("密码：horse 不对", "密码：*** 不对"),
        ("Authorization: Token horse\nHost: x", "Authorization: ***\nHost: x"),
        ("Cookie: a=1; session=horse", "Cookie: ***"),
        ("sent Bearer abc.DEF-123 twice", "sent Bearer *** twice"),
        ("no such account sk-fake0042fake", "no such account ***"),
        ("-----BEGIN RSA PRIVATE KEY-----\nFAKE\n-----END", "-----BEGIN RSA PRIVATE KEY-----***-----END"),
    ],
)
def test_a_credential_is_masked_and_the_rest_is_kept(text, masked):
    assert mask(text) == masked


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'order_id'",
        "missing key: 'shipping_address'",
        "duplicate primary key=A1001",
        "{'key': 'colour', 'max_tokens': 4096}",
        "Unexpected token: EOF",
        "invalid signature: expected 2 arguments",
        "Basic authentication is required",
        "hf_hub_download() failed",
        "https://example.com:8080/a@b?page=2",
    ],
)
def test_an_ordinary_message_stays_useful(text):
    assert mask(text) == text


@pytest.mark.parametrize(
    ("variable", "hidden"), [("SHOP_TOKEN", True), ("MYSQL_PWD", True), ("DB_PASS", True), ("PWD", False)]
)
def test_a_secret_from_the_environment_is_masked_whatever_its_shape(monkeypatch, variable, hidden):
    monkeypatch.setenv(variable, "correct/horse")
    assert mask("refused correct/horse") == ("refused ***" if hidden else "refused correct/horse")


@pytest.mark.parametrize("unit", ["key", "key ", "://a:", "bearer ", "sk-", "?", "key=a ", " "])
def test_a_long_hostile_text_is_passed_through(unit):
    """At this length, quadratic work would not end."""
    assert mask(unit * 100_000) == unit * 100_000


def test_any_exception_can_be_described_briefly():
    class Broken(Exception):
        def __str__(self):
            raise TypeError

    assert [describe(each) for each in (Broken(), KeyError("key"), OSError("\udcff"))] == [
        "Broken",
        "KeyError: 'key'",
        "OSError: ?",
    ]
    assert len(describe(ValueError("x" * 10**6))) < 2100


def test_the_model_gets_the_exception_of_a_tool_masked():
    def look():
        raise OSError("cannot reach mysql://app:horse@db")

    model = ScriptedModel([call("look"), "ok"])
    Agent(model, tools=[look]).run("go")
    assert model.requests[1]["messages"][-1]["content"] == "Error: OSError: cannot reach mysql://app:***@db"
