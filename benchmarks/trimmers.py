"""The peers' ways of shortening a history, each by its own code. One takes a run and a setting, and returns a score.

Imports are inside the functions, so that tightrein's own figures need no peer.
"""

import asyncio
import json
from functools import partial
from itertools import product
from types import SimpleNamespace

from recorded import STAND_IN, WINDOW, Recording, Score, Unfaithful, replies, serving, simulated


class _LangChain:
    """A run as LangChain's messages, and back. What is unchanged comes back byte for byte."""

    def __init__(self, run):
        from langchain_core.messages import convert_to_messages

        self._recorded = run["messages"]
        self.messages = convert_to_messages([each | {"id": str(n)} for n, each in enumerate(self._recorded)])

    def plain(self, messages):
        return [self._plain(each) for each in messages]

    def _plain(self, message):
        if not (message.id or "").isdigit():
            return {"role": "user", "content": message.content}
        recorded, before = self._recorded[int(message.id)], self.messages[int(message.id)]
        if message is before:
            return recorded
        calls = [
            call if new == old else {"function": {"name": new["name"], "arguments": json.dumps(new["args"])}}
            for call, new, old in zip(
                recorded.get("tool_calls") or [],
                getattr(message, "tool_calls", []),
                getattr(before, "tool_calls", []),
                strict=True,
            )
        ]
        return recorded | {"content": message.content, "tool_calls": calls}


def trim_messages(run, max_tokens):
    """The instructions and the task are kept besides, or it would drop the task first."""
    from langchain_core.messages.utils import count_tokens_approximately, trim_messages

    chain = _LangChain(run)
    trim = partial(trim_messages, strategy="last", token_counter=count_tokens_approximately, start_on=("human", "ai"))
    return simulated(
        run,
        1,
        lambda history: history[:2] + chain.plain(trim(chain.messages[2 : len(history)], max_tokens=max_tokens)),
    )


def context_editing(run, **setting):
    """What the middleware does to each request, without its deep copy."""
    from langchain.agents.middleware import ClearToolUsesEdit
    from langchain_core.messages.utils import count_tokens_approximately

    chain, edit = _LangChain(run), ClearToolUsesEdit(**setting)

    def shorten(history):
        edit.apply(messages := chain.messages[1 : len(history)], count_tokens=count_tokens_approximately)
        return history[:1] + chain.plain(messages)

    return simulated(run, 1, shorten)


def summarisation(run, **setting):
    """Each summarising call is billed with its real prompt, and answered by the stand-in."""
    from langchain.agents.middleware import SummarizationMiddleware
    from langchain_core.language_models import SimpleChatModel

    chain, score = _LangChain(run), Score(1)

    class StandIn(SimpleChatModel):
        _llm_type = property(lambda _: "stand-in")

        def _call(self, messages, *_, **__):
            score.aside([{"content": each.content} for each in messages])
            return f"{score.requests}. {STAND_IN['content']}"  # no two summaries are the same

    middleware, state, seen = SummarizationMiddleware(StandIn(), **setting), [], 1
    for history, reply in replies(run):
        state, seen = state + chain.messages[seen : len(history)], len(history)
        if update := middleware.before_model({"messages": state}, None):
            state = update["messages"][1:]  # the first says to remove all that there was
        score.charge(run["tools"], history[:1] + chain.plain(state), history, reply)
    return score


def tool_output_trimmer(run, **setting):
    from agents.extensions import ToolOutputTrimmer
    from agents.run_config import CallModelData, ModelInputData

    trimmer = ToolOutputTrimmer(**setting)

    def items(message):
        if message["role"] == "tool":
            yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
        elif message["content"]:
            yield {"role": message["role"], "content": message["content"]}
        for call in message.get("tool_calls") or []:
            yield {"type": "function_call", "call_id": call["id"], **call["function"]}

    def shorten(history):
        data = ModelInputData([item for each in history[1:] for item in items(each)], history[0]["content"])
        trimmed = trimmer(CallModelData(model_data=data, agent=None, context=None)).input
        outputs = {item["call_id"]: item["output"] for item in trimmed if "output" in item}
        return [m | {"content": outputs[m["tool_call_id"]]} if m["role"] == "tool" else m for m in history]

    return simulated(run, 1, shorten)


def pydantic_ai(strategy, run, tokens=None, **setting):
    """Its compaction is part of its loop, so the whole loop runs against the recording."""
    from pydantic_ai import Agent, Tool
    from pydantic_ai.capabilities import CompactionThreshold
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.usage import UsageLimits
    from pydantic_ai_harness import compaction

    recording = Recording(run, 1)

    def tool(spec):
        async def recorded(**arguments):
            return recording.result(spec["name"], arguments)

        return Tool.from_schema(recorded, spec["name"], spec.get("description"), spec["parameters"])

    async def play():
        async with serving(recording.complete) as url:
            provider = OpenAIProvider(base_url=url, api_key="none")
            agent = Agent(
                OpenAIChatModel("recorded", provider=provider, profile={"context_window": WINDOW}),
                instructions=run["messages"][0]["content"],
                tools=[tool(each["function"]) for each in run["tools"]],
                capabilities=[CompactionThreshold(tokens=tokens), getattr(compaction, strategy)(**setting)],
            )
            history, lifted = None, UsageLimits(request_limit=None)
            async with agent:
                for said in recording.turns():
                    history = (await agent.run(said, message_history=history, usage_limits=lifted)).all_messages()

    asyncio.run(play())
    if recording.score.requests != len(replies(run)):
        raise Unfaithful(f"{run['id']}: Pydantic AI did not make every recorded request.")
    return recording.score


def calls_from_history(run, max_tool_calls_from_history=None):
    """As in Agno's loop, only the turns before the current one are filtered."""
    from agno.models.message import Message
    from agno.utils.message import filter_tool_calls

    filtered = {}

    def shorten(history):
        turn = max(n for n, each in enumerate(history) if each["role"] == "user")
        if turn not in filtered:
            earlier = [Message(**each) for each in history[1:turn]]
            if max_tool_calls_from_history is not None:
                filter_tool_calls(earlier, max_tool_calls_from_history)
            filtered[turn] = [{"content": each.content, "tool_calls": each.tool_calls} for each in earlier]
        return history[:1] + filtered[turn] + history[turn:]

    return simulated(run, 1, shorten)


def offloading(run, **setting):
    """Its envelopes, its instruction and its two tools, without the database behind them."""
    from agno.offload import store, tools

    results, offered = store.ResultStore(**setting), list(run["tools"])
    for make in (tools.get_read_result_function, tools.get_search_result_function):
        function = make(None, None)
        function.process_entrypoint()
        offered.append({"type": "function", "function": function.to_dict()})

    def stored(message):
        if message["role"] != "tool" or not results.should_offload("bash", text := message["content"]):
            return message
        name = store.result_id_for("session", "run", message["tool_call_id"])
        size = {"line_count": text.count("\n") + 1, "size_bytes": len(text.encode())}
        preview = store._preview_block(text, results.preview_lines, results.preview_chars)
        envelope = store.render_stored_envelope(SimpleNamespace(result_id=name, tool_name="bash", **size), preview)
        return message | {"content": envelope}

    system, *rest = run["messages"]
    sent = [system | {"content": f"{system['content']}\n{tools.OFFLOAD_INSTRUCTION}"}, *map(stored, rest)]
    return simulated(run | {"tools": offered}, 1, lambda history: sent[: len(history)])


def grid(**values):
    return [dict(zip(values, each, strict=True)) for each in product(*values.values())]


_SUMMARIES = grid(trigger=[("tokens", n) for n in (8_000, 16_000, 24_000)], keep=[("messages", 6), ("messages", 20)])
# Each with the settings that are tried. {} is its documented default; trim_messages has none.
TRIMMERS = {
    "LangChain `trim_messages`": (trim_messages, grid(max_tokens=[4_000, 8_000, 16_000, 24_000, 28_000, 32_000])),
    "LangChain `ClearToolUsesEdit`": (
        context_editing,
        [
            {},
            *grid(trigger=[0, 16_000, 32_000], keep=[3, 10, 20, 40]),
            *grid(trigger=[0, 32_000], keep=[3, 20, 40], clear_tool_inputs=[True]),
        ],
    ),
    "LangChain `SummarizationMiddleware`": (summarisation, [{}, *_SUMMARIES]),
    "LangChain `SummarizationMiddleware`, reading all": (
        partial(summarisation, trim_tokens_to_summarize=None),
        _SUMMARIES,
    ),
    "OpenAI Agents `ToolOutputTrimmer`": (
        tool_output_trimmer,
        [{}, *grid(recent_turns=[1], max_output_chars=[500, 2_000, 4_000])],
    ),
    "Pydantic AI `ClearToolResults`": (
        partial(pydantic_ai, "ClearToolResults"),
        [
            {},
            *grid(tokens=[8_000, 24_000, 40_000], min_clear_fraction=[0.25], clear_tool_inputs=[True]),
            *grid(tokens=[32_000], keep_pairs=[3, 20], min_clear_fraction=[0.25]),
        ],
    ),
    "Pydantic AI `SlidingWindowCompaction`": (
        partial(pydantic_ai, "SlidingWindowCompaction"),
        [{}, *grid(tokens=[8_000], keep_messages=[6]), *grid(tokens=[16_000, 24_000, 28_000, 32_000])],
    ),
    "Agno history filter": (calls_from_history, [{}, *grid(max_tool_calls_from_history=[0, 3, 10])]),
    "Agno `ResultStore`": (offloading, [{}, *grid(threshold_chars=[1_000, 2_000, 4_000, 8_000, 10_000])]),
}
