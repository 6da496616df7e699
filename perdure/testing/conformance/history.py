"""`HistoryProvider`."""

from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Transition
from perdure.kernel.runtime.records import Status
from perdure.kernel.storage.history import HistoryEntry
from perdure.testing.conformance.driver import AGENT, ALL, END, NOW, Driver, entry


async def _two_turns(db: Driver) -> None:
    """Events 1 and 3 of each run are spoken. The ids sort against the turns."""
    for run_id in "ba":
        await db.running(run_id, thread="thread")
        await db.write(run_id, events=(entry(2), entry(3, spoken=True), entry(4)), next=END)


class HistoryChecks:
    async def test_history_is_the_spoken_entries_newest_first(self, backend: Backend) -> None:
        db = Driver(backend)
        await _two_turns(db)
        assert list(await backend.history.read(AgentId(db.tenant, AGENT, "thread"), None, ALL)) == [
            HistoryEntry(run_id, turn, entry(seq, spoken=True))
            for run_id, turn in [("a", 2), ("b", 1)]
            for seq in (3, 1)
        ]

    async def test_history_is_read_in_pages_before_a_position(self, backend: Backend) -> None:
        db = Driver(backend)
        await _two_turns(db)
        assert await db.history("thread", limit=3) == [("a", 3), ("a", 1), ("b", 3)]
        assert await db.history("thread", (2, 3), limit=2) == [("a", 1), ("b", 3)]
        assert await db.history("thread", (2, 0)) == [("b", 3), ("b", 1)]
        assert await db.history("thread", (1, 2)) == [("b", 1)]
        assert await db.history("thread", (1, 1)) == []
        assert await db.history("thread", (9, 0), limit=1) == [("a", 3)]

    async def test_a_run_that_never_held_the_thread_adds_no_history(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("first", thread="thread")
        await db.start("cancelled", thread="thread")
        await db.start("next", thread="thread")
        await db.start("delayed", thread="thread", not_before=NOW + 100)
        await db.write("cancelled", next=Transition(Status.CANCELLED))
        assert await db.history("thread") == [("first", 1)]
        await db.write("first", next=END)
        assert await db.history("thread") == [("next", 1), ("first", 1)]

    async def test_history_belongs_to_one_thread_of_one_agent(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("mine", thread="thread")
        await db.start("other agent", thread="thread", agent="other")
        await db.start("other thread", thread="thread 2")
        assert await db.history("thread") == [("mine", 1)]
        assert await db.history("unknown") == []
