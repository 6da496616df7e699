"""Records what came of a call, and which `once` calls that leaves unconfirmed (see `unconfirmed`)."""

from collections.abc import Sequence
from typing import Any

from perdure.agents.redaction import redacted
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.effect_progress import EffectProgress
from perdure.fabric.log.events import TOOL_COMPLETED, TOOL_FAILED, Error, Labels, OnceCalls, Risk, ToolEnded
from perdure.fabric.log.fingerprints import of_step
from perdure.fabric.log.outcomes import LATE_RESULT, NO_RESULT, Done, Failed, may_have_happened
from perdure.fabric.log.requests import outcome_subject
from perdure.fabric.log.unconfirmed import CARRIED, UnconfirmedCall, note_of
from perdure.fabric.log.wording import describe_call
from perdure.fabric.log.writer import RunLog
from perdure.kernel.core.errors import Unstorable
from perdure.kernel.runtime.records import Status
from perdure.kernel.tools.tool import Effect

MAX_CAUSE = 300
"""The characters of a cause that are kept. Up to a thousand calls travel in one message."""

_WARNING = "(The call may have taken effect before it failed.)"


def idempotency_key(log: RunLog, call: EffectProgress) -> str:
    return call.idempotency_key or log.derive_id("idem_", call.key)


def result_event(
    log: RunLog,
    call: EffectProgress,
    outcome: Done | Failed,
    labels: Labels,
    unseen: bool = False,
    returns: Any = Any,
) -> PendingEvent:
    """The event that ends a tool's call. `unseen` says that the body will not be handed it."""
    ended: ToolEnded = {
        "key": call.key,
        "tool": call.tool,
        "attempt": call.attempt,
        **labels,
        **outcome.remarks,
    }
    if call.settles:
        ended["settles"] = [*call.settles, *ended.get("settles", ())]
    error = outcome.masked if isinstance(outcome, Done) else outcome.error
    needs_warning = False
    if error and call.running == Effect.ONCE and may_have_happened({**error, **outcome.remarks}):
        noted = unconfirmed(log, call, f"It raised {error['type']} ({error['message']})")
        if error.get("key_is_spent"):
            noted["idempotency_key"] = log.derive_id("idem_", "after", noted["idempotency_key"])
        ended["unconfirmed"] = [{**noted, "correction": error.get("risk") == Risk.CORRECTION}]
        needs_warning = not (_came_before_the_effect(error) or error.get("final"))
    elif unseen and isinstance(outcome, Done) and call.running == Effect.ONCE:
        ended["unconfirmed"] = [{**unconfirmed(log, call, "Its caller had stopped waiting"), "done": True}]

    what = f"The result of {call.tool}"
    try:
        if isinstance(outcome, Failed):
            message = f"{outcome.error['message']} {_WARNING}" if needs_warning else outcome.error["message"]
            return log.encode(TOOL_FAILED({**ended, **outcome.error, "message": message}), what)
        goes_to_a_model = "call_id" in ended
        given = NO_RESULT if goes_to_a_model and _lacks_result(outcome) else outcome.result
        result = log.values.fix_result(given, returns, what)
        if needs_warning:
            ended["note"] = f"{ended.get('note', '')} {_WARNING}".lstrip()
        if outcome.masked:
            return log.encode(TOOL_COMPLETED({**ended, **outcome.masked, "result": result}), what)
        return log.encode(TOOL_COMPLETED({**ended, "result": result}), what)
    except Unstorable as problem:
        return result_event(log, call, unstorable(problem, call.running), labels)


def _lacks_result(done: Done) -> bool:
    """Whether a person has said that the call happened, and no more. A tool's own None is a result."""
    return done.result is None and done.remarks.get("by", LATE_RESULT) not in (LATE_RESULT, "reconcile")


def _came_before_the_effect(error: Error) -> bool:
    """A tool raises these on purpose, as it checks its arguments. An HTTP 4xx may come later."""
    on_purpose = ("ValueError", "InvalidInput", "ModelRetry", "ToolException")
    return error.get("risk") == Risk.CORRECTION and error["type"] in on_purpose


def unstorable(problem: Unstorable, effect: str | None = Effect.ONCE) -> Failed:
    """The outcome of a call that ran, and whose result cannot be stored."""
    if effect == Effect.READ:
        return Failed({"type": "Unstorable", "message": redacted(problem)})
    message = f"The call ran and took effect, so do not repeat it. {redacted(problem)}"
    return Failed({"type": "Unstorable", "message": message, "final": True})


def unconfirmed(log: RunLog, call: EffectProgress, cause: str) -> UnconfirmedCall:
    """The call's last attempt, of a `once` tool, which has just ended."""
    codec = log.store.codec
    arguments = call.arguments or {}
    forms = [arguments] if call.as_asked is None else [arguments, call.as_asked]
    by_arguments = log.progress.generated.fingerprints(codec, call.tool, *forms)
    return {
        "id": outcome_subject(log, call.attempt_id),
        "tool": call.tool,
        "call": describe_call(call.tool, codec.plain(arguments)),
        "fingerprints": [*by_arguments, *of_step(codec, log.run.id, call.key)],
        "idempotency_key": idempotency_key(log, call),
        "run": log.run.id,
        "format": log.run.format,
        "key": call.key,
        "attempt": call.attempt,
        "after": call.intent_after,
        "cause": cause[:MAX_CAUSE],
        "over_at": log.store.clock.now(),
    }


def stopped_child(log: RunLog, child: str) -> UnconfirmedCall:
    """A note in place of the calls of a child whose outcome this run may never hear."""
    children = log.progress.children
    tool = children.unheard[child]
    return {
        "id": note_of(child),
        "tool": tool,
        "call": f"the calls of {tool}",
        "fingerprints": children.fingerprints.get(child, []),
        "idempotency_key": "",
        "run": child,
        "key": "",
        "attempt": 0,
        "after": 0,
        "cause": "It was stopped part-way",
        "over_at": None,
        "stopped_child": True,
    }


def carried_calls(log: RunLog) -> list[UnconfirmedCall]:
    """The run's unconfirmed calls, with a note for each child that has not said what it did."""
    stopped = [stopped_child(log, child) for child in log.progress.children.unheard]
    by_id = {each["id"]: each for each in (*stopped, *log.progress.unconfirmed.carried())}
    return list(by_id.values())[-CARRIED:]


def for_parent(log: RunLog, status: Status) -> OnceCalls:
    """What a child's outcome says of its `once` calls, and of those that it was handed."""
    progress = log.progress
    report: OnceCalls = {}
    calls = [each for each in carried_calls(log) if not each.get("inherited")]
    if status is not Status.COMPLETED:
        calls = [*_completed_calls(log), *calls][-CARRIED:]
    elif len(log.run.lineage) > 2 and progress.completed_once:
        # Its parent may yet fail, and must account for them.
        report["completed"] = list(_completed_calls(log))
    if calls:
        report["unconfirmed"] = calls
    handed = [each["id"] for each in progress.start.get("unconfirmed", ())]
    if settled := [id for id in handed if id in progress.unconfirmed.settled]:
        report["settles"] = settled
    return report


def _completed_calls(log: RunLog) -> Sequence[UnconfirmedCall]:
    completed = log.progress.completed_once
    calls = [unconfirmed(log, each, "") if isinstance(each, EffectProgress) else each for each in completed]
    cause = f"Run {log.run.id} then ended without a result"
    return [{**call, "cause": cause, "done": True, "superseded": call is not calls[-1]} for call in calls]
