import json
import time

import pytest
from loopback import Raw, says

from tightrein import (
    Agent,
    Block,
    Budget,
    ConfigError,
    Context,
    ContextOverflow,
    Memory,
    Price,
    ProviderError,
    events,
    tool,
)
from tightrein.testing import ScriptedModel, call

MEMORY = Memory()


def fact(topic, text, kind="conclusion", replaces=""):
    return {"topic": topic, "text": text, "kind": kind, "replaces": replaces}


def notes(*facts, forget=()):
    return json.dumps({"facts": facts, "forget": forget}, ensure_ascii=False)


def tell(input, reply, scope="ann", **options):
    """A run after which the memory's model gives this reply."""
    return Agent(ScriptedModel("Noted."), memory=Memory(model=ScriptedModel(reply))).run(input, scope=scope, **options)


def sent(model, index=-1):
    return "\n".join(message["content"] or "" for message in model.requests[index]["messages"])


def seen_with(input, scope="ann", session=None, **options):
    """What the agent's model is sent for this input."""
    model = ScriptedModel("Fine.")
    Agent(model, memory=Memory(model=ScriptedModel(notes()), **options)).run(input, scope=scope, session=session)
    return sent(model)


def stored(scope="ann"):
    return {each.topic: each.text for each in MEMORY.facts(scope=scope)}


@tool(effect="write")
def book():
    return "booked"


def parked(reply):
    """Begins a run, and returns the function that lets it end with this reply from the memory's model."""
    agent = Agent(ScriptedModel([call("book"), "Booked."]), tools=[book], memory=Memory(model=ScriptedModel(reply)))
    run = agent.run("Forget the train, and book it.", scope="ann")
    run.pending[0].approve()
    time.sleep(0.002)
    return lambda: agent.resume(run.id, scope="ann").output


@pytest.mark.parametrize(
    ("said", "kept", "other", "asked"),
    [
        ("I can't eat peanuts.", "The user is allergic to peanuts.", "The user drives a Volvo.", "Is peanut oil safe?"),
        ("我不能吃花生。", "用户对花生过敏。", "用户开一辆沃尔沃。", "花生油可以用吗？"),
    ],
)
def test_a_fact_reaches_later_runs_that_it_bears_on_in_its_scope_alone(said, kept, other, asked):
    run = tell(said, notes(fact("allergy", kept), fact("car", other)))
    assert [(each.kind, each.run) for each in MEMORY.facts(scope="ann")] == [("conclusion", run.id)] * 2
    assert kept in (seen := seen_with(asked)) and other not in seen
    assert kept not in seen_with(asked, scope="bob") and stored("bob") == {}


def test_the_agents_model_notes_by_default_within_the_runs_cost_but_not_its_steps(serve):
    server = serve([says("Hello.", usage=(100, 10)), says(notes(fact("name", "Ann.")), usage=(300, 20))])
    agent = Agent(server.model(), memory=Memory(), budget=Budget(steps=1))
    run = agent.run("I am Ann.", id="r", scope="ann")
    assert (run.output, run.usage.total_tokens, stored()) == ("Hello.", 430, {"name": "Ann."})
    assert agent.resume("r", scope="ann").cost == run.cost and len(server.requests) == 2


def test_the_noting_call_sees_the_input_the_answer_and_a_few_facts_but_no_step():
    @tool(effect="read")
    def track(parcel: str):
        return "RAW-RESULT"

    MEMORY.add("address", "Parcels go to the office.", scope="ann")
    MEMORY.add("address", "Parcels go to Bob.", scope="bob")
    for number in range(50):
        MEMORY.add(f"filler {number}", "Unrelated.", scope="ann")
    noter = ScriptedModel(notes())
    model = ScriptedModel([call("track", parcel="RAW-ARGUMENT"), "In Chengdu."])
    Agent(model, tools=[track], memory=Memory(model=noter)).run("Where is my parcel?", scope="ann")
    assert all(part in sent(noter) for part in ("Where is my parcel?", "In Chengdu.", "address", "the office"))
    assert "RAW" not in sent(noter) and "Bob" not in sent(noter) and sent(noter).count("Unrelated") == 11


def test_runs_with_no_scope_share_nothing_unless_there_is_a_single_user(caplog):
    noter, single = ScriptedModel(notes(fact("name", "The name is Ann."))), Memory(single_user=True)
    assert Agent(ScriptedModel("Hi."), memory=Memory(model=noter)).run("I am Ann.").output == "Hi."
    assert noter.requests == [] and single.facts() == [] and "single_user=True" in caplog.text
    Agent(ScriptedModel("Hi."), memory=Memory(model=noter, single_user=True)).run("I am Ann.")
    assert "is Ann" in seen_with("My name?", scope=None, single_user=True)
    assert "is Ann" not in seen_with("My name?", scope=None) + seen_with("My name?", scope="bob", single_user=True)


def test_preferences_go_with_any_request_but_leave_room_for_related_facts():
    MEMORY.add("allergy", "Allergic to peanuts.", scope="ann")
    tell("以后都用中文回答。", notes(fact("language", "用中文回答。", "preference")))
    assert "用中文回答" in seen_with("What is 2 + 2?")
    for number in range(9):
        MEMORY.add(f"style {number}", "A standing wish.", kind="preference", scope="ann")
    seen = seen_with("Are peanuts nuts?")
    assert (seen.count("A standing wish."), "Allergic" in seen) == (4, True)
    assert "wish" not in seen_with("Are peanuts nuts?", recall=0)


def test_the_fact_with_the_rarer_word_wins():
    MEMORY.add("lisbon", "The Lisbon trip is in May.", scope="ann")
    for city in ("Oslo", "Rome", "Bern"):
        MEMORY.add(city, f"The {city} office closed.", scope="ann")
    seen = seen_with("Is there a Lisbon office?", recall=1)
    assert "in May" in seen and "closed" not in seen


def test_a_session_is_sent_a_fact_once_and_again_when_it_changes_back():
    counts = []
    for text in ("Use French.", "Use French.", "Use German.", "Use French."):
        MEMORY.add("language", text, kind="preference", scope="ann")
        seen = seen_with("Go on.", session="s")
        counts.append((seen.count("French"), seen.count("German")))
    assert counts == [(1, 0), (1, 0), (1, 1), (2, 1)]


def test_a_resumed_run_keeps_the_facts_that_it_began_with():
    MEMORY.add("seat", "Books aisle seats.", scope="ann")
    model = ScriptedModel([call("book"), "Booked.", notes()])
    agent = Agent(model, tools=[book], memory=MEMORY)
    agent.run("Book a seat.", id="r", scope="ann").pending[0].approve()
    MEMORY.add("seat", "Books window seats.", scope="ann")
    agent.resume("r", scope="ann")
    assert "aisle" in sent(model, 1) and "window" not in sent(model, 1)


@pytest.mark.parametrize(
    "newer",
    [
        fact("home city", "Berlin."),
        fact("Home_City", "Berlin."),
        fact("the user's city of home", "Berlin."),
        fact("居住地", "Berlin.", replaces="home city"),
    ],
)
def test_a_newer_fact_replaces_the_older_and_a_slow_older_run_does_not(newer):
    tell("I live in Leeds.", notes(fact("home city", "Leeds."), fact("pet", "A cat.")))
    finish = parked(notes(newer | {"text": "York."}, fact("job", "A nurse.")))
    tell("我搬到柏林了。", notes(newer))
    assert finish() == "Booked."
    assert stored() == {"home city": "Berlin.", "pet": "A cat.", "job": "A nurse."}


def test_topics_that_differ_in_a_letter_or_a_sign_stay_apart():
    topics = ["plan", "plan a", "plan b", "c++", "c#", "trip 3 4", "trip 4 3"]
    for topic in topics:
        MEMORY.add(topic, "Something.", scope="ann")
    assert sorted(stored()) == sorted(topics)


def test_forget_that_removes_the_fact_though_it_shares_no_word_and_the_model_repeats_it():
    tell("I live in Leeds.", notes(fact("home city", "Leeds."), fact("pet", "A cat.")))
    noter = ScriptedModel(notes(fact("home city", "Leeds."), forget=["Home city"]))
    Agent(ScriptedModel("好的。"), memory=Memory(model=noter)).run("忘掉刚才那条。", scope="ann")
    assert "Leeds" in sent(noter) and stored() == {"pet": "A cat."}
    tell("I live in Leeds after all.", notes(fact("home city", "Leeds.")))
    assert "home city" in stored()


def test_a_model_that_echoes_and_forgets_unasked_changes_nothing():
    MEMORY.add("home city", "Leeds.", scope="ann")
    MEMORY.add("pet", "A cat.", scope="ann")
    echo = fact("pet", "A cat.", "preference", replaces="home city")
    tell("What is the capital of France?", notes(echo, forget=["home city", "pet"]))
    assert [each.kind for each in MEMORY.facts(scope="ann")] == ["conclusion"] * 2


def test_a_slow_older_run_does_not_forget_a_newer_fact():
    finish = parked(notes(forget=["home city"]))
    tell("I live in Berlin.", notes(fact("home city", "Berlin.")))
    finish()
    assert stored() == {"home city": "Berlin."}


@pytest.mark.parametrize(
    "forget",
    [
        lambda: MEMORY.forget("home city", scope="ann"),
        lambda: MEMORY.forget_all(scope="ann"),
        lambda: tell("Forget that.", notes(forget=["home city"])),
    ],
)
def test_an_older_run_does_not_bring_a_forgotten_fact_back_under_any_topic(forget):
    MEMORY.add("home city", "Leeds.", scope="ann")
    MEMORY.add("home city", "Hull.", scope="bob")
    finish = parked(notes(fact("home city", "Leeds."), fact("residence", "Lives in Leeds.")))
    assert forget()
    finish()
    assert (stored(), stored("bob")) == ({}, {"home city": "Hull."})


@pytest.mark.parametrize("forget", [[], ["pet"]])
def test_a_run_that_died_after_noting_neither_asks_again_nor_brings_a_fact_back(forget, monkeypatch):
    MEMORY.add("pet", "A cat.", scope="ann")
    noter = ScriptedModel(notes(fact("home city", "Leeds."), fact("pet", "A cat."), forget=forget))
    agent = Agent(ScriptedModel("Noted."), memory=Memory(model=noter))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("tightrein.gate.gate.Gate.close", lambda *_: 1 / 0)
        agent.run("I live in Leeds. Forget my cat.", id="r", scope="ann")
    time.sleep(0.002)
    assert forget or MEMORY.forget("home city", scope="ann")
    assert agent.resume("r", scope="ann").output == "Noted." and len(noter.requests) == 1
    assert stored() == ({"home city": "Leeds."} if forget else {"pet": "A cat."})


@pytest.mark.parametrize(
    ("topic", "text"),
    [
        ("account", "The key is sk-Abc123hunter2xyz."),
        ("account", "password=hunter2"),
        ("account", "The password for the router is hunter2"),
        ("账号", "用户的密码是hunter2。"),
        ("wifi password", "It was set to hunter2"),
    ],
)
def test_credentials_are_not_stored(topic, text):
    tell("Hello.", notes(fact(topic, text)))
    MEMORY.add(topic, text, scope="bob")
    assert stored() == stored("bob") and "***" in stored()[topic] and "hunter2" not in stored()[topic]


def test_credentials_do_not_reach_the_noting_model():
    noter = ScriptedModel(notes())
    Agent(ScriptedModel("api_key=hunter3"), memory=Memory(model=noter)).run("My password is hunter2", scope="ann")
    assert "hunter" not in sent(noter)


@pytest.mark.parametrize(
    "reply",
    [
        "Nothing to note.",
        "",
        '{"facts": [{"topic": "a", "text": "cut of',
        '{"facts": "none", "forget": {"pet": 1}}',
        '{"facts": [null, 3, {"topic": 1, "text": []}, {"topic": " ", "text": "x"}], "forget": [null, ""]}',
        notes(fact("essay", "长" * 134)),
        call("book"),
        ProviderError("Down."),
        ContextOverflow("Too long."),
    ],
)
def test_a_noting_call_that_goes_wrong_leaves_the_run_done_and_the_memory_alone(reply):
    MEMORY.add("pet", "A cat.", scope="ann")
    run = tell("Forget it.", [reply])
    assert (run.output, run.steps[-1].key, stored()) == ("Noted.", "m", {"pet": "A cat."})


def test_a_good_fact_is_found_among_thoughts_a_fence_and_bad_ones():
    reply = notes(fact("", "No topic."), {"topic": "pet", "text": "A\ncat.\0"})
    tell("Hello.", f"<think>{{hm}}</think>Here:\n```json\n{reply}\n```")
    assert stored() == {"pet": "A cat."}


@pytest.mark.parametrize("price", [Price(1e6, 1e6), None])
def test_a_noting_call_that_the_budget_cannot_cover_is_not_made(price):
    noter = ScriptedModel(notes(fact("pet", "A cat.")), price=price)
    run = Agent(ScriptedModel("Hi."), memory=Memory(model=noter), budget=Budget(cost=1)).run("Hello.", scope="ann")
    assert (run.output, noter.requests) == ("Hi.", [])


def test_time_that_runs_out_while_noting_leaves_the_run_done(serve):
    server = serve(lambda _: time.sleep(4) or notes(fact("pet", "A cat.")))
    agent = Agent(ScriptedModel("Hi."), memory=Memory(model=server.model()), budget=Budget(seconds=2))
    run = agent.run("Hello.", scope="ann")
    assert (run.output, run.steps[-1].errors, stored()) == ("Hi.", ("Cut short: time.",), {})


@pytest.mark.parametrize("reply", [notes(fact("pet", "A cat.")), Raw(400, "no")])
def test_a_stream_carries_the_answer_once_whatever_comes_of_noting(serve, reply):
    agent = Agent(ScriptedModel("Hi."), memory=Memory(model=serve([reply]).model()))
    shown = [each for each in agent.stream("Hello.", scope="ann") if isinstance(each, events.Text | events.Withdrawn)]
    assert shown == [events.Text("Hi.")]


def test_nothing_is_noted_from_a_run_that_is_not_done():
    def refuse(text):
        raise Block("No.")

    noter = ScriptedModel(notes(fact("pet", "A cat.")))
    run = Agent(ScriptedModel("Hi."), output_guards=[refuse], memory=Memory(model=noter)).run("Hello.", scope="ann")
    assert (run.status, noter.requests) == ("stopped", [])


def test_a_full_scope_lets_the_oldest_of_that_kind_go():
    memory, place = Memory(), {"scope": "full", "journal": ":memory:"}
    memory.add("language", "Use French.", kind="preference", **place)
    memory.add("first", "The oldest.", **place)
    time.sleep(0.002)
    for number in range(200):
        memory.add(f"topic {number}", "Something.", **place)
    topics = [each.topic for each in memory.facts(**place)]
    assert (len(topics), "first" in topics, topics[-1]) == (201, False, "language")


def test_facts_are_in_the_agents_journal_and_reading_creates_none(folder):
    assert (stored(), MEMORY.forget("pet", scope="ann"), list(folder.iterdir())) == ({}, False, [])
    agent = Agent(ScriptedModel(["Hi.", notes(fact("pet", "A cat."))]), memory=MEMORY, journal="own.db")
    agent.run("Hello.", scope="ann")
    assert stored() == {} and MEMORY.forget_all(scope="ann", journal=agent.journal) == 1


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda: Memory(recall=-1), "recall"),
        (lambda: Memory(single_user="no"), "single_user"),
        (lambda: MEMORY.facts(), "single_user=True"),
        (lambda: Memory(single_user=True).forget_all(scope=""), "scope"),
        (lambda: MEMORY.add("pet", "x" * 401, scope="ann"), "400 bytes"),
        (lambda: MEMORY.add("", "A cat.", scope="ann"), "topic"),
        (lambda: MEMORY.add("pet", "A cat.", kind="rumour", scope="ann"), "preference"),
    ],
)
def test_a_mistake_is_named(mistake, named):
    with pytest.raises(ConfigError, match=named):
        mistake()


def test_a_preference_stays_in_view_across_summaries_until_it_is_forgotten():
    model, summariser = ScriptedModel(lambda _: "Noted."), ScriptedModel(lambda _: '{"preferences":[],"summary":"."}')
    memory = Memory(model=ScriptedModel(lambda _: notes()))
    memory.add("style", "Sign as Bob.", kind="preference", scope="ann")
    agent = Agent(model, memory=memory, context=Context(every=2, model=summariser))
    for turn in range(20):
        if turn == 12:
            memory.forget("style", scope="ann")
        agent.run(f"Parcel {turn}.", session="s", scope="ann")
    seen = [str(request).count("Sign as Bob.") for request in model.requests]
    assert (seen[:12], seen[-1]) == ([1] * 12, 0)
