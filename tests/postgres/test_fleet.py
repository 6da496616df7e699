"""Three worker processes, and one fault each. No run is lost, no log has a gap, and nothing is paid twice."""

import asyncio
import signal
from contextlib import asynccontextmanager

import pytest

import perdure
from tests.support.fleet import Fleet
from tests.support.proxy import Proxy
from tests.support.services import PgBouncer, Postgres, Redis
from tests.support.waiting import eventually, logged, reaches

RUNS = [f"r{number}" for number in range(30)]
HELD = RUNS[:12]


class Trial:
    """Twelve runs are held inside the tool, four to a worker, and the rest queue behind them."""

    def __init__(self, fleet, client):
        self.fleet, self.client = fleet, client

    async def begin(self):
        for id in HELD:
            self.fleet.trap("paid", id)
        self.runs = [await self.client.start("once", id, id=id) for id in HELD]
        self.holders = {id: await self.fleet.sprung(id) for id in HELD}
        self.runs += [await self.client.start("once", id, id=id) for id in RUNS[len(HELD) :]]
        self.victim = self.holders["r0"]
        self.its_runs = {id for id, holder in self.holders.items() if holder is self.victim}

    async def finish(self):
        """Gives the runs that a person had to settle."""
        self.fleet.release()
        settled = set()
        for run in self.runs:
            for doubt in (await run.wait()).requests:
                await self.client.resolve(doubt.id, "done", result="paid")
                settled.add(run.id)
            assert await run.result() == "Result: paid"
            events = await logged(run)
            assert [event.seq for event in events] == list(range(1, len(events) + 1))
            assert len(self.fleet.passed("paid", run.id)) == len(self.fleet.passed("model1", run.id)) == 1
        return settled

    async def takeovers(self):
        return {run.id for run in self.runs if await logged(run, "run.recovered")}


@asynccontextmanager
async def trial(folder, url, workers_url=None, redis=None, **options):
    fleet = Fleet(folder, {"url": workers_url or url, "redis": redis, "concurrency": 4, **options})
    try:
        await fleet.add(3)
        async with perdure.connect(url, redis=redis, worker=False) as client:
            under_way = Trial(fleet, client)
            await under_way.begin()
            yield under_way
    finally:
        fleet.close()


async def test_sigkill_puts_only_the_calls_in_flight_in_doubt(url, tmp_path):
    async with trial(tmp_path, url, lease=3) as t:
        await t.fleet.kill(t.victim)
        assert await t.finish() == await t.takeovers() == t.its_runs


@pytest.mark.slow
async def test_with_default_settings_a_killed_workers_lease_is_over_in_eight_seconds(url, sql, tmp_path):
    async with trial(tmp_path, url) as t:
        await t.fleet.kill(t.victim)
        left = await sql.fetchval("SELECT max(expires_at) - clock_timestamp() FROM perdure.workers")
        assert left.total_seconds() <= 8
        assert await t.finish() == t.its_runs


@pytest.mark.slow
async def test_a_worker_stopped_past_its_lease_settles_its_own_doubts_when_it_wakes(url, tmp_path):
    async with trial(tmp_path, url, lease=3) as t:
        await t.fleet.stop(t.victim)
        t.fleet.release()
        lost = [run for run in t.runs if run.id in t.its_runs]
        for run in lost:
            await reaches(run, "blocked")
        t.victim.send_signal(signal.SIGCONT)
        for run in lost:
            await run.result()
        assert await t.finish() == set()
        assert t.victim.poll() is None


@pytest.mark.slow
async def test_sigterm_leaves_no_doubt_at_all(url, tmp_path):
    async with trial(tmp_path, url) as t:
        t.victim.terminate()
        assert await t.finish() == await t.takeovers() == set()
        assert [event for run in t.runs for event in await logged(run, "request.opened")] == []
        await eventually(lambda: t.victim.poll() == 0)


@pytest.mark.slow
async def test_a_database_that_is_down_for_longer_than_the_lease_costs_no_run_its_worker(tmp_path):
    with Postgres() as server:
        async with trial(tmp_path, server.url, lease=4) as t:
            await asyncio.to_thread(server.stop)
            t.fleet.release()
            await asyncio.sleep(4.5)  # the fault is the passing of time
            await asyncio.to_thread(server.start)
            assert await t.finish() == await t.takeovers() == set()


@pytest.mark.parametrize("marker", [b"tool.started", b"tool.completed", b"run.completed"])
@pytest.mark.slow
async def test_a_connection_cut_between_a_commit_and_its_reply_changes_nothing(url, tmp_path, marker):
    with Proxy(url) as proxy:
        async with trial(tmp_path, url, proxy.url) as t:
            proxy.cut_after(marker, times=3)
            assert await t.finish() == set()
            assert await eventually(lambda: proxy.cuts == 3)


@pytest.mark.slow
async def test_a_claim_whose_reply_is_lost_strands_nothing(url, tmp_path):
    with Proxy(url) as proxy:
        async with trial(tmp_path, url, proxy.url) as t:
            proxy.cut_after(b"reconciled", times=8)  # claims name the worker's agents
            assert await t.finish() == set()
            assert proxy.cuts


@pytest.mark.slow
async def test_redis_flushed_and_then_stopped_costs_no_result(url, tmp_path):
    with Redis() as redis:
        async with trial(tmp_path, url, redis=redis.url, lease=3) as t:
            await t.fleet.kill(t.victim)
            redis.flush()
            t.fleet.release()
            await t.runs[-1].result()
            await asyncio.to_thread(redis.stop)
            assert await t.finish() == t.its_runs


@pytest.mark.slow
async def test_everything_works_through_pgbouncer_in_transaction_mode(url, tmp_path):
    with PgBouncer(url, default_pool_size=3) as bouncer:
        async with trial(tmp_path, bouncer.url, lease=3) as t:
            await t.fleet.kill(t.victim)
            assert await t.finish() == t.its_runs
            assert await t.client.prune(older_than=0) == len(RUNS)
