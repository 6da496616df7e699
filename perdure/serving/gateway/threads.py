"""The methods of threads, and the one that erases all those of a person."""

from datetime import UTC, datetime

from perdure.fabric.internals import conversation
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.options import checked_name
from perdure.kernel.runtime.records import RunRecord
from perdure.serving.gateway import params, views
from perdure.serving.gateway.access import CallerScope
from perdure.serving.gateway.views import Json

MAX_SEARCHED = 500
"""The most threads that one call searches. Titles may be encrypted, so no index can do it."""


async def threads_list(scope: CallerScope, asked: params.FindThreads) -> Json:
    most = max(asked.limit, MAX_SEARCHED) if asked.search else asked.limit
    runs = await scope.internals.runs(
        agent=asked.agent,
        prefix=scope.prefix,
        latest=True,
        after=asked.after and (await scope.run(asked.after)).id,
        limit=most + 1,
    )
    words = asked.search.casefold().split()
    items: list[Json] = []
    for count, run in enumerate(runs, 1):
        item = await _listed(scope, run)
        searched = f"{item['title']} {item['thread']}".casefold()
        if all(word in searched for word in words):
            items.append(item)
        if count < len(runs) and (count == most or len(items) == asked.limit):
            return {"items": items, "next": item["run_id"]}
    return {"items": items, "next": None}


async def _listed(scope: CallerScope, newest: RunRecord) -> Json:
    return {
        "agent": newest.agent,
        "thread": scope.shown(newest.thread),
        "title": await conversation.title_of(scope.internals.store, newest.address),
        "run_id": scope.shown(newest.id),
        "status": newest.status.value,
        "updated_at": plain(datetime.fromtimestamp(newest.updated_at, UTC)),
    }


async def stored_message_id(scope: CallerScope, message_id: str) -> str:
    """A message's id as it is stored. That begins with its run's id, whose prefix the caller is not shown."""
    run_id, _, label = message_id.rpartition("/")
    run = await scope.find(checked_name(run_id or message_id, "The message's id"))
    return f"{run.id}/{label}" if run else message_id


async def threads_history(scope: CallerScope, asked: params.History) -> Json:
    before = asked.before and await stored_message_id(scope, asked.before)
    said = await scope.rt.history(
        asked.agent, scope.thread(asked.thread), limit=asked.limit + 1, before=before
    )
    found = views.page([views.message(scope, each) for each in reversed(said)], asked.limit)
    found["items"].reverse()
    return found


async def threads_fork(scope: CallerScope, asked: params.Fork) -> Json:
    source = scope.thread(asked.thread)
    to = scope.thread(asked.to)
    await scope.internals.count(scope.caller)
    await scope.rt.fork(asked.agent, source, at=await stored_message_id(scope, asked.at), to=to)
    return {}


async def threads_delete(scope: CallerScope, asked: params.OfThread) -> Json:
    return {"count": await scope.rt.delete(asked.agent, scope.thread(asked.thread))}


async def callers_forget(scope: CallerScope, asked: params.ById) -> Json:
    return {"count": await scope.rt.forget(asked.id)}
