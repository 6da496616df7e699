"""What a worker settles about a run that it has claimed, before any of the run's code is let run."""

from perdure.fabric import ending
from perdure.fabric.mailbox import CANCEL, FORCE
from perdure.fabric.runlog import RunLog
from perdure.fabric.store import logger
from perdure.fabric.timer import moment
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import Status

MAX_CRASHES = 5
"""A run is blocked when this many workers in a row have died with it, and it has got no further."""

SUSPECT_AFTER = 2
"""From this many on, such runs go one at a time, so that the guilty one does not block its neighbours."""


async def dispose(log: RunLog, *, divergence: str = "") -> bool:
    """End, block or requeue the run if it is not to run now. Gives whether that was done."""
    run = log.run
    while True:
        if log.mailbox.behind:
            await log.mailbox.read()
        cancel = log.mailbox.peek(CANCEL)
        if log.mailbox.peek(FORCE) or (cancel and run.seq == 1):
            last = ending.cancelled(log)
            assert last is not None
            done = bool(await ending.end(log, last))
        elif not run.turn:
            done = await _join_when_due(log)
        elif divergence:
            advice = f"Deploy code that matches, or end it with: perdure cancel {run.id} --force"
            done = await _block(log, "diverged", f"diverged: {divergence}. {advice}", on_start=True)
        elif log.ledger.crashes >= MAX_CRASHES + bool(cancel):
            reason = f"it crashed its worker {log.ledger.crashes} times in a row"
            done = await _block(log, "crashed", f"{reason}. Mend the cause, then: perdure resume {run.id}")
        else:
            return False
        if done:
            return True


async def _join_when_due(log: RunLog) -> bool:
    due = log.ledger.start["not_before"]
    if due > log.store.clock.now():
        to = ending.transition(Status.QUEUED, f"delayed until {moment(due)}", at=due)
    else:
        to = ending.transition(Status.QUEUED, "")
    return (await log.commit(next=to)).ok


async def _block(log: RunLog, code: str, reason: str, on_start: bool = False) -> bool:
    if log.ledger.blocked != reason:
        log.record(Kind.RUN_BLOCKED, code=code, reason=reason)
        # The reason can quote arguments, which stay out of the log.
        run_id = log.run.id
        logger.warning(
            "Run %s is blocked (%s). See: perdure show %s. Then: perdure resume %s",
            run_id,
            code,
            run_id,
            run_id,
        )
    return (await log.commit(next=ending.transition(Status.BLOCKED, reason, on_start=on_start))).ok
