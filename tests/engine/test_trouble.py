"""A database that is slow, loses replies or breaks, and a worker that is stuck."""

import asyncio
import threading
from dataclasses import dataclass
from decimal import Decimal
from random import Random

import pytest

import perdure
from perdure import (
    Agent,
    Approval,
    Caller,
    NotExecuted,
    OutcomeUnknown,
    ToolContext,
    Unavailable,
    Usage,
    tool,
)
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.testing import ScriptedModel, call
from tests.engine.test_approvals import refunder
from tests.engine.test_effects import payer
from tests.engine.test_loop import echoing
from tests.support.waiting import eventually, logged, reaches


class Troubled(InMemoryBackend):
    def __init__(self, trouble):
        super().__init__()
        self.trouble = trouble

    async def commit(self, commits):
        return await self.trouble(commits, super().commit)


@pytest.mark.parametrize("seed", range(5))
async def test_failed_commits_and_lost_replies_repeat_and_lose_nothing(seed):
    dice = Random(seed)

    async def flaky(commits, commit):
        roll = dice.random()
        verdicts = None if roll < 0.2 else await commit(commits)
        if roll < 0.4:
            raise Unavailable("Gone.")
        return verdicts

    async def one(rt, order):
        run = await rt.start("a", "go", thread=order)
        await rt.approve((await run.wait()).requests[0].id, arguments={"order": order})
        return await run.result()

    (agent, refunds), backend = refunder(), Troubled(flaky)
    async with perdure.connect(backend, agents=[agent]) as rt, perdure.connect(backend, agents=[agent]):
        assert await asyncio.gather(*(one(rt, f"o{n}") for n in range(10))) == [
            f"refunded o{n}" for n in range(10)
        ]
    assert len(refunds) == len(set(refunds)) == 10


async def test_a_once_tool_starts_however_slow_the_barrier_is():
    async def slow(commits, commit):
        if any(entry.kind == "tool.started" for each in commits for entry in each.events):
            await asyncio.sleep(1.2)
        empty.extend(each for each in commits if each.fence and not each.events)
        return await commit(commits)

    empty = []
    async with perdure.connect(Troubled(slow), agents=[payer("paid")[0]]) as rt:
        assert (await rt.run("a", "go"), empty) == ("paid", [])


async def test_a_run_that_cannot_be_written_is_blocked_and_its_neighbours_go_on():
    async def picky(commits, commit):
        if broken and any(
            each.run_id == "bad" and entry.kind == "tool.completed"
            for each in commits
            for entry in each.events
        ):
            raise ValueError("a bug in the backend")
        return await commit(commits)

    broken, (agent, attempts) = [True], payer("paid")
    async with perdure.connect(Troubled(picky), agents=[agent]) as rt:
        bad, good = await asyncio.gather(rt.start("a", "go", id="bad"), rt.start("a", "go"))
        assert "a bug in the backend" in (await reaches(bad, "blocked")).reason
        assert await good.result() == "paid"
        broken.clear()
        await bad.resume()
        assert (await bad.result(), len(attempts)) == ("paid", 2)


async def test_odd_usage_and_an_extended_caller_are_taken_in(connect):
    @dataclass(frozen=True, init=False)
    class Employee(Caller):
        desk: int = 7

    async with connect(
        Agent("a", model=ScriptedModel(["ok"], usage=Usage(None, 1, cost=Decimal("0.5"))))
    ) as rt:
        state = await (await rt.start("a", "go", caller=Employee("u1"))).wait()
    assert (state.status, state.usage) == ("completed", Usage(0, 1, cost=0.5))


async def cancels_itself():
    asyncio.current_task().cancel()
    await asyncio.sleep(0)


@pytest.mark.parametrize("behaviour", [BaseException("odd"), cancels_itself])
async def test_a_once_tool_that_ends_abruptly_is_in_doubt(connect, behaviour):
    async with connect(payer(behaviour)[0]) as rt:
        assert (await (await rt.start("a", "go")).wait()).status == "blocked"


async def test_resume_does_not_take_reconciles_word_against_a_thread_that_may_still_run(connect, clock):
    finish, asked = threading.Event(), []

    def not_yet(ctx):
        asked.append(1)
        raise NotExecuted

    @tool(timeout=0.01, reconcile=not_yet)
    def pay():
        return finish.wait(60)

    async with connect(Agent("a", model=echoing(call("pay")), tools=[pay]), clock=clock) as rt:
        run = await rt.start("a", "go")
        await reaches(run, "waiting")
        await clock.advance(901)
        await run.wait()
        asked.clear()
        await run.resume()
        await reaches(run, "blocked")
        finish.set()
        assert (await run.result(), len(asked), len(await logged(run, "tool.started"))) == ("true", 1, 1)


async def test_a_doubt_that_was_settled_just_before_a_cancel_is_recorded_as_settled(connect):
    agent, _ = payer(OutcomeUnknown())
    async with connect(agent) as rt:
        state = await (await rt.start(agent, "go", thread="t")).wait()
    async with connect(worker=False) as client:
        await client.resolve(state.requests[0].id, "done", result="paid")
        await (await client.get(state.id)).cancel(force=True)
        assert (await client.history(agent, "t"))[-1].text == "paid"


async def test_a_call_whose_approval_was_withdrawn_by_a_failure_asks_again_after_a_deploy(connect):
    async def later():
        await eventually(rt.requests)
        return False

    @tool(approval=later)
    async def other(): ...

    def agent(approval):
        inner, refunds = refunder(approval, [call("refund", order="1", cents=1), call("other")])
        return Agent("a", model=inner.model, tools=[*inner.tools.values(), other]), refunds

    async with connect(agent(Approval(to="lead"))[0], deps=lambda meta: 1 / 0) as rt:
        run = await rt.start("a", "go")
        await reaches(run, "failed")
    waived, refunds = agent(False)
    async with connect(waived) as rt:
        run = await rt.get(run.id)
        await run.resume()
        assert ([each.to for each in (await run.wait()).requests], refunds) == (["lead"], [])
        await run.cancel(force=True)


@pytest.mark.slow
async def test_a_worker_whose_event_loop_is_stuck_gives_its_runs_up_without_aborting_its_tool(database):
    stuck, taken, aborted = threading.Event(), threading.Event(), []

    async def pay(ctx: ToolContext):
        stuck.set()
        taken.wait(60)
        await asyncio.sleep(0.6)  # long enough for this worker to find out
        aborted.append(ctx.cancellation.cancelled)
        return "paid"

    agent = Agent("a", model=echoing(call("pay")), tools=[pay])

    async def first():
        async with perdure.connect(**database, agents=[agent], lease=1, settings={"stuck_after": 0.2}) as rt:
            return await rt.run(agent, "go", id="r")

    working = asyncio.create_task(asyncio.to_thread(asyncio.run, first()))
    await eventually(stuck.is_set)
    async with perdure.connect(**database, agents=[agent]) as rt:
        await reaches(await rt.get("r"), "blocked")
        taken.set()
        assert (await working, aborted) == ("paid", [False])


async def test_large_results_are_committed_while_more_keep_coming():
    backend, stop = InMemoryBackend(), asyncio.Event()
    put, made = backend.blobs.put, asyncio.Queue()

    async def slower_than_the_tool(*blob):
        while not made.empty():
            made.get_nowait()
        if not stop.is_set():
            await made.get()
            await made.get()
        await put(*blob)

    backend.blobs.put = slower_than_the_tool

    @tool(effect="read")
    async def page() -> str:
        await asyncio.sleep(0.001)
        made.put_nowait(None)
        return "" if stop.is_set() else "x" * 70_000

    @perdure.workflow
    async def reader(ctx: perdure.Context) -> None:
        while await ctx.call(page):
            pass

    async with perdure.connect(backend, agents=[reader]) as rt:
        run = await rt.start(reader)
        await logged(run, "tool.completed")
        stop.set()
        made.put_nowait(None)
        made.put_nowait(None)
        await run.result()


async def test_a_call_that_awaits_a_commit_is_told_when_the_runtime_closes():
    sent = asyncio.Event()

    async def silent(commits, commit):
        sent.set()
        await asyncio.Event().wait()

    async with perdure.connect(Troubled(silent), worker=False) as rt:
        first = asyncio.create_task(rt.start("a"))
        await sent.wait()
        queued = asyncio.create_task(rt.start("a"))
        await asyncio.sleep(0)
    for start in (first, queued):
        with pytest.raises(perdure.PerdureError, match="closed"):
            await start
