"""The methods of topics, schedules and pauses, and those that describe the service."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.arriving import from_json
from perdure.agents.values import schema_of
from perdure.fabric.internals import schedules
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.agent.extensions import Health
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import NotAllowed
from perdure.serving.gateway import params
from perdure.serving.gateway.access import CallerScope
from perdure.serving.gateway.errors import NotFound
from perdure.serving.gateway.inputs import input_for
from perdure.serving.gateway.views import Json


async def topics_follow(scope: CallerScope, asked: params.Follower) -> Json:
    await scope.check_agent(asked.agent)
    await scope.rt.follow(asked.agent, asked.topic, thread=asked.thread)
    return {}


async def topics_unfollow(scope: CallerScope, asked: params.Follower) -> Json:
    await scope.rt.unfollow(asked.agent, asked.topic, thread=asked.thread)
    return {}


async def topics_publish(scope: CallerScope, asked: params.Publish) -> Json:
    return {
        "count": await scope.rt.publish(
            asked.topic, from_json(asked.payload), id=asked.id, caller=scope.caller
        )
    }


async def schedules_list(scope: CallerScope, _: params.Params) -> Json:
    items = []
    for schedule in await scope.rt.schedules():
        last = await scope.internals.run(schedule.last_run_id) if schedule.last_run_id else None
        started = last and datetime.fromtimestamp(last.created_at, UTC)
        items.append(plain(schedule) | plain({"last_status": last and last.status, "last_at": started}))
    return {"items": items}


async def schedules_set(scope: CallerScope, asked: params.SetSchedule) -> Json:
    await scope.check_agent(asked.agent)
    await scope.internals.count(scope.caller)
    input = input_for(scope, asked.agent, asked.input)
    start = scope.internals.scheduled_start(asked.agent, input, scope.caller, asked.thread)
    options = asked.model_dump(include={"cron", "tz", "overlap", "catch_up", "replace"})
    await schedules.upsert(scope.internals.store, scope.tenant, asked.name, start, **options)
    return {}


async def schedules_edit(scope: CallerScope, asked: params.EditSchedule) -> Json:
    store = scope.internals.store
    stored = await schedules.get(store, scope.tenant, asked.name)
    if stored is None:
        raise NotFound(f"There is no schedule {asked.name}. Add it with schedules.set.")
    await scope.internals.count(scope.caller)
    changes = asked.model_dump(exclude={"name", "input"}, exclude_none=True)
    if "input" in asked.model_fields_set:
        input = input_for(scope, stored.agent, asked.input)
        changes["input"] = scope.internals.scheduled_start(stored.agent, input, scope.caller).data["input"]
    await schedules.edit(store, scope.tenant, asked.name, changes)
    return {}


async def schedules_delete(scope: CallerScope, asked: params.OfSchedule) -> Json:
    return {"count": int(await scope.rt.unschedule(asked.name))}


async def pauses_list(scope: CallerScope, _: params.Params) -> Json:
    return {"items": plain(await scope.rt.pauses())}


async def pauses_pause(scope: CallerScope, asked: params.Paused) -> Json:
    if asked.agent is not None:
        await scope.check_agent(asked.agent)
    await scope.internals.count(scope.caller)
    await scope.rt.pause(asked.agent)
    return {}


async def pauses_unpause(scope: CallerScope, asked: params.Paused) -> Json:
    await scope.internals.count(scope.caller)
    return {"count": int(await scope.rt.unpause(asked.agent))}


async def agents_list(scope: CallerScope, _: params.Params) -> Json:
    live = await scope.internals.workers() if scope.is_operator else ()
    workers = Counter(name for worker in live for name in worker.agents)
    report = await scope.rt.health() if scope.is_owner else {}
    # Two augments can have one name. The report is in their order, and is empty without a worker.
    health = dict(zip(map(id, scope.internals.augments), report.items(), strict=False))
    items = []
    for name in await scope.agents():
        agent = scope.internals.agents.get(name)
        item = _outline(name, agent)
        if scope.is_owner:
            item |= _owner_details(agent, health)
        if scope.is_operator:
            item["workers"] = workers[name]
        items.append(item)
    return {"items": items}


def kind_of(agent: AgentProtocol[Any] | None) -> str | None:
    """None stands for an agent that only a worker has."""
    if agent is None:
        return None
    return "agent" if isinstance(agent, Agent) else "workflow"


def _outline(name: str, agent: AgentProtocol[Any] | None) -> Json:
    input = agent.profile.input if agent else None
    return {
        "name": name,
        "kind": kind_of(agent),
        "description": agent.profile.description if agent else "",
        "takes_input": agent is None or input is not None,
        "input_schema": None if input is None else plain(schema_of(input)),
    }


def _owner_details(agent: Any, health: dict[int, tuple[str, Health]]) -> Json:
    augments = agent.profile.extensions.augments if agent else ()
    return {
        "tools": [_tool(each) for each in agent.tools.values()] if isinstance(agent, Agent) else [],
        "models": list(agent.profile.models) if agent else [],
        "health": plain(dict(health[id(each)] for each in augments if id(each) in health)),
    }


def _tool(tool: Any) -> Json:
    rules = getattr(tool, "rules", None)
    return {
        "name": tool.spec.name,
        "description": tool.spec.description,
        "parameters": plain(tool.spec.schema),
        "effect": rules and rules.effect.value,
        "trust": rules and rules.trust.value,
        "approval": getattr(tool, "asks_for_approval", "never"),
    }


async def workers_list(scope: CallerScope, _: params.Params) -> Json:
    if not scope.is_operator:
        raise NotAllowed("Workers serve every tenant, so only the default tenant's owner may list them.")
    return {"items": plain(await scope.internals.workers())}


async def tenants_list(scope: CallerScope, _: params.Params) -> Json:
    if not scope.is_operator:
        raise NotAllowed("Only the default tenant's owner may list the tenants.")
    return {"items": await scope.internals.tenants()}


async def stats_get(scope: CallerScope, asked: params.Figures) -> Json:
    return dict(plain(await scope.rt.stats(since=asked.since, agent=asked.agent)))


async def stats_failures(scope: CallerScope, asked: params.Figures) -> Json:
    counts = await scope.internals.failures(asked.since, asked.agent)
    return {"items": [{"code": code, "runs": runs} for code, runs in counts.items()]}


async def metrics_get(scope: CallerScope, _: params.Params) -> Json:
    if not scope.is_operator:
        raise NotAllowed("The metrics cover every tenant, so only the default tenant's owner may read them.")
    return {"items": plain(await scope.internals.metrics())}


async def me_get(scope: CallerScope, _: params.Params) -> Json:
    caller = scope.caller
    return {
        "tenant": scope.tenant,
        "caller": caller.id,
        "trust": caller.trust.value,
        "roles": [*caller.roles],
        "all_tenants": scope.identity.all_tenants,
    }
