"""The agents that a runtime has, by name."""

from collections.abc import Iterable
from typing import Any

from perdure.agents.agent import Agent
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError


def registered(agents: Iterable[AgentProtocol[Any]], *, complete: bool) -> dict[str, AgentProtocol[Any]]:
    """These, and all that they reach. If it must be `complete`, every handoff by name must lead to one."""
    registry: dict[str, AgentProtocol[Any]] = {}
    queue: list[Any] = [agents] if isinstance(agents, AgentProtocol | str) else list(agents)
    for agent in queue:
        if not isinstance(agent, AgentProtocol):
            raise ConfigError(f"agents= holds {agent!r}, which is no agent. Give Agents or workflows.")
        if agent.name not in registry:
            registry[agent.name] = agent
            queue += [each for each in agent.profile.reaches if not isinstance(each, str)]
        elif registry[agent.name] is not agent:
            raise ConfigError(f"Two agents are named {agent.name}. Rename one.")
    for agent in registry.values() if complete else ():
        for name in agent.profile.reaches:
            if isinstance(name, str) and not isinstance(registry.get(name), Agent):
                raise ConfigError(
                    f"Agent {agent.name} hands off to {name}, which is no Agent of this runtime. "
                    "Add it to connect(agents=...)."
                )
    return registry
