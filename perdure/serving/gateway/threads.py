"""The methods of threads, and the one that erases all those of a person."""

from datetime import UTC, datetime

from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.options import checked_name
from perdure.serving.gateway import params, views
from perdure.serving.gateway.space import Space
from perdure.serving.gateway.views import Json


async def threads_list(space: Space, asked: params.FindThreads) -> Json:
    runs = await space.internals.runs(
        agent=asked.agent,
        prefix=space.prefix,
        latest=True,
        after=asked.after and (await space.run(asked.after)).id,
        limit=asked.limit + 1,
    )
    items = [
        {
            "agent": run.agent,
            "thread": space.shown(run.thread),
            "run_id": space.shown(run.id),
            "status": run.status.value,
            "updated_at": plain(datetime.fromtimestamp(run.updated_at, UTC)),
        }
        for run in runs
    ]
    return views.page(items, asked.limit, "run_id")


async def _stored(space: Space, message_id: str) -> str:
    """A message's id begins with that of its run."""
    run_id, _, label = message_id.rpartition("/")
    run = await space.find(checked_name(run_id or message_id, "The message's id"))
    return f"{run.id}/{label}" if run else message_id


async def threads_history(space: Space, asked: params.History) -> Json:
    before = asked.before and await _stored(space, asked.before)
    said = await space.rt.history(
        asked.agent, space.thread(asked.thread), limit=asked.limit + 1, before=before
    )
    found = views.page([views.message(space, each) for each in reversed(said)], asked.limit)
    found["items"].reverse()
    return found


async def threads_fork(space: Space, asked: params.Fork) -> Json:
    source, to = space.thread(asked.thread), space.thread(asked.to)
    await space.internals.count(space.caller)
    await space.rt.fork(asked.agent, source, at=await _stored(space, asked.at), to=to)
    return {}


async def threads_delete(space: Space, asked: params.OfThread) -> Json:
    return {"count": await space.rt.delete(asked.agent, space.thread(asked.thread))}


async def callers_forget(space: Space, asked: params.ById) -> Json:
    return {"count": await space.rt.forget(asked.id)}
