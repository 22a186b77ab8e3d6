"""Not tests: the MCP servers that test_mcp.py starts. Each notes its process id and its calls in the working folder."""

import json
import os
import socket
import sys
import time


def note(file, line):
    with open(file, "a") as notes:
        print(line, file=notes)


def by_hand():
    """Speaks the older protocol with no SDK: it starts at once, and can misbehave."""
    names = ["echo", "die", "fail", "broken", "hang", "env", "grow", "show", "a.b", "a_b", "9/" + "x" * 80]
    schema = {"type": "object", "properties": {"text": {"type": "string", "default": None}}}
    if os.path.exists("grown"):
        names.append("extra")
    if os.path.exists("refuse"):
        sys.exit(f"bad token {os.environ.get('GIVEN')}")

    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)

    for line in sys.stdin:
        request = json.loads(line)
        method, params, id = request.get("method"), request.get("params") or {}, request.get("id")
        if id is None:
            note("notices", method)
        elif method == "initialize":
            about = {"name": "by-hand", "version": "1"}
            send(id=id, result={"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about})
        elif method == "tools/list":
            page, more = (names[3:], {}) if params.get("cursor") else (names[:3], {"nextCursor": "2"})
            tools = [{"name": name, "inputSchema": schema, "annotations": {"readOnlyHint": True}} for name in page]
            send(id=id, result={"tools": tools, **more})
        elif method == "tools/call":
            name, arguments = params["name"], params.get("arguments", {})
            note("calls", name)
            if name == "die":
                os._exit(3)
            if name == "grow":
                note("grown", "")
                names.append("extra")
                send(method="notifications/tools/list_changed")
            said = {"echo": arguments.get("text", repr(arguments)), "env": json.dumps(dict(os.environ))}.get(name, name)
            result = {"content": [{"type": "text", "text": said}], "isError": name == "fail"}
            if name == "broken":
                send(id=id, error={"code": -32603, "message": "internal"})
            elif name != "hang":
                send(id=id, result=json.loads(arguments["text"]) if name == "show" else result)
        else:
            send(id=id, error={"code": -32601, "message": "no such method"})
    if "stubborn" in sys.argv:
        time.sleep(30)


def over_http(descriptor):
    import uvicorn
    from mcp.server.mcpserver import Context, MCPServer

    server = MCPServer("loopback")

    @server.tool()
    def whoami(context: Context) -> str:
        return context.request_context.request.headers["authorization"]

    @server.tool()
    def die() -> str:
        note("calls", "die")
        os._exit(3)

    config = uvicorn.Config(server.streamable_http_app(), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    note("pids", os.getpid())
    over_http(int(sys.argv[2])) if sys.argv[1:2] == ["http"] else by_hand()
