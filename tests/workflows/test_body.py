"""A workflow's body is plain asyncio."""

import asyncio
import sys
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import httpx2
import pytest

from perdure import (
    Context,
    InvalidInput,
    NotExecuted,
    RunCancelled,
    RunFailed,
    Supervision,
    ToolContext,
    ToolFailed,
    tool,
    workflow,
)
from perdure.testing import settle
from tests.support.waiting import kinds, reaches


@dataclass
class Order:
    id: str
    cents: int = 100


async def test_values_keep_their_types_and_effects_happen_once(connect, clock):
    charged, seen = [], []

    async def charge(order: Order) -> Order:
        charged.append(order)
        return Order(order.id, order.cents + 1)

    @workflow
    async def pay(ctx: Context, order: Order) -> Order:
        seen.append((ctx.now(), ctx.random(), ctx.uuid()))
        paid = await ctx.call(charge, order)
        await ctx.sleep(timedelta(days=7))
        await asyncio.sleep(60)
        return await ctx.call(charge, order=paid)

    async with connect(pay, clock=clock) as rt:
        began = datetime.fromtimestamp(clock.now(), UTC)
        run = await rt.start(pay, {"id": "a"})
        for pause in (timedelta(days=7), 60):
            await settle(rt)
            assert "a timer" in (await run.state()).reason
            await clock.advance(pause)
        assert await run.result() == Order("a", 102)
    assert charged == [Order("a", 100), Order("a", 101)]
    [(now, number, id)] = set(seen)
    assert now == began and 0 <= number < 1 and isinstance(id, uuid.UUID)


async def test_asyncio_combinators_work_over_calls(connect, clock):
    @tool(effect="read")
    async def double(n: int) -> int:
        return n * 2

    @workflow
    async def combine(ctx: Context) -> list:
        gathered = await asyncio.gather(*(ctx.call(double, n) for n in (1, 1, 2)))
        async with asyncio.TaskGroup() as group:
            grouped = group.create_task(ctx.call(double, 3))
        completed = sorted(
            [await each for each in asyncio.as_completed([ctx.call(double, n) for n in (4, 5)])]
        )
        try:
            await asyncio.wait_for(ctx.receive("never"), 5)
        except TimeoutError:
            return [gathered, grouped.result(), completed, await ctx.receive("never")]

    async with connect(combine, clock=clock) as rt:
        run = await rt.start(combine)
        await settle(rt)
        await clock.advance(5)
        await settle(rt)
        await run.signal("never", "late")
        assert await run.result() == [[2, 2, 4], 6, [8, 10], "late"]


async def test_clean_up_after_a_cancel_may_run_effects_and_wait(connect):
    done = []

    async def note(what: str) -> None:
        done.append(what)

    @workflow
    async def booking(ctx: Context) -> None:
        await ctx.call(note, "booked")
        try:
            await ctx.receive("never")
        finally:
            await ctx.receive("go on")
            await ctx.call(note, "released")

    async with connect(booking) as rt:
        run = await rt.start(booking)
        await reaches(run, "waiting", "never")
        await run.cancel("changed my mind")
        await reaches(run, "waiting", "go on")
        await run.signal("go on")
        with pytest.raises(RunCancelled, match="changed my mind"):
            await run.result()
    assert done == ["booked", "released"]


async def test_restart_keeps_the_id_and_the_inbox_and_replay_begins_there(connect):
    begun = []

    @workflow
    async def total(ctx: Context, so_far: int = 0) -> int:
        begun.append(so_far)
        number = await ctx.receive("number", int)
        return ctx.restart(so_far + number) if number else so_far

    async with connect(total) as rt:
        run = await rt.start(total)
        for number in (1, 2, 3):
            await run.signal("number", number)
        await settle(rt)
        begun.clear()
        await run.signal("number", 0)
        assert await run.result() == 6
        assert set(begun) <= {6} and (await kinds(run)).count("run.restarted") == 3


async def test_a_failed_tool_can_be_caught_or_tried_again_by_supervision(connect, clock):
    calls = []

    async def flaky(name: str) -> str:
        calls.append(name)
        if name != "fine" and calls.count(name) < 3:
            raise NotExecuted("not yet")
        return name

    @workflow
    async def careful(ctx: Context, name: str) -> str:
        await ctx.call(flaky, "fine")
        try:
            await ctx.call(flaky, "caught " + name)
        except ToolFailed as error:
            return f"{error.type} {error.message} {await ctx.call(flaky, name)}"

    async with connect(careful, clock=clock) as rt:
        run = await rt.start(careful, "x", supervision=Supervision(restarts=1))
        await settle(rt)
        await run.signal("stray")
        await settle(rt)
        assert calls == ["fine", "caught x", "x"]
        await clock.advance(1)
        with pytest.raises(RunFailed, match=r"tool_failed.*not yet"):
            await run.result()
        await run.resume()
        assert await run.result() == "NotExecuted not yet x"
    assert calls == ["fine", "caught x", "x", "x", "x"]


async def test_an_input_of_the_wrong_type_is_refused_where_it_is_given(connect):
    @workflow
    async def pay(ctx: Context, order: Order) -> None:
        with pytest.raises(InvalidInput, match="cents"):
            await ctx.call("pay", {"id": "b", "cents": "many"})
        with pytest.raises(InvalidInput, match="input of workflow pay"):
            ctx.restart(7)

    async with connect(pay) as rt:
        with pytest.raises(InvalidInput, match="input of workflow pay"):
            await rt.start(pay, "a")
        await rt.run(pay, Order("a"))
        assert len(await rt.runs()) == 1


@pytest.mark.parametrize("mistake", ["thread", "socket", "httpx", "future", "tool", "exit"])
async def test_a_mistake_in_a_body_fails_only_its_run_and_says_what_to_do(connect, mistake):
    reached, outside = [], asyncio.get_running_loop().create_future()
    server = await asyncio.start_server(lambda *streams: reached.append(streams), "127.0.0.1", 0)
    host, port = server.sockets[0].getsockname()

    @tool
    async def send() -> None:
        reached.append("tool")

    async def leave():
        sys.exit(3)

    act, advice = {
        "thread": (lambda: asyncio.to_thread(reached.append, "thread"), "Move it into a tool"),
        "socket": (lambda: asyncio.open_connection(host, port), "Move it into a tool"),
        "httpx": (lambda: httpx2.AsyncClient(trust_env=False).get(f"http://{host}:{port}"), "Move it into"),
        "future": (lambda: outside, "Move it into a tool"),
        "tool": (send, r"ctx\.call"),
        "exit": (leave, "SystemExit: 3"),
    }[mistake]

    @workflow
    async def careless(ctx: Context, wrong: bool) -> str:
        await ctx.receive("go")
        return await act() if wrong else "fine"

    async with server, connect(careless) as rt:
        bad, good = await rt.start(careless, True), await rt.start(careless, False)
        await bad.signal("go")
        with pytest.raises(RunFailed, match=advice):
            await asyncio.wait_for(bad.result(), 20)
        await good.signal("go")
        assert await good.result() == "fine"
    assert reached == []


async def test_a_wait_inside_a_plain_tool_says_to_use_a_workflow(connect):
    @workflow
    async def outer(ctx: Context) -> str:
        async def borrowed() -> None:
            await ctx.sleep(1)

        async def own(ctx: ToolContext) -> None:
            await ctx.receive("go")

        for waits in (borrowed, own):
            with pytest.raises(ToolFailed, match="workflow"):
                await ctx.call(waits)
        return "unharmed"

    async with connect(outer) as rt:
        assert await rt.run(outer) == "unharmed"
