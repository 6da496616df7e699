"""What streams, claims, look-ups and chains cost at ten times their size. Run `python -m benchmarks.scaling`.

Each case counts something that other work on the machine does not change: bytes, queries, the rows that
PostgreSQL reads, or this process's CPU time. It exits with 1 if a cost grows more than 15 times.
"""

import argparse
import asyncio
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from statistics import median
from typing import Any

import perdure
from benchmarks.workflows import fresh
from perdure import Budget, Context, workflow
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.testing import ManualClock, settle

MOST = 15
"""The most that ten times the size may cost."""
IDLE_SECONDS = 3
PATIENCE = 600
"""The seconds after which a sample that has not finished fails."""

Costs = dict[str, float]


@workflow
async def job(ctx: Context) -> None:
    pass


@workflow
async def waiter(ctx: Context) -> None:
    await ctx.receive("never")


@workflow
async def sleeper(ctx: Context) -> None:
    await ctx.sleep(60)


@workflow
async def fan(ctx: Context, width: int) -> None:
    await asyncio.gather(*(ctx.call(ctx.metadata["child"]) for _ in range(width)))


@workflow(budget=Budget(tokens=10_000))
async def hop(ctx: Context, left: int) -> None:
    if left:
        await ctx.start("hop", left - 1, detach=True, id=f"hop-{left - 1}")


AGENTS = [job, waiter, sleeper, fan, hop]


def count_queries(backend: InMemoryBackend) -> Counter[str]:
    """Count the calls by which a stream reads and stores."""
    calls = Counter[str]()

    def counted(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            calls[name] += 1
            return method(*arguments)

        return call

    for member, name in [("events", "read"), ("runs", "get"), ("runs", "beneath"), ("blobs", "put")]:
        reader = getattr(backend, member)
        setattr(reader, name, counted(name, getattr(reader, name)))
    return calls


async def stream(size: int, postgres: str) -> Costs:
    """A fan-out is streamed with all of its children open, and then to its end.

    It is read only while the worker rests, so that the CPU time is the stream's own.
    """
    clock = ManualClock()
    async with perdure.connect("memory://", agents=AGENTS, clock=clock) as rt:
        events = (await rt.start(fan, size, metadata={"child": "sleeper"})).stream()
        cursors = 0
        cpu = 0.0
        for awaited in ("run.started", "run.completed"):
            await settle(rt, timeout=PATIENCE)
            began = time.process_time()
            seen = 0
            while seen <= size:
                event = await anext(events)
                cursors += len(event.cursor)
                seen += event.kind == awaited
            cpu += time.process_time() - began
            await clock.advance(60)
        return {"KB of cursors": cursors / 1000, "CPU ms": cpu * 1000}


async def idle(size: int, postgres: str) -> Costs:
    """A stream has caught up with a fan-out whose children all wait."""
    backend = InMemoryBackend()
    async with perdure.connect(backend, agents=AGENTS) as rt:
        run_id = (await rt.start(fan, size, metadata={"child": "waiter"})).id
        await settle(rt, timeout=PATIENCE)
    calls = count_queries(backend)
    async with perdure.connect(backend, worker=False) as rt:
        events = (await rt.get(run_id)).stream()
        started = 0
        while started <= size:
            started += (await anext(events)).kind == "run.started"
        calls.clear()

        async def read() -> None:
            async for _ in events:
                pass

        reading = asyncio.create_task(read())
        await asyncio.sleep(IDLE_SECONDS)
        reading.cancel()
        return {f"queries in {IDLE_SECONDS} s": calls.total()}


@asynccontextmanager
async def database(postgres: str) -> AsyncIterator[tuple[str, Any]]:
    """A URL and a connection. The table of runs keeps the statistics that the case gives it."""
    import asyncpg

    async with fresh("postgres", postgres) as url:
        async with perdure.connect(url, worker=False):
            pass
        sql = await asyncpg.connect(url)
        try:
            for table in ("runs", "events", "inbox"):
                await sql.execute(f"ALTER TABLE perdure.{table} SET (autovacuum_enabled = off)")
            yield url, sql
        finally:
            await sql.close()


async def rows_read(sql: Any) -> int:
    """So far, from all tables and indexes. A connection reports its counts as it ends."""
    others = """SELECT count(*) - 1 FROM pg_stat_activity
        WHERE datname = current_database() AND backend_type = 'client backend'"""
    while await sql.fetchval(others):
        await asyncio.sleep(0.05)
    await sql.execute("SELECT pg_stat_force_next_flush()")
    total = """SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables)
        + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)"""
    return int(await sql.fetchval(total))


async def reading(
    url: str, sql: Any, work: Callable[[perdure.Runtime], Awaitable[Any]], **options: Any
) -> Costs:
    before = await rows_read(sql)
    async with perdure.connect(url, **options) as rt:
        await work(rt)
    return {"rows read": await rows_read(sql) - before}


async def start_jobs(url: str, size: int, **options: Any) -> None:
    """With ids in order, which makes the primary key look cheap to the planner."""
    async with perdure.connect(url, worker=False) as rt:
        await asyncio.gather(*(rt.start("job", id=f"order-{n:07}", **options) for n in range(size)))


async def burst(size: int, postgres: str) -> Costs:
    """A fan-out runs in a database that was last analysed with one run in it."""
    async with database(postgres) as (url, sql):
        async with perdure.connect(url, agents=AGENTS) as rt:
            await rt.start(waiter)
            await settle(rt)
        await sql.execute("VACUUM ANALYZE")
        return await reading(url, sql, lambda rt: rt.run(fan, size, metadata={"child": "job"}), agents=AGENTS)


async def backlog(size: int, postgres: str, **options: Any) -> Costs:
    """A worker that also has idle agents works off a backlog that has been analysed."""
    async with database(postgres) as (url, sql):
        await start_jobs(url, size, **options)
        await sql.execute("ANALYZE")
        return await reading(url, sql, lambda rt: settle(rt, timeout=PATIENCE), agents=AGENTS, concurrency=10)


async def due(size: int, postgres: str) -> Costs:
    """The same with delayed runs, which are all due."""
    return await backlog(size, postgres, delay=0.001)


async def filters(size: int, postgres: str) -> Costs:
    """The oldest run is found by its status, its agent and its thread."""

    async def find(rt: perdure.Runtime) -> None:
        for wanted in ({"status": "waiting"}, {"agent": "waiter"}, {"thread": "oldest"}):
            assert len(await rt.runs(**wanted)) == 1

    async with database(postgres) as (url, sql):
        async with perdure.connect(url, agents=AGENTS) as rt:
            await rt.start(waiter, thread="oldest")
            await settle(rt)
        await start_jobs(url, size)
        await sql.execute("ANALYZE")
        return await reading(url, sql, find, worker=False)


async def search(size: int, postgres: str) -> Costs:
    """The oldest run is found by metadata and by its caller, among runs that share one entry with it."""

    async def find(rt: perdure.Runtime) -> None:
        assert len(await rt.runs(metadata={"claim": "C-1"})) == 1
        assert len(await rt.runs(metadata={"line": "car", "claim": "C-1"})) == 1
        assert len(await rt.runs(metadata={"line": "car"}, caller="ann")) == 1

    async with database(postgres) as (url, sql):
        async with perdure.connect(url, worker=False) as rt:
            await rt.start("job", caller=perdure.Caller("ann"), metadata={"line": "car", "claim": "C-1"})
        await start_jobs(url, size, metadata={"line": "car", "claim": "C-2"})
        await sql.execute("ANALYZE")
        return await reading(url, sql, find, worker=False)


async def chain(size: int, postgres: str) -> Costs:
    """Each run has a budget, and starts the next one detached."""
    async with perdure.connect("memory://", agents=AGENTS) as rt:
        began = time.process_time()
        await rt.start(hop, size)
        await settle(rt, timeout=PATIENCE)
        await (await rt.get("hop-0")).result()
        return {"CPU ms": (time.process_time() - began) * 1000}


IN_MEMORY = [stream, idle, chain]
ON_POSTGRES = [burst, backlog, due, filters, search]


def main() -> int:
    cases = {case.__name__: case for case in (*IN_MEMORY, *ON_POSTGRES)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--postgres", metavar="URL", default="", help="of a role that may create databases")
    parser.add_argument("--size", type=int, default=300, help="the smaller size; the larger is ten times it")
    parser.add_argument("--cases", nargs="+", choices=cases)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    possible = list(cases) if args.postgres else [case.__name__ for case in IN_MEMORY]
    if lacking := [name for name in args.cases or () if name not in possible]:
        parser.error(f"Give --postgres for: {', '.join(lacking)}")
    if args.repeats < 1 or args.size < 1:
        parser.error("--repeats and --size must be at least 1")
    for name in [name for name in os.environ if name.startswith("PERDURE_")]:
        del os.environ[name]
    asyncio.run(stream(10, ""))  # loads the code
    print(f"| Case | Cost | {args.size:,} | {args.size * 10:,} | Ratio |\n{'|---' * 5}|")
    ratios = []
    for name in args.cases or possible:
        samples = [
            [asyncio.run(cases[name](size, args.postgres)) for size in (args.size, args.size * 10)]
            for _ in range(args.repeats)
        ]
        for cost in samples[0][0]:
            small, large = (median(sample[index][cost] for sample in samples) for index in (0, 1))
            ratios.append(large / small)
            print(f"| `{name}` | {cost} | {small:,.0f} | {large:,.0f} | {large / small:.1f} |", flush=True)
    return int(max(ratios) > MOST)


if __name__ == "__main__":
    sys.exit(main())
