"""The methods of runs."""

from perdure.agents.agent import Agent
from perdure.agents.arriving import from_json
from perdure.fabric.internals import new_id, record_run
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord, Status
from perdure.serving.gateway import params, views
from perdure.serving.gateway.access import CallerScope
from perdure.serving.gateway.inputs import input_for
from perdure.serving.gateway.tokens import digest
from perdure.serving.gateway.views import Json

MAX_TREE = 1000
"""The most runs that `runs.tree` gives. Each costs a reading of its log, so it has a page's bound."""


async def runs_start(scope: CallerScope, asked: params.Start) -> Json:
    await scope.check_agent(asked.agent)
    if asked.input is None and isinstance(scope.internals.agents.get(asked.agent), Agent):
        raise InvalidInput(f'{asked.agent} needs a message. Give one as in "input": "Hello".')
    id = asked.id
    thread = asked.thread
    if asked.metadata:
        scope.require_owner("give metadata, as tools and policies may rely on it")
    if not scope.is_owner:
        id = scope.prefix + (id or new_id("run_"))
        thread = scope.thread(thread or f"thr_{digest(id)[:20]}")  # a repeat must name the same thread
    run = await scope.rt.start(
        asked.agent,
        input_for(scope, asked.agent, asked.input),
        id=id,
        thread=thread,
        caller=scope.caller,
        busy=asked.busy,
        delay=asked.delay,
        metadata=asked.metadata,
    )
    return await outcome(scope, await scope.run(scope.shown(run.id)))


async def outcome(scope: CallerScope, run: RunRecord) -> Json:
    """A run's state, with its output or error if it has one."""
    handle = await scope.rt.get(run.id)
    state = await handle.state()
    shown = views.run(scope, state)
    if state.status in (Status.COMPLETED, Status.FAILED):
        last = (await scope.internals.run(run.id) or run).seq
        async for event in handle.events(last - 1, follow=False):
            if event.kind is Kind.RUN_COMPLETED and scope.can_read(run):
                shown["output"] = plain(event.data["output"])
            elif event.kind is Kind.RUN_FAILED:
                shown["error"] = {"code": event.data["code"], "message": shown["reason"]}
    return shown


async def runs_get(scope: CallerScope, asked: params.ById) -> Json:
    return await outcome(scope, await scope.run(asked.id))


async def runs_tree(scope: CallerScope, asked: params.ById) -> Json:
    """List each run before its children. A detached one begins another tree, which is not entered."""
    items: list[Json] = []
    ahead = [((await scope.run(asked.id)).id, 0, False)]
    while ahead and len(items) < MAX_TREE:
        id, depth, detached = ahead.pop()
        run = await scope.internals.run(id)
        if not run or not run.thread.startswith(scope.prefix):
            continue
        items.append(
            {**views.run(scope, await scope.internals.state(run)), "depth": depth, "detached": detached}
        )
        if not detached:
            children = {
                event.data["child"]: bool(event.data.get("detached"))
                async for event in (await scope.rt.get(id)).events(follow=False)
                if event.kind is Kind.CHILD_STARTED
            }
            ahead += [(child, depth + 1, apart) for child, apart in reversed(children.items())]
    return {"items": items, "truncated": bool(ahead)}


async def runs_events(scope: CallerScope, asked: params.Events) -> Json:
    run = await scope.run_to_read(asked.id)
    items = list[Json]()
    async for event in (await scope.rt.get(run.id)).events(asked.after, follow=False):
        items.append(views.event(scope, event, scope.can_read(run)))
        if len(items) > asked.limit:
            break
    return views.page(items, asked.limit, "seq")


async def runs_record(scope: CallerScope, asked: params.ById) -> Json:
    run = await scope.run(asked.id)
    return (await record_run(await scope.rt.get(run.id))).document()


async def runs_prompt(scope: CallerScope, asked: params.Prompt) -> Json:
    run = await scope.rt.get((await scope.run(asked.id)).id)
    return views.prompt(await run.prompt(asked.step))


async def runs_cancel(scope: CallerScope, asked: params.Cancel) -> Json:
    run = await scope.run_to_change(asked.id)
    if asked.force:
        scope.require_owner("force a cancel, as it skips the run's clean-up")
    await (await scope.rt.get(run.id)).cancel(asked.reason, force=asked.force)
    return await outcome(scope, run)


async def runs_resume(scope: CallerScope, asked: params.ById) -> Json:
    run = await scope.run_to_change(asked.id)
    await scope.internals.count(scope.caller)
    await (await scope.rt.get(run.id)).resume()
    return await outcome(scope, run)


async def runs_rewind(scope: CallerScope, asked: params.Rewind) -> Json:
    run = await scope.run(asked.id)
    await scope.check_agent(run.agent)
    new = await (await scope.rt.get(run.id)).rewind(asked.to, asked.rewind_id)
    return await outcome(scope, await scope.run(new.id))


async def runs_signal(scope: CallerScope, asked: params.Signal) -> Json:
    run = await scope.run_to_change(asked.id)
    scope.check_signal(asked.name)
    await (await scope.rt.get(run.id)).signal(asked.name, from_json(asked.value), id=asked.signal_id)
    return {}
