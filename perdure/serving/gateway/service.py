"""The methods of topics and schedules, and those that describe the service."""

from collections import Counter
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.arriving import from_json
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.agent.extensions import Health
from perdure.kernel.core.errors import NotAllowed
from perdure.serving.gateway import params
from perdure.serving.gateway.inputs import input_for
from perdure.serving.gateway.space import Space
from perdure.serving.gateway.views import Json


async def topics_follow(space: Space, asked: params.Follower) -> Json:
    await space.check_agent(asked.agent)
    await space.rt.follow(asked.agent, asked.topic, thread=asked.thread)
    return {}


async def topics_unfollow(space: Space, asked: params.Follower) -> Json:
    await space.rt.unfollow(asked.agent, asked.topic, thread=asked.thread)
    return {}


async def topics_publish(space: Space, asked: params.Publish) -> Json:
    return {
        "count": await space.rt.publish(
            asked.topic, from_json(asked.payload), id=asked.id, caller=space.caller
        )
    }


async def schedules_list(space: Space, _: params.Params) -> Json:
    return {"items": plain(await space.rt.schedules())}


async def schedules_set(space: Space, asked: params.SetSchedule) -> Json:
    await space.check_agent(asked.agent)
    await space.internals.count(space.caller)
    options = asked.model_dump(exclude={"name", "agent", "input"})
    input = input_for(space, asked.agent, asked.input)
    await space.rt.schedule(asked.name, asked.agent, input, caller=space.caller, **options)
    return {}


async def schedules_delete(space: Space, asked: params.OfSchedule) -> Json:
    return {"count": int(await space.rt.unschedule(asked.name))}


async def agents_list(space: Space, _: params.Params) -> Json:
    live = await space.internals.workers() if space.sees_workers else ()
    workers = Counter(name for worker in live for name in worker.agents)
    report = await space.rt.health() if space.is_owner else {}
    # Two augments can have one name. The report is in their order, and is empty without a worker.
    health = dict(zip(map(id, space.internals.augments), report.items(), strict=False))
    items = []
    for name in await space.agents():
        agent = space.internals.agents.get(name)
        kind = agent and ("agent" if isinstance(agent, Agent) else "workflow")
        item: Json = {"name": name, "kind": kind, "description": agent.profile.description if agent else ""}
        if space.is_owner:
            item |= _workings(agent, health)
        if space.sees_workers:
            item["workers"] = workers[name]
        items.append(item)
    return {"items": items}


def _workings(agent: Any, health: dict[int, tuple[str, Health]]) -> Json:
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
    }


async def workers_list(space: Space, _: params.Params) -> Json:
    if not space.sees_workers:
        raise NotAllowed("Workers serve every tenant, so only the default tenant's owner may list them.")
    return {"items": plain(await space.internals.workers())}


async def stats_get(space: Space, asked: params.Figures) -> Json:
    return dict(plain(await space.rt.stats(since=asked.since, agent=asked.agent)))


async def me_get(space: Space, _: params.Params) -> Json:
    caller = space.caller
    return {
        "tenant": space.tenant,
        "caller": caller.id,
        "trust": caller.trust.value,
        "roles": [*caller.roles],
    }
