"""`EventLog` and `Journal`."""

from perdure.kernel.runtime.backend import Backend
from perdure.testing.conformance.driver import REQUEUE, Driver, entries, entry


class LogChecks:
    async def test_the_log_gives_events_back_whole_and_in_order(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        await db.write("run", events=entries(2, 9))
        assert (await db.write("run", events=entries(10, 12))).seq == 12
        assert await db.log("run") == (entry(1, spoken=True), *entries(2, 12))

    async def test_the_log_is_read_in_pages(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        await db.write("run", events=entries(2, 6))
        assert await db.log("run", after=2, limit=3) == entries(3, 5)
        assert await db.log("run", after=5, limit=3) == entries(6, 6)
        assert await db.log("run", after=6) == ()
        assert await db.log("run", after=-(2**63), limit=1) == (entry(1, spoken=True),)
        assert await db.log("run", after=99) == ()

    async def test_the_last_event_follows_the_log(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        assert await backend.events.last(db.tenant, "run") == entry(1, spoken=True)
        await db.write("run", events=entries(2, 11))
        assert await backend.events.last(db.tenant, "run") == entry(11)

    async def test_an_unknown_run_has_no_events(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("run")
        assert await db.log("other") == ()
        assert await backend.events.last(db.tenant, "other") is None

    async def test_the_journal_runs_from_the_base_to_the_last_event(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        run = await db.write("run", events=entries(2, 5))
        assert tuple(await backend.journal.load(run)) == await db.log("run")
        await db.write("run", events=entries(6, 7), base=4)
        run = await db.write("run", events=entries(8, 8))
        assert run.base == 4
        assert tuple(await backend.journal.load(run)) == entries(4, 8)
        assert len(await db.log("run")) == 8

    async def test_the_journal_stops_where_the_given_record_does(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        earlier = await db.write("run", events=entries(2, 3), base=2)
        later = await db.write("run", events=entries(4, 5))
        assert tuple(await backend.journal.load(later)) == entries(2, 5)
        assert tuple(await backend.journal.load(earlier)) == entries(2, 3)

    async def test_a_long_journal_is_loaded_whole(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        run = await db.write("run", events=entries(2, 2500), base=2)
        assert tuple(await backend.journal.load(run)) == entries(2, 2500)

    async def test_a_lease_has_the_last_event_if_replay_needs_no_other(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("run")
        assert [lease.only for lease in await db.claim()] == list(await db.log("run"))
        await db.write("run", events=entries(2, 2), next=REQUEUE)
        assert [lease.only for lease in await db.claim()] == [None]
        await db.write("run", events=entries(3, 3), base=3, next=REQUEUE)
        assert [lease.only for lease in await db.claim()] == list(entries(3, 3))
