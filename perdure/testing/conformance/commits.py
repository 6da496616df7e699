"""`Backend.commit`: its preconditions, resends and spend."""

from dataclasses import replace

from perdure.kernel.core.usage import Usage
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Commit, Fence, Outcome, Overlooked, Settlement, Transition, Verdict
from perdure.kernel.runtime.records import Spend, Status
from perdure.testing.conformance.driver import (
    END,
    NOW,
    PARK,
    REQUEUE,
    Driver,
    entries,
    ids,
    message,
    new_run,
    request,
)

SPEND = Spend(Usage(2**33, 20, 3, 4, 0.5), seconds=1.5, children=1)


async def _doing_everything(db: Driver) -> Commit:
    """Set up the run "run", and give a commit that would make every kind of change."""
    await db.running("ended")
    await db.write("ended", next=END)
    await db.running("parent")
    await db.write("parent", next=PARK)
    await db.running("parent", "run")
    await db.start("behind", thread="run")
    await db.apply(db.delivering("unread", "run"))
    asked = request("open", "parent", "run"), request("closed", "parent", "run")
    return db.fenced(
        await db.write("run", open=asked, close=(Settlement("closed", b"before"),)),
        at=NOW + 5,
        mail=1,
        unfinished=True,
        start=(new_run("parent", "run", "child"),),
        events=entries(2, 3),
        base=2,
        spend=SPEND,
        charge=("parent",),
        consume=("unread",),
        open=(request("new", "parent", "run"),),
        close=(Settlement("open", b"now", required=True),),
        next=END,
        deliver=(message("outcome", "parent"),),
    )


class CommitChecks:
    async def test_one_commit_makes_every_kind_of_change(self, backend: Backend) -> None:
        db = Driver(backend)
        commit = await _doing_everything(db)
        before = await db.get("run")
        assert await db.send(commit) == Verdict(Outcome.APPLIED, mail=1, woke=True)
        assert await db.get("run") == replace(
            before,
            status=Status.COMPLETED,
            seq=3,
            base=2,
            epoch=before.epoch + 1,
            worker=None,
            spend=SPEND,
            updated_at=NOW + 5,
            last_commit=commit.id,
        )
        assert await db.log("run", after=1) == entries(2, 3)
        assert await db.unread("run") == []
        assert await db.find_requests() == ["new"]
        assert (await db.get("parent")).spend == SPEND
        assert await db.claimed(now=NOW + 5) == ["behind", "child", "parent"]

    async def test_a_commit_that_fails_any_precondition_changes_nothing(self, backend: Backend) -> None:
        db = Driver(backend)
        commit = await _doing_everything(db)
        run = await db.get("run")
        alone = new_run("alone", thread="parent", alone=True)
        for outcome, refused in [
            (Outcome.NO_RUN, replace(commit, run_id="unknown")),
            (Outcome.NO_RUN, replace(commit, run_id="unknown", fence=None)),
            (Outcome.NO_RUN, replace(commit, run_id="child")),
            (Outcome.STALE, replace(commit, fence=Fence(run.epoch - 1, run.seq))),
            (Outcome.STALE, replace(commit, fence=Fence(run.epoch + 1, run.seq))),
            (Outcome.STALE, replace(commit, fence=Fence(run.epoch, run.seq - 1))),
            (Outcome.STALE, replace(commit, fence=Fence(run.epoch, run.seq + 1))),
            (Outcome.ENDED, replace(commit, run_id="ended", fence=None, mail=None)),
            (Outcome.MAIL, replace(commit, mail=0)),
            (Outcome.MAIL, replace(commit, mail=2)),
            (Outcome.ID_USED, replace(commit, start=(*commit.start, new_run("ended")))),
            (Outcome.ID_USED, replace(commit, start=commit.start * 2)),
            (Outcome.THREAD_BUSY, replace(commit, start=(*commit.start, alone))),
            (Outcome.SETTLED, replace(commit, close=(*commit.close, Settlement("closed", b"", True)))),
            (Outcome.SETTLED, replace(commit, close=(*commit.close, Settlement("unknown", b"", True)))),
        ]:
            await db.assert_unchanged_by(refused, outcome)
        await db.apply(commit)
        assert ids(await db.unread("parent")) == ["outcome"]

    async def test_the_first_precondition_to_fail_gives_the_outcome(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("busy")
        await db.running("run")
        run = await db.write("run", next=END)
        alone = new_run("alone", thread="busy", alone=True)
        settled = db.fenced(run, close=(Settlement("unknown", b"", required=True),))
        busy = replace(settled, start=(alone,))
        used = replace(busy, start=(alone, new_run("busy")))
        mail = replace(used, mail=1)
        ended = replace(mail, unfinished=True)
        stale = replace(ended, fence=Fence(0, 0))
        assert await db.outcomes(stale, ended, mail, used, busy, settled) == [
            Outcome.STALE,
            Outcome.ENDED,
            Outcome.MAIL,
            Outcome.ID_USED,
            Outcome.THREAD_BUSY,
            Outcome.SETTLED,
        ]

    async def test_every_verdict_tells_the_runs_mail_counter(self, backend: Backend) -> None:
        db = Driver(backend)
        run = await db.running("run")
        await db.apply(db.delivering("a", "run"), db.delivering("b", "run"))
        assert await db.send(db.fenced(run, mail=1, next=PARK)) == Verdict(Outcome.MAIL, 2)
        assert await db.send(db.delivering("a", "run")) == Verdict(Outcome.REPEATED, 2)
        assert await db.send(db.fenced(run, events=entries(2, 2))) == Verdict(Outcome.APPLIED, 2)
        assert await db.send(db.fenced(run)) == Verdict(Outcome.STALE, 2)
        assert await db.send(db.commit("unknown")) == Verdict(Outcome.NO_RUN, 0)

    async def test_mail_that_is_not_overlooked_refuses_a_commit(self, backend: Backend) -> None:
        db = Driver(backend)
        run = await db.running("run")
        mail = [replace(message(name, "run"), subject=name) for name in ("other", "signal:a", "signal:b")]
        await db.send(db.commit("run", deliver=tuple(mail)))
        for seen, overlooked in [
            (0, Overlooked("signal:")),
            (1, Overlooked("signal:", ("signal:b",))),
            (4, Overlooked("")),
        ]:
            commit = db.fenced(run, mail=seen, overlooked=overlooked, next=PARK)
            assert await db.send(commit) == Verdict(Outcome.MAIL, 3)

    async def test_a_run_parks_over_unread_mail_that_it_has_seen(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        await db.apply(db.delivering("for later", "run"))
        assert (await db.write("run", mail=1, next=PARK)).status is Status.WAITING
        assert await db.claimed() == []

    async def test_a_transition_takes_the_run_from_its_worker(self, backend: Backend) -> None:
        db = Driver(backend)
        for status in (Status.WAITING, Status.BLOCKED, Status.COMPLETED, Status.FAILED, Status.CANCELLED):
            run = await db.running(status.value)
            commit = db.fenced(run, next=Transition(status, "why"))
            assert await db.send(commit) == Verdict(Outcome.APPLIED)
            assert await db.get(run.id) == replace(
                run, status=status, reason="why", epoch=run.epoch + 1, worker=None, last_commit=commit.id
            )
            await db.assert_unchanged_by(db.fenced(run, events=entries(2, 2)), Outcome.STALE)
            if status.ended:
                await db.assert_unchanged_by(db.delivering("m", run.id, unfinished=True), Outcome.ENDED)

    async def test_a_client_can_take_a_run_from_its_worker(self, backend: Backend) -> None:
        db = Driver(backend)
        run = await db.running("run")
        verdict = await db.send(db.delivering("force", "run", at=NOW + 5, unfinished=True, next=REQUEUE))
        assert verdict == Verdict(Outcome.APPLIED, 1, woke=True)
        assert (await db.get("run")).rank == NOW + 5
        await db.assert_unchanged_by(db.fenced(run), Outcome.STALE)
        assert await db.claimed(now=NOW + 5) == ["run"]

    async def test_a_resent_commit_is_not_applied_again(self, backend: Backend) -> None:
        db = Driver(backend)
        commit = await _doing_everything(db)
        await db.apply(commit)
        await db.assert_unchanged_by(commit, Outcome.REPEATED)

    async def test_a_resend_is_known_after_mail_a_reap_and_a_new_claim(self, backend: Backend) -> None:
        db = Driver(backend)
        commit = db.fenced(await db.running("run"), spend=SPEND)
        await db.apply(commit, db.delivering("m", "run"))
        await db.assert_unchanged_by(commit, Outcome.REPEATED)
        await backend.scheduler.reap("other", NOW)
        assert await db.claimed(worker="other") == ["run"]
        await db.assert_unchanged_by(commit, Outcome.REPEATED)

    async def test_only_the_last_fenced_commit_counts_as_a_resend(self, backend: Backend) -> None:
        db = Driver(backend)
        commit = db.fenced(await db.running("run"), events=entries(2, 2))
        await db.apply(commit)
        await db.write("run", events=entries(3, 3))
        await db.assert_unchanged_by(commit, Outcome.STALE)

    async def test_a_resent_message_is_repeated_though_the_run_has_ended(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        commit = db.delivering("m", "run", unfinished=True)
        await db.apply(commit)
        await db.write("run", next=END)
        await db.assert_unchanged_by(commit, Outcome.REPEATED)

    async def test_a_known_message_does_not_make_a_fenced_commit_a_resend(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        await db.apply(db.delivering("m", "run"))
        run = await db.write("run", events=entries(2, 2), deliver=(message("m", "run"),))
        assert (run.seq, run.mail) == (2, 1)

    async def test_an_id_starts_one_run_ever(self, backend: Backend) -> None:
        db = Driver(backend)
        commit = db.starting("run", alone=True)
        await db.apply(commit)
        await db.assert_unchanged_by(commit, Outcome.ID_USED)
        await db.write("run", next=END)
        await db.assert_unchanged_by(db.starting("run", agent="other", thread="other"), Outcome.ID_USED)

    async def test_spend_adds_up_on_the_run_and_on_those_charged(self, backend: Backend) -> None:
        db = Driver(backend)
        root = await db.running("root")
        parent = await db.running("root", "parent")
        await db.running("root", "parent", "run")
        await db.write("run", spend=SPEND, charge=("root", "unknown"), at=NOW + 5)
        assert (await db.write("run", spend=SPEND, charge=("root", "parent"))).spend == SPEND + SPEND
        assert await db.get("root") == replace(root, spend=SPEND + SPEND)
        assert await db.get("parent") == replace(parent, spend=SPEND)

    async def test_one_unknown_cost_leaves_the_sum_unknown(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("root")
        await db.running("root", "run")
        for cost in (0.5, None, 0.5):
            await db.write("run", spend=Spend(Usage(1, cost=cost)), charge=("root",))
        assert (await db.get("run")).spend == (await db.get("root")).spend == Spend(Usage(3, cost=None))
