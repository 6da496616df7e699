"""Calls made at once. Whichever wins, the result is one that some order of them would give."""

import asyncio

from perdure.kernel.core.usage import Usage
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Commit, Outcome, Settlement
from perdure.kernel.runtime.records import Spend, Status
from perdure.testing.conformance.driver import (
    ALL,
    END,
    FAIL,
    NOW,
    PARK,
    REQUEUE,
    Driver,
    entries,
    ids,
    message,
    request,
)

ROUNDS = [f"round {n}" for n in range(20)]
"""Each race is repeated so that both orders are likely to occur, in well under a second."""


async def _race(db: Driver, round: str, *commits: Commit) -> list[Outcome]:
    """Each commit in its own transaction. Every other round, the last is sent first."""
    step = -1 if ROUNDS.index(round) % 2 else 1
    verdicts = await asyncio.gather(*map(db.send, commits[::step]))
    return [verdict.outcome for verdict in verdicts[::step]]


class RaceChecks:
    async def test_racing_claims_lease_each_run_once(self, backend: Backend) -> None:
        db = Driver(backend)
        names = [f"run {n:03}" for n in range(100)]
        await db.apply(*map(db.starting, names))

        async def drain(worker: str) -> list[str]:
            taken: list[str] = []
            while more := await db.claimed(3, worker=worker):
                taken += more
            assert sorted(ids(await backend.scheduler.held(worker))) == sorted(taken)
            return taken

        shares = await asyncio.gather(*(drain(f"worker {n}") for n in range(8)))
        assert sorted(run_id for share in shares for run_id in share) == names

    async def test_racing_claims_keep_to_a_cap(self, backend: Backend) -> None:
        db = Driver(backend)
        for agent in ROUNDS[:5]:
            await db.apply(*(db.starting(f"{agent}/{n}", agent=agent) for n in range(16)))
            claims = [db.claimed(2, worker=f"worker {n}", agents={agent: 3}) for n in range(8)]
            taken = sum(map(len, await asyncio.gather(*claims)))
            assert taken + len(await db.claimed(agents={agent: 3})) == 3

    async def test_racing_reapers_take_each_run_once(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.apply(*map(db.starting, ROUNDS))
        await db.claim()
        reaped = await asyncio.gather(*(backend.scheduler.reap(f"worker {n}", NOW) for n in range(4)))
        assert sum(reaped) == len(ROUNDS)
        assert {run.epoch for run in await backend.runs.find(db.tenant, limit=ALL)} == {2}

    async def test_a_commit_that_races_a_reap_lands_before_it_or_not_at_all(self, backend: Backend) -> None:
        db = Driver(backend)
        for round in ROUNDS:
            commit = db.fenced(await db.running(round, agent=round), events=entries(2, 2))
            _, verdict = await asyncio.gather(backend.scheduler.reap("other", NOW), db.send(commit))
            await backend.scheduler.reap("other", NOW)  # the first may have skipped a locked run
            run = await db.get(round)
            assert (verdict.outcome, run.seq) in [(Outcome.APPLIED, 2), (Outcome.STALE, 1)]
            assert (run.status, run.epoch, len(await db.log(round))) == (Status.QUEUED, 2, run.seq)

    async def test_a_message_that_races_a_park_is_never_slept_through(self, backend: Backend) -> None:
        db = Driver(backend)
        for round in ROUNDS:
            park = db.fenced(await db.running(round), mail=0, next=PARK)
            parked, delivered = await _race(db, round, park, db.delivering("m", round))
            assert delivered is Outcome.APPLIED
            assert (parked, await db.claimed()) in [(Outcome.MAIL, []), (Outcome.APPLIED, [round])]

    async def test_a_message_that_races_an_end_is_seen_or_refused(self, backend: Backend) -> None:
        db = Driver(backend)
        for round in ROUNDS:
            end = db.fenced(await db.running(round), mail=0, next=END)
            outcomes = await _race(db, round, end, db.delivering("m", round, unfinished=True))
            assert outcomes in ([Outcome.APPLIED, Outcome.ENDED], [Outcome.MAIL, Outcome.APPLIED])

    async def test_racing_messages_are_each_delivered_once_with_no_gap(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("run")
        outcomes = await _race(db, ROUNDS[0], *(db.delivering(id, "run") for id in sorted(ROUNDS * 2)))
        assert outcomes.count(Outcome.APPLIED) == outcomes.count(Outcome.REPEATED) == len(ROUNDS)
        assert [each.number for each in await db.unread("run")] == list(range(1, len(ROUNDS) + 1))

    async def test_one_of_two_writers_with_one_fence_wins(self, backend: Backend) -> None:
        db = Driver(backend)
        for round in ROUNDS:
            run = await db.running(round)
            outcomes = await _race(db, round, *(db.fenced(run, events=entries(2, last)) for last in (2, 3)))
            assert set(outcomes) == {Outcome.APPLIED, Outcome.STALE}
            assert await db.log(round, after=1) == entries(2, 2 + outcomes.index(Outcome.APPLIED))

    async def test_a_resend_that_races_its_original_applies_once(self, backend: Backend) -> None:
        db = Driver(backend)
        for round in ROUNDS:
            commit = db.fenced(await db.running(round), spend=Spend(Usage(1)))
            assert set(await _race(db, round, commit, commit)) == {Outcome.APPLIED, Outcome.REPEATED}
            assert (await db.get(round)).spend == commit.spend

    async def test_one_of_two_settlements_wins(self, backend: Backend) -> None:
        db = Driver(backend)
        for round in ROUNDS:
            await db.start(round)
            await db.write(round, open=(request(round, round),))
            rivals = [db.delivering(id, round, close=(Settlement(round, id.encode(), True),)) for id in "ab"]
            outcomes = await _race(db, round, *rivals)
            assert set(outcomes) == {Outcome.APPLIED, Outcome.SETTLED}
            winner = "ab"[outcomes.index(Outcome.APPLIED)]
            assert await db.settled_as(round) == winner.encode()
            assert ids(await db.unread(round)) == [winner]

    async def test_one_of_two_starts_with_one_id_wins(self, backend: Backend) -> None:
        db = Driver(backend)
        for round in ROUNDS:
            threads = [f"{round} a", f"{round} b"]
            outcomes = await _race(db, round, *(db.starting(round, thread=thread) for thread in threads))
            assert set(outcomes) == {Outcome.APPLIED, Outcome.ID_USED}
            assert (await db.get(round)).thread == threads[outcomes.index(Outcome.APPLIED)]
            assert len(await db.log(round)) == 1

    async def test_one_of_two_starts_that_must_be_alone_wins(self, backend: Backend) -> None:
        db = Driver(backend)
        for round in ROUNDS:
            starts = [db.starting(f"{round} {id}", thread=round, alone=True) for id in "ab"]
            assert set(await _race(db, round, *starts)) == {Outcome.APPLIED, Outcome.THREAD_BUSY}
            assert len(await db.find_runs(thread=round)) == 1

    async def test_racing_starts_on_an_idle_thread_get_a_turn_each(self, backend: Backend) -> None:
        db = Driver(backend)
        for round in ROUNDS:
            await _race(db, round, *(db.starting(f"{round} {id}", thread=round) for id in "abc"))
            runs = await backend.runs.find(db.tenant, thread=round, limit=ALL)
            assert sorted((run.turn, run.admitted) for run in runs) == [(1, True), (2, False), (3, False)]

    async def test_a_start_that_races_the_end_of_its_threads_run_is_admitted(self, backend: Backend) -> None:
        db = Driver(backend)
        for round in ROUNDS:
            end = db.fenced(await db.running(round), next=END)
            await _race(db, round, end, db.starting(f"{round} next", thread=round))
            assert await db.claimed() == [f"{round} next"]

    async def test_two_runs_that_end_at_once_leave_the_third_admitted(self, backend: Backend) -> None:
        db = Driver(backend)
        for round in ROUNDS:
            runs = [await db.start(f"{round} {id}", thread=round) for id in "abc"]
            await _race(db, round, *(db.fenced(run, next=END) for run in runs[:2]))
            assert await db.claimed() == [runs[2].id]

    async def test_a_resume_that_races_a_start_leaves_one_run_on_the_thread(self, backend: Backend) -> None:
        db = Driver(backend)
        for round in ROUNDS:
            await db.running(round)
            resume = db.fenced(await db.write(round, next=FAIL), next=REQUEUE)
            resumed, _ = await _race(db, round, resume, db.starting(f"{round} next", thread=round))
            expected = [(Outcome.APPLIED, [round]), (Outcome.THREAD_BUSY, [f"{round} next"])]
            assert (resumed, await db.claimed()) in expected

    async def test_runs_that_write_to_each_other_neither_deadlock_nor_lose_a_write(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        a = await db.running("a")
        b = await db.running("b")
        spend = Spend(Usage(1))
        for round in ROUNDS:
            crossing = [
                db.fenced(run, spend=spend, charge=(to.id,), deliver=(message(round, to.id),))
                for run, to in [(a, b), (b, a)]
            ]
            assert await _race(db, round, *crossing) == [Outcome.APPLIED] * 2
        for run in (await db.get("a"), await db.get("b")):
            assert (run.mail, run.spend) == (len(ROUNDS), Spend(Usage(2 * len(ROUNDS))))

    async def test_readers_see_only_whole_commits(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")

        async def write() -> None:
            for seq in range(2, 200, 10):
                await db.write("run", events=entries(seq, seq + 9))

        writing = asyncio.create_task(write())
        while not writing.done():
            run = await db.get("run")
            log = await db.log("run")
            assert run.seq <= len(log)
            assert run.seq % 10 == len(log) % 10 == 1
            await asyncio.sleep(0)
        await writing
