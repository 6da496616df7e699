"""Detached runs that start each other are under all the budgets above them, and pay for few."""

import pytest

from perdure import Agent, Budget, Context, RunFailed, Usage, workflow
from perdure.testing import FunctionModel, settle
from tests.support.waiting import logged

spender = Agent("spender", model=FunctionModel(lambda messages: "ok", usage=Usage(10, 0, cost=0.25)))

BUDGETS = {
    "equal": lambda left: Budget(tokens=1000, cost=100, steps=5, seconds=600, children=100),
    "rising": lambda left: Budget(tokens=1000 - left),
    "what is left": lambda left: Budget(tokens=10 * left, children=2 * left),
}


@pytest.mark.parametrize("budgets", BUDGETS)
async def test_a_chain_carries_no_more_budgets_as_it_grows(connect, budgets):
    @workflow
    async def hop(ctx: Context, left: int) -> None:
        await ctx.call(spender, "go")
        if left > 1:
            await ctx.start(
                "hop", left - 1, detach=True, id=f"hop-{left - 1}", budget=BUDGETS[budgets](left - 1)
            )

    async with connect(hop, spender) as rt:
        first = await rt.start(hop, 12, id="top", budget=BUDGETS[budgets](12))  # last by name
        await settle(rt)
        last = await rt.get("hop-1")
        await last.result()
        assert list((await logged(last))[0].data["limits"]) == ["top"]
        assert (await first.state()).usage.tokens == 120


@pytest.mark.parametrize(
    ("budgets", "stopped_by", "hops"),
    [
        ([Budget(tokens=50)] * 9, "hop-0 .*tokens=50", 5),
        (
            [Budget(tokens=90), Budget(tokens=90), Budget(tokens=30), Budget(tokens=90)],
            "hop-2 .*tokens=30",
            5,
        ),
        ([Budget(tokens=40), Budget(), Budget(tokens=30)], "hop-0 .*tokens=40", 4),
        ([Budget(tokens=90), Budget(tokens=90, cost=1)], "hop-1 .*cost=1", 5),
    ],
)
async def test_a_chain_is_stopped_by_the_first_budget_that_runs_out(connect, budgets, stopped_by, hops):
    @workflow
    async def hop(ctx: Context, number: int) -> None:
        await ctx.call(spender, "go")
        budget = budgets[number + 1] if number + 1 < len(budgets) else None
        await ctx.start("hop", number + 1, detach=True, id=f"hop-{number + 1}", budget=budget)

    async with connect(hop, spender) as rt:
        await rt.start(hop, 0, id="hop-0", budget=budgets[0])
        await settle(rt)
        with pytest.raises(RunFailed, match=stopped_by):
            await (await rt.get(f"hop-{hops}")).result()
