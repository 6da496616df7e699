"""`perdure serve` and `perdure token`, as processes."""

import asyncio
import os
import pty
import re
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx2 as httpx
import pytest

import perdure
from perdure.serving import Gateway, Identity, Unauthenticated
from tests.serving import bank
from tests.serving.served import Client, visiting

ROOT = Path(__file__).parents[2]
AGENTS = f"{bank.__file__}:AGENTS"


async def launch(database, *words, stderr=asyncio.subprocess.PIPE):
    settings = {f"PERDURE_{name.upper()}": value for name, value in database.items()}
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "perdure", *words),
        env={**os.environ, **settings, "PYTHONPATH": str(ROOT)},
        stdout=asyncio.subprocess.PIPE,
        stderr=stderr,
    )


async def output(database, *words):
    process = await launch(database, *words)
    out, err = await process.communicate()
    assert process.returncode == 0, err
    return out.decode().strip()


@asynccontextmanager
async def gateway(database, *words):
    process = await launch(database, "serve", AGENTS, *words, "--port", "0")
    try:
        line = (await process.stderr.readline()).decode()
        url = re.search(r"http://127\.0\.0\.1:\d+", line)
        assert url, line
        async with visiting(url[0]) as site:
            yield process, site
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.mark.parametrize("durable_kind", ["sqlite", "redis"], indirect=True)
@pytest.mark.slow
async def test_a_stream_goes_on_at_another_gateway_when_its_own_is_killed(database, tmp_path):
    database, go_on = {**database, "token": "the-owners-token", "lease": "2"}, tmp_path / "go on"
    text, cursor, kinds = "", None, []

    async def read(site, then):
        nonlocal text, cursor
        async for event in Client(site, database["token"]).stream("r", cursor):
            cursor, kind = event["cursor"], event["kind"]
            text = {"text.delta": text + event["data"].get("text", ""), "text.reset": ""}.get(kind, text)
            kinds.append(kind)
            if kind == "text.delta":
                then()

    async with gateway(database) as (first, site):
        start = {"agent": "talker", "input": str(go_on), "id": "r"}
        await Client(site, database["token"]).call("runs.start", **start)
        with pytest.raises(httpx.TransportError):
            await read(site, lambda: kinds.count("text.delta") == 1 and first.kill())
    assert 0 < len(text.split()) < len(bank.WORDS)
    go_on.touch()
    async with gateway(database) as (_, site):
        await read(site, lambda: None)
    assert text == "".join(bank.WORDS)
    assert [kinds.count(each) for each in ("run.started", "run.recovered", "run.completed")] == [1, 1, 1]


@pytest.mark.slow
async def test_the_link_that_signs_in_is_shown_only_on_a_terminal():
    async with gateway({"url": "memory://"}) as (process, _):
        assert b"No token is issued. Set PERDURE_TOKEN" in await process.stderr.readline()
    screen, terminal = pty.openpty()
    process = await launch({"url": "memory://"}, "serve", AGENTS, "--port", "0", stderr=terminal)
    os.close(terminal)
    try:
        shown = ""
        while not (link := re.search(r"(http\S+)/#token=(\S+)\s", shown)):
            shown += (await asyncio.to_thread(os.read, screen, 1000)).decode()
        async with visiting(link[1]) as site:
            assert (await Client(site, link[2]).call("me.get"))["all_tenants"]
    finally:
        process.kill()
        await process.wait()
        os.close(screen)


@pytest.mark.slow
async def test_tokens_come_and_go_and_sigterm_drains(tmp_path):
    database, go_on = {"url": f"sqlite:///{tmp_path}/agents.db", "token": "the-owners"}, tmp_path / "go on"
    async with gateway(database, "--signal", "more") as (process, site):
        owner = Client(site, database["token"])
        me = await owner.call("me.get")
        assert (me["trust"], me["all_tenants"]) == ("owner", False)
        assert [(await site.http.get(path)).status_code for path in ("/healthz", "/readyz")] == [200, 200]

        alice = Client(
            site, await output(database, "token", "issue", "alice", "--tenant", "shop", "--role", "clerk")
        )
        assert await alice.call("me.get") == {
            "tenant": "shop",
            "caller": "alice",
            "trust": "user",
            "roles": ["clerk"],
            "all_tenants": False,
        }
        await alice.call("runs.start", agent="asker", input="Hi", id="r")
        sent = [await alice.send("runs.signal", id="r", name=name) for name in ("more", "paid")]
        assert [each.status_code for each in sent] == [200, 403]
        await site.http.get(f"/v1/me?token={alice.token}")
        id, *rest = (await output(database, "token", "list")).splitlines()[1].split()
        assert rest == ["shop", "user", "never", "alice", "(clerk)"]
        secret = alice.token[-64:].encode()
        assert not any(secret in each.read_bytes() for each in tmp_path.glob("agents.db*") if each.is_file())
        await output(database, "token", "revoke", id)
        assert (await alice.send("me.get")).status_code == 401
        token = await output(database, "token", "issue", "ops", "--trust", "owner", "--all-tenants")
        assert (await Client(site, token).call("me.get"))["all_tenants"]

        await owner.call("runs.start", agent="talker", input=str(go_on), id="r")
        signalled = False
        async for event in owner.stream("r"):
            if event.get("kind") == "text.delta" and not signalled:
                signalled = process.terminate() is None
        assert event["error"]["code"] == "unavailable"
        go_on.touch()
        log = b"".join(await process.communicate()).decode()
    assert process.returncode == 0, log
    assert alice.token not in log
    assert owner.token not in log
    async with perdure.connect(database["url"], worker=False) as rt:
        assert "model.completed" in [each.kind async for each in (await rt.get("r")).events(follow=False)]


TEAM = """
from perdure import Agent
from perdure.testing import ScriptedModel
inner = Agent("inner", model=ScriptedModel(["Paid."]))
outer = Agent("outer", model=ScriptedModel(["Hello."]), tools=[inner])
"""


@pytest.mark.parametrize(("more", "offered"), [([], {"outer"}), (["team.py:inner"], {"outer", "inner"})])
@pytest.mark.slow
async def test_an_agent_that_another_calls_is_offered_only_if_it_is_named(
    tmp_path, monkeypatch, more, offered
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "team.py").write_text(TEAM)
    database = {"url": f"sqlite:///{tmp_path}/agents.db"}
    async with (
        gateway(database, "team.py", *more) as (_, site),
        perdure.connect(**database, worker=False) as rt,
    ):
        token, _ = await Gateway(rt).tokens.issue(Identity("default", perdure.Caller("alice")))
        listed = (await Client(site, token).call("agents.list"))["items"]
    assert {each["name"] for each in listed} & {"outer", "inner"} == offered


async def test_a_token_expires(clock):
    async with perdure.connect("memory://", clock=clock) as rt:
        gate, identity = Gateway(rt), Identity("shop", perdure.Caller("alice"))
        token, _ = await gate.tokens.issue(identity, expires=60)
        assert await gate.authenticate(token) == identity
        await clock.advance(61)
        with pytest.raises(Unauthenticated):
            await gate.authenticate(token)


WITHOUT_POSIX = """
import asyncio, importlib, os, pkgutil, signal, sys
import perdure.serving.cli.app
assert not {"starlette", "uvicorn", "mcp"} & set(sys.modules)
import mcp  # it goes by sys.platform
for name in [name for name in sys.modules if name.startswith("perdure.serving")]:
    del sys.modules[name]
sys.modules |= dict.fromkeys(["termios", "tty", "fcntl", "resource", "pwd", "grp"])
del os.killpg, signal.SIGKILL, signal.SIGHUP
found = pkgutil.walk_packages(importlib.import_module("perdure.serving").__path__, "perdure.serving.")
assert len([importlib.import_module(each.name) for each in found]) > 90
"""


@pytest.mark.slow
def test_other_commands_import_no_web_framework_and_no_module_needs_posix():
    subprocess.run([sys.executable, "-c", WITHOUT_POSIX], cwd=ROOT, check=True)
