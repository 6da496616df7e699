"""From a declared name, `file.py`, `file.py:attribute` or `module:attribute` to agents."""

import difflib
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from perdure.infrastructure.serving_factory import ConfigFile, load, nearest
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError
from perdure.serving.cli.importing import imported

if TYPE_CHECKING:
    from perdure.serving.declared.team import Team


def declared_names() -> list[str]:
    file = ConfigFile()
    if not isinstance(agents := file.values.get("agents", {}), dict):
        raise ConfigError(f"{file.place(('agents',))} is wrong. Give each agent a table: [agents.NAME].")
    return list(agents)


def default_name() -> str:
    """The agent that is meant where none is named."""
    if not (names := declared_names()):
        load()  # a misspelt [agents] is an unknown setting
        raise ConfigError(
            "No agent is named, and perdure.toml declares none. Name one as file.py, or run `perdure init`."
        )
    return names[0]


def is_prompt(word: str) -> bool:
    """Whether a lone argument is for the default agent, rather than an agent's name or a slip for one."""
    names = declared_names()
    is_code = re.fullmatch(r"\S+\.py|[\w./\\-]+:[A-Za-z_]\w*", word)
    if not (names or is_code):
        load()
    return bool(names) and not is_code and not difflib.get_close_matches(word, names, 1, 0.85)


def load_all(names: Sequence[str] | None) -> list[AgentProtocol[Any]]:
    """The agents that these name, or without any, all that are declared."""
    if names:
        return [agent for name in names for agent in load_agents(name)]
    default_name()
    return list(_team().everyone())


def load_agents(name: str) -> list[AgentProtocol[Any]]:
    """The agent or list that the attribute holds, or without one, every agent at the top of the file."""
    if name in declared_names():
        return list(_team().around(name))
    source, attribute = _split(name)
    module = _import(source)
    found = _agents_in(module)
    if not attribute:
        if not found:
            raise ConfigError(f"{source} has no agent. Define one at its top level: agent = Agent(...).")
        return list(found.values())
    if not hasattr(module, attribute):
        raise ConfigError(f"{source} has no {attribute}. Its agents are: {', '.join(found) or 'none'}.")
    value = getattr(module, attribute)
    agents = list(value) if isinstance(value, list | tuple) else [value]
    if not agents or not all(map(_is_agent, agents)):
        raise ConfigError(f"{name} is a {type(value).__name__}. Name an agent, or a list of agents.")
    return agents


def load_agent(name: str) -> AgentProtocol[Any]:
    first, *others = load_agents(name)
    if others and name not in declared_names():
        source = _split(name)[0]
        choices = ", ".join(f"{source}:{attribute}" for attribute in _agents_in(_import(source)))
        raise ConfigError(f"{name} has {len(others) + 1} agents. Name one: {choices or 'file.py:attribute'}.")
    return first


def load_neighbours(name: str) -> list[AgentProtocol[Any]]:
    """Every agent at the top of the named agent's file, alone or in a list or dict."""
    if name in declared_names():
        return load_agents(name)
    found: dict[int, AgentProtocol[Any]] = {}
    for value in vars(_import(_split(name)[0])).values():
        held = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        found |= {id(each): each for each in held if _is_agent(each)}
    return list(found.values())


@functools.cache
def _team() -> "Team":
    # Commands that load no declared agent start sooner without the capabilities.
    from perdure.serving.declared.team import Team

    return Team(ConfigFile(), _load_tools)


def _load_tools(name: str) -> list[Any]:
    source, attribute = _split(name)
    names = vars(imported(source, declared_names(), ConfigFile().folder))
    if attribute not in names:
        public = [each for each, value in names.items() if callable(value) and not each.startswith("_")]
        raise ConfigError(f"{source} has no {attribute}. {nearest(attribute, public, 'functions')}")
    value = names[attribute]
    return list(value) if isinstance(value, list | tuple) else [value]


def _split(name: str) -> tuple[str, str]:
    source, _, attribute = name.rpartition(":")
    return (source, attribute) if source and attribute.isidentifier() else (name, "")


def _is_agent(value: Any) -> bool:
    # The class is asked first, because a lazy proxy among a module's names may raise when it is touched.
    return hasattr(type(value), "admit") and isinstance(value, AgentProtocol)


def _agents_in(module: ModuleType) -> dict[str, AgentProtocol[Any]]:
    unique = {id(value): (name, value) for name, value in vars(module).items() if _is_agent(value)}
    return dict(unique.values())


def _import(source: str) -> ModuleType:
    return imported(source, declared_names(), Path())
