"""Closing what is open, so that however a run ends, its thread stays valid."""

from typing import Any

from perdure.fabric import asking
from perdure.fabric.ledger import Trail
from perdure.fabric.mailbox import CANCEL, FORCE
from perdure.fabric.runlog import Changes, Draft, RunLog
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.commit import Settlement, Transition, Wakeup
from perdure.kernel.runtime.records import Status
from perdure.kernel.tools.tool import Effect

_STATUS = {
    Kind.RUN_COMPLETED: Status.COMPLETED,
    Kind.RUN_FAILED: Status.FAILED,
    Kind.RUN_CANCELLED: Status.CANCELLED,
}

MAX_REASON = 2000


def transition(status: Status, reason: str, **wakeup: Any) -> Transition:
    """With the reason as text that any database's column can hold."""
    text = reason[:MAX_REASON].replace("\0", "\\0").encode("utf-8", "backslashreplace").decode()
    return Transition(status, text, Wakeup(**wakeup))


def close_trail(log: RunLog, trail: Trail) -> None:
    """Record that the body no longer waits for this effect, and which is true of it."""
    if trail.closed:
        return
    asking.withdraw(log, trail)
    if trail.tool:
        _close_call(log, trail)
    elif trail.key.startswith("timer:"):
        log.record(Kind.TIMER_CANCELLED, key=trail.key, closed=True)
    elif trail.key.startswith("model:"):
        log.record(Kind.MODEL_INTERRUPTED, key=trail.key, text="", closed=True)


def _close_call(log: RunLog, trail: Trail) -> None:
    if trail.running == Effect.ONCE and not trail.request:
        asking.open_doubt(log, trail, "The run was ended during the call")
        if late := log.mailbox.peek(doubt := asking.doubt_id(log, trail)):
            log.pending.close.append(Settlement(doubt, log.store.codec.encode(late.data)))
    if trail.request:
        error, message = "OutcomeUnknown", "The call was interrupted, and may or may not have happened."
    elif trail.running == Effect.IDEMPOTENT:
        error, message = "Interrupted", "The call was stopped part-way, and may have taken effect."
    elif trail.running:
        error, message = "Interrupted", "The call was stopped before it finished."
    else:
        error, message = "NotExecuted", "The call was stopped before it could run."
    spoken = {"call_id": trail.call_id} if trail.call_id else {}
    log.record(
        Kind.TOOL_FAILED, key=trail.key, tool=trail.tool, type=error, message=message, closed=True, **spoken
    )


def cancelled(log: RunLog) -> Draft | None:
    """The last event of a run that has been told to stop."""
    mail = log.mailbox.peek(FORCE) or log.mailbox.peek(CANCEL)
    cancel = mail.data if mail else log.ledger.cancel
    return None if cancel is None else log.draft(Kind.RUN_CANCELLED, {"reason": cancel["reason"]})


async def end(log: RunLog, last: Draft) -> Status | None:
    """End the run with this event, and give its status. None means that there is unseen mail."""
    for trail in list(log.ledger.trails.values()):
        close_trail(log, trail)
    data = last.fact.data
    cancels = [mail.id for subject in (CANCEL, FORCE) if (mail := log.mailbox.peek(subject))]
    ending = transition(_STATUS[Kind(last.fact.kind)], data.get("message") or data.get("reason", ""))
    verdict = await log.commit(Changes(events=[last], consume=cancels), ending)
    return ending.status if verdict.ok else None
