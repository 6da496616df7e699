"""Erasing, and what an operator can ask."""

import asyncio

from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.backend import Backend, Claim
from perdure.kernel.runtime.commit import Outcome, Settlement
from perdure.kernel.runtime.records import BENEATH, FORMAT
from perdure.testing.conformance.driver import AGENT, ALL, END, NOW, Driver, alive, ids, request

THREAD = AgentId("tenant", AGENT, "thread")


class UpkeepChecks:
    async def test_erasing_takes_a_threads_trees_whole_and_nothing_else(self, backend: Backend) -> None:
        db = Driver(backend)
        other = Driver(backend, "other")
        for each in (db, other):
            await each.start("root", thread="thread")
            await each.start("root", "child")
            await each.apply(each.delivering("m", "child"))
            await backend.blobs.put(each.tenant, "child", "key", b"blob")
            await each.write(
                "child", open=(request("q", "root", "child"),), close=(Settlement("q", b"ok"),), next=END
            )
            await each.write("root", next=END)
        await db.start("rooted")
        before = await other.everything()
        assert [await backend.erase(THREAD, None, 1) for _ in range(3)] == [["child"], ["root"], []]
        assert await db.find_runs() == ["rooted"]
        assert (await db.log("root"), await db.unread("child"), await db.history("thread")) == ((), [], [])
        assert await backend.requests.get(db.tenant, "q") is None
        assert await backend.blobs.get(db.tenant, "child", "key") is None
        assert await other.everything() == before
        await db.assert_unchanged_by(db.starting("root"), Outcome.ID_USED)
        assert (await db.start("next", thread="thread")).turn == 1

    async def test_a_thread_is_erased_only_when_it_is_idle_and_old_enough(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("root", thread="thread")
        await db.start("root", "child")
        await db.write("root", next=END)
        assert await backend.erase(THREAD, None, ALL) is None
        await db.write("child", open=(request("q", "root", "child"),), next=END)
        assert await backend.erase(THREAD, None, ALL) is None
        await db.apply(db.commit("child", close=(Settlement("q", b"ok"),)))
        assert await backend.erase(THREAD, NOW, ALL) is None
        first = AgentId(db.tenant, "", "")
        assert [list(await backend.runs.threads(first, at, ALL)) for at in (NOW, NOW + 1)] == [[], [THREAD]]
        assert list(await backend.runs.threads(THREAD, NOW + 1, ALL)) == []
        assert await backend.erase(THREAD, NOW + 1, ALL) == ["child", "root"]

    async def test_a_run_that_starts_while_its_thread_is_erased_can_be_claimed(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        for number in range(10):
            await asyncio.gather(backend.erase(THREAD, None, ALL), db.start(f"r{number}", thread="thread"))
            assert await db.claimed() == [f"r{number}"]
            await db.write(f"r{number}", next=END)

    async def test_a_commit_with_an_epoch_is_refused_once_the_run_has_changed_hands(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        run = await db.running("run")
        await db.assert_unchanged_by(db.delivering("m", "run", epoch=run.epoch - 1), Outcome.STALE)
        await db.apply(db.delivering("m", "run", epoch=run.epoch))

    async def test_a_claim_can_be_kept_to_a_thread_and_those_beneath_it(self, backend: Backend) -> None:
        db = Driver(backend)
        for run_id, thread in [("a", "mine"), ("b", f"mine{BENEATH}child"), ("c", "mine too")]:
            await db.start(run_id, thread=thread)
        await Driver(backend, "other").start("d", thread="mine")
        assert await db.claimed(families={Claim.family(db.tenant, "mine")}) == ["a", "b"]

    async def test_live_workers_and_the_runs_that_they_cannot_take_are_listed(self, backend: Backend) -> None:
        db = Driver(backend)
        async with alive(backend, "live"):
            assert [(each.id, each.agents) for each in await backend.scheduler.workers()] == [
                ("live", (AGENT,))
            ]
        assert list(await backend.scheduler.workers()) == []
        await db.start("fine")
        await db.start("newer", format=FORMAT + 1)
        await db.start("unknown", agent="unknown")
        await db.start("ended", agent="unknown")
        await db.write("ended", next=END)
        assert ids(await backend.scheduler.stranded({AGENT: FORMAT}, ALL)) == ["newer", "unknown"]
