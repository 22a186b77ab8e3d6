"""A chat-completions server on loopback that plays the model. It prints its port, and ends when stdin closes.

It answers only a conversation that holds every page, whole and in order, so a right answer proves the steps.
"""

import asyncio
import json
import re
import sys
import time
from collections import Counter

import task
from aiohttp import web

totals: Counter[str] = Counter()


def text_of(message: dict) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


async def complete(request: web.Request) -> web.Response:
    body = await request.read()
    asked = json.loads(body)
    question = next(text_of(message) for message in asked["messages"] if message["role"] == "user")
    results = [text_of(message) for message in asked["messages"] if message["role"] == "tool"]
    log, pages = map(int, re.findall(r"\d+", question))
    if asked["model"] != task.MODEL or asked.get("stream") or len(asked.get("tools", ())) != 1:
        raise web.HTTPBadRequest(text=f"Expected {task.MODEL}, one tool and no streaming.")
    if len(results) < pages:
        said = json.dumps({"log": log, "page": len(results) + 1})
        function = {"name": task.read_page.__name__, "arguments": said}
        call = {"id": f"call_{log:012}_{len(results):011}", "type": "function", "function": function}
        message, finish = {"content": "", "tool_calls": [call]}, "tool_calls"
    elif results == [task.page_text(log, page) for page in range(1, pages + 1)]:
        said = task.answer(log, pages + 1)
        message, finish = {"content": said}, "stop"
    else:
        raise web.HTTPBadRequest(text=f"The pages of log {log} did not all come back whole and in order.")
    totals.update(steps=1, text=len(said) + len(results[-1] if results else question))
    # Four bytes a token, and all but the newest exchange served from the provider's cache, in blocks of 64.
    prompt, completion = len(body) // 4, len(said) // 4 + 20
    cached = max(prompt - 320, 0) // 64 * 64
    return web.json_response(
        {
            "id": f"chatcmpl-{log}-{len(results)}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": task.MODEL,
            "choices": [{"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
                "prompt_tokens_details": {"cached_tokens": cached},
                "prompt_cache_hit_tokens": cached,
                "prompt_cache_miss_tokens": prompt - cached,
            },
        }
    )


async def report(request: web.Request) -> web.Response:
    """The model calls answered so far, and the bytes of the runs' own text: input, replies, arguments, results."""
    return web.json_response(totals)


async def serve() -> None:
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", complete), web.get("/totals", report)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(serve())
