"""`Routing`, which is optional: a run is kept from the workers that have left it to others."""

from typing import cast
from unittest import SkipTest

from perdure.kernel.runtime.backend import Backend, Routing
from perdure.kernel.runtime.commit import Transition, Wakeup
from perdure.kernel.runtime.records import Status
from perdure.testing.conformance.driver import AGENT, NOW, REQUEUE, Driver


def _routing(backend: Backend) -> Routing:
    if getattr(backend.scheduler, "readmit", None) is None:
        raise SkipTest("This scheduler has no routing.")
    return cast(Routing, backend.scheduler)


async def _queue(db: Driver, **passed_by: tuple[str, ...]) -> None:
    """Queue a run for each keyword, which those workers have passed on."""
    for run_id in passed_by:
        await db.running(run_id)
    for run_id, workers in passed_by.items():
        await db.write(run_id, next=Transition(Status.QUEUED, passed_by=workers))


class RoutingChecks:
    async def test_a_worker_claims_no_run_that_it_has_passed_on(self, backend: Backend) -> None:
        _routing(backend)
        db = Driver(backend)
        await _queue(db, a=("old",), b=(), c=("older", "old"), d=("new",))
        assert await db.claimed(worker="old") == ["b", "d"]
        leases = await db.claim(worker="new")
        assert [lease.run.passed_by for lease in leases] == [("old",), ("older", "old")]
        await db.write("a", next=REQUEUE)
        assert await db.claimed(worker="old") == ["a"]

    async def test_waking_a_run_keeps_who_has_passed_it_on(self, backend: Backend) -> None:
        _routing(backend)
        db = Driver(backend)
        await db.running("run")
        await db.write("run", next=Transition(Status.BLOCKED, "diverged", Wakeup(on_start=True), ("old",)))
        await backend.scheduler.started({AGENT}, NOW)
        assert await db.claimed(worker="old") == []
        assert await db.claimed(worker="new") == ["run"]

    async def test_a_claim_for_some_families_gets_any_run_that_was_passed_on(self, backend: Backend) -> None:
        _routing(backend)
        db = Driver(backend)
        await _queue(db, a=(), b=("old",), c=("script",))
        assert await db.claimed(worker="script", families=set()) == ["b"]

    async def test_a_worker_is_readmitted_to_the_runs_that_all_others_have_passed_on(
        self, backend: Backend
    ) -> None:
        routing = _routing(backend)
        db = Driver(backend)
        await _queue(db, a=("old",), b=("old", "other"), c=("other",))
        await routing.readmit("old", "another agent", set())
        await routing.readmit("old", AGENT, {"other"})
        assert [(await db.get(each)).passed_by for each in "abc"] == [("old",), ("other",), ("other",)]
        await routing.readmit("old", AGENT, set())
        assert await db.claimed(worker="old") == ["a", "b", "c"]
