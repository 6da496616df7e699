"""The agents that a runtime has, by name."""

import logging
from collections.abc import Collection, Iterable
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.gate import misspelt
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.tools.policy import Policy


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


def check_tools(agents: Collection[AgentProtocol[Any]], policies: Iterable[Policy]) -> None:
    """Once the augments have started. One may have added a name that clashes, which raises `ConfigError`."""
    tools = {name for agent in agents if isinstance(agent, Agent) for name in agent.tools}
    every = [*policies, *(each for agent in agents for each in agent.profile.extensions.policies)]
    for name, near in dict.fromkeys(misspelt(every, tools)):
        logging.getLogger("perdure").warning(
            "A policy names the tool %s, which no agent has. Did you mean %s?", name, near
        )


def check_is_registered(agent: AgentProtocol[Any] | str, known: AgentProtocol[Any] | None) -> None:
    """A run names its agent, so the one that is registered would run in place of this one."""
    if known is not None and known is not agent and not isinstance(agent, str):
        raise ConfigError(
            f"This runtime has another agent named {agent.name}. Give the object that is in "
            "connect(agents=...), or its name. To use the new one, connect again with it."
        )
