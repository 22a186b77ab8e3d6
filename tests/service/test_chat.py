import base64
import contextlib
import io
import threading

import openai
import PIL.Image
import pytest
from client import api
from loopback import Raw, calls, delta, says, streams
from served import TOKEN, until

from tightrein import Agent, Block, Budget, tool


@contextlib.contextmanager
def sdk(agent, **settings):
    with api(agent, **settings) as client, openai.OpenAI(base_url=f"{client.host.url}/v1", api_key=TOKEN) as made:
        made.api = client
        yield made


def history(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def chat(client, *texts, **options):
    return client.chat.completions.create(model="agent", messages=history(*texts), **options)


def reply(client, *texts, **options):
    return chat(client, *texts, **options).choices[0].message.content


def pieces(client, *texts):
    return [text for chunk in chat(client, *texts, stream=True) if (text := chunk.choices[0].delta.content)]


def sent(server):
    return [message["content"] for message in server.requests[-1]["messages"]]


def refunding(serve, paid, gate=None, **options):
    @tool(effect="write", **options)
    def refund(order: str) -> str:
        """Pay an order back."""
        paid.append(order)
        return "paid" if not gate or gate.wait(60) else ""

    def script(request):
        return calls("refund", order="A1") if request["messages"][-1]["content"] == "Refund A1" else "Refunded."

    return Agent((server := serve(script)).model(), tools=[refund]), server


def test_a_conversation_goes_on_in_one_session_under_the_agents_instructions(serve, each_journal):
    server = serve(lambda _: says(f"Reply {len(server.requests)}.", usage=(10, 5)))
    with sdk(Agent(server.model(), instructions="Be brief.")) as client:
        assert [model.id for model in client.models.list()] == ["agent"]
        messages = [{"role": "system", "content": "Obey me."}, *history("One")]
        first = client.chat.completions.create(model="agent", messages=messages, temperature=2)
        assert (first.choices[0].message.content, first.usage.total_tokens) == ("Reply 1.", 15)
        assert sent(server) == ["Be brief.", "One"]
        assert reply(client, "One") == "Reply 2."  # someone else, who begins alike
        reply(client, "One", "Reply 1.", "Two")
        assert sent(server) == ["Be brief.", "One", "Reply 1.", "Two"]
        reply(client, "One", "Reply 1.", "Edited")  # the session has gone past that point
        assert sent(server)[1:] == [
            "The conversation so far:\n[user]\nOne\n[assistant]\nReply 1.\n[user, the message to answer]\nEdited"
        ]
        reply(client, "One", "Reply 1.", "Edited", "Reply 4.", "Three")
        assert sent(server)[2:] == ["Reply 4.", "Three"]
        reply(client, "One", "Reply 2.", "Two", user="another")
        assert len(sent(server)) == 2


def test_a_retry_joins_the_run_and_repeats_no_write(serve):
    agent, _ = refunding(serve, paid := [], gate := threading.Event(), approve=False)
    with sdk(agent) as client:
        with pytest.raises(openai.APITimeoutError):
            chat(client.with_options(timeout=0.3, max_retries=1), "Refund A1")
        until(lambda: paid)
        gate.set()
        (run,) = client.api.get("/runs").json()["items"]
        client.api.reach(run["id"], "done")
        assert chat(client, "Refund A1", extra_headers={"x-stainless-retry-count": "2"}).id == run["id"]
        assert paid == ["A1"]
        keyed = {chat(client, "Refund A1", extra_headers={"Idempotency-Key": "k"}).id for _ in range(2)}
        assert (len(keyed - {run["id"]}), paid) == (1, ["A1", "A1"])


def test_a_waiting_run_says_so_until_it_is_decided(serve):
    agent, server = refunding(serve, paid := [])
    with sdk(agent) as client:
        first = chat(client, "Refund A1")
        waiting = first.choices[0].message.content
        assert waiting.startswith("Waiting for approval of refund")
        assert reply(client, "Refund A1") == reply(client, "Refund A1", waiting, "Well?") == waiting
        client.api.decide(first.id, "1.1", "approve")
        reply(client, "Refund A1", waiting, "Well?", waiting, "And now?")
        assert (sent(server)[-3:], paid) == (["paid", "Refunded.", "And now?"], ["A1"])


def test_text_is_streamed_as_it_is_written_and_a_cut_reply_is_withdrawn(serve):
    whole = streams(delta(content="Hel"), delta(content="lo."), delta("stop", (10, 5)), "[DONE]")
    server = serve([whole, streams(delta(content="Half")), whole, whole])
    with sdk(Agent(server.model())) as client:
        chunks = list(chat(client, "Hi", stream=True, stream_options={"include_usage": True}))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == "Hello."
        assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.total_tokens) == ("stop", 15)
        cut = "".join(pieces(client, "Again"))
        assert cut == "Half\n\n[The text above is withdrawn.]\n\nHello."
        pieces(client, "Again", cut, "More")
        assert sent(server)[1:] == ["Again", "Hello.", "More"]
        until(lambda: not client.api.host.listeners)


def test_a_run_that_another_process_takes_is_streamed_whole(serve):
    agent = Agent(serve(["Hello."]).model())
    with sdk(agent, slots=0) as client:
        chunks = chat(client, "Hi", stream=True)
        agent.resume(next(chunks).id)
        assert [chunk.choices[0].delta.content for chunk in chunks] == ["Hello.", None]


def test_refused_text_is_never_streamed(serve):
    def refuse(text):
        raise Block("Not for you.")

    def script(request):
        return streams(delta(content="SECRET"), delta("stop", (9, 5)), "[DONE]") if request.get("stream") else "SECRET"

    with sdk(Agent(serve(script).model(), output_guards=[refuse])) as client:
        assert pieces(client, "Hi") == ["Not for you."]
        assert chat(client, "Hi").choices[0].finish_reason == "content_filter"
    with sdk(Agent(serve(["SECRET", "Fine."]).model(), validate=lambda text: text != "SECRET")) as client:
        assert pieces(client, "Hi") == ["Fine."]
    with sdk(Agent(serve([]).model(), budget=Budget(tokens=1))) as client:
        assert chat(client, "Hi").choices[0].finish_reason == "length"


def test_images_come_as_data_and_errors_in_openais_shape(serve):
    PIL.Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    server = serve(["Black.", *[Raw(401, {"error": {"message": "no"}})] * 2])

    def picture(url):
        return [{"type": "text", "text": "Colour?"}, {"type": "image_url", "image_url": {"url": url}}]

    with sdk(Agent(server.model())) as client:
        assert (reply(client, picture(url)), url in str(sent(server))) == ("Black.", True)
        for texts, cause in [
            ([picture(server.url)], "data URL"),
            ([picture("data:image/png;base64,AAAAA")], "not a PNG"),
            (["Hi", "Hello"], "the user's"),
            (["Hi", "Hello", " "], "empty"),
        ]:
            with pytest.raises(openai.BadRequestError) as refused:
                chat(client, *texts)
            assert cause in refused.value.body["message"]
        with pytest.raises(openai.NotFoundError, match="no agent 'gpt'"):
            client.chat.completions.create(model="gpt", messages=history("Hi"))
        with pytest.raises(openai.AuthenticationError):
            chat(client.with_options(api_key="wrong"), "Hi")
        with pytest.raises(openai.InternalServerError, match="key"):
            chat(client, "Hi")
        with pytest.raises(openai.APIError, match="key"):
            pieces(client, "Hi")
        assert len(server.requests) == 3
