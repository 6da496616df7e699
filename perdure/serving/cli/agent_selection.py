"""Which agents a command executes in its own process."""

import re
from dataclasses import replace
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.registry import registered
from perdure.infrastructure.serving_factory import App, resolve
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError
from perdure.serving.cli.loading import load_agent, load_app, load_neighbours
from perdure.serving.cli.terminal import err


def select_agent(name: str | None, model: str) -> AgentProtocol[Any]:
    """Load the named agent or, without a name, make a bare agent on `model`."""
    if name is not None:
        return load_agent(name)
    # An agent's name is stored with its runs, so each model needs one of its own.
    # With the last 58 characters, it fits the 64 that a name may have.
    name = "model-" + re.sub(r"[^A-Za-z0-9_-]", "-", model)[-58:]
    return Agent(name, model=model, omit=["identity"])


def app_of(agent: AgentProtocol[Any], name: str | None) -> App:
    """The App of the named file, if it has one, with the agents that a run of this one needs."""
    app = None if name is None else load_app(name)
    return replace(app or App(), agents=_team_of(agent, name).values())


def _team_of(agent: AgentProtocol[Any], name: str | None) -> dict[str, AgentProtocol[Any]]:
    """The agent, and all that it may call.

    A workflow, or a handoff by name, does not declare whom it calls. Then every usable agent of the same file
    is included.
    """
    team = registered([agent], complete=False)
    reached = [other for each in team.values() for other in (each, *each.profile.reaches)]
    if name is None or all(isinstance(each, Agent) for each in reached):
        return team
    for other in load_neighbours(name):
        try:
            for each in registered([other], complete=False).values():
                for model in each.profile.models:
                    resolve(model)
            team = registered([*team.values(), other], complete=False)
        except ConfigError as error:
            if team.get(other.name) is not other:
                err.say(f"The agent {other.name} is left out, so it cannot be called. {error}")
    return team
