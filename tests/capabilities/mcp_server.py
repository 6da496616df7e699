"""A server on the official SDK. It is given a socket's descriptor, a file for notes and an era.

In the era "garbled", a proxy puts its own page in place of each call's result.
"""

import asyncio
import socket
import sys

import uvicorn
from mcp import MCPError, types
from mcp.server import Server
from starlette.responses import Response

TOKEN = "a-token-for-the-tests"
PLAIN = {"type": "object"}
SHARED = {
    "type": "object",
    "properties": {"to": {"$ref": "#/$defs/Place"}},
    "$defs": {"Place": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}},
}
BROKEN = {"type": "object", "properties": {"to": {"$ref": "#/$defs/Gone"}}}
TOOLS = {
    "note": PLAIN,
    "hang": PLAIN,
    "ship": SHARED,
    "broken": BROKEN,
    "a.b": PLAIN,
    "a_b": PLAIN,
    "refuse": PLAIN,
}


async def list_tools(ctx, params):
    start = int(params.cursor) if params and params.cursor else 0
    tools = [types.Tool(name=name, input_schema=schema) for name, schema in TOOLS.items()]
    more = str(start + 2) if tools[start + 2 :] else None
    return types.ListToolsResult(tools=tools[start : start + 2], next_cursor=more)


async def call_tool(ctx, params):
    with open(sys.argv[2], "a") as notes:
        print(params.name, file=notes)
    if params.name == "hang":
        await asyncio.Event().wait()
    if params.name == "refuse":
        raise MCPError(-32602, f"{TOKEN} may not do that")
    if (sys.argv[3] == "sessions") != ("mcp-session-id" in ctx.request.headers):
        raise MCPError(-32602, "The client speaks the protocol of another era.")
    return types.CallToolResult(content=[types.TextContent(type="text", text=f"did {params.name}")])


def main():
    inner = Server("notes", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app()

    async def app(scope, receive, send):
        headers, answer = dict(scope.get("headers", ())), inner
        if scope["type"] == "http" and headers.get(b"authorization") != f"Bearer {TOKEN}".encode():
            answer = Response(status_code=401)
        elif sys.argv[3] == "sessions" and headers.get(b"mcp-method") == b"server/discover":
            answer = Response(status_code=404)
        elif sys.argv[3] == "garbled" and headers.get(b"mcp-method") == b"tools/call":
            await inner(scope, receive, lambda message: asyncio.sleep(0))
            answer = Response("<p>Please wait</p>", media_type="text/html")
        await answer(scope, receive, send)

    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
