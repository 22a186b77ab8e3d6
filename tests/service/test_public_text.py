"""What callers who are not of the staff are told, by every way that the service has of telling them."""

import base64
import json

import openai
from client import api
from loopback import calls
from receiver import Receiver
from served import TOKEN, until
from support_app import support

from tightrein import Agent, hand_off, tool
from tightrein.cli.targets import load_all
from tightrein.testing import ScriptedModel

SECRET = "whsec_" + base64.b64encode(b"a fake secret for these tests...").decode()
WAIT = "您的请求正在由人工客服处理，请稍候。"


def desk():
    return support(model=ScriptedModel([]))[0]


def all_that_is_told(client, receiver, id, status):
    shop = client.token("submit")
    client.reach(id, status)
    hook = until(lambda: [each.json for each in receiver.got if (each.json["id"], each.json["status"]) == (id, status)])
    seen = [client.get(each, headers=shop).json() for each in (f"/runs/{id}", "/runs")]
    if status != "waiting":
        seen.append(client.get(f"/runs/{id}/events", headers=shop).text)
    assert hook[0]["text"] == seen[0]["text"]
    return seen[0]["text"], json.dumps([hook, seen], ensure_ascii=False)


def test_the_support_app_serves_the_desk_alone():
    assert ([*load_all("support")[0]], [*load_all("support:parcel")[0]]) == (["desk"], ["parcel"])


def test_the_desks_callers_are_told_only_what_is_meant_for_a_customer(monkeypatch):
    monkeypatch.setenv("TIGHTREIN_WEBHOOK_SECRET", SECRET)
    with Receiver() as receiver, api(desk(), webhook_hosts=(receiver.host,)) as client:
        for id, input, status, text, theirs in [
            ("t1", "A1004 我要退款", "waiting", WAIT, "not under"),
            ("t2", "I want to talk to a human", "handed_off", "A colleague will take over", "It is no policy"),
            ("t3", "Refund A1006", "done", "We have refunded", "Paid ¥"),
            ("t4", "My order A1001 never arrived", "failed", "A colleague is looking", "script"),
        ]:
            client.submit(id, input, "desk", webhook=receiver.url)
            said, everything = all_that_is_told(client, receiver, id, status)
            assert said.startswith(text)
            assert theirs.lower() not in everything.lower()
            assert status == "done" or theirs.lower() in client.get(f"/runs/{id}").text.lower()


def test_a_chat_with_the_desk_outlasts_an_approval():
    with api(desk()) as client, openai.OpenAI(base_url=f"{client.host.url}/v1", api_key=TOKEN) as sdk:
        messages = []

        def say(text):
            messages.append({"role": "user", "content": text})
            done = sdk.chat.completions.create(model="desk", messages=messages)
            messages.append({"role": "assistant", "content": done.choices[0].message.content})
            return done.id, messages[-1]["content"]

        say("我要退款")
        id, said = say("A1004")
        assert said == f"{WAIT}\n\n({id})"
        client.decide(id, client.get("/pendings").json()["items"][0]["step"], "approve")
        session = client.reach(id, "done")["session"]
        id, said = say("退款 A1004")
        assert (said, client.reach(id, "done")["session"]) == ("订单 A1004 此前已经退款。", session)


def test_a_guarded_agents_held_words_reach_no_webhook_or_list(serve, monkeypatch):
    @tool(effect="read")
    def look() -> str:
        """Look."""
        return "HELD result"

    @tool(effect="write")
    def pay() -> None:
        """Pay."""

    monkeypatch.setenv("TIGHTREIN_WEBHOOK_SECRET", SECRET)
    model = serve([calls("hand_off", reason="HELD reason"), calls("look"), calls("pay")]).model()
    agent = Agent(model, tools=[look, pay, hand_off], finish=lambda run: "Rewritten.")
    with Receiver() as receiver, api(agent, webhook_hosts=(receiver.host,)) as client:
        client.submit("t1", webhook=receiver.url)
        assert "HELD" not in all_that_is_told(client, receiver, "t1", "handed_off")[1]
        assert client.get("/runs").json()["items"][0]["reason"] == "HELD reason"
        client.submit("t2", webhook=receiver.url)
        client.reach("t2", "waiting")
        assert "HELD result" in client.post("/runs/t2/cancel").json()["text"]
        assert "HELD" not in all_that_is_told(client, receiver, "t2", "cancelled")[1]


def test_a_public_text_that_raises_gives_nothing_away(serve):
    class Broken(Agent):
        def public_text(self, run):
            raise ValueError(run.text)

    with api(Broken(serve(lambda _: "HELD").model())) as client:
        body = {"model": "agent", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
        streamed = client.post("/v1/chat/completions", json=body).text
        assert ("The run is done." in streamed, "HELD" in streamed) == (True, False)
