"""Requests as a run's log opens and closes them."""

import asyncio
import math
from typing import Any

from perdure.agents.annotations import type_name
from perdure.agents.values import resolved, result_problem
from perdure.fabric.dispatch.requests import WITHDRAWN, decide, request_from, settling_command
from perdure.fabric.dispatch.services import Services
from perdure.fabric.log.ledger import AttemptId, Trail
from perdure.fabric.log.runlog import RunLog
from perdure.fabric.log.store import Data, logger
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.commit import Settlement
from perdure.kernel.runtime.records import RequestKind, RequestRecord

ANNOUNCE_TIMEOUT = 30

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
    **more: Any,
) -> None:
    now = log.store.clock.now()
    data = {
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
        "caller": log.ledger.start["caller"]["id"],
        **more,
    }
    draft = log.draft(Kind.REQUEST_OPENED, data)
    log.append(draft)
    log.pending.open += (RequestRecord(id, log.run.lineage, kind, to, now, draft.encoded),)
    logger.warning("Run %s needs a person: %s", log.run.id, reason(log, data))


def outcome_subject(log: RunLog, attempt: AttemptId) -> str:
    """Where the outcome of an attempt is sent from outside the log. It is also its doubt's id."""
    return log.name("req_", *attempt)


def doubt_prompt(cause: str, tool: str, more: str = "") -> str:
    return f"{cause}, so {tool} may or may not have happened. {more}{_AVOIDING_DOUBTS}."


def result_needed(returns: Any) -> dict[str, Any]:
    """What a doubt says of the result that a workflow waits for, so that a client can insist on one."""
    return {"needs_result": type_name(returns)} if result_problem(None, returns) else {}


def open_doubt(
    log: RunLog, trail: Trail, cause: str, ended_at: float | None = None, returns: Any = Any
) -> None:
    """`ended_at` is None if the attempt may still be running."""
    open_request(
        log,
        trail.key,
        outcome_subject(log, trail.attempt_id),
        RequestKind.DOUBT,
        prompt=doubt_prompt(cause, trail.tool),
        tool=trail.tool,
        arguments=trail.arguments,
        attempt=trail.attempt,
        ended_at=ended_at,
        **result_needed(returns),
    )


def refused_result(tool: str, problem: str) -> str:
    return f"{REFUSED_RESULT} {problem} Say done again, with the result of {tool} (--result, or result=)."


def reopen_doubt(log: RunLog, trail: Trail, doubt: Data, problem: str) -> None:
    """Ask again, as the call was said to be done with a result that its caller cannot take."""
    kept = ("tool", "arguments", "attempt", "ended_at", "needs_result", "about")
    open_request(
        log,
        trail.key,
        log.name("req_", doubt["id"], trail.requests),
        RequestKind.DOUBT,
        prompt=refused_result(doubt["tool"], problem),
        reopened=True,
        **{name: doubt[name] for name in kept if name in doubt},
    )


def reason(log: RunLog, request: Data) -> str:
    """It leaves the arguments out, because it is logged."""
    command = settling_command(request["kind"], request["id"], log.run.tenant)
    match request["kind"]:
        case RequestKind.APPROVAL:
            return f"an approval of {request['tool']}. To settle it: {command}"
        case RequestKind.QUESTION:
            return f"an answer to a question. To give it: {command}"
    if request.get("reopened"):
        return f"the result of {request['tool']}, as the one given was refused. To give it: {command}"
    if request.get("about", {}).get("done"):
        return f"{request['tool']} has taken effect, and is asked for again. To decide: {command}"
    return (
        f"{request['tool']} is in doubt: it may or may not have happened. "
        f"Check, then: {command}. {_AVOIDING_DOUBTS}"
    )


async def announce(services: Services, log: RunLog, request: Data) -> bool:
    callback, told = services.on_request, request_from(log.run.tenant, log.run.id, request)
    assert callback is not None
    try:
        async with asyncio.timeout(ANNOUNCE_TIMEOUT):
            await resolved(callback(told))
    except Exception as error:
        logger.error(
            "on_request failed for %s: %s: %s", told.id, type(error).__name__, services.error_text(error)
        )
        return False
    return True


def close(log: RunLog, trail: Trail, decision: Data) -> None:
    """Record how the trail's open request was settled."""
    assert trail.request is not None
    request = trail.request
    said = {name: value for name, value in decision.items() if name not in ("result", "value")}
    log.record(
        Kind.REQUEST_CLOSED, **said, key=trail.key, id=request["id"], kind=request["kind"], to=request["to"]
    )
    log.pending.close += (Settlement(request["id"], log.store.codec.encode(said)),)
    while log.mailbox.peek(request["id"]) and request["kind"] != RequestKind.DOUBT:
        log.take(request["id"])  # a withdrawal that came second


async def make_way(log: RunLog) -> bool:
    """Withdraw the approvals that keep new input from the model. Gives whether there were any."""
    open = [
        trail.request["id"]
        for trail in log.ledger.trails.values()
        if trail.call_id and trail.request and trail.request["kind"] == RequestKind.APPROVAL
        if not log.mailbox.peek(trail.request["id"])
    ]
    for id in open:
        await log.commit()
        await decide(
            log.store, log.run.tenant, log.run.lineage, id, WITHDRAWN, required=True, patience=math.inf
        )
    return bool(open)


def withdraw(log: RunLog, trail: Trail) -> None:
    """Close a request that is no longer wanted. A doubt about the call's own attempt stays listed."""
    if trail.request and (trail.request["kind"] != RequestKind.DOUBT or "about" in trail.request):
        close(log, trail, log.take(trail.request["id"]) or WITHDRAWN)
