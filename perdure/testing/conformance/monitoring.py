"""`Outbox` and `Census`, which are optional."""

from dataclasses import replace
from typing import Any, cast
from unittest import SkipTest

from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.census import Census, Headcount, Total
from perdure.kernel.runtime.commit import Outcome, Transition
from perdure.kernel.runtime.outbox import Notice, Outbox
from perdure.kernel.runtime.records import Status
from perdure.testing.conformance.driver import AGENT, ALL, FAIL, NOW, Driver, entries, request

_NOTICE = Notice("tenant", "run", "id", "pager", AGENT, "run.failed", "code", 2, NOW, NOW)


def _member(backend: Backend, name: str) -> Any:
    if getattr(backend, name, None) is None:
        raise SkipTest(f"This backend has no {name}.")
    return getattr(backend, name)


class MonitoringChecks:
    async def test_notices_are_stored_with_their_commit_and_erased_with_their_run(
        self, backend: Backend
    ) -> None:
        outbox = cast(Outbox, _member(backend, "outbox"))
        db = Driver(backend)
        await db.running("run")
        run = await db.get("run")
        ending = db.fenced(run, events=entries(2, 2), mail=0, next=FAIL, notices=(_NOTICE,))
        assert await db.outcomes(replace(ending, mail=7)) == [Outcome.MAIL]
        assert not await outbox.due("pager", NOW, {AGENT}, NOW, ALL)
        await db.apply(ending)
        assert list(await outbox.due("pager", NOW, {AGENT}, 0, ALL)) == [_NOTICE]
        assert list(await outbox.due("pager", NOW, set(), NOW, ALL)) == [_NOTICE]
        assert not await outbox.due("pager", NOW, set(), NOW - 1, ALL)
        assert not await outbox.due("pager", NOW - 1, {AGENT}, NOW, ALL)
        assert not await outbox.due("other", NOW, {AGENT}, NOW, ALL)
        assert await backend.erase(AgentId(db.tenant, AGENT, "run"), None, ALL)
        assert not await outbox.due("pager", NOW, {AGENT}, NOW, ALL)

    async def test_a_notice_is_taken_by_one_and_stays_delivered_until_it_expires(
        self, backend: Backend
    ) -> None:
        outbox = cast(Outbox, _member(backend, "outbox"))
        db = Driver(backend)
        await db.apply(db.starting("run"), db.commit("run", notices=(_NOTICE,)))
        taken = replace(_NOTICE, attempts=1, due=NOW + 20)
        assert [await outbox.update(taken, 0) for _ in range(2)] == [True, False]
        assert list(await outbox.due("pager", NOW + 20, {AGENT}, 0, ALL)) == [taken]
        assert await outbox.update(replace(taken, due=None), 1)
        assert not await outbox.update(taken, 1)
        await db.apply(db.commit("run", notices=(_NOTICE,)))
        assert not await outbox.due("pager", NOW + 20, {AGENT}, 0, ALL)
        assert [await outbox.expire(before, ALL) for before in (NOW, NOW + 1, NOW + 1)] == [0, 1, 0]

    async def test_runs_and_requests_are_counted_in_one_tenant_or_all(self, backend: Backend) -> None:
        census = cast(Census, _member(backend, "census"))
        db, other = Driver(backend), Driver(backend, "other")
        assert (list(await census.count(None, ALL)), await census.oldest_request()) == ([], None)
        await db.running("running")
        await db.running("blocked")
        block = Transition(Status.BLOCKED, code="doubt")
        await db.apply(db.fenced(await db.get("blocked"), next=block, open=(request("a", "blocked"),)))
        await db.apply(db.starting("queued", priority=3), db.starting("delayed", not_before=NOW + 9))
        await other.apply(other.starting("queued", at=NOW - 5))
        await other.apply(other.commit("queued", open=(request("b", "queued", at=NOW + 1),)))
        busy = {Headcount(AGENT, Status.RUNNING, "", 1), Headcount(AGENT, Status.BLOCKED, "doubt", 1)}
        assert set(await census.count(None, ALL)) == {*busy, Headcount(AGENT, Status.QUEUED, "", 2, NOW - 5)}
        assert set(await census.count(db.tenant, ALL)) == {*busy, Headcount(AGENT, Status.QUEUED, "", 1, NOW)}
        assert not await census.count("nobody", ALL)
        assert await census.oldest_request() == NOW

    async def test_totals_add_up(self, backend: Backend) -> None:
        census = cast(Census, _member(backend, "census"))
        await census.add([Total("n", "b", "", 1), Total("n", "a", "x", 0.5), Total("other", "a", "x", 9)])
        await census.add([Total("n", "a", "x", 2)])
        assert list(await census.totals("n", ALL)) == [Total("n", "a", "x", 2.5), Total("n", "b", "", 1)]
