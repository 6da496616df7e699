"""The agents that a runtime has, by name."""

import inspect
from collections.abc import Collection, Iterable
from contextlib import suppress
from types import CodeType
from typing import Any, TypeGuard

from perdure.agents.agent import Agent
from perdure.agents.foreign.unwrapped import unwrapped
from perdure.agents.policies import check_spelling, name_of_tool
from perdure.agents.workflow import Workflow
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.tools.policy import Policy


def has_our_loop(agent: object) -> TypeGuard[Agent[Any]]:
    """Whether it can be handed off to, and steered."""
    return isinstance(agent, Agent) and not agent.is_guest


def as_list(agents: Iterable[AgentProtocol[Any]]) -> list[Any]:
    """`agents=` may be a single agent. Its items are not checked yet."""
    return [agents] if isinstance(agents, AgentProtocol | str) or unwrapped(agents) else list(agents)


def registered(agents: Iterable[AgentProtocol[Any]], *, complete: bool) -> dict[str, AgentProtocol[Any]]:
    """The agents by name, with all that they reach. If `complete`, each handoff by name must lead to one."""
    registry: dict[str, AgentProtocol[Any]] = {}
    queue = as_list(agents)
    for agent in queue:
        if advice := unwrapped(agent):
            raise ConfigError(f"Perdure was given {advice}")
        if not isinstance(agent, AgentProtocol):
            raise ConfigError(f"agents= holds {agent!r}, which is no agent. Give Agents or workflows.")
        if agent.name not in registry:
            registry[agent.name] = agent
            queue += [each for each in agent.profile.reaches if not isinstance(each, str)]
        elif registry[agent.name] is not agent:
            raise ConfigError(f"Two agents are named {agent.name}. Rename one.")
    if not complete:
        return registry
    for agent in registry.values():
        for name in agent.profile.reaches:
            if isinstance(name, str) and not has_our_loop(registry.get(name)):
                raise ConfigError(
                    f"Agent {agent.name} hands off to {name}, which is no Agent of this runtime. "
                    "Add it to connect(agents=...)."
                )
    return registry


def check_tools(agents: Collection[AgentProtocol[Any]], policies: Iterable[Policy]) -> None:
    """Raise `ConfigError` if tools' names clash or are misspelt. Call it once the augments have started."""
    tools = {name for agent in agents for name in (agent.name, *_callable_by(agent))}
    every = [*policies, *(each for agent in agents for each in agent.profile.extensions.policies)]
    check_spelling(every, tools)


def _callable_by(agent: AgentProtocol[Any]) -> Iterable[str]:
    """The names of an agent's tools. A workflow lists none, so they are taken from what its body mentions."""
    if isinstance(agent, Agent):
        return agent.tools
    body = inspect.unwrap(agent.fn) if isinstance(agent, Workflow) else None
    if not inspect.isfunction(body):
        return ()
    names = _names_in(body.__code__)
    mentioned = [body.__globals__.get(name) for name in names]
    for cell in body.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            mentioned.append(cell.cell_contents)
    # As in `ctx.call(billing.refund)`.
    mentioned += [vars(each).get(name) for each in mentioned if inspect.ismodule(each) for name in names]
    return [name for each in mentioned if (name := name_of_tool(each))]


def _names_in(code: CodeType) -> set[str]:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*map(_names_in, inner))


def check_is_registered(agent: AgentProtocol[Any] | str, known: AgentProtocol[Any] | None) -> None:
    """Refuse an agent that shares its name with a registered one, which would run in its place."""
    if known is not None and known is not agent and not isinstance(agent, str):
        raise ConfigError(
            f"This runtime has another agent named {agent.name}. Give the object that is in "
            "connect(agents=...), or its name. To use the new one, connect again with it."
        )
