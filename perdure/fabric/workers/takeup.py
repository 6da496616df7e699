"""What a worker settles about a run that it has claimed, before any of the run's code is let run."""

from collections.abc import Callable

from perdure.fabric.dispatch import ending, missing_policies, required_policies
from perdure.fabric.dispatch.origin import renewed
from perdure.fabric.dispatch.services import Services
from perdure.fabric.engine import conclusion
from perdure.fabric.engine.failures import place
from perdure.fabric.log.runlog import RunLog
from perdure.fabric.log.store import logger
from perdure.fabric.log.subjects import CANCEL, FORCE
from perdure.kernel.core.commands import command
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.commit import Fence
from perdure.kernel.runtime.records import RunRecord, Status

MAX_CRASHES = 5
"""A run is blocked when this many workers in a row have died with it, and it has got no further."""

SUSPECT_AFTER = 2
"""From this many on, such runs go one at a time, so that the guilty one does not block its neighbours."""


async def dispose(
    services: Services, log: RunLog, *, divergence: str = "", crowded: Callable[[], bool] = bool
) -> bool:
    """End, block or requeue the run if it is not to run now. Gives whether that was done.

    `crowded` says whether this worker already has a suspect.
    """
    run = log.run
    while True:
        if log.mailbox.behind:
            await log.mailbox.read()
        cancel = log.mailbox.peek(CANCEL)
        if log.mailbox.peek(FORCE) or (cancel and (run.seq == 1 or not run.turn)):
            last = ending.cancelled(log)
            assert last is not None
            done = bool(await ending.end(services, log, last))
        elif not run.turn:  # a message woke it during its delay
            delayed = ending.transition(Status.QUEUED, "", at=log.ledger.start["not_before"])
            done = (await log.commit(next=delayed)).ok
        elif await _is_revoked(log):
            revoked = {"reason": "Its caller lost their access while it was delayed."}
            done = bool(await ending.end(services, log, log.draft(Kind.RUN_CANCELLED, revoked)))
        elif log.ledger.restart_at > log.store.clock.now() and not cancel:  # or during its pause
            done = (await log.commit(next=conclusion.pause(log.ledger.restart_at))).ok
        elif divergence:
            advice = (
                "It goes on by itself when a worker starts with code that matches: put the change behind "
                "ctx.patched(name), or undo it. ctx.step(key), used from the start, lets a call's arguments "
                f"change. Or end it with: {command('cancel', run.id, force=True, tenant=run.tenant)}"
            )
            done = await _block(log, "diverged", f"diverged: {divergence}. {advice}", on_start=True)
        elif log.ledger.crashes >= MAX_CRASHES + bool(cancel):
            reason = f"it crashed its worker {log.ledger.crashes} times in a row"
            done = await _block(log, "crashed", f"{reason}. {_how_to_resume(run)}")
        elif log.ledger.crashes >= SUSPECT_AFTER and not cancel and crowded():
            reason = "a timer: workers have died with it, so it waits to run apart from other such runs"
            later = ending.transition(Status.WAITING, reason, at=log.store.clock.now() + 0.5)
            done = (await log.commit(next=later)).ok
        else:
            return False
        if done:
            return True


async def _is_revoked(log: RunLog) -> bool:
    """Whether a delayed run is about to begin for a caller who could no longer start it."""
    if log.run.seq > 1 or "not_before" not in log.ledger.start:
        return False
    return await renewed(log.store, log.run.tenant, log.ledger.start) is None


async def pass_on(services: Services, log: RunLog, worker: str) -> None:
    """Give up a run for which this worker lacks a recorded policy.

    The run queues again. Only a child that no live worker may execute is blocked instead: a claim
    cannot see a run's ancestors, so it would be claimed for ever.
    """
    store, check = services.store, services.policy_check
    agent, start = log.run.agent, log.ledger.start
    above = missing_policies.ancestors(start)
    await check.report(worker)
    while not await dispose(services, log):
        is_served = await missing_policies.has_worker(store, agent, above)
        gaps = check.gaps(agent, start)
        if is_served or not gaps or check.missing.for_run(agent):
            if (await log.commit(next=ending.transition(Status.QUEUED, ""))).ok:
                return
        elif await _block(log, "policy", f"its worker {check.explain(gaps)}", on_start=True):
            # A worker's start or a retirement wakes it, but not one that came just before the commit.
            await store.ask(check.read)
            if not check.gaps(agent, start) or await missing_policies.has_worker(store, agent, above):
                await required_policies.wake_blocked(store, {agent})
            return


async def _block(log: RunLog, code: str, reason: str, on_start: bool = False) -> bool:
    if log.ledger.blocked != reason:
        log.record(Kind.RUN_BLOCKED, code=code, reason=reason)
        _warn(log.run, code)
    return (await log.commit(next=ending.transition(Status.BLOCKED, reason, on_start=on_start))).ok


async def block_broken(services: Services, leased: RunRecord, error: Exception) -> None:
    """Block a run that cannot be read or written, which would otherwise be claimed again for ever."""
    store = services.store
    run = await store.run(leased.tenant, leased.id)
    problem = f"{type(error).__name__} at {place(error)}: {services.error_text(error)}"
    reason = f"the worker failed on it with {problem}. {_how_to_resume(run)}"
    event = await store.next_entry(run, Kind.RUN_BLOCKED, {"code": "error", "reason": reason})
    blocked = ending.transition(Status.BLOCKED, reason, on_start=True)
    if (
        await store.send(
            run.tenant,
            run.id,
            run.lineage[0],
            fence=Fence(leased.epoch, run.seq),
            events=(event,),
            next=blocked,
        )
    ).ok:
        _warn(run, "error")


def _how_to_resume(run: RunRecord) -> str:
    return f"Mend the cause, then: {command('resume', run.id, tenant=run.tenant)}"


def _warn(run: RunRecord, code: str) -> None:
    # The reason can quote arguments, which stay out of the log.
    show = command("show", run.id, tenant=run.tenant)
    logger.warning("Run %s is blocked (%s). For the cause and the way out: %s", run.id, code, show)
