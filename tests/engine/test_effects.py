"""What happens when a tool fails, times out or leaves its outcome open."""

import asyncio
import http.client
import socket
import sys
import threading
import urllib.request

import httpx2
import pytest

from perdure import (
    Agent,
    AlreadySettled,
    Caller,
    ConfigError,
    InvalidInput,
    NotAllowed,
    NotExecuted,
    OutcomeUnknown,
    Retry,
    ToolContext,
    tool,
)
from perdure.kernel import ToolRules
from perdure.testing import ScriptedModel, call
from tests.engine.test_loop import echoing
from tests.support.waiting import eventually, logged, reaches


def payer(*behaviours, **options):
    """An agent whose tool raises or returns each of these in turn, and the attempts that it made."""
    attempts = []

    @tool(**options)
    async def pay(ctx: ToolContext):
        attempts.append(ctx)
        behaviour = behaviours[min(len(attempts), len(behaviours)) - 1]
        if isinstance(behaviour, BaseException):
            raise behaviour
        return await behaviour() if callable(behaviour) else behaviour

    return Agent("a", model=echoing(call("pay")), tools=[pay], retries=Retry(initial=0)), attempts


def forever():
    return asyncio.Event().wait()


def caused(error, cause):
    error.__cause__ = cause
    return error


async def test_a_once_tool_that_raises_has_failed_and_is_not_retried(connect):
    agent, attempts = payer(ValueError("no funds"), retries=3)
    async with connect(agent) as rt:
        assert await rt.run(agent, "go") == "ValueError: no funds"
    assert len(attempts) == 1


@pytest.mark.parametrize(
    "error",
    [
        OutcomeUnknown("who knows"),
        TimeoutError(),
        asyncio.CancelledError(),
        httpx2.ReadTimeout("slow"),
        http.client.IncompleteRead(b""),
        caused(RuntimeError("wrapped"), ConnectionResetError()),
        ExceptionGroup("many", [ValueError(), httpx2.RemoteProtocolError("cut")]),
    ],
    ids=repr,
)
async def test_a_broken_connection_in_a_once_tool_is_a_doubt(connect, error):
    agent, attempts = payer(error, retries=3)
    async with connect(agent) as rt:
        state = await (await rt.start(agent, "go")).wait()
    assert (state.status, [each.kind for each in state.requests], len(attempts)) == ("blocked", ["doubt"], 1)


async def test_a_real_server_that_hangs_up_after_reading_the_request_leaves_a_doubt(connect):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def hang_up():
            with server.accept()[0] as peer:
                peer.recv(65536)

        def pay():
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"http://127.0.0.1:{server.getsockname()[1]}", b"pay").read()

        async with connect(Agent("a", model=echoing(call("pay")), tools=[pay])) as rt:
            run = await rt.start("a", "go")
            await asyncio.to_thread(hang_up)
            assert (await run.wait()).status == "blocked"


@pytest.mark.parametrize(
    ("effect", "error"),
    [
        ("once", caused(NotExecuted("refused"), ConnectionError())),
        ("idempotent", TimeoutError("refused")),
        ("read", KeyError()),
    ],
)
async def test_retries_cover_what_is_safe_to_repeat_and_keep_the_key(connect, effect, error):
    agent, attempts = payer(error, error, "paid", effect=effect, retries=2)
    async with connect(agent) as rt:
        assert await rt.run(agent, "go") == "paid"
    assert [ctx.attempt for ctx in attempts] == [1, 2, 3]
    assert len({ctx.idempotency_key for ctx in attempts}) == 1

    agent, attempts = payer(error, effect=effect, retries=1)
    async with connect(agent) as rt:
        assert (await rt.run(agent, "go")).startswith(type(error).__name__)
    assert len(attempts) == 2


async def test_a_timeout_fails_a_read_tool_and_puts_a_once_tool_in_doubt(connect):
    agent, attempts = payer(forever, effect="read", timeout=0.01)
    async with connect(agent) as rt:
        assert await rt.run(agent, "go") == "TimeoutError: It took more than its timeout of 0.01 s"
    assert attempts[0].cancellation.cancelled
    agent, attempts = payer(forever, timeout=0.01)
    async with connect(agent) as rt:
        (doubt,) = (await (await rt.start(agent, "go")).wait()).requests
    assert "timeout of 0.01 s" in doubt.prompt


async def test_a_thread_past_its_timeout_is_not_run_again_and_settles_its_own_doubt(connect):
    finish, attempts = threading.Event(), []

    def not_yet(ctx):
        raise NotExecuted

    @tool(timeout=0.01, reconcile=not_yet)
    def pay():
        attempts.append(1)
        finish.wait(60)
        return "paid late"

    async with connect(Agent("a", model=echoing(call("pay")), tools=[pay])) as rt:
        run = await rt.start("a", "go")
        await reaches(run, "waiting", "may still be on its way")
        finish.set()
        assert (await run.result(), attempts, await rt.requests()) == ("paid late", [1], [])


@pytest.mark.parametrize(
    ("outcome", "result", "answer", "tries"),
    [
        ("done", {"id": 7}, '{"id": 7}', 1),
        ("retry", None, "paid", 2),
        ("failed", "It bounced.", "Failed: It bounced.", 1),
    ],
)
async def test_a_person_settles_a_doubt_once(connect, outcome, result, answer, tries):
    agent, attempts = payer(OutcomeUnknown(), "paid")
    async with connect(agent) as rt:
        run = await rt.start(agent, "go")
        (doubt,) = (await run.wait()).requests
        with pytest.raises(InvalidInput, match="perdure resolve"):
            await rt.approve(doubt.id)
        with pytest.raises(InvalidInput, match="'done', 'retry' or 'failed'"):
            await rt.resolve(doubt.id, "maybe")
        await rt.resolve(doubt.id, outcome, result=result, by=Caller("u1", "owner"))
        assert (await run.result(), len(attempts)) == (answer, tries)
        await rt.resolve(doubt.id, outcome, result=result)
        with pytest.raises(AlreadySettled, match=f"{outcome} by u1"):
            await rt.resolve(doubt.id, "done", result="other")
        assert (await logged(run, "request.closed"))[0].data["by"] == "u1"


async def test_settling_in_bulk_does_all_that_it_can(connect):
    agent, _ = payer(OutcomeUnknown())
    async with connect(agent) as rt:
        runs = [await rt.start(agent, "go") for _ in range(30)]
        ids = [(await run.wait()).requests[0].id for run in runs]
        await rt.resolve(ids[0], "failed")
        with pytest.raises(AlreadySettled):
            await rt.resolve(ids, "done", result="paid")
        assert [await run.result() for run in runs[1:]] == ["paid"] * 29


@pytest.mark.parametrize(
    ("finding", "status", "tries"),
    [
        ("paid", "completed", 1),
        (NotExecuted(), "completed", 2),
        (OutcomeUnknown(), "blocked", 1),
        (KeyError(), "blocked", 1),
    ],
)
async def test_reconcile_is_asked_before_a_person(connect, finding, status, tries):
    keys = []

    async def reconcile(ctx):
        keys.append(ctx.idempotency_key)
        if isinstance(finding, Exception):
            raise finding
        return finding

    agent, attempts = payer(ConnectionError(), "paid", reconcile=reconcile, quiet=0)
    async with connect(agent) as rt:
        state = await (await rt.start(agent, "go")).wait()
    assert (state.status, len(attempts), keys) == (status, tries, [attempts[0].idempotency_key])


async def test_a_tool_that_never_gets_through_is_not_reconciled_for_ever(connect):
    def never(ctx):
        raise NotExecuted("not there")

    agent, attempts = payer(ConnectionError(), reconcile=never, quiet=0)
    async with connect(agent) as rt:
        assert await rt.run(agent, "go") == "NotExecuted: not there"
    assert len(attempts) == 4


async def test_resume_asks_a_newly_deployed_reconcile_about_an_open_doubt(connect):
    async with connect(payer(OutcomeUnknown())[0]) as rt:
        state = await (await rt.start("a", "go")).wait()
    agent, attempts = payer("again", reconcile=lambda ctx: "found")
    async with connect(agent) as rt:
        run = await rt.get(state.id)
        await run.resume()
        assert (await run.result(), attempts, await rt.requests()) == ("found", [], [])


@pytest.mark.parametrize(
    ("before", "after"), [("once", "idempotent"), ("idempotent", "once"), ("once", None)]
)
async def test_the_stricter_effect_applies_across_a_deploy(connect, before, after):
    agent, attempts = payer(forever, effect=before)
    async with connect(agent, settings={"drain": 0}) as rt:
        run = await rt.start(agent, "go")
        await eventually(lambda: attempts)
    agent, attempts = payer("again", effect=after) if after else (Agent("a", model=echoing()), [])
    async with connect(agent) as rt:
        state = await reaches(await rt.get(run.id), "blocked")
    assert (state.requests[0].kind, attempts) == ("doubt", [])


@pytest.mark.parametrize(
    ("result", "why"),
    [
        ({"file": sys.stdin}, "it has at ['file'] a value of type"),
        ("x" * 70_000, "the limit is 65,536"),
    ],
    ids=["type", "size"],
)
async def test_a_once_tool_whose_result_cannot_be_stored_is_not_run_again(connect, result, why):
    agent, attempts = payer(result, retries=3)
    async with connect(agent, settings={"max_value_bytes": 2**16}) as rt:
        told = await rt.run(agent, "go")
    assert "ran and took effect" in told and "The result of pay" in told and why in told
    assert len(attempts) == 1


async def test_a_large_result_goes_by_reference_and_comes_back_whole(backend):
    import perdure

    agent, _ = payer("x" * 5_000_000)
    async with perdure.connect(backend, agents=[agent]) as rt:
        await rt.run(agent, "go", id="r", thread="t")
        assert len((await rt.history(agent, "t"))[2].text) == 5_000_000
    assert sum(len(entry.data) for entry in await backend.events.read("default", "r", 0, 100)) < 2000


@pytest.mark.slow
async def test_a_tool_that_blocks_the_event_loop_past_the_lease_keeps_its_run(connect):
    async def block():
        threading.Event().wait(2.5)
        return "paid"

    agent, attempts = payer(block)
    async with connect(agent, lease=1) as rt, connect(agent, lease=1):
        run = await rt.start(agent, "go")
        assert await run.result() == "paid"
        assert (await logged(run, "run.recovered"), len(attempts)) == ([], 1)


async def test_a_tool_whose_rules_are_given_as_text_is_held_to_them(connect):
    @tool
    async def wire() -> None:
        raise OutcomeUnknown

    wire.rules = ToolRules(effect="once", trust="owner")
    agent = Agent("desk", model=ScriptedModel([call("wire"), "done"]), tools=[wire])
    async with connect(agent) as rt:
        [doubt] = (await (await rt.start(agent, "go")).wait()).requests
        with pytest.raises(NotAllowed, match="Only an owner"):
            await rt.resolve(doubt.id, "retry", by=Caller("bob"))
    with pytest.raises(ConfigError, match="Use one of"):
        ToolRules(effect="onse")
