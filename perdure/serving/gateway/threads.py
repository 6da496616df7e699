"""The methods of threads, and the one that erases all those of a person."""

from datetime import UTC, datetime

from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.options import checked_name
from perdure.serving.gateway import params, views
from perdure.serving.gateway.access import CallerScope
from perdure.serving.gateway.views import Json


async def threads_list(scope: CallerScope, asked: params.FindThreads) -> Json:
    runs = await scope.internals.runs(
        agent=asked.agent,
        prefix=scope.prefix,
        latest=True,
        after=asked.after and (await scope.run(asked.after)).id,
        limit=asked.limit + 1,
    )
    items = [
        {
            "agent": run.agent,
            "thread": scope.shown(run.thread),
            "run_id": scope.shown(run.id),
            "status": run.status.value,
            "updated_at": plain(datetime.fromtimestamp(run.updated_at, UTC)),
        }
        for run in runs
    ]
    return views.page(items, asked.limit, "run_id")


async def _stored(scope: CallerScope, message_id: str) -> str:
    """A message's id as it is stored. That begins with its run's id, whose prefix the caller is not shown."""
    run_id, _, label = message_id.rpartition("/")
    run = await scope.find(checked_name(run_id or message_id, "The message's id"))
    return f"{run.id}/{label}" if run else message_id


async def threads_history(scope: CallerScope, asked: params.History) -> Json:
    before = asked.before and await _stored(scope, asked.before)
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
    await scope.rt.fork(asked.agent, source, at=await _stored(scope, asked.at), to=to)
    return {}


async def threads_delete(scope: CallerScope, asked: params.OfThread) -> Json:
    return {"count": await scope.rt.delete(asked.agent, scope.thread(asked.thread))}


async def callers_forget(scope: CallerScope, asked: params.ById) -> Json:
    return {"count": await scope.rt.forget(asked.id)}
