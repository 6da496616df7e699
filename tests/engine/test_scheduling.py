import asyncio

import pytest

from perdure import Agent, Conflict, OutcomeUnknown, RunNotFound, ThreadBusy
from perdure.testing import FunctionModel
from tests.engine.test_approvals import refunder
from tests.engine.test_effects import payer
from tests.engine.test_threads import parrot
from tests.support.waiting import eventually


async def order_of(connect, clock, runs):
    """The inputs in the order in which one slot gets to them."""
    order = []
    agent = Agent("a", model=FunctionModel(lambda messages: order.append(messages[0].text) or "ok"))
    async with connect(agent, concurrency=1, clock=clock):
        await eventually(lambda: len(order) == runs)
    return order


async def test_a_higher_priority_goes_first_but_a_long_wait_counts_for_more(connect, clock):
    async with connect(worker=False, clock=clock) as client:
        await client.start("a", "old", priority=0)
        await clock.advance(150)
        for priority in (0, 3, 2):
            await client.start("a", f"new {priority}", priority=priority)
    assert await order_of(connect, clock, 4) == ["new 3", "old", "new 2", "new 0"]


async def test_one_tenants_backlog_does_not_hold_up_another(connect, clock):
    async with connect(worker=False, clock=clock) as client:
        for tenant, count, priority in [("big", 10, 100), ("small", 2, 0)]:
            for _ in range(count):
                await client.tenant(tenant).start("a", tenant, priority=priority)
    assert (await order_of(connect, clock, 12))[:4] == ["big", "small", "big", "small"]


async def test_an_agents_cap_holds_over_all_workers_and_leaves_room_for_other_agents(connect):
    inside, most, go = [], [], asyncio.Event()

    async def reply(messages):
        inside.append(1)
        most.append(len(inside))
        await go.wait()
        await asyncio.sleep(0.01)
        inside.pop()
        return "ok"

    capped = Agent("capped", model=FunctionModel(reply), concurrency=3)
    async with connect(capped, parrot) as rt, connect(capped), connect(capped):
        runs = [await rt.tenant(f"t{n % 2}").start(capped, "go") for n in range(20)]
        await eventually(lambda: len(inside) == 3)
        assert await rt.run(parrot, "hi") == "hi"
        go.set()
        await asyncio.gather(*(run.result() for run in runs))
    assert max(most) == 3


async def test_a_scripts_worker_leaves_other_threads_runs_alone(connect):
    async with connect(worker=False) as client:
        other = await client.start(parrot, "theirs", priority=9)
        await client.start(parrot, "earlier", thread="mine")
        async with connect(parrot, worker="own") as rt:
            assert await rt.run(parrot, "later", thread="mine") == "earlier,later"
        assert (await other.state()).status == "queued"


async def test_delete_erases_a_long_thread_and_its_ids_stay_used(connect):
    async with connect(parrot) as rt:
        await rt.run(parrot, "x" * 100_000, thread="t", id="first")
        async with connect(worker=False) as client:
            for run in await asyncio.gather(
                *(client.start(parrot, "", thread="t", delay=999) for _ in range(120))
            ):
                await run.cancel()
        await rt.tenant("other").run(parrot, "kept", thread="t")
        assert await rt.delete(parrot, "t") == 121
        assert await rt.runs() == await rt.history(parrot, "t") == []
        with pytest.raises(RunNotFound):
            await rt.get("first")
        with pytest.raises(Conflict, match="erased"):
            await rt.start(parrot, "x", id="first")
        assert await rt.run(parrot, "anew", thread="t") == "anew"
        assert len(await rt.tenant("other").history(parrot, "t")) == 2


async def test_prune_spares_threads_that_are_recent_unfinished_or_in_doubt(connect, clock):
    doubtful = Agent(
        "doubtful", model=(inner := payer(OutcomeUnknown())[0]).model, tools=inner.tools.values()
    )
    async with connect(parrot, refunder()[0], doubtful, clock=clock) as rt:
        for thread in ("old", "revived"):
            await rt.run(parrot, "hi", thread=thread)
        await (await rt.start("a", "go", thread="waiting")).wait()
        run = await rt.start(doubtful, "go", thread="doubt")
        await run.wait()
        await run.cancel(force=True)
        await clock.advance(100)
        await rt.run(parrot, "hi", thread="revived")
        assert await rt.prune(older_than=50) == 1
        assert {state.thread for state in await rt.runs()} == {"revived", "waiting", "doubt"}
        for agent, thread in [("a", "waiting"), (doubtful, "doubt")]:
            with pytest.raises(ThreadBusy, match="Cancel or settle"):
                await rt.delete(agent, thread)
