"""The application's own transaction, on the way in and inside a tool."""

import asyncio

import asyncpg
import psycopg
import pytest
from psycopg.rows import dict_row

import perdure
from perdure import Agent, ConfigError, Conflict, InvalidInput, Retry, ToolContext, tool
from perdure.infrastructure.storage.rules import TIMERS_PER_ROUND
from perdure.testing import call
from tests.engine.test_inputs import ACCOUNT
from tests.engine.test_loop import echoing
from tests.engine.test_threads import parrot
from tests.support.proxy import Proxy
from tests.support.waiting import eventually, logged


@pytest.fixture(params=["asyncpg", "psycopg", "psycopg async"])
async def enqueue(request, url, sql):
    """Enqueues each input in one transaction of that driver, which commits or rolls back."""

    async def with_asyncpg(inputs, commit=True, **options):
        transaction = sql.transaction()
        await transaction.start()
        try:
            return [await perdure.enqueue(sql, parrot, each, **options) for each in inputs]
        finally:
            await (transaction.commit() if commit else transaction.rollback())

    async def with_psycopg(inputs, commit=True, **options):
        with psycopg.connect(url, row_factory=dict_row) as db, db.transaction(force_rollback=not commit):
            return [perdure.enqueue(db, parrot, each, **options) for each in inputs]

    async def with_async(inputs, commit=True, **options):
        async with (
            await psycopg.AsyncConnection.connect(url) as db,
            db.transaction(force_rollback=not commit),
        ):
            return [await perdure.enqueue(db, "parrot", each, **options) for each in inputs]

    return {"asyncpg": with_asyncpg, "psycopg": with_psycopg, "psycopg async": with_async}[request.param]


async def test_a_rollback_starts_nothing_and_a_commit_starts_runs_in_order(url, enqueue):
    async with perdure.connect(url, agents=[parrot]) as rt, perdure.connect(url, agents=[parrot]):
        await enqueue(["lost"], commit=False, thread="t", tenant="acme")
        ids = await enqueue(list("abcdef"), thread="t", tenant="acme")
        assert await (await rt.tenant("acme").get(ids[-1])).result() == "a,b,c,d,e,f"
        assert len(await rt.tenant("acme").runs()) == 6


@pytest.mark.parametrize("input", ["small\0", "x" * 100_000], ids=["small", "large"])
@pytest.mark.slow
async def test_enqueueing_an_id_again_is_harmless_unless_the_input_differs(url, enqueue, input):
    async with perdure.connect(url, agents=[parrot]) as rt:
        assert await enqueue([input, input], id="x", thread="t") == ["x", "x"]
        assert await rt.run(parrot, input, id="x") == input
        with pytest.raises(Conflict, match="another input"):
            await enqueue(["other"], id="x")
        await rt.delete(parrot, "t")
        with pytest.raises(Conflict, match="erased"):
            await enqueue([input], id="x")


async def test_a_record_is_enqueued_and_its_secret_is_not_shown(url, sql):
    async with perdure.connect(url, agents=[parrot]) as rt:
        async with sql.transaction():
            id = await perdure.enqueue(sql, parrot, ACCOUNT)
        assert await (await rt.get(id)).result() == '{"name": "Ada", "key": "**********"}'


async def test_enqueue_says_what_is_wrong(enqueue):
    with pytest.raises(InvalidInput, match="psycopg, asyncpg or Django"):
        perdure.enqueue("postgresql://", parrot, "hi")
    with pytest.raises(InvalidInput, match="Leave busy= out"):
        await enqueue(["hi"], busy="reject")
    with pytest.raises(ConfigError, match="perdure migrate"):
        await enqueue(["hi"])


async def test_an_open_transaction_does_not_hold_up_the_thread_that_it_enqueued_on(url, sql):
    async with perdure.connect(url, agents=[parrot]) as rt:
        async with sql.transaction(isolation="repeatable_read"):
            id = await perdure.enqueue(sql, parrot, "second", thread="t")
            assert await rt.run(parrot, "first", thread="t") == "first"
        assert await (await rt.get(id)).result() == "first,second"


@pytest.mark.slow
async def test_starting_an_id_that_an_open_transaction_has_enqueued_holds_up_no_other_run(url, sql):
    async with perdure.connect(url, agents=[parrot]) as rt:
        async with sql.transaction():
            await perdure.enqueue(sql, parrot, "twice", id="x")
            again = asyncio.create_task(rt.run(parrot, "twice", id="x"))
            assert await asyncio.wait_for(rt.run(parrot, "other"), 10) == "other"
            assert not again.done()
        assert await again == "twice"


@pytest.mark.slow
async def test_a_flood_of_enqueued_runs_does_not_hold_up_another_tenant(url, sql):
    began = []

    @perdure.tool(effect="read")
    async def work(tenant: str) -> None:
        began.append(tenant)
        await asyncio.Event().wait()

    @perdure.workflow
    async def job(ctx: perdure.Context) -> None:
        await ctx.call(work, ctx.tenant)

    async with perdure.connect(url, worker=False), sql.transaction():
        for tenant in ["flood"] * (2 * TIMERS_PER_ROUND + 1) + ["quiet"]:
            await perdure.enqueue(sql, "job", tenant=tenant)
    async with perdure.connect(url, agents=[job], concurrency=2, settings={"drain": 0}):
        await eventually(lambda: len(began) == 2)
        assert sorted(began) == ["flood", "quiet"]


@pytest.fixture
async def books(sql):
    await sql.execute("CREATE TABLE books (attempt int, UNIQUE (attempt) DEFERRABLE INITIALLY DEFERRED)")

    async def rows():
        return [row[0] for row in await sql.fetch("SELECT * FROM books")]

    return rows


def keeper(then=None, **options):
    @tool(effect="transaction", **options)
    async def book(ctx: ToolContext):
        async with ctx.connection.transaction():
            await ctx.connection.execute("INSERT INTO books VALUES ($1)", ctx.attempt)
        return (await then(ctx) if then else None) or "booked"

    return Agent("a", model=echoing(call("book")), tools=[book], retries=Retry(initial=0))


async def test_a_tools_write_commits_with_its_result(database, books):
    async with perdure.connect(**database, agents=[keeper()]) as rt:
        run = await rt.start("a", "go")
        assert (await run.result(), await books(), await run.unread()) == ("booked", [1], [])


async def fails(ctx):
    raise ValueError("no")


async def returns_junk(ctx):
    return object()


async def breaks_a_deferred_constraint(ctx):
    await ctx.connection.execute("INSERT INTO books VALUES (1)")


async def hangs(ctx):
    await ctx.connection.execute("SELECT pg_sleep(60)")


@pytest.mark.parametrize(
    ("then", "told"),
    [
        (fails, "ValueError"),
        (returns_junk, "Unstorable"),
        (breaks_a_deferred_constraint, "UniqueViolation"),
        (hangs, "TimeoutError"),
    ],
)
async def test_a_tool_that_fails_writes_nothing(url, books, then, told):
    async with perdure.connect(url, agents=[keeper(then, timeout=1)]) as rt:
        assert (await rt.run("a", "go")).startswith(told)
    assert await books() == []


@pytest.mark.parametrize("then_fails", [False, True])
async def test_a_tool_that_commits_by_itself_is_not_tried_again(url, books, then_fails):
    async def commits(ctx):
        await ctx.connection.execute("COMMIT")
        if then_fails:
            await fails(ctx)

    async with perdure.connect(url, agents=[keeper(commits, retries=2)]) as rt:
        assert "ended the transaction itself" in await rt.run("a", "go")
    assert await books() == [1]


@pytest.mark.parametrize(("marker", "attempt"), [(b"INSERT INTO books", 2), (b"booked", 2), (b"COMMIT;", 1)])
async def test_a_connection_cut_anywhere_leaves_one_write_and_no_doubt(url, books, marker, attempt):
    with Proxy(url) as proxy:
        async with perdure.connect(proxy.url, agents=[keeper()]) as rt:
            proxy.cut_after(marker)
            run = await rt.start("a", "go")
            assert (await run.result(), await books(), proxy.cuts) == ("booked", [attempt], 1)
            assert await logged(run, "request.opened") == []


async def test_a_worker_that_lost_the_run_cannot_commit_after_its_successor(url, sql, books):
    wake, attempts = asyncio.Event(), []

    async def pause_the_first(ctx):
        attempts.append(ctx.attempt)
        if ctx.attempt == 1:
            await wake.wait()

    agent = keeper(pause_the_first)
    async with perdure.connect(url, agents=[agent], lease=3600, concurrency=1) as rt:
        run = await rt.start(agent, "go")
        await eventually(lambda: attempts)
        await sql.execute("UPDATE perdure.workers SET expires_at = now(), lease = 0")
        async with perdure.connect(url, agents=[agent]):
            assert await run.result() == "booked"
        wake.set()
    assert (attempts, await books()) == ([1, 2], [2])


async def test_such_a_tool_needs_postgresql_and_must_be_async():
    def plain(ctx: ToolContext): ...

    with pytest.raises(ConfigError, match="Make it async"):
        tool(effect="transaction")(plain)
    async with perdure.connect("memory://", agents=[keeper()]) as rt:
        assert "needs a postgresql:// database" in await rt.run("a", "go")


async def test_enqueue_refuses_a_pool(url):
    async with asyncpg.create_pool(url, min_size=0) as pool:
        with pytest.raises(InvalidInput, match="got a Pool"):
            perdure.enqueue(pool, parrot, "hi")


class Tellers:
    """Transaction tools that keep their connections until the test lets one go."""

    def __init__(self):
        self.began = []
        self.may_end = asyncio.Semaphore(0)

        async def hold(ctx: ToolContext):
            self.began.append(ctx.tenant)
            await self.may_end.acquire()

        patient = tool(effect="transaction")(hold)
        hasty = tool(effect="transaction", name="hasty", timeout=0.1, retries=1)(hold)
        self.busy = Agent("busy", model=echoing([call("hold")] * 6), tools=[patient])
        self.one = Agent("one", model=echoing(call("hold")), tools=[patient])
        self.hasty = Agent("hasty", model=echoing(call("hasty")), tools=[hasty], retries=Retry(initial=0))


async def test_the_wait_for_a_connection_obeys_timeouts_cancels_and_tenants_turns(url):
    tellers = Tellers()
    agents = [tellers.busy, tellers.one, tellers.hasty]
    async with perdure.connect(url, agents=agents, settings={"pool_size": 2}) as rt:
        busy = await rt.tenant("a").start("busy", "go")
        await eventually(lambda: len(tellers.began) == 2)
        cancelled = await rt.tenant("b").start("one", "go")
        waiting = await rt.tenant("c").start("one", "go")

        hasty = await rt.tenant("d").start("hasty", "go")
        assert (await hasty.result()).startswith("TimeoutError: No connection came free")
        assert len(await logged(hasty, "tool.retrying")) == 1

        await cancelled.cancel()
        assert (await cancelled.wait()).status == "cancelled"

        await eventually(lambda: logged(waiting, "model.completed"))
        tellers.may_end.release()
        await eventually(lambda: len(tellers.began) == 3)
        assert tellers.began == ["a", "a", "c"]
        for _ in range(6):
            tellers.may_end.release()
        await asyncio.gather(busy.result(), waiting.result())
    assert tellers.began == ["a", "a", "c", "a", "a", "a", "a"]
