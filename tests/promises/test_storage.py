"""What reaches the database, and what is held there."""

import asyncio
import math
import sqlite3
from contextlib import closing

import asyncpg
import pytest

import perdure
from perdure import Agent, Context, workflow
from perdure.capabilities import Cron, Tasks
from perdure.testing import FunctionModel, settle
from tests.capabilities.obedient import obedient, order
from tests.support.waiting import eventually

on_postgres = pytest.mark.parametrize("durable_kind", ["postgres"], indirect=True)


async def tables_holding(url, text):
    """Reads every column of every table, whatever the schema is."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            names = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            tables = {name: db.execute(f'SELECT * FROM "{name}"').fetchall() for name in names}
    else:
        db = await asyncpg.connect(url)
        names = await db.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'perdure'")
        tables = {name: [*map(tuple, await db.fetch(f'TABLE perdure."{name}"'))] for (name,) in names}
        await db.close()
    return {name for name, rows in tables.items() if text in repr(rows)}


async def test_deleting_a_thread_leaves_its_content_in_no_table(url):
    helper = obedient(Tasks(), Cron())

    @workflow
    async def errand(ctx: Context, text: str) -> None:
        await ctx.call(helper, order("tasks_add", title="PRIVATE"))
        await ctx.ask("PRIVATE?")

    async with perdure.connect(url, agents=[errand, helper]) as rt:
        await rt.run(helper, order("schedule_add", name="n", prompt="PRIVATE", in_seconds=999), thread="t")
        run = await rt.start(errand, "PRIVATE" * 20_000, thread="t", metadata={"note": "PRIVATE"})
        await run.signal("unread", "PRIVATE")
        await rt.answer((await run.wait()).requests[0].id, "PRIVATE")
        await run.result()
        assert len(await tables_holding(url, "PRIVATE")) >= 6
        await rt.delete(errand, "t")
        await rt.delete(helper, "t")
    assert await tables_holding(url, "PRIVATE") == set()


async def test_awkward_values_reach_live_and_replayed_code_alike(connect):
    value, seen = {"z": math.nan, "a": -math.inf, "bytes": b"\0\xff", "long": 10**1000}, []

    async def fetch():
        return value

    @workflow
    async def reads(ctx: Context):
        seen.append(await ctx.call(fetch))
        return await ctx.receive("go")

    async with connect(reads, settings={"keep_parked": 0}) as rt:
        run = await rt.start(reads)
        await settle(rt)
        await run.signal("go", value)
        assert {repr(each) for each in [*seen, await run.result()]} == {repr(value)}
    assert len(seen) > 1 and seen[0] is not value


@on_postgres
async def test_no_connection_is_held_across_a_model_call(url):
    everyone = asyncio.Barrier(6)

    async def reply(messages):
        await everyone.wait()
        return "Here."

    agent = Agent("a", model=FunctionModel(reply))
    async with asyncio.timeout(30), perdure.connect(url, agents=[agent], settings={"pool_size": 1}) as rt:
        assert await asyncio.gather(*(rt.run(agent, "Hi.") for _ in range(6))) == ["Here."] * 6


@on_postgres
async def test_no_notification_is_sent_from_a_commits_transaction(url):
    sql = await asyncpg.connect(url)
    # A function that comes first on the path takes the place of the built-in one.
    await sql.execute(f"""
        CREATE TABLE public.notified (transaction xid);
        CREATE FUNCTION public.pg_notify(text, text) RETURNS void LANGUAGE sql
            AS 'INSERT INTO public.notified VALUES (pg_current_xact_id()::xid)';
        ALTER DATABASE "{await sql.fetchval("SELECT current_database()")}"
            SET search_path = public, pg_catalog
    """)
    async with perdure.connect(url, agents=[agent := obedient()]) as rt:
        await rt.run(agent, "Hi.")
        await eventually(lambda: sql.fetchval("SELECT count(*) FROM notified"))
    assert await sql.fetch("SELECT FROM notified JOIN perdure.events e ON e.xmin = transaction") == []
    await sql.close()
