"""The tool loop beside many runs that wait for a signal, on PostgreSQL.

One run is parked by a worker. The others are copies of its rows, each with its own id and chain of events.
"""

import asyncio
import random
from collections.abc import Iterator
from typing import Any

import asyncpg

import perdure
from benchmarks.entries.perdure import looping
from benchmarks.sample import Figures, checked, resident, timed
from benchmarks.workload import WARM_UP_STEPS, Case
from perdure.fabric.storage.hash_chain import HashChain

WEEK = 7 * 86_400


@perdure.workflow
async def waiter(ctx: perdure.Context, greeting: str) -> str:
    return f"{greeting} {await ctx.receive('name', timeout=WEEK)}"


def _id(number: int) -> str:
    return f"parked-{number:09}"


FIRST = _id(0)


def _copies(rows: list[asyncpg.Record], runs: int) -> Iterator[list[Any]]:
    chain, old = HashChain(None), FIRST
    holders = [[name for name, value in row.items() if old in str(value)] for row in rows]
    for new in map(_id, range(1, runs)):
        link = b""
        for row, names in zip(rows, holders, strict=True):
            copy = dict(row)
            for name in names:
                if isinstance(value := row[name], bytes):
                    copy[name] = value.replace(old.encode(), new.encode())
                else:
                    copy[name] = [new] if isinstance(value, list) else value.replace(old, new)
            if "link" in copy:
                fields = (copy[name] for name in ("seq", "kind", "at", "data", "spoken"))
                copy["link"] = link = chain.hasher(copy["tenant"], new).entry_after(link, *fields).link
            yield list(copy.values())


async def seed(database: str, runs: int) -> Figures:
    async with perdure.connect(database, agents=[waiter]) as rt:
        if runs:
            run = await rt.start(waiter, "Hello", id=FIRST)
            while (await run.state()).status != perdure.Status.WAITING:
                await asyncio.sleep(0.01)
    await copy_first_run(database, runs)
    return {}


async def copy_first_run(database: str, runs: int) -> None:
    """Make `runs` runs of the one whose id is `FIRST`."""
    db = await asyncpg.connect(database)
    for table, order in (("runs", "id"), ("events", "seq"), ("inbox", "number")):
        owner = "id" if table == "runs" else "run_id"
        if rows := await db.fetch(
            f"SELECT * FROM perdure.{table} WHERE {owner} = $1 ORDER BY {order}", FIRST
        ):
            await db.copy_records_to_table(table, schema_name="perdure", records=_copies(rows, runs))
            await db.execute(f"VACUUM ANALYZE perdure.{table}")  # or autovacuum would, during a sample
    await db.close()


async def beside(database: str, **shape: int) -> Figures:
    case = Case(**shape)
    agent = looping(case)
    async with perdure.connect(database, agents=[agent, waiter]) as rt:

        async def run(run_id: str, prompt: str) -> str:
            return await rt.run(agent, prompt, id=run_id)

        await checked(run, WARM_UP_STEPS)
        return await timed(run, case) | {"memory": resident()}


async def wake(database: str, runs: int) -> Figures:
    """Show that the copies are real: some, picked at random, resume and pass the audit."""
    async with perdure.connect(database, agents=[waiter]) as rt:
        picked = random.sample(range(1, runs), 10)
        for run in [await rt.get(_id(number)) for number in picked]:
            await run.signal("name", run.id)
            assert (state := await run.wait()).status.ended, state
            assert await run.result() == f"Hello {run.id}"
            assert (found := await rt.verify(run.id)).ok, found
    return {"woken": len(picked), "parked": runs}
