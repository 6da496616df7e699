"""Closes what is open, so that however a run ends, its thread stays valid.

A model refuses a conversation in which a call has no result. So the commit that ends a run also gives each
open call a result that says what is known of it, withdraws its requests and cancels its children. If those
are too many for one commit, the others go just ahead of it. Only doubts stay listed. This needs none of the
run's code, so a client can do it as well as a worker.
"""

from perdure.fabric.log import events, outcomes, requests
from perdure.fabric.log.cancels import cancel_child, the_cancel
from perdure.fabric.log.changes import Changes, PendingEvent
from perdure.fabric.log.effect_progress import EffectProgress
from perdure.fabric.log.events import ChildFailed, Labels, ToolEnded
from perdure.fabric.log.results import for_parent, result_event, stopped_child, unconfirmed
from perdure.fabric.log.sent import without_sent
from perdure.fabric.log.writer import ALL_MAIL, SIGNALS, RunLog
from perdure.fabric.states import Move, transition
from perdure.fabric.storage.store import INLINE_BYTES
from perdure.fabric.storage.subjects import CANCEL, CHILD, FORCE
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.records import Status
from perdure.kernel.tools.tool import Effect

_MOVES = {
    events.RUN_COMPLETED.kind: Move.COMPLETE,
    events.RUN_FAILED.kind: Move.FAIL,
    events.RUN_CANCELLED.kind: Move.CANCEL,
}


def close_effect(log: RunLog, effect: EffectProgress) -> None:
    """Record that the body no longer waits for this effect, and what is true of it."""
    if effect.closed:
        return
    requests.withdraw(log, effect)
    if child := effect.child or effect.resuming:
        _close_child(log, effect, child)
    elif effect.tool:
        _close_call(log, effect)
    elif effect.key.startswith("timer:"):
        log.record(events.TIMER_CANCELLED({"key": effect.key, "closed": True}))
    elif effect.key.startswith("model:"):
        log.record(events.MODEL_INTERRUPTED({"key": effect.key, "text": "", "closed": True}))
    else:
        log.record(events.WAIT_CANCELLED({"key": effect.key, "closed": True}))


def close_all(log: RunLog) -> None:
    # If a worker dies half-way, the next closes the rest. After a client, only a stored cancel sees to it.
    may_split = log.run.status is Status.RUNNING or log.mailbox.peek(FORCE)
    for effect in list(log.progress.effects.values()):
        close_effect(log, effect)
        if may_split:
            log.allow_split()
    for child in sorted(log.progress.children.running):
        cancel_child(log, child)
        if may_split:
            log.allow_split()


def _labels(call: EffectProgress) -> Labels:
    return {"call_id": call.call_id} if call.call_id else {}


def _close_child(log: RunLog, call: EffectProgress, child: str) -> None:
    cancel_child(log, child)
    failed: ChildFailed = {
        "key": call.key,
        "tool": call.tool,
        "child": child,
        "closed": True,
        "type": "Interrupted",
        # Only the child's own log says whether it had called anything.
        "message": "It was cancelled before it gave a result. If it had made calls, they are not undone.",
        **_labels(call),
    }
    if child in log.progress.children.unheard:  # a later call may repeat one of its calls
        failed["unconfirmed"] = [stopped_child(log, child)]
    log.record(events.CHILD_FAILED(failed))


def _close_call(log: RunLog, call: EffectProgress) -> None:
    if call.running and (late := log.take(requests.outcome_subject(log, call.attempt_id))):
        if call.request:
            requests.close(log, call, late)
        outcome = outcomes.from_message(late)
        if not isinstance(outcome, outcomes.TryAgain):
            log.append(result_event(log, call, outcome, _labels(call), unseen=not call.call_id))
            return
        call.running = None
    if call.running == Effect.ONCE and not call.request:
        requests.open_doubt(log, call, "The run was ended during the call")

    ended: ToolEnded = {"key": call.key, "tool": call.tool, "closed": True, **_labels(call)}
    if call.settles:
        ended["settles"] = list(call.settles)
    if call.request:
        noted = unconfirmed(log, call, "It was interrupted")
        ended["unconfirmed"] = [{**noted, "over_at": call.doubt.get("ended_at"), "listed": True}]
    log.record(events.TOOL_FAILED({**ended, **_why_closed(call)}))


def _why_closed(call: EffectProgress) -> events.Error:
    if call.request:
        return {
            "type": "OutcomeUnknown",
            "message": "The call was interrupted, and may or may not have happened.",
        }
    if call.running == Effect.IDEMPOTENT:
        return {"type": "Interrupted", "message": "The call was stopped part-way, and may have taken effect."}
    if call.running:
        return {"type": "Interrupted", "message": "The call was stopped before it finished."}
    return outcomes.not_executed("The call was stopped before it could run.")


def cancelled(log: RunLog, retry: list[str] | None) -> PendingEvent | None:
    """The last event of a run that has been told to stop.

    `retry` is what its parent would have it try again, or None if it has cleaned up and so cannot go on.
    """
    cancel = the_cancel(log)
    if cancel is None:
        return None
    last: events.RunCancelled = {"reason": cancel["reason"]}
    if "given_up_at" in cancel and retry is None:
        last["reason"] += " It has compensated for its work, so a resume does not continue it."
    elif "given_up_at" in cancel and retry is not None:
        last["given_up_at"] = cancel["given_up_at"]
        last["retry"] = retry
    return log.encode(events.RUN_CANCELLED(last))


def decided_ending(log: RunLog) -> PendingEvent | None:
    """The last event of a run whose end hooks have been told how it ends."""
    ending = log.progress.ending
    return log.encode((ending["kind"], ending["data"])) if ending else None


async def decide_ending(log: RunLog, last: PendingEvent) -> bool:
    """Commit the run to this last event, whatever comes later. Gives False if there is unfetched mail.

    Raises `Unstorable` if the event only just fits the limits on a value, as the decision wraps it.
    """
    decision = events.RUN_ENDING({"kind": last.decoded.kind, "data": last.decoded.data})
    ending = log.encode(decision, "The run's output")
    close_all(log)
    return (await log.commit_unless_mail(Changes(events=[ending]))).ok


async def end(log: RunLog, last: PendingEvent) -> Status | None:
    """End the run with this event, and give its status. None means that there is unfetched mail."""
    last = decided_ending(log) or last
    close_all(log)
    data = last.decoded.data
    reason = data.get("message") or data.get("reason", "")
    ending = transition(_MOVES[last.decoded.kind], log.run.status, reason, code=data.get("code", ""))
    cancels = [message.id for subject in (CANCEL, FORCE) for message in log.mailbox.all(subject)]
    if ending.status is Status.FAILED:
        # The cancel came too late. It cannot be sent again, so it stays unread, for a resume to find.
        cancels = []
    changes = Changes(events=[last], consume=tuple(cancels), deliver=_for_parent(log, last, ending.status))
    verdict = await log.commit_unless_mail(changes, ending, ALL_MAIL if log.progress.ending else SIGNALS)
    return ending.status if verdict.ok else None


def _for_parent(log: RunLog, last: PendingEvent, status: Status) -> tuple[Message, ...]:
    run = log.run
    if len(run.lineage) == 1:
        return ()
    # A large output is not sent along. The parent reads it from this log.
    is_small = len(last.encoded) <= INLINE_BYTES
    data = without_sent(last.decoded.kind, last.decoded.data) if is_small else {"seq": log.end + 1}
    outcome = {**data, "status": status, "usage": log.progress.usage(), **for_parent(log, status)}
    return (log.store.message(run.lineage[-2], CHILD + run.id, outcome, f"{CHILD}{run.id}/{run.epoch}"),)
