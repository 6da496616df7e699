"""A SQLite file that goes back to an older copy, and `perdure restored`."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

import perdure
from perdure import Context, NotExecuted, RunFailed, ToolContext, tool, workflow
from tests.support.waiting import eventually, reaches

paid = []


def never_found(ctx, n: int) -> None:
    raise NotExecuted


@tool(reconcile=never_found, quiet=0)
async def pay(n: int) -> None:
    paid.append(n)


@workflow
async def payroll(ctx: Context) -> None:
    await ctx.call(pay, 0)
    await ctx.receive("first")
    for n in (1, 2):
        await ctx.call(pay, n)
    await ctx.receive("second")
    for n in (3, 4):
        await ctx.call(pay, n)


@workflow
async def payment(ctx: Context, n: int) -> None:
    await ctx.call(pay, n)


@workflow
async def parent(ctx: Context) -> None:
    for n in range(4):
        await ctx.call(payment, n)
    await ctx.call(pay, 4)


@pytest.fixture
def file(shell, tmp_path):
    paid.clear()
    shell.env["PERDURE_URL"] = f"sqlite:///{tmp_path}/live.db"
    return tmp_path / "live.db"


def copy(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


async def settle_truthfully(rt, run, happened):
    """Gives the calls that a person was asked about."""
    asked = []
    while not (await run.state()).status.ended:
        for doubt in await rt.requests():
            assert "restored from an older copy" in doubt.prompt
            asked.append(doubt.arguments["n"])
            await rt.resolve(doubt.id, "done" if asked[-1] in happened else "retry")
        await asyncio.sleep(0.01)
    return asked


async def test_a_worker_stops_at_an_older_database_and_the_command_lets_no_call_repeat(shell, file, caplog):
    async with perdure.connect(f"sqlite:///{file}", agents=[payroll, payment]) as everybody:
        rt = everybody.tenant("acme")
        run = await rt.start(payroll)
        await reaches(run, "waiting", "first")
        copy(file, file.with_name("backup.db"))
        await run.signal("first")
        await reaches(run, "waiting", "second")
        await asyncio.sleep(0.1)  # a restore takes time
        copy(file.with_name("backup.db"), file)

        await run.signal("first")
        await run.signal("second")
        await eventually(lambda: "until you run: perdure restored" in caplog.text)
        await reaches(run, "queued")
        assert paid == [0, 1, 2]

        assert (await shell("restored")).out == "Held 1 unfinished run, over all tenants.\n"
        assert await settle_truthfully(rt, run, {1, 2}) == [1, 2, 3]
        await rt.run(payment, 5)
        assert paid == [0, 1, 2, 3, 4, 5]


async def test_a_held_runs_children_are_held_until_one_has_caught_up(shell, file):
    async with perdure.connect(f"sqlite:///{file}", worker=False) as client:
        run = await client.start(parent)
        await shell("restored")
        async with perdure.connect(f"sqlite:///{file}", agents=[parent, payment]):
            assert await settle_truthfully(client, run, {0, 1}) == [0, 1, 2]
    assert paid == [2, 3, 4]


async def test_a_failed_child_is_held_when_its_held_parent_resumes_it(shell, file):
    outages = ["The bank is down."]

    @tool(effect="read", retries=0)
    async def look_up() -> None:
        if outages:
            raise RuntimeError(outages.pop())

    @workflow
    async def transfer(ctx: Context) -> None:
        await ctx.call(look_up)
        await ctx.call(pay, 0)

    @workflow
    async def persistent(ctx: Context) -> None:
        try:
            await ctx.call(transfer)
        except RunFailed:
            await ctx.receive("again")
            await ctx.call(transfer)

    async with perdure.connect(f"sqlite:///{file}", agents=[persistent, transfer]) as rt:
        run = await rt.start(persistent)
        await reaches(run, "waiting", "again")
        await shell("restored")
        await run.signal("again")
        assert await settle_truthfully(rt, run, {0}) == [0]
        await run.result()
    assert paid == []


async def test_a_detached_child_is_held_and_frees_its_parent(shell, file):
    @workflow
    async def dispatcher(ctx: Context) -> None:
        for n in range(3):
            await ctx.receive("next")
            await ctx.start(payment, n, detach=True, id=f"payment-{n}")

    async with perdure.connect(f"sqlite:///{file}", agents=[dispatcher, payment]) as rt:
        run = await rt.start(dispatcher)
        await shell("restored")
        asked = []
        for n in range(3):
            await run.signal("next")
            child = await eventually(lambda n=n: started(rt, f"payment-{n}"))
            asked += await settle_truthfully(rt, child, {0})
    assert (asked, paid) == ([0, 1], [1, 2])


async def started(rt, id):
    return await rt.get(id) if id in [each.id for each in await rt.runs()] else None


async def test_a_run_that_had_failed_is_held_when_it_is_resumed(shell, file):
    @tool(effect="read", retries=0)
    async def look_up(ctx: ToolContext) -> None:
        if ctx.attempt == 1:
            raise RuntimeError("The bank is down.")

    @workflow
    async def transfer(ctx: Context, n: int) -> None:
        await ctx.call(look_up)
        await ctx.call(pay, n)

    async with perdure.connect(f"sqlite:///{file}", agents=[transfer]) as rt:
        before = await rt.start(transfer, 0)
        await before.wait()
        await shell("restored")
        after = await rt.start(transfer, 1)
        await after.wait()
        for run, asked in ((before, [0]), (after, [])):
            await run.resume()
            assert await settle_truthfully(rt, run, {0}) == asked
    assert paid == [1]


async def test_an_erased_run_is_not_taken_for_a_lost_one(file):
    async with perdure.connect(f"sqlite:///{file}", agents=[payment]) as rt:
        await rt.run(payment, 0, thread="t")
        await rt.delete(payment, "t")
        await asyncio.sleep(0.1)  # the worker looks only after a pause
        await rt.run(payment, 1)
    assert paid == [0, 1]
