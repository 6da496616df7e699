"""`Backend.commit`: the commits of one batch are judged in order, each on its own."""

from dataclasses import replace

from perdure.kernel.core.usage import Usage
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Outcome, Settlement, Verdict
from perdure.kernel.runtime.records import Spend
from perdure.testing.conformance.driver import END, PARK, Driver, entries, ids, message, request


class BatchChecks:
    async def test_an_empty_batch_has_no_verdicts(self, backend: Backend) -> None:
        db = Driver(backend)
        assert await db.outcomes() == []

    async def test_each_commit_of_a_batch_has_its_own_verdict(self, backend: Backend) -> None:
        db = Driver(backend)
        a, b, c = [await db.running(run_id) for run_id in "abc"]
        assert await db.outcomes(
            db.fenced(c, events=entries(2, 2)),
            db.fenced(replace(b, epoch=0), events=entries(2, 2)),
            db.commit("unknown"),
            Driver(backend, "other").starting("a"),
            db.starting("a"),
            db.fenced(a, events=entries(2, 3)),
        ) == [
            Outcome.APPLIED,
            Outcome.STALE,
            Outcome.NO_RUN,
            Outcome.APPLIED,
            Outcome.ID_USED,
            Outcome.APPLIED,
        ]
        assert [len(await db.log(run_id)) for run_id in "abc"] == [3, 1, 2]

    async def test_commits_on_one_run_see_the_earlier_ones_of_their_batch(self, backend: Backend) -> None:
        db = Driver(backend)
        run = await db.running("run")
        first = db.fenced(run, events=entries(2, 2))
        rival = db.fenced(run, events=entries(2, 5))
        second = db.fenced(replace(run, seq=2), events=entries(3, 3), next=END)
        late = db.delivering("m", "run", unfinished=True)
        assert await db.outcomes(first, first, rival, second, late) == [
            Outcome.APPLIED,
            Outcome.REPEATED,
            Outcome.STALE,
            Outcome.APPLIED,
            Outcome.ENDED,
        ]
        assert await db.log("run", after=1) == entries(2, 3)

    async def test_a_run_exists_from_its_start_onwards_in_a_batch(self, backend: Backend) -> None:
        db = Driver(backend)
        mail = db.delivering("m", "run")
        start = db.starting("run")
        assert await db.outcomes(mail, start, start, mail, mail) == [
            Outcome.NO_RUN,
            Outcome.APPLIED,
            Outcome.ID_USED,
            Outcome.APPLIED,
            Outcome.REPEATED,
        ]
        assert (await db.get("run")).mail == 1

    async def test_mail_refuses_a_later_park_and_wakes_an_earlier_one_in_a_batch(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        a = await db.running("a")
        b = await db.running("b")
        parks = [db.fenced(run, mail=0, next=PARK) for run in (a, b)]
        assert list(await backend.commit([db.delivering("m", "a"), *parks, db.delivering("m", "b")])) == [
            Verdict(Outcome.APPLIED, 1),
            Verdict(Outcome.MAIL, 1),
            Verdict(Outcome.APPLIED, 0),
            Verdict(Outcome.APPLIED, 1, woke=True),
        ]
        assert await db.claimed() == ["b"]

    async def test_commits_on_one_thread_see_the_earlier_ones_of_their_batch(self, backend: Backend) -> None:
        db = Driver(backend)
        run = await db.running("thread")
        a, b, c = (db.starting(run_id, thread="thread", alone=True) for run_id in "abc")
        assert await db.outcomes(a, db.fenced(run, next=END), b, c, db.starting("d", thread="thread")) == [
            Outcome.THREAD_BUSY,
            Outcome.APPLIED,
            Outcome.APPLIED,
            Outcome.THREAD_BUSY,
            Outcome.APPLIED,
        ]
        assert [(await db.get(run_id)).turn for run_id in "bd"] == [2, 3]
        assert await db.claimed() == ["b"]

    async def test_a_request_is_opened_and_settled_once_in_a_batch(self, backend: Backend) -> None:
        db = Driver(backend)
        run = await db.running("run")
        a, b, c = (db.commit("run", close=(Settlement("q", data, True),)) for data in (b"a", b"b", b"c"))
        assert await db.outcomes(a, db.fenced(run, open=(request("q", "run"),)), b, c) == [
            Outcome.SETTLED,
            Outcome.APPLIED,
            Outcome.APPLIED,
            Outcome.SETTLED,
        ]
        assert await db.settled_as("q") == b"b"

    async def test_a_large_batch_loses_no_charge_or_message_to_one_run(self, backend: Backend) -> None:
        db = Driver(backend)
        parent = await db.running("parent")
        names = [f"child {n:03}" for n in range(200)]
        await db.apply(*(db.starting("parent", name) for name in names))
        spend = Spend(Usage(1))
        endings = [
            db.fenced(each.run, spend=spend, charge=("parent",), deliver=(message(each.run.id, "parent"),))
            for each in await db.claim(len(names))
        ]
        await db.apply(*endings, db.fenced(parent, spend=spend))
        assert (await db.get("parent")).spend == Spend(Usage(201))
        assert ids(await db.unread("parent")) == names

    async def test_appends_to_several_runs_each_keep_their_own_fence_and_counter(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        runs = [await db.running(run_id) for run_id in "abcde"]
        await db.apply(db.delivering("m", "b"))
        spend = Spend(Usage(1, 2, 3, 4, 0.5), 1.5, 1)
        a, b, c, d, e = runs
        resent = db.fenced(e, events=entries(2, 2), spend=spend)
        await db.apply(resent)
        batch = [
            db.fenced(replace(c, epoch=0), events=entries(2, 2), spend=spend),
            db.fenced(b, events=entries(2, 4), spend=spend, at=b.updated_at + 5),
            db.fenced(replace(d, seq=2), events=entries(3, 3)),
            db.fenced(a, events=entries(2, 2)),
            resent,
            Driver(backend, "stranger").fenced(a, events=entries(2, 2)),
        ]
        assert list(await backend.commit(batch)) == [
            Verdict(Outcome.STALE),
            Verdict(Outcome.APPLIED, 1),
            Verdict(Outcome.STALE),
            Verdict(Outcome.APPLIED),
            Verdict(Outcome.REPEATED),
            Verdict(Outcome.NO_RUN),
        ]
        assert [await db.log(run.id, after=1) for run in runs] == [
            entries(2, last) for last in (2, 4, 1, 1, 2)
        ]
        assert await db.get("b") == replace(
            b, seq=4, mail=1, spend=spend, last_commit=batch[1].id, updated_at=b.updated_at + 5
        )
        assert [(await db.get(run_id)).spend for run_id in "acde"] == [a.spend, c.spend, d.spend, spend]

    async def test_an_append_keeps_an_unknown_cost_unknown(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        for seq, cost in enumerate((0.5, None, 0.5), 2):
            run = await db.write("run", events=entries(seq, seq), spend=Spend(Usage(1, 0, 0, 0, cost)))
        assert run.spend == Spend(Usage(3, 0, 0, 0, None))

    async def test_an_append_keeps_its_place_among_the_commits_that_touch_its_run(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        run = await db.running("run")
        await db.start("other")
        batch = [db.commit("other", deliver=(message("m", "run"),)), db.fenced(run, events=entries(2, 2))]
        assert list(await backend.commit(batch)) == [Verdict(Outcome.APPLIED), Verdict(Outcome.APPLIED, 1)]
