"""Each contender takes the server's URL and yields `ask` and `stream`, with its agent built once.

`ask(question)` returns the answer. `stream(question)` yields its text, chunk by chunk, from the library's own API.
Imports are inside the functions, so that a process loads only the library that it measures.
"""

import itertools
import json
import math
from contextlib import asynccontextmanager

from task import INSTRUCTIONS, KEY, MODEL, WIRES, read_page

# Telemetry, tracing and update checks that are switched by the environment.
QUIET = {
    "AGNO_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
NO_LIMIT = 1_000_000


@asynccontextmanager
async def tightrein(url, wire="chat"):
    from tightrein import Agent, Budget, Model

    model = Model(WIRES[wire], base_url=url, api_key=KEY)
    # With a cost ceiling, a price that cannot be looked up fails the run.
    agent = Agent(model, instructions=INSTRUCTIONS, tools=[read_page], budget=Budget(cost="$10", steps=math.inf))

    async def ask(question):
        return (await agent.arun(question)).output

    async def stream(question):
        from tightrein.events import Text

        async for event in agent.astream(question):
            if isinstance(event, Text):
                yield event.text

    yield ask, stream


@asynccontextmanager
async def agno(url):
    from agno.agent import Agent
    from agno.models.deepseek import DeepSeek

    model = DeepSeek(id=MODEL, base_url=url, api_key=KEY)
    agent = Agent(model=model, instructions=INSTRUCTIONS, tools=[read_page], telemetry=False)

    async def ask(question):
        return (await agent.arun(question)).content

    async def stream(question):
        async for event in agent.arun(question, stream=True):
            if event.event == "RunContent":
                yield event.content

    yield ask, stream


@asynccontextmanager
async def openai_agents(url):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    async with AsyncOpenAI(base_url=url, api_key=KEY) as client:
        model = OpenAIChatCompletionsModel(MODEL, client)
        agent = Agent(name="reader", model=model, instructions=INSTRUCTIONS, tools=[function_tool(read_page)])

        async def ask(question):
            return (await Runner.run(agent, question, max_turns=NO_LIMIT)).final_output

        async def stream(question):
            async for event in Runner.run_streamed(agent, question).stream_events():
                if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                    yield event.data.delta

        yield ask, stream


@asynccontextmanager
async def pydantic_ai(url):
    from openai import AsyncOpenAI
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.deepseek import DeepSeekProvider

    async with AsyncOpenAI(base_url=url, api_key=KEY) as client:
        model = OpenAIChatModel(MODEL, provider=DeepSeekProvider(openai_client=client))
        agent = Agent(model, instructions=INSTRUCTIONS, tools=[read_page])

        async def ask(question):
            return (await agent.run(question, usage_limits=UsageLimits(request_limit=None))).output

        async def stream(question):
            async with agent.run_stream(question) as result:
                # By default it joins the chunks of each 100 ms, which the others do not.
                async for text in result.stream_text(delta=True, debounce_by=None):
                    yield text

        yield ask, stream


@asynccontextmanager
async def langgraph(url, checkpointer=None):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=url, api_key=KEY, use_responses_api=False)
    graph = create_agent(model, tools=[read_page], system_prompt=INSTRUCTIONS, checkpointer=checkpointer)
    threads = itertools.count()

    def start(question):
        config = {"recursion_limit": NO_LIMIT, "configurable": {"thread_id": str(next(threads))}}
        return {"messages": [{"role": "user", "content": question}]}, config

    async def ask(question):
        return (await graph.ainvoke(*start(question)))["messages"][-1].content

    async def stream(question):
        async for chunk, _ in graph.astream(*start(question), stream_mode="messages"):
            yield chunk.content

    yield ask, stream


@asynccontextmanager
async def langgraph_sqlite(url):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver, langgraph(url, saver) as ways:
        yield ways


@asynccontextmanager
async def bare(url):
    """For scale, not a peer: no journal, budget, validation or retries."""
    import aiohttp

    parameters = {"type": "object", "properties": {"log": {"type": "integer"}, "page": {"type": "integer"}}}
    function = {"name": read_page.__name__, "description": read_page.__doc__, "parameters": parameters}
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {KEY}"}, raise_for_status=True) as session:

        def start(question):
            messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": question}]
            return {"model": MODEL, "messages": messages, "tools": [{"type": "function", "function": function}]}

        async def ask(question):
            request = start(question)
            messages = request["messages"]
            while True:
                async with session.post(f"{url}/chat/completions", json=request) as response:
                    message = (await response.json())["choices"][0]["message"]
                if "tool_calls" not in message:
                    return message["content"]
                messages.append(message)
                for call in message["tool_calls"]:
                    result = await read_page(**json.loads(call["function"]["arguments"]))
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

        async def stream(question):
            async with session.post(f"{url}/chat/completions", json=start(question) | {"stream": True}) as response:
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        for choice in json.loads(line[6:])["choices"]:
                            yield choice["delta"].get("content")

        yield ask, stream


PEERS = {
    "agno": agno,
    "openai-agents": openai_agents,
    "pydantic-ai": pydantic_ai,
    "langgraph": langgraph,
    "langgraph-sqlite": langgraph_sqlite,
}
CONTENDERS = {"tightrein": tightrein, **PEERS, "bare": bare}
