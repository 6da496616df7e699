"""A workflow or a parent that tries again repeats no `once` call that may have taken effect."""

import asyncio
from contextlib import suppress

import pytest

from perdure import Agent, Context, ModelError, Retry, RunFailed, Supervision, ToolFailed, tool, workflow
from perdure.testing import FunctionModel, call
from tests.support.waiting import reaches


class Shipper:
    """Its first `failures` calls raise after their effect."""

    def __init__(self, failures=1):
        self.shipped = []

        @tool
        async def ship(order: str, reference: str = "") -> str:
            self.shipped.append(order)
            if len(self.shipped) <= failures:
                raise LookupError("label")
            return "shipped"

        self.ship = ship


async def test_a_workflow_goes_on_past_failed_items_with_no_person(connect):
    shipper = Shipper(failures=2)

    @workflow
    async def batch(ctx: Context) -> None:
        for order in "abcd":
            with suppress(ToolFailed):
                await ctx.call(shipper.ship, order)

    async with connect(batch) as rt:
        await rt.run(batch)
        assert (shipper.shipped, await rt.requests()) == (list("abcd"), [])


@pytest.mark.parametrize(
    "reference",
    [
        lambda ctx: "",
        lambda ctx: str(ctx.uuid()),
        lambda ctx: f"order-{ctx.uuid().hex[:8]}",
        lambda ctx: f"at {ctx.now().isoformat()}",
        lambda ctx: f"100234-{ctx.uuid()}",
        lambda ctx: f"invoice{ctx.uuid().hex.upper()}",
        lambda ctx: f"ref{ctx.now():%Y%m%d%H%M%S%f}",
        lambda ctx: f"ref-{int(ctx.random() * 1e12)}",
    ],
    ids=["equal", "uuid", "short uuid", "now", "after digits", "after a word", "strftime", "random"],
)
async def test_a_retry_loop_is_held_whatever_it_generates(connect, reference):
    shipper = Shipper()

    @workflow
    async def stubborn(ctx: Context) -> str:
        while True:
            with suppress(ToolFailed):
                return await ctx.call(shipper.ship, "a", reference(ctx))
            await ctx.sleep(0.001)

    async with connect(stubborn) as rt:
        run = await rt.start(stubborn)
        [doubt] = (await run.wait()).requests
        await rt.resolve(doubt.id, "done", result="by hand")
        assert (await run.result(), shipper.shipped) == ("by hand", ["a"])


@pytest.mark.parametrize("how", ["resume", "supervision", "restart"])
async def test_going_round_again_puts_the_failed_call_in_doubt(connect, how):
    shipper = Shipper()

    @workflow
    async def order(ctx: Context) -> str:
        try:
            return await ctx.call(shipper.ship, "a")
        except ToolFailed:
            if how == "restart":
                ctx.restart()
            raise

    supervision = Supervision(restarts=3, backoff=Retry(initial=0)) if how == "supervision" else None
    async with connect(order) as rt:
        run = await rt.start(order, supervision=supervision)
        if how == "resume":
            await reaches(run, "failed")
            await run.resume()
        [doubt] = (await reaches(run, "blocked")).requests
        assert shipper.shipped == ["a"]
        await rt.resolve(doubt.id, "retry")
        assert (await run.result(), shipper.shipped) == ("shipped", ["a", "a"])


async def test_a_call_that_the_body_timed_out_is_not_made_again(connect):
    shipped, finish = [], asyncio.Event()

    async def ship(order: str) -> str:
        shipped.append(order)
        await finish.wait()
        return "shipped"

    @tool(effect="read")
    async def let_it_finish() -> None:
        finish.set()

    @tool(effect="read")
    async def has_begun() -> None:
        while not shipped:
            await asyncio.sleep(0.001)

    @workflow
    async def impatient(ctx: Context) -> str:
        first = asyncio.create_task(ctx.call(ship, "a"))
        await ctx.call(has_begun)
        first.cancel()
        return (await asyncio.gather(ctx.call(ship, "a"), ctx.call(let_it_finish)))[0]

    async with connect(impatient) as rt:
        assert (await rt.run(impatient), shipped) == ("shipped", ["a"])


def flaky_clerk(shipper):
    """It ships, and then its model fails once."""
    outage = [ModelError("The provider refused the request.")]

    def reply(messages):
        if messages[-1].role != "tool":
            return call("ship", order="a")
        if outage:
            raise outage.pop()
        return messages[-1].text

    return Agent("clerk", model=FunctionModel(reply), tools=[shipper.ship])


async def test_calling_a_failed_child_again_with_equal_input_resumes_it(connect):
    shipper = Shipper(failures=0)
    clerk = flaky_clerk(shipper)

    @workflow
    async def boss(ctx: Context) -> str:
        with suppress(RunFailed):
            return await ctx.call(clerk, "Ship a.")
        return await ctx.call(clerk, "Ship a.")

    async with connect(boss, clerk) as rt:
        assert (await rt.run(boss), shipper.shipped) == ("shipped", ["a"])
        assert len(await rt.runs(agent="clerk")) == 1


@pytest.mark.parametrize(
    "second",
    [call("clerk", input="Please ship a after all."), call("ship", order="a")],
    ids=["reworded", "by itself"],
)
async def test_a_failed_childs_calls_count_as_its_parents(connect, second):
    shipper, told = Shipper(failures=0), []

    def reply(messages):
        told[:] = [each.text for each in messages if each.role == "tool"]
        return [call("clerk", input="Ship a."), second, "Done."][len(told)]

    boss = Agent("boss", model=FunctionModel(reply), tools=[flaky_clerk(shipper), shipper.ship])
    async with connect(boss) as rt:
        assert (await rt.run(boss, "go"), shipper.shipped) == ("Done.", ["a"])
    assert "took effect" in told[0] and "ship(order=" in told[0]


async def test_a_grandchilds_unconfirmed_call_holds_the_roots_equal_one(connect):
    shipper = Shipper()

    @workflow
    async def inner(ctx: Context) -> str:
        return await ctx.call(shipper.ship, "a")

    @workflow
    async def middle(ctx: Context) -> str:
        return await ctx.call(inner)

    @workflow
    async def root(ctx: Context) -> str:
        with suppress(RunFailed):
            return await ctx.call(middle)
        return await ctx.call(shipper.ship, "a")

    async with connect(root, middle, inner) as rt:
        [doubt] = (await (await rt.start(root)).wait()).requests
    assert (doubt.kind, shipper.shipped) == ("doubt", ["a"])
