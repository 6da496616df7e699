"""`Inbox`, and what delivering a message does."""

from dataclasses import replace

from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Outcome, Transition, Verdict, Wakeup
from perdure.kernel.runtime.records import Status
from perdure.testing.conformance.driver import END, NOW, PARK, Driver, ids, message, new_run


class InboxChecks:
    async def test_messages_are_numbered_in_order_of_delivery(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("run")
        sent = [Message(id, "run", f"about {id}", id.encode(), NOW - n) for n, id in enumerate("cab")]
        assert await db.send(db.commit("run", deliver=tuple(sent[:2]))) == Verdict(Outcome.APPLIED, 2)
        assert await db.send(db.commit("run", deliver=(sent[2],))) == Verdict(Outcome.APPLIED, 3)
        assert await db.unread("run") == [replace(each, number=n) for n, each in enumerate(sent, 1)]
        assert (await db.get("run")).mail == 3

    async def test_the_inbox_is_read_in_pages_that_skip_what_was_consumed(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        await db.apply(*(db.delivering(id, "run") for id in "abcde"))
        assert (await db.write("run", consume=("c", "unknown"))).mail == 5
        assert ids(await db.unread("run", after=1, limit=2)) == ["b", "d"]
        assert ids(await db.unread("run", after=4)) == ["e"]
        assert await db.unread("run", after=5) == []

    async def test_a_message_is_known_by_its_id_even_once_consumed(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        await db.apply(db.delivering("m", "run"))
        await db.assert_unchanged_by(db.delivering("m", "run"), Outcome.REPEATED)
        await db.write("run", consume=("m",), next=PARK)
        await db.assert_unchanged_by(db.delivering("m", "run"), Outcome.REPEATED)

    async def test_known_messages_after_the_first_are_dropped(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("run")
        await db.apply(db.delivering("old", "run"))
        mail = message("new", "run", b"first"), message("old", "run"), message("new", "run", b"second")
        assert await db.send(db.commit("run", deliver=mail)) == Verdict(Outcome.APPLIED, 2)
        assert await db.unread("run", after=1) == [replace(mail[0], number=2)]

    async def test_a_dropped_message_wakes_nothing(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        await db.apply(db.delivering("m", "run"))
        parked = await db.write("run", next=PARK)
        sender = await db.running("sender")
        verdict = await db.send(db.fenced(sender, deliver=(message("m", "run"),)))
        assert verdict == Verdict(Outcome.APPLIED)
        assert await db.get("run") == parked

    async def test_message_ids_are_unique_in_a_thread_and_no_wider(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("first", thread="thread")
        await db.start("second", thread="thread")
        await db.start("other thread")
        await db.start("other agent", thread="thread", agent="other")
        await db.apply(*(db.delivering("m", run) for run in ("first", "other thread", "other agent")))
        await db.assert_unchanged_by(db.delivering("m", "second"), Outcome.REPEATED)

    async def test_a_run_consumes_only_its_own_messages(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("first", thread="thread")
        await db.start("second", thread="thread")
        await db.apply(db.delivering("m", "second"))
        await db.write("first", consume=("m",))
        assert await db.unread("first") == []
        assert ids(await db.unread("second")) == ["m"]

    async def test_a_message_for_no_run_is_dropped_and_not_remembered(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("sender")
        await db.write("sender", deliver=(message("m", "later"),))
        assert (await db.start("later")).mail == 0
        assert await db.unread("later") == []
        await db.apply(db.delivering("m", "later"))

    async def test_a_message_wakes_a_parked_run_and_clears_its_wakeup(self, backend: Backend) -> None:
        db = Driver(backend)
        for status in (Status.WAITING, Status.BLOCKED):
            await db.running(status.value)
            await db.write(status.value, next=Transition(status, "why", Wakeup(NOW + 50, on_start=True)))
            verdict = await db.send(db.delivering("m", status.value, at=NOW + 5))
            assert verdict == Verdict(Outcome.APPLIED, 1, woke=True)
            run = await db.get(status.value)
            assert (run.status, run.reason, run.rank) == (Status.QUEUED, "", NOW + 5)
            assert (run.wake_at, run.wake_on_start) == (None, False)
            assert await db.claimed() == [run.id]

    async def test_a_message_only_raises_the_counter_of_a_run_that_is_not_parked(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        await db.running("ended")
        runs = [
            await db.write("ended", next=END),
            await db.running("running"),
            await db.start("queued"),
            await db.start("behind", thread="running"),
        ]
        for run in runs:
            assert await db.send(db.delivering(run.id, run.id, at=NOW + 5)) == Verdict(Outcome.APPLIED, 1)
            assert await db.get(run.id) == replace(run, mail=1)

    async def test_a_child_ends_and_wakes_its_parent_in_one_commit(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("parent")
        await db.write("parent", start=(new_run("parent", "child"),), next=PARK)
        [child] = await db.claim()
        verdict = await db.send(db.fenced(child.run, next=END, deliver=(message("outcome", "parent"),)))
        assert verdict == Verdict(Outcome.APPLIED, mail=0, woke=True)
        [parent] = await db.claim()
        assert (parent.run.id, parent.run.mail) == ("parent", 1)

    async def test_a_run_that_parks_and_writes_to_itself_is_woken(self, backend: Backend) -> None:
        db = Driver(backend)
        run = await db.running("run")
        verdict = await db.send(db.fenced(run, mail=0, next=PARK, deliver=(message("m", "run"),)))
        assert verdict == Verdict(Outcome.APPLIED, 1, woke=True)
        assert await db.claimed() == ["run"]

    async def test_a_run_can_be_started_with_mail(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.apply(db.commit("run", start=(new_run("run"),), deliver=(message("m", "run"),)))
        assert (await db.get("run")).mail == 1
        assert ids(await db.unread("run")) == ["m"]
