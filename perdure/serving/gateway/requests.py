"""The methods of requests."""

from perdure.agents.arriving import from_json
from perdure.kernel.core.errors import NotAllowed, PerdureError, RequestNotFound
from perdure.serving.gateway import params, views
from perdure.serving.gateway.errors import described
from perdure.serving.gateway.space import Space
from perdure.serving.gateway.views import Json


async def requests_list(space: Space, asked: params.FindRequests) -> Json:
    run_id, found = asked.run_id and (await space.run(asked.run_id)).id, []
    for to in [None] if space.is_owner else space.caller.addresses:
        found += await space.rt.requests(
            kind=asked.kind, to=to, run_id=run_id, limit=asked.limit + 1, after=asked.after
        )
    if not space.is_owner and space.caller.roles:
        found.sort(key=lambda each: (each.opened_at, each.id))
    return views.page([views.request(space, each) for each in found], asked.limit)


async def _check(space: Space, id: str) -> None:
    """It comes before all else, as even an error about the kind or the arguments would tell of them."""
    request = await space.internals.request(id)
    if request and space.settles(request.to):
        return
    run = request and await space.internals.run(request.lineage[0])
    if request and run and run.thread.startswith(space.prefix):
        raise NotAllowed(f"Request {id} is not addressed to you. It is for {request.to or 'an owner'}.")
    raise RequestNotFound(f"You have no request {id}. Check the id, and whose token this is.")


async def requests_approve(space: Space, asked: params.Approve) -> Json:
    await _check(space, asked.id)
    edits = {name: from_json(value) for name, value in (asked.arguments or {}).items()}
    await space.rt.approve(asked.id, arguments=edits, by=space.caller)
    return {}


async def requests_deny(space: Space, asked: params.Deny) -> Json:
    await _check(space, asked.id)
    await space.rt.deny(asked.id, asked.reason, by=space.caller)
    return {}


async def requests_answer(space: Space, asked: params.Answer) -> Json:
    await _check(space, asked.id)
    await space.rt.answer(asked.id, from_json(asked.value), by=space.caller)
    return {}


async def requests_resolve(space: Space, asked: params.Resolve) -> Json:
    await _check(space, asked.id)
    await space.rt.resolve(asked.id, asked.outcome, result=from_json(asked.result), by=space.caller)
    return {}


async def requests_settle(space: Space, asked: params.SettleMany) -> Json:
    if asked.outcome not in ("approve", "deny"):
        space.require_owner("settle a doubt")
    return {
        "items": [{"id": id, "error": await _settle(space, id, asked)} for id in dict.fromkeys(asked.ids)]
    }


async def _settle(space: Space, id: str, asked: params.SettleMany) -> Json | None:
    try:
        if asked.outcome == "approve":
            await requests_approve(space, params.Approve(id=id, arguments=None))
        elif asked.outcome == "deny":
            await requests_deny(space, params.Deny(id=id, reason=asked.reason))
        else:
            result = asked.reason if asked.outcome == "failed" else None
            await requests_resolve(space, params.Resolve(id=id, outcome=asked.outcome, result=result))
    except PerdureError as error:
        return described(error)[1]
    return None
