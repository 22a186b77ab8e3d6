"""A server on loopback that plays the model. It prints its port, and ends when stdin closes.

It answers only a conversation that holds every page in order, so a right answer proves the steps. Each page must be
whole in the request that first has it; later, a stub that names its step may stand for it.
Its one argument is the pause between streamed chunks, in milliseconds.
"""

import asyncio
import json
import re
import sys
from collections import Counter
from functools import partial

import task
from aiohttp import web
from formats import FORMATS, Said, stream_chat

totals: Counter[str] = Counter()


async def complete(wire: str, gap: float, request: web.Request) -> web.StreamResponse:
    _, read, write = FORMATS[wire]
    body = await request.read()
    asked, model = json.loads(body), task.WIRES[wire].partition(":")[2]
    question, results = read(asked)
    log, count = map(int, re.findall(r"\d+", question))
    streamed = question == task.recital(log, count)
    if asked["model"] != model or bool(asked.get("stream")) != streamed or not asked.get("tools"):
        raise web.HTTPBadRequest(text=f"Expected {model}, tools, and streaming only for a recital.")
    # Four bytes a token, and all but the newest exchange served from the provider's cache, in blocks of 64.
    prompt = len(body) // 4
    reply = partial(Said, f"{log:012}_{len(results):011}", model, input=prompt, cached=max(prompt - 320, 0) // 64 * 64)
    if streamed:
        totals.update(streams=1, chunks=count)
        return await trickle(request, stream_chat(reply("", None, output=count), task.pieces(log, count)), gap)
    if results and results[-1] != task.page_text(log, len(results)):
        raise web.HTTPBadRequest(text=f"Page {len(results)} of log {log} did not come back whole.")
    if len(results) < count:
        text, arguments = "", {"log": log, "page": len(results) + 1}
    elif all(text == task.page_text(log, n) or f"handle {n}.1]" in text for n, text in enumerate(results, 1)):
        text, arguments = task.answer(log, count + 1), None
    else:
        raise web.HTTPBadRequest(text=f"The pages of log {log} did not all come back in order.")
    size = len(text or json.dumps(arguments))
    totals.update(steps=1, text=size + len(results[-1] if results else question))
    return web.json_response(write(reply(text, arguments, output=size // 4 + 20)))


async def trickle(request: web.Request, events, gap: float) -> web.StreamResponse:
    """Each event is a write of its own. Without the pause, a client would find many in one read."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for event in events:
        await asyncio.sleep(gap)
        await response.write(event.encode())
    await response.write_eof()
    return response


async def report(request: web.Request) -> web.Response:
    """The model calls answered so far, and the bytes of the runs' own text: input, replies, arguments, results."""
    return web.json_response(totals)


async def serve(gap: float) -> None:
    app = web.Application()
    app.add_routes([web.post(path, partial(complete, wire, gap)) for wire, (path, _, _) in FORMATS.items()])
    app.add_routes([web.get("/totals", report)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(serve(float(sys.argv[1]) / 1000))
