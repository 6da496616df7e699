"""Signals, and those that are never read."""

import pytest

from perdure import Context, InvalidInput, RunEnded, RunNotFound, workflow
from perdure.testing import settle
from tests.support.waiting import logged


@workflow
async def collect(ctx: Context, count: int) -> list:
    await ctx.receive("go")
    try:
        return [await ctx.receive("n", int, timeout=60) for _ in range(count)]
    except TimeoutError:
        return ["late"]


async def test_early_signals_wait_in_order_without_repeats_or_wrong_types(connect):
    async with connect(collect) as rt:
        run = await rt.start(collect, 3)
        for value, id in [(0, "a"), (9, "a"), ("many", None), (2, None), (2, None)]:
            await run.signal("n", value, id=id)
        await run.signal("go")
        assert await run.result() == [0, 2, 2]
        assert [each.data["value"] for each in await logged(run, "signal.skipped")] == ["many"]


@pytest.mark.parametrize("mode", [("memory", "kept"), ("sqlite", "replayed")], ids="-".join)
@pytest.mark.parametrize("sent_at, result", [(59, [1]), (61, ["late"])])
async def test_a_timeout_goes_by_when_the_signal_was_sent(connect, clock, sent_at, result):
    async with connect(collect, clock=clock) as rt:
        await (await rt.start(collect, 1, id="r")).signal("go")
        await settle(rt)
    async with connect(worker=False, clock=clock) as client:
        await clock.advance(sent_at)
        await (await client.get("r")).signal("n", 1)
        await clock.advance(1000)
    async with connect(collect, clock=clock) as rt:
        assert await (await rt.get("r")).result() == result


async def test_an_ended_run_refuses_new_signals_and_lists_the_unread(connect):
    async with connect(collect) as rt:
        run = await rt.start(collect, 0)
        for value in (1, 2):
            await run.signal("n", value)
        with pytest.raises(InvalidInput):
            await run.signal("")
        assert await rt.dead_letters() == []
        await run.signal("go", id="once")
        await run.result()
        await run.signal("go", id="once")
        with pytest.raises(RunEnded, match="not delivered"):
            await run.signal("go")
        [first] = await rt.dead_letters(limit=1)
        [second] = await rt.dead_letters(after=first)
        assert (first.run_id, first.subject) == (run.id, "signal:n")
        assert [first.data, second.data] == [{"value": 1}, {"value": 2}]
        assert await rt.tenant("other").dead_letters() == []
        with pytest.raises(RunNotFound):
            await rt.tenant("other").get(run.id)
