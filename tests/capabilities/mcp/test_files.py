"""The `mcpServers` files of other programs."""

import asyncio
import json
import socket
import sys
from contextlib import nullcontext

import pytest
import uvicorn
from mcp.server import MCPServer

import perdure
from perdure import ConfigError
from perdure.capabilities import MCP
from perdure.infrastructure.config.toml_file import ConfigFile
from perdure.serving.declared.team import Team
from tests.capabilities.mcp.shop import clerk
from tests.support.waiting import eventually

SECRET = "a-secret-in-the-file"
SERVER = """
import json, os, sys
NAMES = ["PORT", "CITY", "ZONE"]
about = {"name": "notes", "version": "1"}
tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("show", "wipe")]
for request in map(json.loads, sys.stdin):
    seen = json.dumps([sys.argv[1:], os.path.basename(os.getcwd()), *map(os.environ.get, NAMES)])
    result = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": about},
        "tools/list": {"tools": tools},
        "tools/call": {"content": [{"type": "text", "text": seen}]},
    }.get(request["method"])
    reply = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
EDITORS = """{
  // A comment, with "quotes".
  "inputs": [{"id": "home-city", "type": "promptString"}],
  "servers": {
    "my notes": {
      "type": "stdio",
      "command": "${env:PYTHON}",
      "args": ["server.py", "${input:home-city}", "${UNSET:-usual}", "$5", 7],
      "env": {"PORT": 8080, "ZONE": null},
      "envFile": "${workspaceFolder}/.env",
      "disabledTools": ["wipe"],
    },
    "off": {"command": "${UNSET}", "disabled": true},
  },
}"""


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_an_editors_file_starts_its_servers(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("HOME_CITY", "Köln")
    (tmp_path / "server.py").write_text(SERVER)
    (tmp_path / ".env").write_text("CITY=Zürich\nZONE=north", "utf-8")
    path = tmp_path / ".vscode/mcp.json"
    path.parent.mkdir()
    path.write_text(EDITORS, encoding, newline="\r\n")
    agent = clerk(*MCP.from_file(path))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        assert list(agent.tools) == ["my_notes_show"]
        seen = json.loads(await (await rt.start(agent, "my_notes_show")).result())
    assert seen == [["Köln", "usual", "$5", "7"], tmp_path.name, "8080", "Zürich", None]


async def test_a_declared_agent_takes_remote_servers_of_both_transports_from_a_file(
    shop, tmp_path, monkeypatch
):
    old = MCPServer("old")
    old.tool(name="greet")(lambda: "hello")
    listener = socket.create_server(("127.0.0.1", 0))
    web = uvicorn.Server(uvicorn.Config(old.sse_app(), log_config=None, timeout_graceful_shutdown=1))
    web.capture_signals = nullcontext
    servers = {
        "shop": {"type": "http", "url": shop.url},
        "old": {"serverUrl": f"http://127.0.0.1:{listener.getsockname()[1]}/sse"},
    }
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    (tmp_path / "perdure.toml").write_text(
        '[agents.a]\nmodel = "openai:any"\nmcp = ["shop", "old"]\n'
        '[mcp.shop]\nfile = ".mcp.json"\nallow = ["pay"]\n[mcp.old]\nfile = ".mcp.json"\nprefix = ""'
    )
    monkeypatch.chdir(tmp_path)
    [declared] = Team(ConfigFile(), list).everyone()
    agent = clerk(*declared.profile.extensions.augments)
    serving = asyncio.create_task(web.serve([listener]))
    try:
        await eventually(lambda: web.started)
        async with perdure.connect("memory://", agents=[agent]) as rt:
            assert list(agent.tools) == ["shop_pay", "greet"]
            assert await (await rt.start(agent, "greet")).result() == "hello"
    finally:
        web.should_exit = True
        await serving


@pytest.mark.parametrize(
    ("servers", "problem"),
    [
        (f'{{"a": {{"env": {{"KEY": "{SECRET}"}}\n"command": "x"}}}}', "not valid JSON: line 2"),
        ('{"a": {"command": "x"}, "a": {"command": "y"}}', "Duplicate key"),
        (f'{{"a": {{"command": "x", "args": "{SECRET}"}}}}', "server a .* wrong in args"),
        ('{"a": {"command": "x", "env": {"KEY": "${NOT_SET}"}}}', "needs the variable NOT_SET"),
        (f'{{"a": {{"url": "{SECRET}"}}}}', "server a .* must begin with http"),
        ('{"a": {}}', "either a command or a url"),
        ("[]", "names no servers"),
    ],
)
def test_a_wrong_file_is_refused_without_its_secrets(tmp_path, servers, problem):
    path = tmp_path / "mcp.json"
    path.write_text(f'{{"mcpServers": {servers}}}')
    with pytest.raises(ConfigError, match=problem) as caught:
        MCP.from_file(path)
    assert SECRET not in str(caught.value)


def test_mistakes_with_a_file_get_advice(tmp_path):
    file = tmp_path / "servers.json"
    file.write_text('{"mcpServers": {"notes": {"command": "notes"}}}')
    with pytest.raises(perdure.ConfigError, match=r"use MCP\.from_file"):
        MCP(str(file))
    with pytest.raises(perdure.ConfigError, match=r"Put a \* before"):
        perdure.Agent("reader", model="openai:any", augments=[MCP.from_file(file)])
