"""What the first release stored can be erased as wholly as anything newer."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import asyncpg
import pytest

import perdure
from perdure import Budget, Caller, Conflict, Context, ThreadBusy, workflow
from perdure.fabric.commands import forking
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.testing import settle
from tests.engine.test_threads import parrot
from tests.governance.test_forgetting import clerk, threads
from tests.release.format_1.test_format import SETTINGS, store, url  # noqa: F401
from tests.support import markers


async def execute(url, statement):  # noqa: F811
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            db.executescript(statement.replace("perdure.", ""))
        return
    db = await asyncpg.connect(url)
    await db.execute(statement)
    await db.close()


async def test_people_are_forgotten_and_old_tombstones_become_digests(url, tmp_path):  # noqa: F811
    await execute(url, "INSERT INTO perdure.tombstones VALUES ('default', 'ann@example.com-é')")
    gone = ["ann@example.com", "Alice takes tea", "Order tea", "Half a thought", "Check again"]

    async def found():
        places = await markers.stored({"url": url}, tmp_path)
        return [text for text in gone if markers.holding(places, text)]

    assert await found() == gone
    async with perdure.connect(url, worker=False, settings=SETTINGS) as rt:
        with pytest.raises(Conflict, match="erased"):
            await rt.start("echo", id="ann@example.com-é")
        others = {run.id for run in await rt.runs()}
        assert [await rt.forget("alice"), await rt.forget("carol")] == [1, 6]
        assert await found() == []
        erased = others - {run.id for run in await rt.runs()}
        assert {id for id in erased if not id.startswith(("run_", "fork_"))} == {
            *("learnt", "veteran", "steered", "stalled", "interrupted", "forked", "summarized", "script")
        }
        assert (await rt.verify(allow_unkeyed=True)).findings == ()


async def test_steering_forks_and_budgets_are_read_from_the_logs_of_runs_that_did_not_name_them():
    class Earlier(InMemoryBackend):
        """It stores runs as the first release did."""

        async def commit(self, commits):
            bare = [
                replace(c, start=tuple(replace(new, attribution=None) for new in c.start)) for c in commits
            ]
            return await super().commit(bare)

    @workflow(budget=Budget(tokens=30))
    async def boss(ctx: Context) -> None:
        await ctx.start(parrot, "later", detach=True, delay=999, thread="detached")

    backend, alice = Earlier(), Caller("alice")
    erasure, backend.erasure = backend.erasure, None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forking, "_COPIED_FIELDS", tuple(set(forking._COPIED_FIELDS) - {"caller"}))
        async with perdure.connect(backend, agents=[parrot, clerk, boss]) as rt:
            await rt.run(boss, thread="boss")
            await rt.run(parrot, "before her", thread="t")
            await rt.run(parrot, "private", thread="t", caller=alice)
            for source, at, to in [("t", 1, "early"), ("t", -1, "late"), ("late", -1, "later")]:
                await rt.fork(parrot, source, at=(await rt.history(parrot, source))[at].id, to=to)
            await (steered := await rt.start(clerk, "go", thread="steered", caller=Caller("bob"))).wait()
            await rt.start(clerk, "private", thread="steered", busy="steer", caller=alice)
            await settle(rt)
            await steered.cancel(force=True)
    backend.erasure = erasure
    async with perdure.connect(backend, worker=False) as rt:
        with pytest.raises(ThreadBusy):
            await rt.delete("boss", "boss")
        assert await rt.forget("alice") == 4
        assert await threads(rt) == {"boss", "detached", "early"}
