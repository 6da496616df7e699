"""A thread is erased whole or not at all, by `delete`, `prune` and the setting `retention`."""

import asyncio
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

import perdure
from perdure import Budget, ConfigError, Conflict, Context, RunFailed, ThreadBusy, workflow
from perdure.capabilities import Cron
from perdure.infrastructure.config.settings import load
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.infrastructure.serving_factory import open_backend
from perdure.testing import settle
from tests.capabilities.obedient import obedient, order
from tests.engine.test_threads import parrot
from tests.governance.test_forgetting import clerk
from tests.support import markers
from tests.support.waiting import reaches
from tests.workflows.test_budgets import endless


@pytest.mark.parametrize("how", ["delete", "prune"])
@pytest.mark.slow
async def test_a_message_that_comes_meanwhile_finds_the_whole_thread_or_none(connect, how):
    async with connect(worker=False) as rt:
        runs = await asyncio.gather(*(rt.start("a", "old", thread="t", delay=999) for _ in range(120)))
        await asyncio.gather(*(run.cancel() for run in runs))
        erasing = asyncio.create_task(rt.delete("a", "t") if how == "delete" else rt.prune(older_than=0))
        while len(await rt.runs(limit=1000)) == len(runs):
            await asyncio.sleep(0)
        await rt.start("a", "I am back", thread="t")
        assert await erasing == (len(runs) if how == "delete" else 1)
        assert len(await rt.runs()) == 1


@pytest.mark.parametrize("committed", [False, True])
async def test_a_worker_finishes_a_deletion_whose_process_died(clock, committed):
    class Dying(InMemoryBackend):
        async def erase(self, *arguments):
            if committed:
                await super().erase(*arguments)
            raise asyncio.CancelledError

    agent = obedient(Cron())
    async with perdure.connect(Dying(), agents=[agent], clock=clock) as rt:
        await rt.run(agent, order("schedule_add", name="n", prompt="Later", in_seconds=9999), thread="t")
        await rt.follow(agent, "news", thread="t")
        with pytest.raises(asyncio.CancelledError):
            await rt.delete(agent, "t")
        await clock.advance(60)
        await settle(rt)
        left = len(await rt.runs()), len(await rt.schedules()), await rt.publish("news", "hi")
        assert left == ((0, 0, 0) if committed else (1, 1, 1))


async def test_the_id_of_erased_steering_neither_starts_nor_steers_a_run(connect):
    async with connect(clerk) as rt:
        first = await rt.start(clerk, "go", thread="t")
        await first.wait()
        await rt.start(clerk, "refund", thread="t", busy="steer", id="message-7")
        await first.cancel(force=True)
        await rt.delete(clerk, "t")
        for _ in ("on an empty thread", "on a busy one"):
            with pytest.raises(Conflict, match="erased"):
                await rt.start(clerk, "refund", thread="t", busy="steer", id="message-7")
            await rt.start(clerk, "go", thread="t")


@pytest.mark.parametrize("how", ["delete", "prune"])
async def test_neither_text_nor_ids_stay_in_sqlites_files(tmp_path, how):
    database, word = {"url": f"sqlite:///{tmp_path}/p.db"}, "zyxwvutsrq"
    async with perdure.connect(**database, agents=[parrot]) as rt:
        await rt.run(parrot, word, thread=word, id=word)
        assert markers.holding(await markers.stored(database, tmp_path), word)
        await (rt.delete(parrot, word) if how == "delete" else rt.prune(older_than=0))
        assert markers.holding(await markers.stored(database, tmp_path), word) == []


async def test_a_reader_that_keeps_the_write_ahead_log_from_being_emptied_is_reported(tmp_path):
    async with open_backend(f"sqlite:///{tmp_path}/p.db") as backend:
        with closing(sqlite3.connect(tmp_path / "p.db", isolation_level=None)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM runs").fetchall()
            await backend.blobs.put("tenant", "run", "key", b"written since")
            with pytest.raises(perdure.Unavailable, match="another program is reading"):
                await backend.erasure.scrub()
        await backend.erasure.scrub()


async def test_an_ancestor_stays_while_its_budget_binds_a_detached_run(connect, clock):
    calls = []
    spender = endless(calls)

    @workflow
    async def relay(ctx: Context) -> str:
        return (await ctx.start(spender, "go", detach=True, delay=100)).id

    @workflow(budget=Budget(tokens=30))
    async def boss(ctx: Context) -> str:
        return (await ctx.start(relay, detach=True)).id

    async with connect(boss, relay, spender, clock=clock) as rt:
        child = await rt.get(await (await rt.get(await rt.run(boss, thread="t"))).result())
        await clock.advance(1)
        assert await rt.prune(older_than=0) == 1  # the relay, which has no budget of its own
        with pytest.raises(ThreadBusy, match="budget"):
            await rt.delete(boss, "t")
        await clock.advance(100)
        with pytest.raises(RunFailed, match="tokens=30"):
            await child.result()
        assert await rt.delete(boss, "t") == 1
        await child.resume()
        with pytest.raises(RunFailed, match="has been erased"):
            await child.result()
    assert len(calls) == 3


async def test_a_cap_on_children_is_not_lifted_by_erasing_the_run_that_had_it():
    @workflow
    async def fan(ctx: Context) -> None:
        for _ in range(5):
            await ctx.call(parrot, "hi")

    @workflow(budget=Budget(children=2))
    async def boss(ctx: Context) -> str:
        return (await ctx.start(fan, detach=True)).id

    async with perdure.connect("memory://", agents=[boss, fan, parrot]) as rt:
        child = await rt.get(await rt.run(boss, thread="t"))
        await reaches(child, "failed")
        await rt.delete(boss, "t")
        await child.resume()
        await reaches(child, "failed", "has been erased")
        assert len(await rt.runs(agent=parrot)) == 1


async def test_workers_prune_every_tenant_by_the_setting_retention(connect, clock):
    async def threads(rt):
        await settle(rt)
        return [{run.thread for run in await rt.tenant(name).runs()} for name in ("default", "acme")]

    async with connect(parrot, clerk, clock=clock, settings={"retention": "30d"}) as rt:
        await rt.run(parrot, "hi", thread="old")
        await rt.tenant("acme").run(parrot, "hi", thread="old")
        await (await rt.start(clerk, "go", thread="waiting")).wait()
        await clock.advance(timedelta(days=29))
        await rt.run(parrot, "hi", thread="recent")
        assert await threads(rt) == [{"old", "waiting", "recent"}, {"old"}]
        await clock.advance(timedelta(days=2))
        assert await threads(rt) == [{"waiting", "recent"}, set()]
    await clock.advance(timedelta(days=999))
    for options in ({}, {"worker": "own", "settings": {"retention": "1s"}}):
        async with connect(parrot, clock=clock, **options) as rt:
            assert await threads(rt) == [{"waiting", "recent"}, set()]


def test_retention_is_a_duration_above_zero(monkeypatch):
    for each in ("90s", "1.5m", timedelta(seconds=90)):
        assert load(load({"retention": each})).retention == 90
    for each in (86_400, "86400"):
        assert load({"retention": each}).retention == 86_400
    for wrong in (0, -1, True, "a month", float("nan")):
        with pytest.raises(ConfigError, match="retention"):
            load({"retention": wrong})
    with pytest.raises(ConfigError, match="such as 30d"):
        load({"retention": "30 days"})
    monkeypatch.setenv("PERDURE_RETENTION", "2w")
    assert load().retention == 14 * 86_400


@pytest.mark.parametrize("bare", [30, "30", 0.5, 3650])
async def test_a_retention_that_lacks_its_unit_is_refused(bare):
    with pytest.raises(ConfigError, match=f'retention.*would mean seconds.*"{bare}d" for days'):
        async with perdure.connect("memory://", settings={"retention": bare}):
            pass
