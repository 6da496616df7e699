"""`Scheduler`: keeping leases, and taking them from the dead."""

import time
from dataclasses import replace

from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Outcome
from perdure.kernel.runtime.records import Status
from perdure.testing.conformance.driver import (
    END,
    NOW,
    PARK,
    REQUEUE,
    WORKER,
    Driver,
    alive,
    entries,
    eventually,
)

SHORT_LEASE = 0.5
"""Leases go by real time, so this is short enough to wait out, and longer than a few round trips."""


class LeaseChecks:
    async def test_a_worker_holds_its_running_runs_of_every_tenant(self, backend: Backend) -> None:
        db = Driver(backend)
        runs = {await db.running("a"), await Driver(backend, "other").running("b")}
        await db.running("theirs", worker="other")
        await db.running("parked")
        await db.write("parked", next=PARK)
        assert set(await backend.scheduler.held(WORKER)) == runs
        assert not await backend.scheduler.held("unknown")

    async def test_a_live_worker_keeps_its_runs_whatever_time_the_reaper_gives(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        async with alive(backend, WORKER):
            run = await db.running("run")
            assert await backend.scheduler.reap("other", NOW * 2) == 0
            assert await db.get("run") == run

    async def test_leaving_the_heartbeat_ends_that_workers_leases_alone(self, backend: Backend) -> None:
        db = Driver(backend)
        async with alive(backend, "survivor"):
            kept = await db.running("kept", worker="survivor")
            async with alive(backend, WORKER):
                await db.running("a")
                await Driver(backend, "other").running("b")
            assert await backend.scheduler.reap("other", NOW) == 2
            assert await backend.scheduler.reap("other", NOW) == 0
            assert not await backend.scheduler.held(WORKER)
            assert list(await backend.scheduler.held("survivor")) == [kept]

    async def test_a_worker_never_reaps_itself(self, backend: Backend) -> None:
        db = Driver(backend)
        run = await db.running("run")
        assert await backend.scheduler.reap(WORKER, NOW) == 0
        assert await db.get("run") == run

    async def test_a_silent_workers_lease_runs_out(self, backend: Backend) -> None:
        db = Driver(backend)
        async with alive(backend, WORKER, SHORT_LEASE):
            await db.running("run")
            assert await eventually(lambda: backend.scheduler.reap("other", NOW)) == 1

    async def test_one_beat_renews_all_of_a_workers_leases(self, backend: Backend) -> None:
        db = Driver(backend)
        async with alive(backend, WORKER, SHORT_LEASE) as beat, alive(backend, "silent", SHORT_LEASE):
            await db.running("a")
            await db.running("b")
            await db.running("c", worker="silent")
            # The silent worker beat last, so once its lease has run out, so has the other's.
            await eventually(lambda: backend.scheduler.reap(WORKER, NOW))
            before = time.monotonic()
            await beat()
            reaped = await backend.scheduler.reap("other", NOW)
            stalled = time.monotonic() - before >= SHORT_LEASE
            assert reaped == 0 or stalled

    async def test_reaping_fences_the_dead_worker_before_anyone_claims(self, backend: Backend) -> None:
        db = Driver(backend)
        run = await db.running("run")
        assert await backend.scheduler.reap("other", NOW) == 1
        assert await db.get("run") == replace(run, status=Status.QUEUED, epoch=run.epoch + 1, rank=NOW)
        await db.assert_unchanged_by(db.fenced(run, events=entries(2, 2)), Outcome.STALE)

    async def test_a_reaped_run_goes_before_newer_ones_and_is_recovered_once(self, backend: Backend) -> None:
        db = Driver(backend)
        run = await db.running("reaped")
        await db.start("newer", at=NOW + 1)
        await backend.scheduler.reap("other", NOW + 100)
        [lease] = await db.claim(1, worker="other", now=NOW + 100)
        assert lease.recovered
        assert lease.run == replace(run, epoch=run.epoch + 2, worker="other")
        await db.write("reaped", next=REQUEUE)
        assert [lease.recovered for lease in await db.claim()] == [False, False]

    async def test_a_run_that_its_worker_gave_up_is_not_reaped(self, backend: Backend) -> None:
        db = Driver(backend)
        for n, to in enumerate([PARK, END, REQUEUE]):
            await db.running(f"run {n}")
            await db.write(f"run {n}", next=to)
        assert await backend.scheduler.reap("other", NOW) == 0
