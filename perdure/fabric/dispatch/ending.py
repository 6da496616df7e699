"""Closing what is open, so that however a run ends, its thread stays valid."""

from typing import Any

from perdure.fabric.dispatch import asking
from perdure.fabric.dispatch.outcomes import for_parent, result_event, stopped_child, unconfirmed
from perdure.fabric.dispatch.services import Services
from perdure.fabric.log.changes import Changes, Draft
from perdure.fabric.log.ledger import Trail
from perdure.fabric.log.runlog import RunLog
from perdure.fabric.log.store import INLINE_BYTES
from perdure.fabric.log.subjects import CANCEL, CHILD, FORCE
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.commit import Transition, Wakeup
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
    if child := trail.child or trail.resuming:
        _close_child(log, trail, child)
    elif trail.tool:
        _close_call(log, trail)
    elif trail.key.startswith("timer:"):
        log.record(Kind.TIMER_CANCELLED, key=trail.key, closed=True)
    elif trail.key.startswith("model:"):
        log.record(Kind.MODEL_INTERRUPTED, key=trail.key, text="", closed=True)
    else:
        log.record(Kind.WAIT_CANCELLED, key=trail.key, closed=True)


def close_all(log: RunLog) -> None:
    for trail in list(log.ledger.trails.values()):
        close_trail(log, trail)
    for child in sorted(log.ledger.children):
        _cancel_child(log, child)


def _cancel_child(log: RunLog, child: str) -> None:
    if child in log.ledger.children and not log.mailbox.peek(CHILD + child):
        log.send(child, CANCEL, {"reason": "Its parent no longer waits for it."}, CANCEL)
    log.ledger.children.discard(child)


def _close_child(log: RunLog, trail: Trail, child: str) -> None:
    _cancel_child(log, child)
    spoken: dict[str, Any] = {"call_id": trail.call_id} if trail.call_id else {}
    if child in log.ledger.unheard:  # a later call may repeat one of its calls
        spoken["unconfirmed"] = [stopped_child(log, child)]
    why = {"type": "Interrupted", "message": "It was stopped part-way, and may have taken effect."}
    log.record(Kind.CHILD_FAILED, key=trail.key, tool=trail.tool, child=child, closed=True, **why, **spoken)


def _close_call(log: RunLog, trail: Trail) -> None:
    spoken: dict[str, Any] = {"call_id": trail.call_id} if trail.call_id else {}
    if trail.running and (outcome := log.take(asking.outcome_subject(log, trail.attempt_id))):
        if trail.request:
            asking.close(log, trail, outcome)
        if outcome["outcome"] != "retry":
            log.append(result_event(log, trail, outcome, spoken, unseen=not trail.call_id))
            return
        trail.running = None
    if trail.running == Effect.ONCE and not trail.request:
        asking.open_doubt(log, trail, "The run was ended during the call")
    if trail.request:
        error, message = "OutcomeUnknown", "The call was interrupted, and may or may not have happened."
        call = unconfirmed(log, trail, "It was interrupted")
        spoken["unconfirmed"] = [{**call, "over_at": trail.doubt.get("ended_at"), "listed": True}]
    elif trail.running == Effect.IDEMPOTENT:
        error, message = "Interrupted", "The call was stopped part-way, and may have taken effect."
    elif trail.running:
        error, message = "Interrupted", "The call was stopped before it finished."
    else:
        error, message = "NotExecuted", "The call was stopped before it could run."
    if trail.settles:
        spoken["settles"] = list(trail.settles)
    log.record(
        Kind.TOOL_FAILED, key=trail.key, tool=trail.tool, type=error, message=message, closed=True, **spoken
    )


def cancelled(log: RunLog) -> Draft | None:
    """The last event of a run that has been told to stop."""
    mail = log.mailbox.peek(FORCE) or log.mailbox.peek(CANCEL)
    cancel = mail.data if mail else log.ledger.cancel
    return None if cancel is None else log.draft(Kind.RUN_CANCELLED, {"reason": cancel["reason"]})


async def end(services: Services, log: RunLog, last: Draft) -> Status | None:
    """End the run with this event, and give its status. None means that there is unseen mail."""
    asked = {key for key, trail in log.ledger.trails.items() if trail.request}
    close_all(log)
    data = last.fact.data
    cancels = [mail.id for subject in (CANCEL, FORCE) if (mail := log.mailbox.peek(subject))]
    ending = transition(_STATUS[Kind(last.fact.kind)], data.get("message") or data.get("reason", ""))
    verdict = await log.commit(
        Changes(events=[last], consume=tuple(cancels), deliver=_outcome(log, last, ending.status)), ending
    )
    if not verdict.ok:
        return None
    for key, trail in log.ledger.trails.items():
        if services.on_request and trail.request and key not in asked:
            await asking.announce(services, log, trail.request)
    return ending.status


def _outcome(log: RunLog, last: Draft, status: Status) -> tuple[Message, ...]:
    """What tells the parent, if there is one."""
    run = log.run
    if len(run.lineage) == 1:
        return ()
    data = last.fact.data if len(last.encoded) <= INLINE_BYTES else {"seq": log.end + 1}
    outcome = {**data, "status": status, "usage": log.ledger.usage(), **for_parent(log, status)}
    return (log.store.message(run.lineage[-2], CHILD + run.id, outcome, f"{CHILD}{run.id}/{run.epoch}"),)
