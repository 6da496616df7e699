"""`Backend.commit`: a thread's runs go one at a time, in order."""

from dataclasses import replace

from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Outcome, Transition, Wakeup
from perdure.kernel.runtime.records import SECONDS_PER_PRIORITY, Status
from perdure.testing.conformance.driver import END, FAIL, NOW, PARK, REQUEUE, Driver, entries, new_run


class ThreadChecks:
    async def test_root_runs_are_found_by_their_threads_prefix_and_as_its_latest(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        threads = {"a": "@x%~1", "b": "@x%~\U0010ffff", "c": "@x%~1", "d": "@xy~1", "e": "@X%~1", "f": "@x%"}
        for run_id, thread in threads.items():
            await db.start(run_id, thread=thread)
        await db.start("g", thread="@x%~1", agent="another")
        await db.start("a", "z", thread="@x%~1 > z")
        await Driver(backend, "other").start("y", thread="@x%~1")
        assert await db.find_runs(prefix="@x%~") == [*"gcba"]
        assert await db.find_runs(prefix="") == [*"gfedcba"]
        assert await db.find_runs(prefix="@x%~", latest=True) == [*"gcb"]
        assert await db.find_runs(prefix="@x%~", latest=True, after="c") == ["b"]
        assert await db.find_runs(prefix="", latest=True, after="e", limit=2) == [*"dc"]
        assert await db.find_runs(prefix="@x%~", agent="another") == ["g"]

    async def test_a_threads_runs_go_in_order_whatever_their_priority_and_ending(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        for priority, run_id in enumerate("dcba"):
            verdict = await db.send(db.starting(run_id, thread="thread", priority=priority))
            assert verdict.woke == (run_id == "d")
        assert [(await db.get(run_id)).turn for run_id in "dcba"] == [1, 2, 3, 4]
        for run_id, to in zip("dcba", [END, FAIL, Transition(Status.CANCELLED), END], strict=True):
            assert await db.claimed() == [run_id]
            verdict = await db.send(db.fenced(await db.get(run_id), next=to))
            assert verdict.woke == (run_id != "a")

    async def test_the_next_run_is_admitted_by_the_commit_that_ends_the_last(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("first", thread="thread")
        second = await db.start("second", thread="thread", priority=1)
        assert (second.status, second.admitted, second.rank) == (Status.QUEUED, False, None)
        await db.write("first", next=END, at=NOW + 5)
        assert await db.get("second") == replace(second, admitted=True, rank=NOW + 5 - SECONDS_PER_PRIORITY)

    async def test_an_unfinished_run_holds_its_thread(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("first", thread="thread")
        second = await db.start("second", thread="thread")
        for to in (PARK, Transition(Status.BLOCKED), REQUEUE):
            await db.write("first", next=to)
            assert await db.get("second") == second
        assert await db.claimed() == ["first"]

    async def test_a_run_that_ends_in_the_queue_is_skipped(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.apply(*(db.starting(run_id, thread="thread") for run_id in "abc"))
        await db.write("b", next=Transition(Status.CANCELLED))
        assert await db.claimed() == ["a"]
        await db.write("a", next=END)
        assert await db.claimed() == ["c"]

    async def test_a_run_that_ends_in_the_queue_leaves_the_threads_holder_alone(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        holder = await db.running("holder", thread="thread")
        behind = await db.start("behind", thread="thread")
        assert not (await db.send(db.fenced(behind, next=Transition(Status.CANCELLED)))).woke
        assert await db.get("holder") == holder

    async def test_a_run_that_must_be_alone_needs_an_idle_thread(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("first", thread="thread", alone=True)
        await db.write("first", next=PARK)
        second = db.starting("second", thread="thread", alone=True)
        await db.assert_unchanged_by(second, Outcome.THREAD_BUSY)
        await db.start("other agent", thread="thread", agent="other", alone=True)
        await db.write("first", next=END)
        await db.apply(second)
        assert await db.claimed() == ["second"]

    async def test_runs_started_by_one_commit_queue_in_its_order(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("parent")
        await db.write("parent", start=tuple(new_run("parent", id, thread="thread") for id in "ba"))
        assert [(await db.get(run_id)).turn for run_id in "ba"] == [1, 2]
        assert await db.claimed() == ["b"]

    async def test_a_run_can_end_and_start_its_successor(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("first", thread="thread")
        await db.write("first", start=(new_run("second", thread="thread"),), next=END)
        assert await db.claimed() == ["second"]

    async def test_an_ended_run_goes_on_if_it_is_its_threads_last(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        failed = await db.write("run", next=FAIL)
        assert (await db.send(db.fenced(failed, events=entries(2, 2), next=REQUEUE))).woke
        await db.start("later", thread="run")
        [lease] = await db.claim()
        assert (lease.run.id, lease.run.turn, lease.run.reason) == ("run", 1, "")

    async def test_an_ended_run_cannot_go_on_past_a_later_one(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        resume = db.fenced(await db.write("run", next=FAIL), events=entries(2, 2), next=REQUEUE)
        await db.start("later", thread="run")
        await db.assert_unchanged_by(resume, Outcome.THREAD_BUSY)
        await db.write("later", next=END)
        await db.assert_unchanged_by(resume, Outcome.THREAD_BUSY)

    async def test_a_delayed_run_has_no_turn_and_does_not_hold_its_thread(self, backend: Backend) -> None:
        db = Driver(backend)
        assert not (await db.send(db.starting("delayed", thread="thread", not_before=NOW + 10))).woke
        run = await db.get("delayed")
        assert (run.status, run.wake_at) == (Status.QUEUED, NOW + 10)
        assert (run.turn, run.admitted, run.rank) == (0, False, None)
        assert (await db.start("prompt", thread="thread", alone=True)).turn == 1
        assert await db.claimed(now=NOW + 9) == ["prompt"]

    async def test_due_runs_join_the_queue_in_the_order_of_their_times(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("later", thread="thread", not_before=NOW + 10)
        await db.start("sooner", thread="thread", not_before=NOW + 5)
        await db.running("prompt", thread="thread")
        assert await db.claimed(now=NOW + 10) == []
        runs = [await db.get("sooner"), await db.get("later")]
        assert [(run.turn, run.admitted, run.wake_at) for run in runs] == [(2, False, None), (3, False, None)]
        await db.write("prompt", next=END)
        assert await db.claimed() == ["sooner"]

    async def test_a_due_run_is_admitted_at_once_to_an_idle_thread(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("delayed", not_before=NOW)
        [lease] = await db.claim()
        assert (lease.run.turn, lease.run.admitted) == (1, True)

    async def test_a_message_wakes_a_delayed_run_which_can_go_back_to_its_delay(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        await db.start("delayed", not_before=NOW + 10)
        assert (await db.send(db.delivering("m", "delayed"))).woke
        assert await db.claimed() == ["delayed"]
        run = await db.write("delayed", next=Transition(Status.QUEUED, wakeup=Wakeup(NOW + 10)))
        assert (run.turn, run.rank) == (0, None)
        assert await db.claimed(now=NOW + 9) == []
        assert await db.claimed(now=NOW + 10) == ["delayed"]
