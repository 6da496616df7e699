"""What a worker settles about a run that it has claimed, before any of the run's code is let run.

Each of these gives the run up with a commit, which is refused if mail has come that has not been fetched.
That mail may be a cancel, so they all look again and decide afresh.
"""

from collections.abc import Collection

from perdure.fabric.commands.control import ALL
from perdure.fabric.commands.ending import end_run
from perdure.fabric.commands.origin import renewed
from perdure.fabric.commands.steering import heard_by
from perdure.fabric.engine.errors import place
from perdure.fabric.engine.finish import pause_before_restart
from perdure.fabric.engine.run_pause import RunPause
from perdure.fabric.log import closing
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.events import RUN_BLOCKED, RUN_CANCELLED
from perdure.fabric.log.notices import notices_for
from perdure.fabric.log.writer import RunLog
from perdure.fabric.policy_record import missing_policies, required_policies
from perdure.fabric.services import Services
from perdure.fabric.states import Move, transition
from perdure.fabric.storage.store import logger
from perdure.fabric.storage.subjects import CANCEL, FORCE
from perdure.kernel.core.commands import command, in_tenant
from perdure.kernel.runtime.commit import Fence, Transition
from perdure.kernel.runtime.records import RunRecord

MAX_CRASHES = 5
"""A run is blocked when this many workers in a row have died with it, and it has got no further."""

SUSPECT_PAUSE = 0.5
"""The seconds after which a suspect tries again to run apart. The one before it needs only one effect."""


async def check_before_running(services: Services, log: RunLog, suspects: Collection[object] = ()) -> bool:
    """Gives whether the run is to run now. If not, it has been ended, blocked or put off."""
    if log.progress.just_resumed and len(log.run.lineage) > 1:
        await _share_parents_cancel(log)
    pause = RunPause(services.pauses, log, lambda: log.progress.speaker)
    while True:
        if log.mailbox.stale:
            await log.mailbox.sync()
        if last := await _ending_without_code(log):
            if await end_run(services, log, last):
                return False
        elif to := _putting_off(log, bool(suspects)):
            if (await log.commit_unless_mail(next=to)).ok:
                return False
        elif pause.is_ruled_out or _is_ending(log):
            return True
        else:
            seen = log.mailbox.seen
            await pause.find_out()
            to = await pause.parking() if pause.target else None
            if log.mailbox.seen != seen:
                continue
            if to is None:
                return True
            if (await log.commit_unless_mail(next=to)).ok:
                return False


def _is_ending(log: RunLog) -> bool:
    """Such a run is let go on under a pause, as far as it gets without an effect."""
    return bool(log.mailbox.has_cancel or log.progress.cancel or log.progress.ending)


async def _share_parents_cancel(log: RunLog) -> None:
    """A cancel goes to the unfinished runs of a tree, and so misses a failed child that is being resumed."""
    run = log.run
    for message in await log.store.inbox.unread(run.tenant, run.lineage[-2], 0, ALL):
        cancel = log.store.codec.decode(message.data) if message.subject in (CANCEL, FORCE) else None
        if cancel and "given_up_at" not in cancel:  # the other kind is passed on by each parent in turn
            log.send(run.id, message.subject, cancel, message.subject)
            await log.commit()


async def _ending_without_code(log: RunLog) -> PendingEvent | None:
    run = log.run
    never_began = run.seq == 1 or not run.turn
    if log.mailbox.peek(FORCE) or (never_began and log.mailbox.peek(CANCEL)):
        return closing.cancelled(log, retry=[])
    if run.seq == 1 and "would_steer" in log.progress.start and (other := await heard_by(log.store, run)):
        return log.encode(RUN_CANCELLED({"reason": f"Its input has steered run {other} instead."}))
    is_due_after_delay = run.seq == 1 and run.turn and "not_before" in log.progress.start
    if is_due_after_delay and await renewed(log.store, run.tenant, log.progress.start) is None:
        return log.encode(RUN_CANCELLED({"reason": "Its caller lost their access while it was delayed."}))
    return None


def _putting_off(log: RunLog, has_other_suspect: bool) -> Transition | None:
    run = log.run
    progress = log.progress
    now = log.store.clock.now()
    is_cancelled = log.mailbox.has_cancel
    if not run.turn:  # a message woke it during its delay
        return transition(Move.REQUEUE, run.status, at=progress.start["not_before"])
    if progress.restart_at > now and not is_cancelled:  # or during its pause
        return pause_before_restart(run.status, progress.restart_at)
    if progress.crashes >= MAX_CRASHES + is_cancelled:  # a cancel gets one more try, for the clean-up
        reason = f"it crashed its worker {progress.crashes} times in a row. {_how_to_resume(run)}"
        return blocking(log, "crashed", reason, on_start=False)
    if progress.is_suspect and has_other_suspect and not is_cancelled:
        reason = "a timer: workers have died with it, so it waits to run apart from other such runs"
        return transition(Move.WAIT, run.status, reason, at=now + SUSPECT_PAUSE)
    return None


async def pass_on(services: Services, log: RunLog, worker: str) -> None:
    """Give up a run for which this worker lacks a recorded policy.

    The run queues again. Only a child that no live worker may execute is blocked instead: a claim
    cannot see a run's ancestors, so it would be claimed for ever.
    """
    store = services.store
    check = services.policy_check
    agent = log.run.agent
    start = log.progress.start
    above = missing_policies.ancestors(start)
    await check.report(worker)
    while await check_before_running(services, log):
        is_served = await missing_policies.has_worker(store, agent, above)
        gaps = check.gaps(agent, start)
        if is_served or not gaps or check.missing.for_run(agent):
            if (await log.commit_unless_mail(next=transition(Move.REQUEUE, log.run.status))).ok:
                return
        elif (
            await log.commit_unless_mail(next=blocking(log, "policy", f"its worker {check.explain(gaps)}"))
        ).ok:
            # A worker's start or a retirement wakes it, but not one that came just before the commit.
            await store.retrying(check.read)
            if not check.gaps(agent, start) or await missing_policies.has_worker(store, agent, above):
                await required_policies.wake_blocked(store, {agent})
            return


def blocking(
    log: RunLog, code: str, reason: str, on_start: bool = True, passed_by: Collection[str] = ()
) -> Transition:
    """Record that the run is blocked, unless the log says so already, and give the transition."""
    if log.progress.blocked != reason:
        log.record(RUN_BLOCKED({"code": code, "reason": reason}))
        _warn(log.run, code)
    return transition(Move.BLOCK, log.run.status, reason, on_start=on_start, passed_by=passed_by, code=code)


async def block_broken(services: Services, leased: RunRecord, error: Exception) -> None:
    """Block a run that cannot be read or written, which would otherwise be claimed again for ever."""
    store = services.store
    run = await store.run(leased.tenant, leased.id)
    problem = f"{type(error).__name__} at {place(error)}: {services.error_text(error)}"
    reason = f"the worker failed on it with {problem}. {_how_to_resume(run)}"
    to = transition(Move.BLOCK, leased.status, reason, on_start=True, code="error")
    verdict = await store.send(
        run.tenant,
        run.id,
        run.lineage[0],
        fence=Fence(leased.epoch, run.seq),
        events=(await store.next_entry(run, *RUN_BLOCKED({"code": "error", "reason": reason})),),
        next=to,
        notices=notices_for(run, run.seq + 1, store.clock.now(), to),
    )
    if verdict.ok:
        _warn(run, "error")


def _how_to_resume(run: RunRecord) -> str:
    return f"Mend the cause, then: {command('resume', run.id, tenant=run.tenant)}"


def _warn(run: RunRecord, code: str) -> None:
    # The reason can quote arguments, which stay out of the process's log.
    show = command("show", run.id, tenant=run.tenant)
    named = in_tenant(run.id, run.tenant)
    logger.warning("Run %s is blocked (%s). For the cause and the way out: %s", named, code, show)
