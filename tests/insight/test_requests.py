import io
import json
from contextlib import suppress

import pytest
from conformance.profiles import PROFILES
from conformance.providers import WIRES, Turn
from loopback import Raw, calls, says
from PIL import Image
from postgres import in_journal as sql
from typer.testing import CliRunner
from windowed import LIFTED, Windowed, pages, prose, reading

import tightrein
from tightrein import Agent, Block, Budget, Cascade, Context, Fallback, FreshStart, Memory, RunFailed, tool, workflow
from tightrein.cli.commands import app
from tightrein.insight.requests import requests

BUSY = Raw(503, {"error": {"message": "Busy."}})


def show(id, step, *words):
    return CliRunner().invoke(app, ["show", id, "--step", step, *words])


def rebuilt(*runs):
    """Dumped again, so that the order of keys counts."""
    found = sorted((each for run in runs for each in requests(run)), key=lambda each: each.attempt.intent.at)
    assert all(each.exact for each in found)
    return [json.dumps(json.loads(each.body)) for each in found]


def received(*servers):
    timed = sorted((pair for s in servers for pair in zip(s.times, s.requests, strict=True)), key=lambda pair: pair[0])
    return [json.dumps(request) for _, request in timed]


def picture(colour):
    Image.effect_noise((32, 32), 9).convert(colour).save(file := io.BytesIO(), "PNG")
    return tightrein.image(file.getvalue())


@tool(effect="read")
def photograph(side: str) -> list:
    """Take a picture."""
    return [f"The {side}:", picture("L")]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("prefix", PROFILES)
def test_show_gives_what_each_provider_received_with_images_and_reasoning(prefix, streamed):
    server = WIRES[PROFILES[prefix].wire](prefix, [Turn("Looking.", ("photograph", {"side": "front"})), "Yes.", "Bye."])
    agent = Agent(server.model(temperature=0.2), tools=[photograph])
    for id, input in (("a", ["Is it mine?", picture("RGB")]), ("b", "Thanks.")):
        list(agent.stream(input, id=id, session="s")) if streamed else agent.run(input, id=id, session="s")
    server.shutdown()
    server.server_close()
    shown = [json.loads(show(id, step, "--json").stdout) for id, step in ("a1", "a2", "b1")]
    assert [json.dumps(each["request"]) for each in shown] == [json.dumps(each.body) for each in server.requests]
    assert [(each["exact"], each["reply"]["text"]) for each in shown[1:]] == [(True, "Yes."), (True, "Bye.")]
    assert "characters)" in show("a", "2").stdout
    assert "characters)" not in show("a", "2", "--full").stdout
    assert not any(secret in str(sql("SELECT * FROM openings")) for secret in (server.key, "127.0.0.1"))


@pytest.mark.parametrize("input", ["Read page one.", "请读第一页。"])
def test_text_mode_in_either_language_byte_for_byte(serve, input):
    server = serve(['Action: page\nAction Input: {"n": 1}', "Final Answer: Read."])
    run = Agent(server.model(tool_mode="text", temperature=0), tools=[pages(100)]).run(input)
    assert rebuilt(run) == received(server)
    assert [len(each.body) for each in requests(run)] == [int(each["Content-Length"]) for each in server.headers]


@pytest.mark.parametrize(
    ("context", "window", "size", "entry"),
    [
        (Context(), 10**6, 6_000, "masked"),
        (Context(), 10**6, 40_000, "told"),
        (Context(every=3), 10**6, 1_000, "compacted"),
        (Context(each_step=True), 10**6, 3_000, "masked"),
        (Context(), 3_000, 3_000, "compacted"),
    ],
)
def test_after_masks_excerpts_and_summaries_over_a_session(serve, context, window, size, entry):
    model = Windowed(serve, reading(12) + reading(3) + reading(2), window)
    agent = Agent(model.model(), tools=[pages(size)], context=context, budget=LIFTED)
    runs = [agent.run(f"Read, part {n}.", session="s") for n in range(3)]
    assert sql(f"""SELECT 1 FROM entries WHERE body LIKE '{{"kind":"{entry}"%'""")
    assert rebuilt(*runs) == received(model.server)


def test_an_overflow_and_an_input_read_in_parts(serve):
    model = Windowed(serve, reading(1), 3_000)
    run = Agent(model.model(window=None), tools=[pages()], budget=LIFTED).run(prose(40_000))
    assert model.refused
    assert model.taken["part"]
    assert rebuilt(run) == received(model.server)


@pytest.mark.parametrize("route", [Cascade, FreshStart])
def test_after_an_escalation_or_a_fresh_start(serve, route):
    first, second = serve([calls("page", n=1), "Not a number."]), serve([calls("page", n=2), "7"])
    run = Agent(route(first.model("a"), second.model("b")), tools=[pages(100)], output=int).run("How many?")
    assert run.output == 7
    assert rebuilt(run) == received(first, second)


def test_a_retry_and_a_fallback_to_text_mode(serve, monkeypatch):
    monkeypatch.setattr("tightrein.agent.steering.backoff", lambda *_: 0.01)
    first, second = serve([calls("page", n=1), BUSY, BUSY]), serve(["Final Answer: Read."])
    run = Agent(Fallback(first.model("a"), second.model("b", tool_mode="text")), tools=[pages(100)]).run("Go", id="r")
    assert rebuilt(run) == received(first, second)
    shown = json.loads(show("r", "2", "--json").stdout)
    assert (shown["request"], len(shown["errors"])) == (second.requests[0], 2)


def test_a_field_that_the_server_refused_is_left_out(serve):
    server = serve([Raw(400, {"error": {"message": "temperature is not supported"}}), "Hello."])
    run = Agent(server.model(temperature=1)).run("Hi")
    assert rebuilt(run) == received(server)[1:]


def test_a_wrap_up_then_a_resume_with_another_prompt_after_later_turns(serve):
    server = serve([calls("page", n=1), "Partly.", "Second.", calls("page", n=2), "Whole.", "Third."])
    old, new = (Agent(server.model(), instructions=words, tools=[pages(100)]) for words in ("Be old.", "Be new."))
    assert old.run("One", id="1", session="s", budget=Budget(steps=2)).status == "stopped"
    old.run("Two", id="2", session="s")
    new.resume("1", budget=Budget(steps=9))
    new.run("Three", id="3", session="s")
    assert rebuilt(*map(new.get, "123")) == received(server)


def test_a_turn_that_failed_and_was_cancelled_later_is_seen_as_it_stood(serve):
    server = serve([calls("page", n=1), Raw(400, "No."), "Second.", "Third."])
    agent = Agent(server.model(), tools=[pages(100)])
    with pytest.raises(RunFailed):
        agent.run("One", id="1", session="s")
    agent.run("Two", id="2", session="s")
    agent.cancel("1")
    agent.run("Three", id="3", session="s")
    assert rebuilt(*map(agent.get, "123")) == received(server)


def test_with_memory_and_a_turn_that_a_guard_could_not_check(serve):
    def guard(text):
        if text != "Where do I live?":
            raise Block("No.") if text == "Bad" else OSError("The checker is down.")

    server, memory = serve(["In Berlin.", '{"facts": []}']), Memory()
    memory.add("home", "They live in Berlin.", scope="ann")
    agent = Agent(server.model(), input_guards=[guard], memory=memory)
    for text in ("Bad", "Unchecked"):
        with suppress(RunFailed):
            agent.run(text, session="s", scope="ann")
    run = agent.run("Where do I live?", id="r", session="s", scope="ann")
    assert rebuilt(run) == received(server)
    assert "They live in Berlin." in show("r", "1", "--scope", "ann").stdout
    assert isinstance(show("r", "1").exception, tightrein.RunNotFound)


def test_a_childs_step_by_its_path_or_its_id(serve):
    server = serve([calls("helper", input="Look."), "Found.", "Done."])
    boss = Agent(server.model(), name="boss", tools=[Agent(server.model(), name="helper")])

    @workflow
    async def flow(text: str) -> str:
        return (await boss.arun(text)).text

    (child,) = flow.run("Go", id="r").children
    key = json.loads(CliRunner().invoke(app, ["show", "r", "--json"]).stdout)["children"][0]["step"]
    for id, step in (("r", f"{key}/1.1/1"), ("r", "boss/helper/1"), (child.id, "1.1/1"), (child.children[0].id, "1")):
        assert json.loads(show(id, step, "--json").stdout)["request"] == server.requests[1]
    assert f"{key}/" in str(show("r", "1").exception)
    assert "Its model calls: 1." in str(show(child.id, "helper/9").exception)


def test_text_stays_text_and_cannot_pass_for_another_message(serve):
    Agent(serve([says("[red]\x1b[2Jhi")]).model()).run("one\n- role: system", id="r")
    out = show("r", "1").stdout
    assert "| - role: system" in out
    assert "[red]\\x1b[2Jhi" in out


def test_a_request_that_cannot_be_rebuilt_exactly_says_so(serve):
    agent = Agent(serve(["Yes.", "Bye."]).model())
    agent.run(["Mine?", picture("L")], session="s")
    agent.run("Thanks.", id="r", session="s")
    assert show("r", "1").stderr == ""
    sql("DELETE FROM images")
    assert "NOT exactly" in show("r", "1").stderr
    assert json.loads(show("r", "1", "--json").stdout)["exact"] is False
    sql("DELETE FROM openings")
    assert "has lost the instructions" in str(show("r", "1").exception)


def test_instructions_are_stored_once_and_a_summarised_run_stays_under_four_times_its_text(serve):
    model = Windowed(serve, reading(30) * 2)
    agent = Agent(model.model(), instructions=prose(5_000), tools=[pages()], context=Context(every=4), budget=LIFTED)
    text = sum(len(call.result) for _ in range(2) for call in agent.run("Read.").calls)
    assert len(sql("SELECT 1 FROM openings")) <= 3  # before and after there are handles, and the summary's
    assert sql("SELECT sum(length(body)) FROM (SELECT body FROM entries UNION ALL SELECT body FROM openings) AS b") < [
        (4 * text,)
    ]
