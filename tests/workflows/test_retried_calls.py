"""A workflow or a parent that tries again repeats no `once` call that may have taken effect."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest

from perdure import (
    Agent,
    Context,
    ModelError,
    NotExecuted,
    Retry,
    RunFailed,
    Supervision,
    ToolContext,
    ToolFailed,
    tool,
    workflow,
)
from perdure.testing import FunctionModel, call
from tests.support.waiting import eventually, reaches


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
        lambda ctx: f"{ctx.now():%H:%M:%S.%f}",
        lambda ctx: f"ref-{int(ctx.random() * 1e12)}",
    ],
    ids=[
        "equal",
        "uuid",
        "short uuid",
        "now",
        "after digits",
        "after a word",
        "strftime",
        "time of day",
        "random",
    ],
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


@pytest.mark.parametrize("then", ["call", "restart", "other child"])
async def test_a_child_that_was_given_up_keeps_its_call_from_being_repeated(connect, then):
    shipped = []

    async def ship(order: str) -> None:
        shipped.append(order)
        if order == "a":
            raise TimeoutError

    @workflow
    async def courier(ctx: Context, name: str) -> None:
        await ctx.call(ship, "a")

    @workflow
    async def order(ctx: Context) -> None:
        first = asyncio.create_task(ctx.call(courier, "first"))
        await ctx.receive("give up")
        first.cancel()
        await ctx.call(ship, "an apology")
        if then == "restart":
            ctx.restart()
        await (ctx.call(ship, "a") if then == "call" else ctx.call(courier, "second"))

    async with connect(order, courier) as rt:
        run = await rt.start(order)
        [first] = (await run.wait()).requests
        await run.signal("give up")
        await eventually(lambda: len(shipped) > 2 or other_than(first, rt))
    assert shipped == ["a", "an apology"]


async def other_than(first, rt):
    return [each for each in await rt.requests() if each.id != first.id]


async def test_a_detached_child_does_not_repeat_its_parents_failed_call(connect):
    shipper = Shipper()

    @workflow
    async def later(ctx: Context) -> None:
        await ctx.call(shipper.ship, "a")

    @workflow
    async def order(ctx: Context) -> str:
        with suppress(ToolFailed):
            await ctx.call(shipper.ship, "a")
        return (await ctx.start(later, detach=True)).id

    async with connect(order, later) as rt:
        state = await (await rt.get(await rt.run(order))).wait()
    assert (state.status, shipper.shipped) == ("blocked", ["a"])


async def test_an_agent_that_is_called_again_cannot_reword_its_failed_call(connect):
    shipper = Shipper()

    def reply(messages):
        reworded = call("ship", order="a", reference=f"try {len(shipper.shipped)}")
        return messages[-1].text if messages[-1].role == "tool" else reworded

    clerk = Agent("clerk", model=FunctionModel(reply), tools=[shipper.ship])

    @workflow
    async def boss(ctx: Context) -> None:
        while await ctx.call(clerk, "Ship a.") != "shipped":
            pass

    async with connect(boss, clerk) as rt:
        state = await (await rt.start(boss)).wait()
    assert (state.paused, shipper.shipped) == (True, ["a"])


async def test_a_step_is_the_same_call_after_a_resume_with_other_arguments(connect):
    shipper, reference = Shipper(), ["old"]

    @workflow
    async def order(ctx: Context) -> None:
        await ctx.step("ship").call(shipper.ship, "a", reference[0])

    async with connect(order) as rt:
        run = await rt.start(order)
        await reaches(run, "failed")
        reference[0] = "mended"
        await run.resume()
        await reaches(run, "blocked")
    assert shipper.shipped == ["a"]


async def test_a_retry_uses_the_reference_that_the_body_goes_on_with(connect):
    made, keys = [], []

    def never(ctx, reference):
        raise NotExecuted

    @tool(reconcile=never, quiet=0)
    async def create(ctx: ToolContext, reference: str) -> None:
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise RuntimeError("busy")
        made.append(reference)

    @workflow
    async def order(ctx: Context) -> str:
        while True:
            with suppress(ToolFailed):
                await ctx.call(create, reference := str(ctx.uuid()))
                return reference

    async with connect(order) as rt:
        assert ([await rt.run(order)], len(set(keys))) == (made, 1)


@pytest.mark.parametrize("how", ["partial", "new object", "kept object"])
async def test_equal_arguments_for_another_account_are_another_call(connect, how):
    paid = []

    class Client:
        def __init__(self, account):
            self.account, self.requests = account, 0

        async def pay(self, cents: int) -> None:
            self.requests += 1
            await pay(self.account, cents)

    async def pay(account: str, cents: int) -> None:
        paid.append(account)
        if len(paid) == 1:
            raise KeyError("receipt")

    kept = {account: Client(account) for account in "ab"}
    bind = {
        "partial": lambda account: partial(pay, account),
        "new object": lambda account: Client(account).pay,
        "kept object": lambda account: kept[account].pay,
    }[how]

    @workflow
    async def payroll(ctx: Context) -> None:
        for account in "aba":
            with suppress(ToolFailed):
                await ctx.call(bind(account), 5)
            await ctx.sleep(0.001)

    async with connect(payroll) as rt:
        state = await (await rt.start(payroll)).wait()
    assert (state.status, paid) == ("blocked", ["a", "b"])
