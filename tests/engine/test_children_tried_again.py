"""A child that is tried again repeats no `once` call, however its earlier tries ended."""

import asyncio
from contextlib import suppress

import pytest

from perdure import Agent, Context, RunCancelled, RunFailed, ToolContext, tool, workflow
from perdure.fabric.engine.effects import child_outcome
from perdure.testing import FunctionModel, ScriptedModel, call
from tests.support.waiting import reaches


class Shop:
    """`book` pays, and then goes on until it is signalled or cancelled."""

    def __init__(self):
        self.paid, self.children = [], []
        self.has_paid = asyncio.Event()

        @tool
        async def pay(ctx: ToolContext, order: str, reference: str) -> str:
            self.paid.append(order)
            self.children.append(ctx.run_id)
            self.has_paid.set()
            return "receipt"

        @workflow
        async def book(ctx: Context, order: str) -> str:
            receipt = await ctx.call(pay, order, str(ctx.uuid()))
            if ctx.run_id == self.children[0]:
                try:
                    await ctx.receive("never")
                finally:
                    await ctx.receive("cleaned up")
            return receipt

        self.book = book


async def until_first(ctx, work, signal):
    """Wait for `work`, and give it up when the signal comes."""
    task = asyncio.ensure_future(work)
    await ctx.receive(signal)
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


async def clean_up(rt, shop):
    await (await rt.get(shop.children[0])).signal("cleaned up")


async def test_a_later_run_of_the_thread_learns_what_a_cancelled_child_did(connect):
    shop = Shop()
    model = FunctionModel(lambda seen: "Booked." if seen[-1].role == "tool" else [call("book", input="A1")])
    agent = Agent("agent", model=model, tools=[shop.book])
    async with connect(agent, shop.book) as rt:
        first = await rt.start(agent, "Book it.", thread="t")
        await shop.has_paid.wait()
        await first.cancel()
        second = await rt.start(agent, "Try again.", thread="t")
        await reaches(second, "waiting", "an earlier child")
        await clean_up(rt, shop)
        assert await second.result() == "Booked."
        assert shop.paid == ["A1"]

        # The model has now seen the result, so a further call is meant.
        await (await rt.start(agent, "Book another.", thread="t")).result()
        assert shop.paid == ["A1", "A1"]


async def test_a_child_that_is_given_up_accounts_for_its_own_running_child(connect):
    shop = Shop()

    @workflow
    async def middle(ctx: Context, order: str) -> str:
        return await ctx.call(shop.book, order)

    @workflow
    async def top(ctx: Context, order: str) -> str:
        await until_first(ctx, ctx.call(middle, order), "give up")
        return await ctx.call(middle, order)

    async with connect(top, middle, shop.book) as rt:
        run = await rt.start(top, "B2")
        await shop.has_paid.wait()
        await run.signal("give up")
        await clean_up(rt, shop)
        assert await run.result() == "receipt"
    assert shop.paid == ["B2"]


async def test_a_third_call_still_waits_for_the_child_that_the_second_gave_up_waiting_for(connect):
    shop = Shop()

    @workflow
    async def top(ctx: Context, order: str) -> str:
        await until_first(ctx, ctx.call(shop.book, order), "give up")
        await until_first(ctx, ctx.call(shop.book, order), "give up")
        return await ctx.call(shop.book, order)

    async with connect(top, shop.book, settings={"keep_parked": 60}) as rt:
        run = await rt.start(top, "C3")
        await shop.has_paid.wait()
        await run.signal("give up")
        await until_seen(run, "signal.awaited", 2)
        await run.signal("give up")
        await until_seen(run, "signal.received", 2)
        await clean_up(rt, shop)
        assert await run.result() == "receipt"
    assert shop.paid == ["C3"]


async def until_seen(run, kind, times):
    async for event in run.events(follow=True):
        if not (times := times - (event.kind == kind)):
            return


async def test_a_failed_child_reports_a_call_that_only_reconcile_found(connect):
    told = []

    @tool(reconcile=lambda ctx, order: "receipt")
    def pay(order: str) -> str:
        raise KeyError("total")

    @workflow
    async def book(ctx: Context, order: str) -> str:
        await ctx.call(pay, order)
        raise RuntimeError("No seats are left.")

    def reply(seen):
        told.extend(block.text for block in seen[-1].blocks if seen[-1].role == "tool")
        return "It failed." if len(told) == 2 else [call("book", input="D4")]

    agent = Agent("agent", model=FunctionModel(reply), tools=[book])
    async with connect(agent, book) as rt:
        await (await rt.start(agent, "Book it.")).result()
    assert "These may have taken effect: pay(order='D4')" in told[0]
    assert "These calls took effect, and are not undone: pay(order='D4')" in told[1]


@pytest.mark.parametrize("was_resumed", [True, False])
async def test_a_call_that_is_given_up_while_it_resumes_its_child_cancels_it(
    connect, monkeypatch, was_resumed
):
    resume, resuming, children = child_outcome.resume_child, asyncio.Event(), []

    async def hangs_once(store, child, *more, **options):
        children.append(child.id)
        if was_resumed or resuming.is_set():
            await resume(store, child, *more, **options)
        if not resuming.is_set():
            resuming.set()
            await asyncio.Event().wait()

    monkeypatch.setattr(child_outcome, "resume_child", hangs_once)

    @tool(effect="read")
    def check(ctx: ToolContext) -> bool:
        if not children:
            raise LookupError("Not yet.")
        return ctx.run_id == children[0]

    @workflow
    async def book(ctx: Context, order: str) -> str:
        if await ctx.call(check):
            await ctx.receive("never")
        return "booked"

    @workflow
    async def top(ctx: Context, order: str) -> str:
        with suppress(RunFailed):
            await ctx.call(book, order)
        await until_first(ctx, ctx.call(book, order), "give up")
        return await ctx.call(book, order)

    async with connect(top, book) as rt:
        run = await rt.start(top, "E5")
        await resuming.wait()
        await run.signal("give up")
        assert await run.result() == "booked"
        with pytest.raises(RunCancelled):
            await (await rt.get(children[0])).result()


@pytest.mark.parametrize(("word", "payments"), [("done", 1), ("retry", 2)])
async def test_a_resume_does_not_make_a_call_that_was_refused_as_a_rewording(connect, word, payments):
    paid = []

    @tool(reconcile=lambda ctx, order: "receipt")
    async def pay(order: str) -> str:
        paid.append(order)
        if len(paid) == 1:
            raise KeyError("receipt")
        return "receipt"

    @workflow
    async def book(ctx: Context, order: str) -> str:
        return await ctx.call(pay, order)

    # The third call has the input of the second, and so resumes that child.
    tries = [call("book", input=order) for order in ("A1", "order A1", "order A1")]
    agent = Agent("agent", model=ScriptedModel([*tries, "Booked."]), tools=[book])
    async with connect(agent, book) as rt:
        run = await rt.start(agent, "Book it.")
        [doubt] = (await run.wait()).requests
        assert paid == ["A1"]
        await rt.resolve(doubt.id, word)
        assert await run.result() == "Booked."
    assert len(paid) == payments
