"""The methods of runs."""

from perdure.agents.agent import Agent
from perdure.agents.arriving import from_json
from perdure.fabric.storage.store import new_id
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord, Status
from perdure.serving.gateway import params, views
from perdure.serving.gateway.inputs import input_for
from perdure.serving.gateway.space import Space
from perdure.serving.gateway.tokens import digest
from perdure.serving.gateway.views import Json

MAX_TREE = 1000


async def runs_start(space: Space, asked: params.Start) -> Json:
    await space.check_agent(asked.agent)
    if asked.input is None and isinstance(space.internals.agents.get(asked.agent), Agent):
        raise InvalidInput(f'{asked.agent} needs a message. Give one as in "input": "Hello".')
    id, thread = asked.id, asked.thread
    if asked.metadata:
        space.require_owner("give metadata, as tools and policies may rely on it")
    if not space.is_owner:
        id = space.prefix + (id or new_id("run_"))
        thread = space.thread(thread or f"thr_{digest(id)[:20]}")  # a repeat must name the same thread
    run = await space.rt.start(
        asked.agent,
        input_for(space, asked.agent, asked.input),
        id=id,
        thread=thread,
        caller=space.caller,
        busy=asked.busy,
        delay=asked.delay,
        metadata=asked.metadata,
    )
    return await _outcome(space, await space.run(space.shown(run.id)))


async def _outcome(space: Space, run: RunRecord) -> Json:
    handle = await space.rt.get(run.id)
    state = await handle.state()
    shown = views.run(space, state)
    if state.status in (Status.COMPLETED, Status.FAILED):
        last = (await space.internals.run(run.id) or run).seq
        async for event in handle.events(last - 1, follow=False):
            if event.kind is Kind.RUN_COMPLETED and space.reads(run):
                shown["output"] = plain(event.data["output"])
            elif event.kind is Kind.RUN_FAILED:
                shown["error"] = {"code": event.data["code"], "message": shown["reason"]}
    return shown


async def runs_get(space: Space, asked: params.ById) -> Json:
    return await _outcome(space, await space.run(asked.id))


async def runs_list(space: Space, asked: params.FindRuns) -> Json:
    runs = await space.internals.runs(
        statuses=asked.status and {asked.status},
        agent=asked.agent,
        thread=asked.thread and space.thread(asked.thread),
        prefix=space.prefix if asked.roots or not space.is_owner else None,
        after=asked.after and (await space.run(asked.after)).id,
        limit=asked.limit + 1,
    )
    return views.page([views.run(space, await space.internals.state(run)) for run in runs], asked.limit)


async def runs_tree(space: Space, asked: params.ById) -> Json:
    """Each run comes before its children. A detached one begins another tree, which is not entered."""
    items: list[Json] = []
    ahead = [((await space.run(asked.id)).id, 0, False)]
    while ahead and len(items) < MAX_TREE:
        id, depth, detached = ahead.pop()
        run = await space.internals.run(id)
        if not run or not run.thread.startswith(space.prefix):
            continue
        items.append(
            {**views.run(space, await space.internals.state(run)), "depth": depth, "detached": detached}
        )
        if not detached:
            children = {
                event.data["child"]: bool(event.data.get("detached"))
                async for event in (await space.rt.get(id)).events(follow=False)
                if event.kind is Kind.CHILD_STARTED
            }
            ahead += [(child, depth + 1, apart) for child, apart in reversed(children.items())]
    return {"items": items, "truncated": bool(ahead)}


async def runs_events(space: Space, asked: params.Events) -> Json:
    run, items = await space.run_to_read(asked.id), list[Json]()
    async for event in (await space.rt.get(run.id)).events(asked.after, follow=False):
        items.append(views.event(space, event, space.reads(run)))
        if len(items) > asked.limit:
            break
    return views.page(items, asked.limit, "seq")


async def runs_cancel(space: Space, asked: params.Cancel) -> Json:
    run = await space.run_to_change(asked.id)
    if asked.force:
        space.require_owner("force a cancel, as it skips the run's clean-up")
    await (await space.rt.get(run.id)).cancel(asked.reason, force=asked.force)
    return await _outcome(space, run)


async def runs_resume(space: Space, asked: params.ById) -> Json:
    run = await space.run_to_change(asked.id)
    await space.internals.count(space.caller)
    await (await space.rt.get(run.id)).resume()
    return await _outcome(space, run)


async def runs_signal(space: Space, asked: params.Signal) -> Json:
    run = await space.run_to_change(asked.id)
    space.check_signal(asked.name)
    await (await space.rt.get(run.id)).signal(asked.name, from_json(asked.value), id=asked.signal_id)
    return {}
