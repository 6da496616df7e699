"""`on_trouble` and the webhook."""

import asyncio
import base64
import json
import logging
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import WebhookVerificationError

import perdure
from perdure.fabric.workers import courier
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.testing import FunctionModel, ManualClock, call, settle
from tests.governance.troubled import AGENTS, boss, careful, doomed, fine, payer
from tests.support.fleet import ROOT
from tests.support.waiting import eventually, reaches
from tests.support.webhooks import PATH, SECRET, receiving


@pytest.fixture
def hook():
    with receiving() as receiver:
        yield receiver


@pytest.mark.parametrize("key", [None, "k" * 32])
async def test_failed_roots_blocked_runs_and_requests_are_told_once_each(connect, hook, key):
    told = []
    settings = {**hook.settings, "encryption_key": key}
    async with connect(*AGENTS, on_trouble=told.append, settings=settings) as rt:
        acme = rt.tenant("acme")
        await acme.start(boss, "fail", id="failing", metadata={"claim": "C-7"})
        await acme.start(boss, "pay", id="paying")
        await acme.start(careful, "a note", id="asking")
        await acme.start(fine, "hi")
        await (await acme.start(fine, "hi", delay=3600)).cancel()
        await settle(rt)
    blocked, failed = sorted(told, key=lambda state: state.status)
    assert (failed.id, failed.tenant, failed.status) == ("failing", "acme", "failed")
    assert failed.metadata == {"claim": "C-7"} and "The key is wrong" in failed.reason
    assert (blocked.agent, blocked.root, blocked.code) == ("payer", "paying", "doubt")

    posted = {(each["type"], each["data"].get("kind")): each["data"] for each in hook.messages()}
    assert len(posted) == len(set(hook.ids())) == len(hook.posts) == 4
    assert posted["run.failed", None]["code"] == failed.code
    assert posted["run.blocked", None]["id"] == posted["request.opened", "doubt"]["run_id"] == blocked.id
    approval = posted["request.opened", "approval"]
    assert (approval["arguments"], approval["settled"]) == ({"note": "a note"}, False)
    assert approval["command"].startswith(f"perdure approve {approval['id']} --tenant acme")


async def test_a_run_that_is_woken_and_blocks_as_before_is_not_told_again(connect):
    told = []
    async with connect(payer, on_trouble=told.append) as rt:
        run = await rt.start(payer, "pay")
        await settle(rt)
        await run.signal("nudge")
        await settle(rt)
        assert len(told) == 1
        await rt.resolve(told[0].requests[0].id, "retry")
        await settle(rt)
        assert [state.code for state in told] == ["doubt", "doubt"]


async def test_trouble_is_told_as_it_was_whoever_ended_the_run(connect, hook):
    began = asyncio.Event()

    @perdure.tool
    async def stuck() -> str:
        """Never returns."""
        began.set()
        await asyncio.Event().wait()

    agent = perdure.Agent("doomed", model=FunctionModel(lambda _: "Mended."))
    hanging = perdure.Agent("hanging", model=FunctionModel(lambda _: call("stuck")), tools=[stuck])
    async with connect(doomed, hanging, settings={"drain": 0}) as rt, connect(worker=False) as client:
        await reaches(await rt.start(doomed, "hi", id="mended"), "failed")
        await rt.start(hanging, "hi", id="forced")
        await began.wait()
        await (await client.get("forced")).cancel(force=True)
    async with connect(agent) as rt:
        await (await rt.get("mended")).resume()
        assert await (await rt.get("mended")).result() == "Mended."
    told = []
    async with connect(agent, hanging, on_trouble=told.append, settings=hook.settings) as rt:
        await settle(rt)
    assert [(each.id, each.status, each.code) for each in told] == [("mended", "failed", "model_auth")]
    assert "The key is wrong" in told[0].reason
    assert sorted(each["type"] for each in hook.messages()) == ["request.opened", "run.failed"]


async def test_a_run_that_its_worker_cannot_read_is_told(monkeypatch):
    async def broken(run):
        raise ValueError("unreadable")

    told = []
    backend = InMemoryBackend()
    async with perdure.connect(backend, agents=[careful]) as rt:
        [request] = (await (await rt.start(careful, "hi")).wait()).requests
    monkeypatch.setattr(backend.journal, "load", broken)
    async with perdure.connect(backend, agents=[careful], on_trouble=told.append) as rt:
        await rt.approve(request.id)
        await settle(rt)
    assert [(state.status, state.code) for state in told] == [("blocked", "error")]


@pytest.mark.slow
async def test_deliveries_that_are_cut_short_by_sigkill_are_made_again(database, client, hook):
    hook.may_answer.clear()
    command = [sys.executable, "-m", "tests.governance.troubled", json.dumps(database | hook.settings)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as worker:
        try:
            await client.start("doomed", "hi", id="run")
            assert await asyncio.to_thread(worker.stdout.readline) == "told of run\n"
            await eventually(lambda: hook.posts)
        finally:
            worker.kill()
    hook.may_answer.set()
    told = []
    later = ManualClock(datetime.now(UTC) + timedelta(seconds=courier.HELD))
    app = perdure.App(agents=AGENTS, on_trouble=told.append)
    async with app.connect(**database, clock=later, **hook.settings) as rt:
        await settle(rt)
    assert [state.id for state in told] == ["run"]
    assert [each["data"]["id"] for each in hook.messages()] == ["run", "run"]
    assert len(set(hook.ids())) == 1


@pytest.mark.parametrize("status", [500, 302])
async def test_retries_are_bounded_and_log_no_secret(connect, hook, clock, status, caplog):
    caplog.set_level(logging.DEBUG)
    hook.status = status
    told = []
    async with connect(doomed, clock=clock, on_trouble=told.append, settings=hook.settings) as rt:
        await rt.start(doomed, "hi")
        for attempts, pause in enumerate([*courier.PAUSES, 86_400], 1):
            await settle(rt)
            await clock.advance(pause - 0.5)
            await settle(rt)
            assert len(hook.posts) == attempts
            await clock.advance(0.5)
        await settle(rt)
    assert (len(hook.posts), len(set(hook.ids())), len(told)) == (courier.ATTEMPTS, 1, 1)
    assert f"HTTP {status}" in caplog.text and "the last of 11 attempts" in caplog.text
    assert PATH[7:] not in caplog.text and SECRET[6:] not in caplog.text


async def test_on_trouble_is_called_again_until_it_returns(connect, clock, hook, caplog):
    calls = []

    async def page(state):
        calls.append(state.id)
        if len(calls) == 1:
            raise RuntimeError(f"The pager refused {SECRET}")

    async with connect(doomed, clock=clock, on_trouble=page, settings=hook.settings) as rt:
        await rt.start(doomed, "hi", id="run")
        for _ in range(3):
            await settle(rt)
            await clock.advance(600)
    assert (calls, len(hook.posts)) == (["run", "run"], 1)
    assert "The pager refused" in caplog.text and SECRET not in caplog.text


async def test_listeners_that_hang_hold_no_run_up(connect, hook):
    hook.may_answer.clear()
    release = threading.Event()
    told = []

    def blocking(state):
        told.append(state.id)
        release.wait()

    async with connect(doomed, fine, concurrency=1, on_trouble=blocking, settings=hook.settings) as rt:
        try:
            for _ in range(courier.AT_ONCE + 3):
                await (await rt.start(doomed, "hi")).wait()
            await eventually(lambda: len(told) == len(hook.posts) == courier.AT_ONCE)
            assert await rt.run(fine, "hi") == "Done."
        finally:
            release.set()
            hook.may_answer.set()
        await settle(rt)
    assert len(told) == len(set(told)) == len(hook.posts) == courier.AT_ONCE + 3


async def test_of_two_workers_one_tells_and_another_app_only_if_none_has(connect, clock):
    ours, theirs = [], []
    async with connect(fine, clock=clock, on_trouble=theirs.append) as other:
        async with (
            connect(doomed, clock=clock, on_trouble=ours.append) as one,
            connect(doomed, clock=clock, on_trouble=ours.append) as two,
        ):
            for n in range(10):
                await one.start(doomed, "hi", id=str(n))
            await asyncio.gather(settle(one), settle(two), settle(other))
        async with connect(doomed, clock=clock) as deaf:
            await (await deaf.start(doomed, "hi", id="unheard")).wait()
        await settle(other)
        assert (sorted(state.id for state in ours), theirs) == (list("0123456789"), [])
        await clock.advance(courier.OWN_FIRST)
        await settle(other)
    assert [state.id for state in theirs] == ["unheard"]


async def test_a_script_tells_of_its_own_failure_before_it_exits(connect):
    async with connect(doomed) as rt:
        await (await rt.start(doomed, "hi", id="another")).wait()
    told = []
    with pytest.raises(perdure.RunFailed):
        async with connect(doomed, worker="own", on_trouble=told.append) as rt:
            await rt.run(doomed, "hi", id="own")
    assert [state.id for state in told] == ["own"]


async def test_old_and_erased_trouble_is_not_told(connect, clock):
    async with connect(doomed, clock=clock) as rt:
        await (await rt.start(doomed, "hi", id="old")).wait()
        await clock.advance(courier.KEPT + 1)
        for id in ("erased", "recent"):
            await (await rt.start(doomed, "hi", id=id, thread=id)).wait()
        await rt.delete(doomed, "erased")
    told = []
    async with connect(doomed, clock=clock, on_trouble=told.append) as rt:
        await settle(rt)
    assert [state.id for state in told] == ["recent"]


async def test_a_large_post_is_cut_and_each_secret_signs(hook, monkeypatch):
    new = "whsec_" + base64.b64encode(b"n" * 32).decode()
    monkeypatch.setenv("PERDURE_WEBHOOK__URL", hook.settings["webhook"]["url"])
    monkeypatch.setenv("PERDURE_WEBHOOK__SECRET", f"{new},{SECRET}")
    async with perdure.connect("memory://", agents=[careful]) as rt:
        [request] = (await (await rt.start(careful, "x" * 300_000)).wait()).requests
    [message] = hook.messages(new)
    assert hook.messages() == [message] and len(hook.posts[0][0]) < 5000
    assert (message["truncated"], message["data"]["id"]) == (True, request.id)
    with pytest.raises(WebhookVerificationError):
        hook.messages("whsec_" + base64.b64encode(b"w" * 32).decode())


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"url": "ftp://127.0.0.1/hunter2"}, "https://"),
        ({"url": "http://127.0.0.1/hunter2 x"}, "no spaces"),
        ({"url": "http://127.0.0.1:hunter2/"}, "https://"),
        ({"url": "http://ann:hunter2@127.0.0.1/"}, "password"),
        ({"secret": "hunter2!"}, "base64"),
        ({"secret": "whsec_hunter2A"}, "24 bytes"),
        ({"secret": None}, "secret"),
    ],
)
async def test_a_wrong_webhook_is_refused_and_not_quoted(hook, change, problem):
    with pytest.raises(perdure.ConfigError, match=problem) as raised:
        async with perdure.connect("memory://", settings={"webhook": hook.settings["webhook"] | change}):
            pass
    assert "hunter2" not in str(raised.value)


async def test_a_listener_that_could_never_be_told_is_refused():
    with pytest.raises(perdure.ConfigError, match="no function"):
        perdure.App(on_trouble="page")
    backend = InMemoryBackend()
    del backend.outbox
    with pytest.raises(perdure.ConfigError, match="outbox"):
        async with perdure.connect(backend, on_trouble=print):
            pass
