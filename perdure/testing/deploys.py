"""Whether today's code can continue the runs that are stored."""

from dataclasses import replace
from typing import Any

from perdure.agents.registry import registered
from perdure.fabric.run import Run
from perdure.fabric.runtime import Runtime
from perdure.fabric.views.replay_check import Divergence, check_unfinished, divergence
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError


async def check_replay(source: Run[Any] | Runtime, /, *agents: AgentProtocol[Any]) -> int:
    """Replay a run, or a runtime's unfinished runs, against today's code, and give their number.

    The runtime that `connect` gave covers every tenant, and `rt.tenant(name)` covers one.
    `agents` take the place of the runtime's own. Nothing is performed or written, so this can look at a
    production database before a deploy. Raises `AssertionError`, naming each run that would be blocked.
    """
    known = {**source._services.agents, **registered(agents, complete=False)}
    services = replace(source._services, agents=known)
    if isinstance(source, Run):
        run = await services.store.run(source._tenant, source.id)
        if run.agent not in known:
            raise ConfigError(f"Run {run.id} is of the agent {run.agent}. Give that agent to check_replay.")
        if found := await divergence(services, run):
            raise AssertionError(_described(found))
        return 1
    report = await check_unfinished(services, None if source._sees_all_tenants else source._tenant)
    if report.diverged:
        raise AssertionError("\n".join(map(_described, report.diverged)))
    return report.checked


def _described(run: Divergence) -> str:
    return f"Run {run.run_id} of {run.agent}, in the tenant {run.tenant}, would be blocked: {run.reason}."
