"""Reading a YAML file: its mistakes, its encodings, its limits, its schema and the manual's examples."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, strategies as st

from tightrein import ConfigError, Money, load_yaml

DOCS = Path(__file__).resolve().parents[2] / "docs"
EXAMPLES = re.findall(r"^```yaml\n(.*?)^```", (DOCS / "yaml.md").read_text("utf-8"), re.MULTILINE | re.DOTALL)
PUBLISHED = (DOCS / "tightrein.schema.json").read_text("utf-8")
AGENT = "agents:\n  desk:\n"
TOOL = "agents: {desk: {tools: [t]}}\ntools:\n  t:\n"
PAY = (
    TOOL
    + "    url: http://127.0.0.1/pay\n    method: POST\n    parameters: {sum: number, to: [ann, bo], ok: boolean}\n"
)
NODES = "agents: {a: {output: {kind: [x, y]}}}\ngraph:\n  nodes:\n"


def load(text, name="app.yaml"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_yaml(name)


# In each, » marks the line that the error must name.
MISTAKES = [
    (AGENT + "»    instruction: Help.", "Did you mean 'instructions'?"),
    ("»agent:\n  desk: {}", "Did you mean 'agents'?"),
    (AGENT + "    cache: 1h\n»    cache: 2h", "already on line 3"),
    (AGENT + "»    tools: search", "Write a list"),
    (AGENT + "    tools:\n      - hand_off\n»      - handoff", "Did you mean 'hand_off'?"),
    (AGENT + "»    instructions:", "has no value"),
    (AGENT + "»    budget: {steps: 010}", "no leading zero"),
    (AGENT + "»    budget: {seconds: 12:30}", "Write a number"),
    (AGENT + "    budget:\n      tokens: 5\n»      steps: -1", "zero or more"),
    (AGENT + "»    budget: {cost: cheap}", "not an amount of money"),
    (AGENT + "    description: Helps.\n»    cache: soon", "not a length of time"),
    (AGENT + "    context:\n      limit: 9\n»      keep: 0", "above zero"),
    (AGENT + "    memory:\n»      recall: -1", "zero or more"),
    (AGENT + "»    model: gpt", "no known provider"),
    (AGENT + "    model:\n      name: deepseek:x\n»      window: 0", "a positive number"),
    (AGENT + "»    model: {cascade: [deepseek:x]}", "at least 2"),
    (AGENT + "»    model: {casade: [a, b]}", "Did you mean 'cascade'?"),
    (AGENT + "    model:\n      otherwise: deepseek:x\n      rules:\n»        - answer: Hi", "keywords or a pattern"),
    (AGENT + "    model:\n      otherwise: deepseek:x\n      rules:\n»        - {pattern: (, answer: a}", "regular"),
    ("models: {cheap: deepseek:x}\n" + AGENT + "»    model: chep", "Did you mean 'cheap'?"),
    ("models:\n  a: b\n»  b: a\nagents: {desk: {model: a}}", "a > b > a"),
    ("agents:\n»  a: {tools: [b]}\n  b: {tools: [a]}", "a > b > a"),
    (AGENT + "»    output: string", "Write text or number"),
    (AGENT + "    output:\n»      n: {type: integer, default: many}", "default does not fit"),
    (AGENT + "    output:\n»      n: {minimum: 1}", "does not go with text"),
    (AGENT + "»    instructions: Greet {name}.", "write {{name}}"),
    (AGENT + "»    instructions: Use ${HOME}.", "could be shown to a model"),
    (AGENT + "»    instructions: Ask about order #5 first.", "begins a comment"),
    (AGENT + "»    instructions: Say: hello", "put it in quotes"),
    (AGENT + "»    instructions: {input}", 'in quotes: "{input}"'),
    (AGENT + '»    instructions: "Never closed\n    cache: 1h', "quotes"),
    (AGENT + "»    tools: [a, b\n    cache: 1h", "Close any bracket"),
    (AGENT + "»\tcache: 1h", "a tab"),
    (AGENT + "    cache: 1h\n»    instructions：你好", "full-width colon"),
    (AGENT + "»    instructions：你好\n    cache: 1h", "full-width colon"),
    (AGENT + "»    instructions：你好", "full-width colon"),
    (AGENT + "»    cache:1h", "space after the colon"),
    ("agents:\n»\u3000desk: {}", "full-width or no-break space"),
    (AGENT + "»    output: [退款，物流]", 'plain ","'),
    (AGENT + "»    instructions: !!python/name:os.getcwd ''", "no !tags"),
    (AGENT + "»    <<: {cache: 1h}", "merge key"),
    (AGENT + "    cache: 1h\n»---\nagents: {}", "one document"),
    ("agents:\n»  客服: {}", "English letters"),
    ("»", "empty"),
    ("»```yaml\n" + AGENT + "```", "backticks"),
    (AGENT + '»    instructions: "C:\\Users"', "single quotes"),
    (AGENT + '»    instructions: "\\U99999999"', "single quotes"),
    ("agents:\n»  desk: {instructions: Be brief, and kind.}", "has a comma"),
    (AGENT + "»    output: {kind：text}", "full-width colon"),
    (AGENT + "»    output: {n: {type: integer, minimum: 0.5}}", "whole numbers"),
    (AGENT + "knowledge:\n»  book: ~no_such_user/", "no documents"),
    ("»model: deepseek:x", "nothing to run"),
    (AGENT + "knowledge:\n»  book: missing/", "no documents"),
    ("knowledge: {desk: .}\nagents:\n»  desk:", "already a name"),
    (TOOL + "»    method: POST", "needs url"),
    (TOOL + "»    url: example.com/a", "begins with http"),
    (TOOL + "»    url: http://127.0.0.1/{idd}\n    parameters: {id: text}", "Did you mean 'id'?"),
    (TOOL + "»    url: http://127.0.0.1{id}/a\n    parameters: {id: text}", "choose the host"),
    (TOOL + "»    url: '{id}'\n    parameters: {id: text}", "choose the host"),
    (TOOL + "    url: http://127.0.0.1/\n»    body: {a: 1}", "method such as POST"),
    (PAY + "    headers:\n      A: b\n»      Key: ${NO_SUCH_VARIABLE}", "export NO_SUCH_VARIABLE="),
    (PAY + "    headers:\n»      Host: '{to}'", "could change the request"),
    (PAY.replace("    par", "»    par") + "    body: {a: '{to}'}", "sum is sent nowhere"),
    (PAY + "»    cache: 1h", "only a read can be cached"),
    (PAY + "»    timeout: 0", "positive number"),
    (PAY + "»    approve: no", "always or never"),
    (PAY + "»    approve:", "has no value"),
    (PAY + "»    approve: sum >= 200", "always or never"),
    (PAY + "»    approve: {when: summ, above: 1}", "Did you mean 'sum'?"),
    (PAY + "»    approve: {when: sum}", "compared with"),
    (PAY + "»    approve: {when: sum, is: ten}", "is a number"),
    (PAY + "»    approve: {when: sum, above: 200, below: 0}", "two conditions"),
    (PAY + "»    approve: {when: to, is: anne}", "Did you mean 'ann'?"),
    (PAY + "»    approve: {when: ok, is: 1}", "true or false"),
    (NODES + "»    n: {agent: b, next: END}", "no agent 'b'"),
    (NODES + "»    n: {agent: a}", "needs next"),
    (NODES + "    n:\n      agent: a\n»      next: end", "Did you mean 'END'?"),
    (NODES + "    n: {agent: a, next: END}\n»    m: {say: Hi}", "Nothing leads"),
    (NODES + "»    n: {agent: a, next: n}", "No path leads"),
    (NODES + "    n: {agent: a, next: m}\n»    m: {say: '{n.kin}'}", "Did you mean 'kind'?"),
    (NODES + "»    n: {agent: a, input: '{m}', next: m}\n    m: {say: Hi}", "never runs before"),
    (NODES + "    n:\n      agent: a\n      next:\n»      - {when: n.kind, is: z, to: END}", "never 'z'"),
    (NODES + "    n:\n      agent: a\n      next:\n»      - to: END\n      - to: n", "Only the last"),
    (NODES + "»    input: {say: Hi}", "Rename the node"),
    (NODES + "    n: {say: Hi}\n»  fallback: m", "no node 'm'"),
    (PAY + "graph:\n  nodes:\n»    n: {tool: t, arguments: {sum: 1}, next: END}", "needs to, ok"),
    (PAY + "graph:\n  nodes:\n»    n: {tool: t, arguments: {summ: 1}, next: END}", "Did you mean 'sum'?"),
]


@pytest.mark.parametrize(("text", "fix"), MISTAKES, ids=[fix for _, fix in MISTAKES])
def test_a_mistake_names_its_line_and_the_fix(text, fix):
    line = text.count("\n", 0, text.index("»")) + 1
    with pytest.raises(ConfigError, match=rf"(?s)^app\.yaml, line {line}: .*{re.escape(fix)}"):
        load(text.replace("»", ""))


def test_an_error_does_not_show_a_variable(monkeypatch):
    monkeypatch.setenv("WHERE", "ftp://plum-orchard")
    for text in (TOOL + "    url: ${WHERE}/a", AGENT + "    model: {name: m, base_url: '${WHERE}'}"):
        with pytest.raises(ConfigError, match="http") as caught:
            load(text)
        assert "plum" not in str(caught.value)


def test_text_is_read_as_it_was_written():
    rules = "".join(
        f"      - {{keywords: [k{n}], answer: {a}}}\n" for n, a in enumerate(["no", "010", "12:30", "1.10"])
    )
    app = load(AGENT + "    model:\n      otherwise: deepseek:deepseek-flash\n      rules:\n" + rules)["app"]
    assert [app.run(f"k{n}").text for n in range(4)] == ["no", "010", "12:30", "1.10"]
    text = 'Reply {"a": 1} to {{name}}, for $5.'
    assert load(f"{AGENT}    instructions: >-\n      {text}")["app"].instructions == 'Reply {"a": 1} to {name}, for $5.'


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_alike_however_it_was_saved(encoding, ending):
    text = AGENT + "    budget: {cost: ￥2}\n    instructions: |\n      规则：简短。\n      Be kind.\n"
    app = load(text.replace("\n", ending).encode(encoding))["app"]
    assert (app.instructions, app.budget.cost) == ("规则：简短。\nBe kind.\n", Money("2 CNY"))
    with pytest.raises(ConfigError, match=r"line 7: .*full-width colon"):
        load((text + "    cache：1h\n").replace("\n", ending).encode(encoding))


def test_another_encoding_is_named_and_not_guessed():
    with pytest.raises(ConfigError, match=r"line 3: .*GBK.*UTF-8"):
        load((AGENT + "    instructions: 你是客服。").encode("gbk"))


def body(text):
    return TOOL + "    url: http://127.0.0.1/\n    method: POST\n    body:\n" + text


BOMB = "      a0: &a0 [x, x]\n" + "".join(f"      a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * 300_000, "256 KB"),
        ("[" * 100_000, "30 deep"),
        (body("      a: &a [*a]"), "inside its own anchor"),
        (body(BOMB), "10,000 values"),
        (body(f"      a: &a {'x' * 50_000}\n      b: [{'*a, ' * 30}]"), "1,000,000 characters"),
    ],
    ids=["size", "depth", "cycle", "aliases", "long aliases"],
)
def test_a_file_over_a_limit_is_refused(text, limit):
    with pytest.raises(ConfigError, match=limit):
        load(text)


def test_a_missing_file_is_named():
    with pytest.raises(ConfigError, match=r"gone\.yaml cannot be read"):
        load_yaml("gone.yaml")


def test_paths_start_from_the_file_and_an_unused_tool_is_pointed_out(caplog):
    Path("shop/book").mkdir(parents=True)
    Path("shop/book/a.md").write_text("Refunds take five days.")
    nodes = "graph: {nodes: {n: {tool: book, arguments: {query: '{input}'}, next: END}}}"
    app = load(f"journal: runs.db\nknowledge: {{book: book, spare: {{path: [book]}}}}\n{nodes}", "shop/app.yml")["app"]
    assert app.run("refunds").text == "[shop/book/a.md]\nRefunds take five days."
    assert Path("shop/runs.db").exists()
    assert [each for each in caplog.messages if "nothing uses" in each] == [
        "shop/app.yml: nothing uses spare. Add it to an agent's tools."
    ]


def test_the_published_schema_is_current():
    printed = subprocess.check_output([sys.executable, "-m", "tightrein", "schema"], text=True)
    assert printed == PUBLISHED, "Run: tightrein schema > docs/tightrein.schema.json"
    jsonschema.Draft7Validator.check_schema(json.loads(printed))
    assert not jsonschema.Draft7Validator(json.loads(printed)).is_valid({"agents": {"a": {"instruction": "Hi"}}})


@pytest.fixture
def surroundings(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "plum-orchard")
    Path("handbook").mkdir()
    Path("handbook/a.md").write_text("Refunds take five days.")


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_of_the_manual_loads_and_fits_the_schema(example, surroundings, monkeypatch):
    jsonschema.validate(yaml.safe_load(example), json.loads(PUBLISHED))
    if "mcp:" not in example:
        assert "app" in load(example)
        return
    subprocess.run(["git", "init", "-q"], check=True)
    Path("app.yaml").write_text(example)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    code = "import tightrein; print(*(each.effect for each in tightrein.load_yaml('app.yaml')['app'].tools))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["read", "idempotent", "write"]


PIECES = [*"{}[]:,-#&*!|>'\"\n\t \\%$：", "  ", "", "no", "010", "null", "{input}", "END", "[]", "{}", "1.5", "~x"]


@given(st.sampled_from([each for each in EXAMPLES if "mcp:" not in each and "knowledge:" not in each]), st.data())
def test_a_damaged_file_loads_or_names_a_line(example, data):
    words = re.findall(r"\w+|\W", example)
    for _ in range(data.draw(st.integers(1, 2))):
        words[data.draw(st.integers(0, len(words) - 1))] = data.draw(st.sampled_from(PIECES + words))
    try:
        load("".join(words))
    except ConfigError as error:
        assert re.match(r"app\.yaml, line \d+: ", str(error))
