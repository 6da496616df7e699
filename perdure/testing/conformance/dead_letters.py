"""`Inbox.recipient` and `Inbox.dead`: where a message went, and which were never read."""

from dataclasses import replace

from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Transition
from perdure.kernel.runtime.records import Status
from perdure.testing.conformance.driver import (
    AGENT,
    ALL,
    END,
    FAIL,
    PARK,
    REQUEUE,
    Driver,
    ids,
    message,
)
from perdure.testing.conformance.names import NAMES


async def _dead(db: Driver, *prefixes: str, after: tuple[str, int] = ("", 0), limit: int = ALL) -> list[str]:
    return ids(await db.backend.inbox.dead(db.tenant, prefixes, after, limit))


class DeadLetterChecks:
    async def test_the_recipient_is_known_in_its_thread_consumed_or_not(self, backend: Backend) -> None:
        db = Driver(backend)
        thread = AgentId("tenant", AGENT, "thread")
        await db.apply(*(db.starting(run_id, thread="thread") for run_id in "ab"))
        await db.apply(db.delivering("m", "a"), db.delivering("n", "b"))
        await db.write("a", consume=("m",), deliver=(message("m", "b"),))
        assert [await backend.inbox.recipient(thread, id) for id in "mno"] == ["a", "b", None]
        for other in (replace(thread, tenant="x"), replace(thread, name="x"), replace(thread, key="x")):
            assert await backend.inbox.recipient(other, "m") is None

    async def test_dead_messages_are_the_unconsumed_ones_of_ended_runs(self, backend: Backend) -> None:
        db = Driver(backend)
        for run_id, to in zip("abcd", (END, FAIL, Transition(Status.CANCELLED), PARK), strict=True):
            await db.start(run_id)
            await db.apply(db.delivering("read", run_id), db.delivering(run_id, run_id))
            await db.write(run_id, consume=("read",), next=to)
        assert await _dead(db, "subject") == ["a", "b", "c"]
        assert list(await backend.inbox.dead(db.tenant, [""], ("", 0), 1)) == await db.unread("a")
        assert await _dead(Driver(backend, "stranger"), "subject") == []
        await db.write("b", next=REQUEUE)
        assert await _dead(db, "subject") == ["a", "c"]

    async def test_dead_messages_match_a_prefix_to_the_letter(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("run")
        await db.write(
            "run", next=END, deliver=tuple(replace(message(name, "run"), subject=name) for name in NAMES)
        )
        for prefixes in [(), ("",), ("a", "ab"), ("%", "_"), ("b", "\u65e5")]:
            assert await _dead(db, *prefixes) == [name for name in NAMES if name.startswith(prefixes)]

    async def test_dead_messages_are_paged_by_run_and_number(self, backend: Backend) -> None:
        db = Driver(backend)
        for run_id in "aB":
            await db.start(run_id)
            await db.write(run_id, next=END, deliver=tuple(message(run_id + n, run_id) for n in "zyx"))
        assert await _dead(db, "s") == ["Bz", "By", "Bx", "az", "ay", "ax"]
        assert await _dead(db, "s", after=("B", 2), limit=2) == ["Bx", "az"]
        assert await _dead(db, "s", after=("a", 3)) == []
