"""Recording what came of an attempt: in the run's log, or by a message to a run that holds it in doubt."""

import math
from collections.abc import Sequence
from typing import Any

from perdure.agents.redaction import redacted
from perdure.fabric.dispatch.asking import outcome_subject
from perdure.fabric.dispatch.requests import decide
from perdure.fabric.log.changes import Draft
from perdure.fabric.log.fingerprints import of_step
from perdure.fabric.log.ledger import LATE_RESULT, Risk, Trail, may_have_happened
from perdure.fabric.log.patience import retrying
from perdure.fabric.log.recording import recording
from perdure.fabric.log.runlog import RunLog
from perdure.fabric.log.store import Data, Store
from perdure.fabric.log.subjects import ENDED
from perdure.fabric.log.unconfirmed import CARRIED, UnconfirmedCall
from perdure.fabric.log.wording import describe_call
from perdure.kernel.core.errors import Unstorable
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord, Status
from perdure.kernel.tools.tool import Effect


def idempotency_key(log: RunLog, trail: Trail) -> str:
    return trail.idempotency_key or log.name("idem_", trail.key)


def unconfirmed(log: RunLog, trail: Trail, cause: str) -> UnconfirmedCall:
    """The trail's last attempt, of a `once` tool, which has just ended."""
    arguments, codec = trail.arguments or {}, log.store.codec
    forms = [arguments] if trail.as_asked is None else [arguments, trail.as_asked]
    by_arguments = log.ledger.generated.fingerprints(codec, trail.tool, *forms)
    return {
        "id": outcome_subject(log, trail.attempt_id),
        "tool": trail.tool,
        "call": describe_call(trail.tool, codec.plain(arguments)),
        "fingerprints": [*by_arguments, *of_step(codec, log.run.id, trail.key)],
        "idempotency_key": idempotency_key(log, trail),
        "run": log.run.id,
        "format": log.run.format,
        "key": trail.key,
        "attempt": trail.attempt,
        "after": trail.intent_after,
        "cause": cause[:300],
        "over_at": log.store.clock.now(),
    }


def stopped_child(log: RunLog, child: str) -> UnconfirmedCall:
    """A note in place of the calls of a child whose outcome this run may never hear."""
    tool = log.ledger.unheard[child]
    return {
        "id": f"stopped:{child}",
        "tool": tool,
        "call": f"the calls of {tool}",
        "fingerprints": log.ledger.child_calls.get(child, []),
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
    stopped = [stopped_child(log, child) for child in log.ledger.unheard]
    return [*{each["id"]: each for each in (*stopped, *log.ledger.unconfirmed.carried())}.values()][-CARRIED:]


def result_event(
    log: RunLog, trail: Trail, outcome: Data, more: Data, unseen: bool = False, returns: Any = Any
) -> Draft:
    """The event for an outcome that is done or failed. `unseen` says that the body will not be handed it."""
    data = {"key": trail.key, "tool": trail.tool, "attempt": trail.attempt, **more, **outcome}
    done = data.pop("outcome") == "done"
    if settles := [*trail.settles, *outcome.get("settles", ())]:
        data["settles"] = settles
    if trail.running == Effect.ONCE:
        if ("risk" in outcome or not done) and may_have_happened(outcome):
            call = unconfirmed(log, trail, f"It raised {outcome['type']} ({outcome['message']})")
            data["unconfirmed"] = [{**call, "correction": outcome.get("risk") == Risk.CORRECTION}]
            # A tool raises these two on purpose, before its effect. An HTTP 4xx may come after it.
            on_purpose = outcome.get("risk") == Risk.CORRECTION and outcome["type"] in (
                "ValueError",
                "InvalidInput",
            )
            if not (on_purpose or outcome.get("final")):
                data["note" if done else "message"] = _with_warning(data.get("note" if done else "message"))
        elif done and unseen:
            data["unconfirmed"] = [
                {**unconfirmed(log, trail, "Its caller had stopped waiting"), "done": True}
            ]
    what = f"The result of {data['tool']}"
    try:
        if done:
            data["result"] = log.values.fix_result(data["result"], returns, what)
        return log.draft(Kind.TOOL_COMPLETED if done else Kind.TOOL_FAILED, data, what)
    except Unstorable as error:
        return result_event(log, trail, _unstorable(error, trail.running), more)


def _with_warning(text: str | None) -> str:
    return f"{text or ''} (The call may have taken effect before it failed.)".lstrip()


def _unstorable(error: Unstorable, effect: str | None = Effect.ONCE) -> Data:
    """The outcome of a call that ran. `final` keeps even a resume from running it again."""
    if effect == Effect.READ:
        return {"outcome": "failed", "type": "Unstorable", "message": redacted(error)}
    message = f"The call ran and took effect, so do not repeat it. {redacted(error)}"
    return {"outcome": "failed", "type": "Unstorable", "message": message, "final": True}


def for_parent(log: RunLog, status: Status) -> dict[str, Any]:
    """What a child's outcome says of its `once` calls, and of those that it was handed."""
    ledger = log.ledger
    calls = [each for each in carried_calls(log) if not each.get("inherited")]
    handed = [each["id"] for each in ledger.start.get("unconfirmed", ())]
    report: dict[str, Any] = {
        "unconfirmed": calls,
        "settles": [id for id in handed if id in ledger.unconfirmed.settled],
    }
    if status is not Status.COMPLETED:
        report["unconfirmed"] = [*_completed_calls(log), *calls][-CARRIED:]
    elif len(log.run.lineage) > 2:  # its parent may yet fail, and must then account for these too
        report["completed"] = _completed_calls(log)
    return {name: value for name, value in report.items() if value}


def _completed_calls(log: RunLog) -> Sequence[UnconfirmedCall]:
    completed = log.ledger.completed_once
    calls = [unconfirmed(log, each, "") if isinstance(each, Trail) else each for each in completed]
    cause = f"Run {log.run.id} then ended without a result"
    return [{**call, "cause": cause, "done": True, "superseded": call is not calls[-1]} for call in calls]


def with_stored_result(store: Store, run: RunRecord, outcome: Data) -> Data:
    """An outcome that can go to its run as a message. Raises `Unstorable`."""
    if "result" not in outcome:
        return outcome
    return {**outcome, "result": recording(run.format, store.codec).stored(outcome["result"], "Its result")}


async def settle_doubt(
    store: Store, run: RunRecord, doubt: str, outcome: Data, required: bool = False
) -> None:
    """Tell a run the outcome of an attempt that it holds, or will hold, in doubt."""
    try:
        outcome = with_stored_result(store, run, outcome)
        store.codec.encode(outcome, "Its result")
    except Unstorable as error:
        outcome = _unstorable(error)
    decision = {"by": LATE_RESULT, **outcome}
    await decide(store, run.tenant, run.lineage, doubt, decision, required=required, patience=math.inf)


async def report_end(store: Store, run: RunRecord, doubt: str) -> None:
    """Tell a run that an attempt is over, though its outcome is unknown. `quiet` counts from then."""
    message = store.message(run.id, ENDED + doubt, {"outcome": "unknown"}, ENDED + doubt)
    await retrying(lambda: store.send(run.tenant, run.id, run.lineage[0], deliver=(message,)))
