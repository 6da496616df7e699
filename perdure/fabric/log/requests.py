"""Opens and closes approvals, questions and doubts in a run's log.

A request is an event, for the run, and a row, for people. Both go in one commit, so that nobody can settle
a request of which the run does not know. An effect has at most one request open.
"""

from typing import Any, Unpack, cast

from perdure.agents.annotations import type_name
from perdure.agents.values import result_problem
from perdure.fabric.log.decisions import WITHDRAWN, settling_command
from perdure.fabric.log.effect_progress import AttemptId, EffectProgress
from perdure.fabric.log.events import (
    REQUEST_CLOSED,
    REQUEST_OPENED,
    RequestClosed,
    RequestDetails,
    RequestOpened,
)
from perdure.fabric.log.writer import RunLog
from perdure.fabric.storage.store import Data, logger
from perdure.kernel.core.commands import in_tenant
from perdure.kernel.runtime.records import RequestKind, RequestRecord

REFUSED_RESULT = "The call was said to be done, but its result was refused."

_AVOIDING_DOUBTS = (
    'To avoid the next doubt, give the tool reconcile=, or effect="read" or "idempotent" if it is, '
    "or raise NotExecuted where nothing has happened"
)


def open_request(
    log: RunLog,
    key: str,
    id: str,
    kind: RequestKind,
    *,
    prompt: str,
    tool: str | None = None,
    arguments: Data | None = None,
    to: str | None = None,
    timeout: float | None = None,
    **details: Unpack[RequestDetails],
) -> None:
    now = log.store.clock.now()
    request: RequestOpened = {
        "key": key,
        "id": id,
        "kind": str(kind),
        "tool": tool,
        "arguments": arguments or {},
        "prompt": prompt,
        "to": to,
        "expires_at": None if timeout is None else now + timeout,
        "opened_at": now,
        "agent": log.run.agent,
        "thread": log.run.thread,
        "caller": log.progress.start["caller"]["id"],
        **details,
    }
    _open(log, request)


def _open(log: RunLog, request: RequestOpened) -> None:
    event = log.encode(REQUEST_OPENED(request))
    log.append(event)
    kind = RequestKind(request["kind"])
    log.open_request(
        RequestRecord(
            request["id"], log.run.lineage, kind, request["to"], request["opened_at"], event.encoded
        )
    )
    logger.warning("Run %s needs a person: %s", in_tenant(log.run.id, log.run.tenant), reason(log, request))


def next_id(log: RunLog, effect: EffectProgress) -> str:
    """The id of the effect's next approval or question."""
    return log.derive_id("req_", effect.key, log.seq, effect.requests)


def outcome_subject(log: RunLog, attempt: AttemptId) -> str:
    """Where the outcome of an attempt is sent from outside the log. This is also the id of its doubt."""
    return log.derive_id("req_", *attempt)


def doubt_prompt(cause: str, tool: str, more: str = "") -> str:
    return f"{cause}, so {tool} may or may not have happened. {more}{_AVOIDING_DOUBTS}."


def result_needed(returns: Any) -> RequestDetails:
    """What a doubt says of the result that a workflow waits for, so that a client can insist on one."""
    return {"needs_result": type_name(returns)} if result_problem(None, returns) else {}


def open_doubt(
    log: RunLog, call: EffectProgress, cause: str, ended_at: float | None = None, returns: Any = Any
) -> None:
    """Put the call's last attempt in doubt. `ended_at` is None if the attempt may still be running."""
    details: RequestDetails = {"attempt": call.attempt, "ended_at": ended_at, **result_needed(returns)}
    open_request(
        log,
        call.key,
        outcome_subject(log, call.attempt_id),
        RequestKind.DOUBT,
        prompt=doubt_prompt(cause, call.tool),
        tool=call.tool,
        arguments=call.arguments,
        **details,
    )


def open_doubt_after_restore(log: RunLog, call: EffectProgress, returns: Any) -> None:
    details: RequestDetails = {"attempt": call.attempt, "restored": True, **result_needed(returns)}
    open_request(
        log,
        call.key,
        outcome_subject(log, call.attempt_id),
        RequestKind.DOUBT,
        prompt=(
            f"The database was restored from an older copy, so {call.tool} may have happened already. "
            "If it has, say done, and the next call is held too. If not, say retry, which ends the hold."
        ),
        tool=call.tool,
        arguments=call.arguments,
        **details,
    )


def refused_result(tool: str | None, problem: str) -> str:
    return f"{REFUSED_RESULT} {problem} Say done again, with the result of {tool} (--result, or result=)."


def reopen_doubt(log: RunLog, call: EffectProgress, doubt: RequestOpened, problem: str) -> None:
    """Ask again, as the call was said to be done with a result that its caller cannot take."""
    again: RequestOpened = {
        **doubt,
        "id": log.derive_id("req_", doubt["id"], call.requests),
        "prompt": refused_result(doubt["tool"], problem),
        "opened_at": log.store.clock.now(),
        "reopened": True,
    }
    _open(log, again)


def reason(log: RunLog, request: RequestOpened) -> str:
    """What the run waits for. The arguments are left out, because this goes to the process's log too."""
    command = settling_command(request["kind"], request["id"], log.run.tenant)
    match request["kind"]:
        case RequestKind.APPROVAL:
            return f"an approval of {request['tool']}. To settle it: {command}"
        case RequestKind.QUESTION:
            return f"an answer to a question. To give it: {command}"
    if request.get("reopened"):
        return f"the result of {request['tool']}, as the one given was refused. To give it: {command}"
    if request.get("restored"):
        return f"{request['tool']} may have happened before the database was restored. Check, then: {command}"
    if "about" in request and request["about"].get("done"):
        return f"{request['tool']} has taken effect, and is asked for again. To decide: {command}"
    return (
        f"{request['tool']} is in doubt: it may or may not have happened. "
        f"Check, then: {command}. {_AVOIDING_DOUBTS}"
    )


def close(log: RunLog, effect: EffectProgress, decision: Data) -> None:
    """Record how the effect's open request was settled."""
    request = effect.request
    assert request is not None
    # A result or an answer is stored once, in the event that ends the effect.
    fields = {name: value for name, value in decision.items() if name not in ("result", "value")}
    closed: RequestClosed = {
        **cast(RequestClosed, fields),
        "key": effect.key,
        "id": request["id"],
        "kind": request["kind"],
        "to": request["to"],
    }
    log.record(REQUEST_CLOSED(closed))
    log.close_request(request["id"], fields)
    while log.mailbox.peek(request["id"]) and request["kind"] != RequestKind.DOUBT:
        log.take(request["id"])  # a withdrawal that came second


def withdraw(log: RunLog, effect: EffectProgress) -> None:
    """Close a request that is no longer wanted. A doubt about the call's own attempt stays listed."""
    if effect.request and (effect.request["kind"] != RequestKind.DOUBT or "about" in effect.request):
        close(log, effect, log.take(effect.request["id"]) or WITHDRAWN)


def undecided_approvals(log: RunLog) -> list[str]:
    """The ids of the open approvals of a model's calls. They keep steering from the model."""
    return [
        effect.request["id"]
        for effect in log.progress.effects.values()
        if effect.call_id and effect.request and effect.request["kind"] == RequestKind.APPROVAL
        if not log.mailbox.peek(effect.request["id"])
    ]
