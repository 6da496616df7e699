"""`Supervisor`."""

from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.records import SECONDS_PER_PRIORITY, RunRecord, Status
from perdure.testing.conformance.driver import AGENT, END, NOW, Driver


class SupervisorChecks:
    async def test_a_new_run_has_exactly_this_record(self, backend: Backend) -> None:
        db = Driver(backend)
        assert await backend.runs.get(db.tenant, "run") is None
        run = await db.start("root", "parent", "run", thread="thread", priority=-2, format=7)
        assert run == RunRecord(
            db.tenant,
            "run",
            AGENT,
            "thread",
            ("root", "parent", "run"),
            format=7,
            priority=-2,
            created_at=NOW,
            updated_at=NOW,
            turn=1,
            admitted=True,
            rank=NOW + 2 * SECONDS_PER_PRIORITY,
        )
        assert list(await backend.runs.find(db.tenant, limit=1)) == [run]

    async def test_runs_are_listed_newest_first_then_by_falling_id(self, backend: Backend) -> None:
        db = Driver(backend)
        for run_id, age in [("b", 1), ("z", 2), ("a", 0), ("c", 1)]:
            await db.start(run_id, at=NOW - age)
        await db.write("z", at=NOW + 9)
        assert await db.find_runs() == ["a", "c", "b", "z"]
        assert await db.find_runs(2) == ["a", "c"]
        assert await db.find_runs(after="c") == ["b", "z"]
        assert await db.find_runs(after="z") == []
        assert await db.find_runs(after="unknown") == []

    async def test_runs_are_found_by_status_agent_and_thread(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("a", thread="one")
        await db.write("a", next=END)
        await db.running("b", thread="one")
        await db.start("c", thread="two")
        await db.start("d", thread="one", agent="other")
        assert await db.find_runs(statuses={Status.COMPLETED, Status.RUNNING}) == ["b", "a"]
        assert await db.find_runs(statuses=set()) == []
        assert await db.find_runs(agent=AGENT) == ["c", "b", "a"]
        assert await db.find_runs(thread="one") == ["d", "b", "a"]
        assert await db.find_runs(1, statuses={Status.QUEUED}, agent=AGENT) == ["c"]
        assert await db.find_runs(agent=AGENT, thread="one", after="b") == ["a"]

    async def test_a_page_of_runs_can_follow_one_that_no_longer_matches(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.apply(*(db.starting(run_id) for run_id in "abc"))
        await db.write("b", next=END)
        assert await db.find_runs(statuses={Status.QUEUED}, after="b") == ["a"]
