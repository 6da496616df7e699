import asyncio
import threading
from dataclasses import replace

import pytest

import perdure
from perdure import Agent, AlreadySettled, OutcomeUnknown, RunCancelled, RunEnded, ToolContext, tool
from perdure.kernel.runtime.backend import Claim
from perdure.testing import ScriptedModel, call, settle
from tests.engine.test_effects import forever, payer
from tests.support.waiting import eventually, kinds, reaches


async def results(rt):
    return [message.text for message in await rt.history("a", "t") if message.role == "tool"]


@pytest.mark.parametrize("force", [False, True])
async def test_cancel_closes_open_tool_calls_so_the_thread_accepts_the_next_message(connect, force):
    started = []

    @tool(effect="read")
    async def look(ctx: ToolContext):
        started.append(ctx)
        await forever()

    @tool(approval=True)
    async def send():
        raise AssertionError

    agent = Agent("a", model=ScriptedModel([[call("look"), call("send")], "Hello."]), tools=[look, send])
    async with connect(agent) as rt:
        run = await rt.start(agent, "go", thread="t")
        (request,) = (await run.wait()).requests
        await run.cancel("Changed my mind.", force=force)
        with pytest.raises(AlreadySettled, match="withdrawn"):
            await rt.approve(request.id)
        with pytest.raises(RunCancelled, match="Changed my mind"):
            await run.result()
        await started[0].cancellation.wait()
        assert await results(rt) == [
            "Interrupted: The call was stopped before it finished.",
            "NotExecuted: The call was stopped before it could run.",
        ]
        assert await rt.run(agent, "hi", thread="t") == "Hello."
        assert await run.unread() == []
        await run.cancel()
        with pytest.raises(RunEnded):
            await run.resume()


async def test_a_once_tool_in_flight_settles_before_the_cancel(connect):
    entered, finish = threading.Event(), threading.Event()

    def pay(ctx: ToolContext):
        entered.set()
        finish.wait(60)
        return "paid"

    async with connect(Agent("a", model=ScriptedModel([call("pay")]), tools=[pay])) as rt:
        run = await rt.start("a", "go", thread="t")
        await eventually(entered.is_set)
        await run.cancel()
        assert (await run.state()).status == "running"
        finish.set()
        assert (await run.wait()).status == "cancelled"
        assert await results(rt) == ["paid"]
        assert (await kinds(run))[-3:] == ["tool.completed", "run.cancelling", "run.cancelled"]


async def test_no_tool_starts_past_a_cancel_that_no_hint_announced(connect):
    ran = []

    async def cancel_first():
        await (await client.get("r")).cancel()
        return False

    @tool(approval=cancel_first)
    async def pay():
        ran.append(1)

    agent = Agent("a", model=ScriptedModel([call("pay"), "ok"]), tools=[pay])
    async with connect(agent) as rt, connect(worker=False) as client:
        assert (await (await rt.start(agent, "go", id="r", thread="t")).wait()).status == "cancelled"
        assert (ran, await results(rt), await rt.requests()) == (
            [],
            ["NotExecuted: The call was stopped before it could run."],
            [],
        )


async def test_force_ends_a_run_under_a_once_tool_and_the_late_result_clears_the_doubt(connect):
    finish = asyncio.Event()
    agent, attempts = payer(finish.wait)
    async with connect(agent) as rt, connect(worker=False) as client:
        run = await rt.start(agent, "go", thread="t")
        await eventually(lambda: attempts)
        await (await client.get(run.id)).cancel(force=True)
        state = await run.state()
        assert (state.status, [each.kind for each in state.requests]) == ("cancelled", ["doubt"])
        assert (await results(rt))[0].startswith("OutcomeUnknown")
        finish.set()
        await eventually(run.unread)
        assert await rt.requests() == []


async def test_cancelling_a_blocked_run_frees_its_thread_and_keeps_the_doubt(connect):
    agent, attempts = payer(OutcomeUnknown())
    async with connect(agent) as rt:
        run = await rt.start(agent, "go", thread="t")
        doubts = (await run.wait()).requests
        following = await rt.start(agent, "next", thread="t")
        await run.cancel()
        assert (await following.result()).startswith("OutcomeUnknown")
        assert (await reaches(run, "cancelled")).requests == (replace(doubts[0], run_ended=True),)
        await rt.resolve(doubts[0].id, "retry")
        assert (await rt.requests(), (await run.state()).status, len(attempts)) == ([], "cancelled", 1)


async def test_text_streamed_before_a_cancel_is_kept(connect):
    spoke = asyncio.Event()

    class Stalling:
        async def generate(self, request, on_text):
            on_text("Once upon")
            spoke.set()
            await forever()

    async with connect(Agent("a", model=Stalling())) as rt:
        run = await rt.start("a", "go", thread="t")
        await spoke.wait()
        await run.cancel()
        shown = [event.data["text"] async for event in run.stream() if event.kind == "text.delta"]
        last = (await rt.history("a", "t"))[-1]
    assert (shown, last.text, last.interrupted) == (["Once upon"], "Once upon", True)


async def test_a_delayed_run_whose_worker_died_is_cancelled_without_waiting_for_its_time(backend):
    async with perdure.connect(backend, worker=False) as client:
        run = await client.start("a", "later", delay=3600)
        await run.signal("wakes it early")
        assert await backend.scheduler.claim(Claim(worker="gone", agents={"a": None}, limit=1, now=0))
        async with perdure.connect(backend, agents=[Agent("a", model=ScriptedModel(["Done."]))]) as rt:
            await anext(run.events(after=1))
            await settle(rt)
            await run.cancel()
            await settle(rt)
        assert await kinds(run) == ["run.started", "run.recovered", "run.cancelled"]


async def test_a_run_that_never_started_ends_at_once_with_no_worker_and_leaves_no_message(connect):
    async with connect(worker=False) as client:
        first, second = [await client.start("a", text, thread="t") for text in ("one", "two")]
        delayed = await client.start("a", "three", thread="t", delay=3600)
        for run in (second, delayed):
            await run.cancel()
            assert await kinds(run) == ["run.started", "run.cancelled"]
        assert [message.text for message in await client.history("a", "t")] == ["one"]
        assert (await first.state()).status == "queued"
