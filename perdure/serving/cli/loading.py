"""From a declared name, `file.py`, `file.py:attribute` or `module:attribute` to agents and their App."""

import difflib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard, cast

from perdure.agents.foreign.unwrapped import unwrapped
from perdure.agents.registry import registered
from perdure.infrastructure.serving_factory import App, ConfigFile, load, nearest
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
    """The first agent in perdure.toml, which is meant where none is named."""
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
    # 0.85 takes one wrong letter in a name of seven, and few ordinary words.
    return bool(names) and not is_code and not difflib.get_close_matches(word, names, 1, 0.85)


def load_all(names: Sequence[str] | None) -> App:
    """The agents that these name, or without any, all that are declared, with the App of their files."""
    if not names:
        default_name()
        return App(agents=_team().everyone())
    agents = [agent for name in names for agent in load_agents(name)]
    apps = {app: name for name in names if (app := load_app(name))}
    if len(apps) > 1:
        raise ConfigError(
            f"{' and '.join(apps.values())} have different Apps, and a process runs one. "
            "Start a process for each, or put all the agents in one App."
        )
    return replace(next(iter(apps), App()), agents=agents)


def load_app(name: str) -> App | None:
    """The App of a name's file. Naming an agent in place of the App does not get round the App's rules."""
    if name in declared_names():
        return None
    source, attribute = _split(name)
    module = _import(source)
    if _is_app(named := vars(module).get(attribute)):
        return named
    apps = {value: each for each, value in vars(module).items() if _is_app(value)}
    if len(apps) <= 1:
        return next(iter(apps), None)
    owners = [app for app in apps if _has(app, named)]
    if len(owners) != 1:
        choices = ", ".join(f"{source}:{each}" for each in apps.values())
        raise ConfigError(f"{source} has {len(apps)} Apps. Name one: {choices}.")
    return owners[0]


def _has(app: App, agent: Any) -> bool:
    return any(each is agent for each in registered(app.agents, complete=False).values())


def offered_names(names: Sequence[str] | None) -> set[str]:
    """The agents that `serve` lets users start.

    An agent that another calls is left out, as starting it directly would get round its caller's rules.
    """
    if not names:
        return _outermost(_team().everyone())
    offered = set()
    for name in names:
        if name in declared_names():
            offered.add(name)
        elif _split(name)[1] or (load_app(name) or App()).agents:
            offered |= {agent.name for agent in load_agents(name)}
        else:
            offered |= _outermost(load_agents(name))
    return offered


def _outermost(agents: Sequence[AgentProtocol[Any]]) -> set[str]:
    """The names of the agents that no other calls. Agents that hand off to each other all count."""
    known = registered(agents, complete=False)

    def reached(name: str) -> set[str]:
        found = [name]
        for each in found:
            onward = {getattr(other, "name", str(other)) for other in known[each].profile.reaches}
            found += (onward & known.keys()) - set(found)
        return set(found)

    reach = {agent.name: reached(agent.name) for agent in agents}
    return {name for name in reach if all(other in reach[name] for other in reach if name in reach[other])}


def load_agents(name: str) -> list[AgentProtocol[Any]]:
    """The agents that a name stands for.

    With an attribute, that is the agent or list that it holds. Without one, it is the agents of the file's
    App, or else all at the top of the file.
    """
    if name in declared_names():
        return list(_team().around(name))
    source, attribute = _split(name)
    module = _import(source)
    app = load_app(name)
    found = _choices(module, app)
    if not attribute or _is_app(vars(module).get(attribute)):
        if app and app.agents:
            return list(app.agents)
        if not found:
            for variable, value in vars(module).items():
                if advice := unwrapped(value):
                    raise ConfigError(f"{source}:{variable} is {advice}")
            raise ConfigError(f"{source} has no agent. Define one at its top level: agent = Agent(...).")
        return list(found.values())
    if attribute in found:
        return [found[attribute]]
    if not hasattr(module, attribute):
        raise ConfigError(f"{source} has no {attribute}. Its agents are: {', '.join(found) or 'none'}.")
    value = getattr(module, attribute)
    if advice := unwrapped(value):
        raise ConfigError(f"{name} is {advice}")
    agents = list(value) if isinstance(value, list | tuple) else [value]
    if not agents or not all(map(_is_agent, agents)):
        raise ConfigError(f"{name} is a {type(value).__name__}. Name an agent, a list of agents or an App.")
    return agents


def load_agent(name: str) -> AgentProtocol[Any]:
    first, *others = load_agents(name)
    if others and name not in declared_names():
        source = _split(name)[0]
        choices = ", ".join(f"{source}:{each}" for each in _choices(_import(source), load_app(name)))
        raise ConfigError(f"{name} has {len(others) + 1} agents. Name one: {choices or 'file.py:attribute'}.")
    return first


def load_neighbours(name: str) -> list[AgentProtocol[Any]]:
    """The App's agents, and all at the top of the named agent's file, alone or in a list or dict."""
    if name in declared_names():
        return load_agents(name)
    found = {id(each): each for each in (load_app(name) or App()).agents}
    for value in vars(_import(_split(name)[0])).values():
        held = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        found |= {id(each): each for each in held if _is_agent(each)}
    return list(found.values())


def load_function(name: str) -> Callable[..., Any]:
    source, attribute = _split(name)
    found = vars(_import(source)).get(attribute) if attribute else None
    if not callable(found):
        raise ConfigError(f"{name} is no function. Name one as file.py:function or module:function.")
    return cast(Callable[..., Any], found)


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
    """The file or module, and the attribute, which is "" if there is none."""
    source, _, attribute = name.rpartition(":")
    return (source, attribute) if source and attribute.isidentifier() else (name, "")


def _is_agent(value: Any) -> bool:
    # The class is asked first, because a lazy proxy among a module's names may raise when it is touched.
    return hasattr(type(value), "admit") and isinstance(value, AgentProtocol)


def _is_app(value: Any) -> TypeGuard[App]:
    return issubclass(type(value), App)


def _choices(module: ModuleType, app: App | None) -> dict[str, AgentProtocol[Any]]:
    """The agents of a file, each under the word that names it after a colon."""
    at_top = _agents_in(module)
    if not (app and app.agents):
        return at_top
    attributes = {id(agent): attribute for attribute, agent in at_top.items()}
    return {attributes.get(id(agent), agent.name): agent for agent in app.agents}


def _agents_in(module: ModuleType) -> dict[str, AgentProtocol[Any]]:
    unique = {id(value): (name, value) for name, value in vars(module).items() if _is_agent(value)}
    return dict(unique.values())


def _import(source: str) -> ModuleType:
    return imported(source, declared_names(), Path())
