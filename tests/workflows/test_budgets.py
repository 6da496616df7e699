"""Budgets over a tree of runs."""

import asyncio

import pytest

from perdure import Agent, Budget, Context, RunFailed, Usage, tool, workflow
from perdure.testing import FunctionModel, call, settle


def endless(calls, cost=0.25):
    def reply(messages):
        calls.append(messages)
        return call("again")

    return Agent("spender", model=FunctionModel(reply, usage=Usage(10, 0, cost=cost)))


@workflow
async def nest(ctx: Context, depth: int) -> None:
    await (ctx.call("nest", depth - 1) if depth else ctx.call("spender", "go"))


@pytest.mark.parametrize("budget", [Budget(tokens=40), Budget(cost=1), Budget(steps=4)], ids=str)
async def test_the_budget_of_the_root_stops_a_grandchild(connect, budget):
    calls = []
    async with connect(nest, endless(calls)) as rt:
        run = await rt.start(nest, 1, budget=budget)
        with pytest.raises(RunFailed, match=r"Budget\("):
            await run.result()
        assert (await run.state()).usage == Usage(40, 0, cost=1)
    assert len(calls) == 4


async def test_siblings_share_a_budget_and_overshoot_by_at_most_the_calls_in_flight(connect):
    calls = []

    @workflow(budget=Budget(tokens=100))
    async def team(ctx: Context) -> list:
        errors = await asyncio.gather(*(ctx.call("spender", "go") for _ in range(3)), return_exceptions=True)
        return [error.code for error in errors]

    async with connect(team, endless(calls)) as rt:
        assert await rt.run(team) == ["budget_exceeded"] * 3
    assert 10 <= len(calls) <= 12


async def test_a_cost_cap_on_an_unpriced_model_is_an_error(connect):
    calls = []
    async with connect(nest, endless(calls, cost=None)) as rt:
        with pytest.raises(RunFailed, match=r"unpriced.*price="):
            await rt.run(nest, 0, budget=Budget(cost=1))
    assert len(calls) <= 1


async def test_a_detached_child_does_not_escape_the_budget(connect):
    calls = []

    @workflow(budget=Budget(tokens=30))
    async def launch(ctx: Context) -> str:
        return (await ctx.start(nest, 0, detach=True, budget=Budget(tokens=1000))).id

    async with connect(launch, nest, endless(calls)) as rt:
        with pytest.raises(RunFailed, match="tokens=30"):
            await (await rt.get(await rt.run(launch))).result()
    assert len(calls) == 3


async def test_seconds_count_the_work_of_the_tree_and_not_parked_time(connect, clock):
    worked = []

    @tool(effect="read")
    async def work() -> None:
        worked.append(await clock.advance(4))

    @workflow
    async def child(ctx: Context) -> None:
        await ctx.sleep(3600)
        await ctx.call(work)

    @workflow(budget=Budget(seconds=10))
    async def parent(ctx: Context) -> None:
        while True:
            await ctx.call(child)

    async with connect(parent, child, clock=clock) as rt:
        run = await rt.start(parent)
        for _ in range(4):
            await settle(rt)
            await clock.advance(3600)
        with pytest.raises(RunFailed, match="seconds=10"):
            await run.result()
    assert len(worked) == 3


async def test_a_restart_does_not_refill_the_budget(connect):
    calls = []

    def reply(messages):
        calls.append(messages)
        return "ok"

    brief = Agent("brief", model=FunctionModel(reply, usage=Usage(10, 0)))

    @workflow(budget=Budget(tokens=30))
    async def monitor(ctx: Context) -> None:
        await ctx.call(brief, "look")
        ctx.restart()

    async with connect(monitor, brief) as rt:
        with pytest.raises(RunFailed, match="budget_exceeded"):
            await rt.run(monitor)
    assert len(calls) == 3


async def test_a_workflow_that_meets_its_cap_on_children_can_still_clean_up(connect):
    undone = []

    async def undo() -> None:
        undone.append(True)

    @workflow
    async def kid(ctx: Context) -> None:
        pass

    @workflow(budget=Budget(children=1))
    async def greedy(ctx: Context) -> None:
        try:
            await ctx.call(kid)
            await ctx.call(kid)
        finally:
            await ctx.call(undo)

    async with connect(greedy, kid) as rt:
        with pytest.raises(RunFailed, match="budget_exceeded"):
            await rt.run(greedy)
    assert undone == [True]
