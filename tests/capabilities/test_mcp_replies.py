"""What becomes of each kind of answer from an MCP server over HTTP."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import SecretStr

import perdure
from perdure import Agent, ConfigError, Context, Image, ToolFailed, workflow
from perdure.capabilities import MCP
from perdure.testing import FunctionModel, call

HANDSHAKE = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "echo", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "echo", "inputSchema": {"type": "object"}}]},
}


class Echo(BaseHTTPRequestHandler):
    """Answers a call with the status and the body that its arguments ask for."""

    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/mcp":
            status, body = int(self.path[1:]), None
        elif "id" not in request:
            status, body = 202, None
        elif request["method"] == "tools/call":
            status, body = (request["params"]["arguments"].get(name) for name in ("status", "body"))
        elif request["method"] in HANDSHAKE:
            status, body = 200, {"result": HANDSHAKE[request["method"]]}
        else:
            status, body = 200, error(-32601, "unknown")
        data = json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}).encode() if body else b""
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


@pytest.fixture(scope="module")
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def error(code, message):
    return {"error": {"code": code, "message": message}}


def result(*texts, blocks=(), **fields):
    return {"result": {"content": [*({"type": "text", "text": each} for each in texts), *blocks], **fields}}


async def outcome(url, status, body):
    server = MCP(url=url)

    @workflow(augments=[server])
    async def ask(ctx: Context):
        try:
            return await ctx.call(server.tools[0], status=status, body=body)
        except ToolFailed as failure:
            return f"{failure.type}: {failure.message}"

    async with perdure.connect("memory://", agents=[ask]) as rt:
        run = await rt.start(ask)
        return "doubt" if (await run.wait()).status == "blocked" else await run.result()


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (401, None, "NotExecuted: .*HTTP 401"),
        (403, error(-32000, "no"), "NotExecuted: .*HTTP 403"),
        (429, None, "NotExecuted: .*HTTP 429"),
        (408, None, "doubt"),
        (502, error(-32602, "upstream"), "doubt"),
        (200, error(-32001, "late"), "doubt"),
        (200, error(-32000, "gone"), "doubt"),
        (200, result("read ECONNRESET", isError=True), "doubt"),
        (200, result("The bank timed out", isError=True), "doubt"),
        (200, result("No such order", isError=True), "InvalidInput: No such order"),
        (400, error(-32602, "Give a date"), "InvalidInput: .*Give a date"),
    ],
)
async def test_a_failure_is_a_refusal_a_doubt_or_a_correction(address, status, body, expected):
    assert re.match(expected, await outcome(f"{address}/mcp", status, body))


@pytest.mark.parametrize("status", [403, 429])
async def test_a_refusal_at_the_start_names_its_status(address, status):
    with pytest.raises(ConfigError, match=f"HTTP {status}"):
        await outcome(f"{address}/{status}", 200, None)


@pytest.mark.parametrize(
    ("texts", "data", "expected"),
    [
        (["Prices exclude tax."], {"cents": 5}, {"cents": 5, "_text": "Prices exclude tax."}),
        (['{"b": 2, "a": 1}'], {"a": 1, "b": 2}, {"a": 1, "b": 2}),
        (["1", "two"], {"result": [1, "two"]}, [1, "two"]),
    ],
)
async def test_text_beside_data_is_kept_unless_the_data_has_it(address, texts, data, expected):
    assert await outcome(f"{address}/mcp", 200, result(*texts, structuredContent=data)) == expected


async def test_an_attachment_comes_once_and_the_rest_of_the_data_stays(address):
    picture = b"GIF89a" + bytes(range(90))
    encoded = base64.b64encode(picture).decode()
    block = {"type": "image", "mimeType": "image/gif", "data": encoded}
    data = {"url": f"data:image/gif;base64,{encoded}", "width": 640}
    parts = await outcome(f"{address}/mcp", 200, result("A chart", blocks=[block], structuredContent=data))
    assert Image(picture, "image/gif") in parts
    assert "640" in parts[-1].text
    assert encoded not in parts[-1].text


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (200, result("No such order", isError=True)),
        (200, error(-32602, "Give a date")),
        (429, error(0, "Wait")),
    ],
)
async def test_a_model_corrects_a_refused_call_without_a_person(address, status, body):
    server = MCP(url=f"{address}/mcp")
    attempts = iter([{"status": status, "body": body}, {"status": 200, "body": result("Booked")}])

    def reply(said):
        arguments = next(attempts, None)
        return call(server.tools[0].spec.name, **arguments) if arguments else said[-1].text

    agent = Agent("a", model=FunctionModel(reply), augments=[server])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        run = await rt.start(agent, "Book it")
        assert (await run.wait()).status == "completed"
        assert await run.result() == "Booked"


async def test_a_secret_among_the_arguments_reaches_the_server(address):
    assert await outcome(f"{address}/mcp", 200, result(SecretStr("open sesame"))) == "open sesame"
