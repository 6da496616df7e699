"""A child's `once` calls are known to the next try, however and wherever the child was stopped."""

import asyncio
from contextlib import suppress

import perdure
from perdure import Budget, Context, RunCancelled, tool, workflow
from perdure.infrastructure.serving_factory import open_backend
from tests.support.waiting import eventually


async def test_generated_values_are_left_out_also_when_a_client_ends_the_child(connect):
    paid = []

    @tool
    async def pay(reference: str) -> None:
        paid.append(reference)

    @workflow
    async def errand(ctx: Context) -> None:
        await ctx.call(pay, f"order-{ctx.uuid()}")
        await ctx.receive("go")

    @workflow
    async def job(ctx: Context) -> None:
        with suppress(RunCancelled):
            await ctx.call(errand)
        await ctx.call(errand)

    async with connect(job, errand) as rt:
        await rt.start(job)
        [first] = await eventually(lambda: rt.runs(agent=errand, status="waiting"))
        await (await rt.get(first.id)).cancel(force=True)
        await eventually(lambda: rt.runs(agent=errand, status="waiting"))
    assert len(paid) == 1


async def test_a_child_that_times_out_while_its_start_is_committed_is_not_started_twice(clock, monkeypatch):
    paid, timed_out, started = [], [], asyncio.Event()

    @tool
    async def pay() -> None:
        paid.append(1)

    @workflow
    async def errand(ctx: Context) -> None:
        await ctx.call(pay)

    @workflow(budget=Budget(children=5))
    async def job(ctx: Context) -> None:
        try:
            await asyncio.wait_for(ctx.call("errand"), 10)
        except TimeoutError:
            timed_out.append(1)
            await ctx.call("errand")

    async with open_backend("memory://") as backend:
        commit = backend.commit

        async def with_a_slow_reply(commits):
            verdicts = await commit(commits)
            if any(new.agent == "errand" for each in commits for new in each.start) and not started.is_set():
                started.set()
                await eventually(lambda: paid)
                await clock.advance(10)
                await eventually(lambda: timed_out)
            return verdicts

        monkeypatch.setattr(backend, "commit", with_a_slow_reply)
        quickly = {"clock": clock, "settings": {"poll": 0.02}}
        async with (
            perdure.connect(backend, agents=[job], **quickly) as rt,
            perdure.connect(backend, agents=[errand], **quickly),
        ):
            assert (await (await rt.start(job)).wait()).status == "completed"
    assert paid == [1]
