"""MCP, against the reference servers and one on the official SDK."""

import asyncio
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing

import pytest

import perdure
from perdure import Agent, Caller, ConfigError, Image
from perdure.capabilities import MCP, Chains
from perdure.testing import FunctionModel, call
from tests.capabilities.mcp_server import SHARED, TOKEN
from tests.support import npm
from tests.support.fleet import ROOT
from tests.support.waiting import eventually, logged

SLOW = "trigger-long-running-operation"


def reference(name):
    return ["node", npm.package(f"@modelcontextprotocol/server-{name}", "2026.8.31") / "dist/index.js"]


class Everything:
    """The reference server, with its process id and what it is sent written down."""

    def __init__(self, folder):
        self.pid, self.heard, spy = folder / "pid", folder / "heard", folder / "spy.cjs"
        spy.write_text(
            f"const fs = require('fs'), emit = process.stdin.emit;"
            f"fs.writeFileSync({json.dumps(str(self.pid))}, String(process.pid));"
            f"process.stdin.emit = function (kind, data) {{"
            f"  if (kind == 'data') fs.appendFileSync({json.dumps(str(self.heard))}, data);"
            f"  return emit.apply(this, arguments) }}"
        )
        self.command = ["node", "--require", spy, reference("everything")[1]]

    def alive(self):
        try:
            os.kill(int(self.pid.read_text()), 0)
        except ProcessLookupError:
            return False
        return True

    async def kill(self):
        os.kill(int(self.pid.read_text()), signal.SIGKILL)
        await eventually(lambda: not self.alive())


@pytest.fixture
def everything(tmp_path):
    return Everything(tmp_path)


class Web:
    def __init__(self, folder, era):
        self.socket, self._notes, self.era = socket.create_server(("127.0.0.1", 0)), folder / "notes", era
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}/mcp"
        self._notes.touch()
        self.start()
        # A client whose first probe is not answered in time takes the server for one of the older era.
        with closing(http.client.HTTPConnection(*self.socket.getsockname(), timeout=60)) as connection:
            connection.request("GET", "/")
            connection.getresponse()

    def start(self):
        fd = self.socket.fileno()
        command = [sys.executable, "-m", "tests.capabilities.mcp_server", str(fd), self._notes, self.era]
        self.process = subprocess.Popen(command, cwd=ROOT, pass_fds=[fd])

    def kill(self):
        self.process.kill()
        self.process.wait()

    def notes(self):
        return self._notes.read_text().split()

    def augment(self, token=TOKEN, **options):
        return MCP(url=self.url, headers={"Authorization": f"Bearer {token}"}, **options)


@pytest.fixture
def web(request, tmp_path):
    web = Web(tmp_path, getattr(request, "param", "stateless"))
    yield web
    web.kill()
    web.socket.close()


class Desk:
    """An agent that makes the call that it is told to."""

    def __init__(self, *augments):
        self.agent, self.last = Agent("desk", model=FunctionModel(self._reply), augments=augments), None

    def _reply(self, messages):
        if messages[-1].role == "tool":
            self.last = messages[-1].blocks[0]
            return self.last.text or "nothing"
        name, arguments = json.loads(messages[-1].text)
        return call(name, **arguments)

    def connect(self):
        return perdure.connect("memory://", agents=[self.agent], settings={"poll": 0.05})

    async def start(self, rt, name, /, **arguments):
        return await rt.start(self.agent, json.dumps([name, arguments]))

    async def ask(self, rt, name, /, **arguments):
        return await (await self.start(rt, name, **arguments)).result()


async def test_text_pictures_and_data_reach_the_model_and_secrets_do_not(everything):
    desk = Desk(MCP(command=everything.command, env={"API_KEY": TOKEN, "REGION": "north-west"}), Chains())
    async with desk.connect() as rt:
        assert await desk.ask(rt, "echo", message="hé") == "Echo: hé"
        assert "InvalidArguments: $.a" in await desk.ask(rt, "get-sum", a="one", b=2)
        await desk.ask(rt, "get-tiny-image")
        [picture] = [part for part in desk.last.content if isinstance(part, Image)]
        assert picture.data.startswith(b"\x89PNG")
        code = "await get_tiny_image()\nsorted(await get_structured_content(location='Chicago'))"
        assert json.loads(await desk.ask(rt, "run_script", code=code)) == [
            "conditions",
            "humidity",
            "temperature",
        ]
        run = await desk.start(rt, "get-env")
        assert "north-west" in await run.result()
        assert TOKEN not in repr([event.data for event in await logged(run)])
    assert not everything.alive()


async def test_a_servers_progress_reaches_the_stream(everything):
    desk = Desk(MCP(command=everything.command))
    async with desk.connect() as rt:
        run = await desk.start(rt, SLOW, duration=0.6, steps=2)
        reports = [event.data async for event in run.stream() if event.kind == "tool.progress"]
    assert [(each["text"], each["fraction"]) for each in reports] == [("1 of 2", 0.5), ("2 of 2", 1)]


@pytest.mark.slow
async def test_two_file_servers_are_kept_apart_and_a_write_waits_for_approval(tmp_path):
    command, path = [*reference("filesystem"), tmp_path], str(tmp_path / "a.txt")
    reader = MCP(command=command, allow=["read_text_file"], trust_hints=True)
    with pytest.raises(ConfigError, match=r"two tools named read_text_file.*prefix="):
        async with Desk(reader, MCP(command=command)).connect():
            pass
    desk = Desk(reader, MCP(command=command, prefix="fs_", approval=["write_file"]))
    async with desk.connect() as rt:
        effects = [desk.agent.tools[name].rules.effect for name in ("read_text_file", "fs_read_text_file")]
        assert effects == ["read", "once"]
        assert "UnknownTool" in await desk.ask(rt, "write_file", path=path, content="no")
        run = await desk.start(rt, "fs_write_file", path=path, content="yes")
        [request] = await eventually(rt.requests)
        assert "ENOENT" in await desk.ask(rt, "read_text_file", path=path)
        assert desk.last.is_error
        await rt.approve(request.id)
        await run.result()
        assert await desk.ask(rt, "read_text_file", path=path) == "yes"


@pytest.mark.slow
async def test_a_server_killed_in_a_call_gives_a_doubt_and_one_killed_at_rest_does_not(everything):
    desk = Desk(MCP(command=everything.command))
    async with desk.connect() as rt:
        run = await desk.start(rt, SLOW, duration=600, steps=1)
        await eventually(lambda: SLOW in everything.heard.read_text())
        await everything.kill()
        [doubt] = await eventually(rt.requests)
        assert (doubt.kind, doubt.tool) == ("doubt", SLOW)
        await rt.resolve(doubt.id, "done", result="it was done")
        assert await run.result() == "it was done"
        assert await desk.ask(rt, "echo", message="a") == "Echo: a"
        await everything.kill()
        assert await desk.ask(rt, "echo", message="b") == "Echo: b"
    assert everything.heard.read_text().count(SLOW) == 1


async def test_runtimes_in_different_tasks_share_a_server_until_the_last_one_stops(everything):
    desk, started, finish = Desk(MCP(command=everything.command)), asyncio.Event(), asyncio.Event()

    async def first():
        async with desk.connect():
            started.set()
            await finish.wait()

    task = asyncio.create_task(first())
    await started.wait()
    async with desk.connect() as rt:
        finish.set()
        await task
        assert everything.alive()
        answers = await asyncio.gather(*(desk.ask(rt, "echo", message=str(n)) for n in range(10)))
        assert answers == [f"Echo: {n}" for n in range(10)]
    assert not everything.alive()


@pytest.mark.parametrize("web", ["stateless", "sessions"], indirect=True)
@pytest.mark.slow
async def test_calls_go_on_after_an_http_server_restarts_and_none_is_repeated(web):
    desk = Desk(web.augment())
    async with desk.connect() as rt:
        assert await desk.ask(rt, "note") == "did note"
        web.kill()
        web.start()
        await desk.start(rt, "hang")
        await eventually(lambda: "hang" in web.notes())
        web.kill()
        web.start()
        assert [each.kind for each in await eventually(rt.requests)] == ["doubt"]
        assert await desk.ask(rt, "note") == "did note"
        web.kill()
        web.socket.close()
        assert "NotExecuted" in await desk.ask(rt, "note")
    assert web.notes() == ["note", "hang", "note"]


@pytest.mark.parametrize("web", ["garbled"], indirect=True)
@pytest.mark.slow
async def test_a_call_whose_result_a_proxy_replaced_is_in_doubt(web):
    desk = Desk(web.augment())
    async with desk.connect() as rt:
        state = await (await desk.start(rt, "note")).wait()
    assert [each.kind for each in state.requests] == ["doubt"]
    assert web.notes() == ["note"]


@pytest.mark.slow
async def test_a_call_that_is_safe_to_repeat_is_sent_again_after_a_restart(web):
    desk = Desk(web.augment(effects={"hang": "idempotent"}))
    async with desk.connect() as rt:
        run = await desk.start(rt, "hang")
        for sent in (1, 2):
            await eventually(lambda sent=sent: web.notes() == ["hang"] * sent)
            web.kill()
            web.start()
        assert "was lost during the call" in await run.result()
        assert not await rt.requests()


@pytest.mark.slow
async def test_every_page_is_listed_and_an_unusable_tool_is_left_out_alone(web, caplog):
    desk = Desk(web.augment())
    async with desk.connect() as rt:
        tools = desk.agent.tools
        assert len(tools) == 6
        assert "'broken' is left out" in caplog.text
        assert tools["ship"].spec.schema == SHARED
        assert '"city" is a required' in await desk.ask(rt, "ship", to={})
        [dotted] = [name for name in tools if name.startswith("a_b_")]
        assert [await desk.ask(rt, name) for name in (dotted, "a_b")] == ["did a.b", "did a_b"]
        assert "[secret] may not do that" in await desk.ask(rt, "refuse")
    hasty = Desk(web.augment(timeout=0.2))
    async with hasty.connect() as rt:
        await hasty.start(rt, "hang")
        assert [each.kind for each in await eventually(rt.requests)] == ["doubt"]
    for augment, problem in [
        (web.augment("a-wrong-token"), "credentials"),
        (web.augment(allow=["nope"]), "no tool 'nope'"),
        (MCP(command=[ROOT / "no-such-program"]), "no-such-program cannot be reached"),
    ]:
        with pytest.raises(ConfigError, match=problem) as caught:
            async with Desk(augment).connect():
                pass
        assert "a-wrong-token" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"command": "node server.js"},
        {"url": "localhost"},
        {"url": "http://localhost", "headers": {"Authorization": f"{TOKEN}\n"}},
        {"command": ["node"], "env": {"KEY": None}},
        {"command": ["node"], "allow": "echo"},
        {"command": ["node"], "effects": {"echo": "transaction"}},
    ],
)
def test_options_that_cannot_work_are_refused_at_once(options):
    with pytest.raises(ConfigError) as caught:
        MCP(**options)
    assert TOKEN not in str(caught.value)


@pytest.mark.slow
async def test_a_question_over_stdio_is_asked_only_if_its_call_is_plain(everything, monkeypatch):
    desk = Desk(MCP(command=everything.command, effects={SLOW: "read"}))
    asking = json.dumps(["trigger-elicitation-request", {}])
    async with desk.connect() as rt:
        await eventually(lambda: "trigger-elicitation-request" in desk.agent.tools)
        run = await rt.start(desk.agent, asking, caller=Caller("alice"))
        [question] = (await run.wait()).requests
        await rt.answer(question.id, {"name": "Alice Liddell"}, by=Caller("alice"))
        assert "Alice Liddell" in await run.result()
        slow = await desk.start(rt, SLOW, duration=600, steps=1)
        await eventually(lambda: SLOW in everything.heard.read_text())
        run = await rt.start(desk.agent, asking, caller=Caller("bob"))
        assert (await run.wait()).status == "completed"
        assert "cannot tell which of its calls" in await run.result()
        # A call that was given up may ask at any later time, so only a new process ends the refusals.
        await slow.cancel()
        await slow.wait()
        run = await rt.start(desk.agent, asking, caller=Caller("bob"))
        assert "cannot tell which of its calls" in await run.result()
        monkeypatch.setattr("perdure.capabilities.mcp.connection.TIME_TO_FINISH", 0)
        run = await rt.start(desk.agent, asking, caller=Caller("bob"))
        assert [each.to for each in (await run.wait()).requests] == ["bob"]
        assert everything.heard.read_text().count('"initialize"') == 2
        await everything.kill()
