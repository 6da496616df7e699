"""The methods of requests."""

from typing import Any

from perdure.agents.arriving import from_json
from perdure.agents.signature import Signature
from perdure.agents.tool import FunctionTool
from perdure.fabric.internals import Request, requests_from
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.errors import Conflict, NotAllowed, PerdureError, RequestNotFound
from perdure.kernel.runtime.records import RequestRecord
from perdure.serving.gateway import params, views
from perdure.serving.gateway.access import CallerScope
from perdure.serving.gateway.errors import described
from perdure.serving.gateway.views import Json


async def requests_list(scope: CallerScope, asked: params.FindRequests) -> Json:
    run_id = asked.run_id and (await scope.run(asked.run_id)).id
    found = []
    for to in [None] if scope.is_owner else scope.caller.addresses:
        found += await scope.rt.requests(
            kind=asked.kind, to=to, run_id=run_id, limit=asked.limit + 1, after=asked.after
        )
    if not scope.is_owner and scope.caller.roles:
        found.sort(key=lambda each: (each.opened_at, each.id))
    return views.page([views.request(scope, each) for each in found], asked.limit)


async def _check(scope: CallerScope, id: str) -> RequestRecord:
    """The request. Raises unless the caller may settle it.

    Call this before anything else. Even an error about the request's kind or arguments would tell a stranger
    what is being asked.
    """
    request = await scope.internals.request(id)
    if request and scope.can_settle(request.to):
        return request
    run = request and await scope.internals.run(request.lineage[0])
    if request and run and run.thread.startswith(scope.prefix):
        raise NotAllowed(f"Request {id} is not addressed to you. It is for {request.to or 'an owner'}.")
    raise RequestNotFound(f"You have no request {id}. Check the id, and whose token this is.")


async def _check_decision(scope: CallerScope, asked: params.Decide) -> None:
    """As `_check`, and raise if the decision was made about other arguments than the request has."""
    record = await _check(scope, asked.id)
    if asked.seen is None:
        return
    [request] = await requests_from(scope.internals.store, scope.tenant, [record])
    if not _is_same(asked.seen, plain(request.arguments)):
        raise Conflict(f"Request {asked.id} has other arguments than you saw. Read it again, then decide.")


def _is_same(seen: Any, actual: Any) -> bool:
    """Whether two JSON values are equal. A client may write a float as a whole number."""
    match seen, actual:
        case dict(), dict():
            return seen.keys() == actual.keys() and all(_is_same(seen[key], actual[key]) for key in seen)
        case list(), list():
            return len(seen) == len(actual) and all(map(_is_same, seen, actual))
        case (bool(), _) | (_, bool()):
            return seen is actual
        case int(), float():
            return float(str(seen)) == actual  # by way of text, as a huge integer would overflow
    return bool(seen == actual)


async def requests_get(scope: CallerScope, asked: params.ById) -> Json:
    await _check(scope, asked.id)
    found = await scope.rt.briefing(asked.id, by=scope.caller)
    return {
        "request": views.request(scope, found.request),
        "agent": found.agent,
        "input": plain(found.input),
        "messages": [views.message(scope, each) for each in found.messages],
        "parameters": _parameters(scope, found.request),
    }


def _parameters(scope: CallerScope, request: Request) -> Any:
    """The schema of the call's arguments. A workflow does not list its tools, so theirs is not known."""
    tools = getattr(scope.internals.agents.get(request.agent), "tools", {})
    tool = tools.get(request.tool)
    if isinstance(tool, FunctionTool) and isinstance(tool.signature, Signature):
        return plain(tool.signature.form_schema)
    return plain(tool.spec.schema) if tool else None


async def requests_approve(scope: CallerScope, asked: params.Approve) -> Json:
    await _check_decision(scope, asked)
    edits = {name: from_json(value) for name, value in (asked.arguments or {}).items()}
    await scope.rt.approve(asked.id, arguments=edits, reason=asked.reason, by=scope.caller)
    return {}


async def requests_deny(scope: CallerScope, asked: params.Deny) -> Json:
    await _check_decision(scope, asked)
    await scope.rt.deny(asked.id, asked.reason, by=scope.caller)
    return {}


async def requests_answer(scope: CallerScope, asked: params.Answer) -> Json:
    await _check(scope, asked.id)
    await scope.rt.answer(asked.id, from_json(asked.value), by=scope.caller)
    return {}


async def requests_resolve(scope: CallerScope, asked: params.Resolve) -> Json:
    await _check_decision(scope, asked)
    result = from_json(asked.result)
    await scope.rt.resolve(asked.id, asked.outcome, result=result, reason=asked.reason, by=scope.caller)
    return {}


async def requests_settle(scope: CallerScope, asked: params.SettleMany) -> Json:
    if asked.outcome not in ("approve", "deny"):
        scope.require_owner("settle a doubt")
    return {
        "items": [{"id": id, "error": await _settle(scope, id, asked)} for id in dict.fromkeys(asked.ids)]
    }


async def _settle(scope: CallerScope, id: str, asked: params.SettleMany) -> Json | None:
    try:
        if asked.outcome == "approve":
            await requests_approve(scope, params.Approve(id=id, arguments=None, reason=asked.reason))
        elif asked.outcome == "deny":
            await requests_deny(scope, params.Deny(id=id, reason=asked.reason))
        elif asked.outcome == "failed":
            await requests_resolve(scope, params.Resolve(id=id, outcome="failed", result=asked.reason))
        else:
            await requests_resolve(scope, params.Resolve(id=id, outcome=asked.outcome, reason=asked.reason))
    except PerdureError as error:
        return described(error)[1]
    return None
