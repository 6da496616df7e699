"""Which recorded policies a worker lacks, and how other processes learn of that.

A worker that lacks any leaves a report in the database. Reports only explain and route runs: whether a
worker may execute a run is decided by that worker, from the record itself.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.delegation import Handoff
from perdure.agents.policy_names import names_of
from perdure.agents.script import ScriptWorkflow
from perdure.fabric.log.events import Inherited
from perdure.fabric.policy_record import required_policies
from perdure.fabric.policy_record.required_policies import Required
from perdure.fabric.storage.register import EVERY_TENANT, RecordSet
from perdure.fabric.storage.store import Store
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.commands import command
from perdure.kernel.tools.policy import Policy

Agents = Mapping[str, AgentProtocol[Any]]
Gaps = dict[str, list[str]]
"""By agent, the names of its recorded policies that are missing."""

_PLACE = (EVERY_TENANT, "missing-policies")


def applied(agent: AgentProtocol[Any] | None, shared: Sequence[Policy]) -> set[str]:
    """The names of a worker's policies for an agent. For one that it lacks, only the `shared` ones apply."""
    return names_of([*shared, *(agent.profile.extensions.policies if agent else ())])


def ancestors(start: Inherited) -> list[str]:
    """The agents above a run whose policies hold in it too. Format 1 stored only `governors`."""
    return [*start.get("ancestors", start.get("governors", ()))]


@dataclass(frozen=True)
class Missing:
    """What one worker lacks."""

    by_agent: dict[str, Gaps] = field(default_factory=dict)
    """For each agent that it must not execute, the gaps of that agent and of those that act in its runs."""

    @classmethod
    def find(
        cls, required: Required, agents: Agents, shared: Sequence[Policy], others: Collection[str] = ()
    ) -> "Missing":
        """Compare the record with a worker's agents and the policies that they all have.

        `others` are agents that the worker does not have, and whose children it has met.
        """
        have = {name: applied(agents.get(name), shared) for name in (*agents, *others)}
        gaps: Gaps = {}
        for policy, governed in required.items():
            for name in governed:
                if name in have and policy not in have[name]:
                    gaps.setdefault(name, []).append(policy)
        if not gaps:
            return cls()
        found = {name: {each: gaps[each] for each in _actors(name, agents) if each in gaps} for name in have}
        return cls({name: each for name, each in found.items() if each})

    def own(self, agent: str) -> list[str]:
        """The missing policies of this agent itself."""
        return self.by_agent.get(agent, {}).get(agent, [])

    def for_run(self, agent: str, above: Iterable[str] = ()) -> Gaps:
        """What keeps the worker from a run of this agent, beneath those agents."""
        inherited = {name: self.own(name) for name in above if self.own(name)}
        return self.by_agent.get(agent, {}) | inherited

    def explain(self, required: Required, gaps: Gaps | None = None) -> str:
        """The end of a sentence about the worker, and the ways out. By default it covers every agent."""
        gaps = self.for_run("", self.by_agent) if gaps is None else gaps
        by_policy: dict[str, list[str]] = {}
        for agent, policies in sorted(gaps.items()):
            for policy in policies:
                by_policy.setdefault(policy, []).append(agent)
        lacks = " and ".join(f"the policy {name} of {', '.join(of)}" for name, of in by_policy.items())
        commands = [each for name, of in by_policy.items() for each in self._retiring(required, name, of)]
        return (
            f"lacks {lacks}. Give every worker the same policies, as one perdure.App does. "
            f"To drop a policy on purpose: {' && '.join(commands)}"
        )

    def _retiring(self, required: Required, policy: str, agents: list[str]) -> list[str]:
        """The commands that retire a policy. An agent for which the worker may still have it goes on
        requiring it.
        """
        if all(policy in self.own(each) for each in required.get(policy, ())):
            return [command("policies retire", policy, tenant=None)]
        return [command("policies retire", policy, agent=each, tenant=None) for each in agents]


def _actors(name: str, agents: Agents) -> list[str]:
    """An agent, and those that can act in its runs: by a handoff, or as the one that a script serves."""
    found = [name]
    for each in found:  # which grows, so that a handoff's own handoffs are followed
        agent = agents.get(each)
        if isinstance(agent, ScriptWorkflow) and agent.owner_agent:
            return [name, agent.owner_agent]
        if isinstance(agent, Agent):
            targets = {tool.target for tool in agent.tools.values() if isinstance(tool, Handoff)}
            found += sorted(targets.difference(found))
    return found


async def report(store: Store, worker: str, missing: Missing) -> None:
    """Say what a live worker lacks, and remove the reports of workers that have gone."""
    records = RecordSet(store, *_PLACE)
    # A worker is live before it reports, so the reports are read first.
    slips = {slip.key: slip async for slip in records.all()}
    live = {each.id for each in await store.scheduler.workers()}
    if missing.by_agent:
        await records.put(worker, {"missing": missing.by_agent}, slips.pop(worker, None))
    for key in slips:
        if key == worker or key not in live:
            await records.remove(key)


async def reports(store: Store) -> dict[str, Missing]:
    """What each worker has said that it lacks, by its id. Some of the workers may have gone."""
    slips = RecordSet(store, *_PLACE).all()
    return {slip.key: Missing(store.codec.decode(slip.data)["missing"]) async for slip in slips}


async def has_worker(store: Store, agent: str, above: Sequence[str] = ()) -> bool:
    """Whether some live worker has the agent, and has reported no gap that would keep it from the run."""
    reported = await reports(store)
    return any(not missing.for_run(agent, above) for missing in await _of_workers(store, agent, reported))


async def why_unclaimed(store: Store, agent: str) -> str:
    """What to add to a queued run's reason, if every live worker of its agent lacks a policy."""
    reported = await reports(store)
    if not any(missing.for_run(agent) for missing in reported.values()):
        return ""
    workers = await _of_workers(store, agent, reported)
    if not workers or not all(missing.for_run(agent) for missing in workers):
        return ""
    explanation = workers[0].explain(await required_policies.read(store), workers[0].for_run(agent))
    return f"; no live worker may execute {agent}: one {explanation}"


async def _of_workers(store: Store, agent: str, reported: Mapping[str, Missing]) -> list[Missing]:
    workers = await store.scheduler.workers()
    return [reported.get(worker.id, Missing()) for worker in workers if agent in worker.agents]
