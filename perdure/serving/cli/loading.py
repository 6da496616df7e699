"""From `file.py`, `file.py:attribute` or `module:attribute` to agents."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError

FORMS = "file.py, file.py:attribute or module:attribute"


def load_agents(name: str) -> list[AgentProtocol[Any]]:
    """The agent or list that the attribute holds, or without one, every agent at the top of the file."""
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
    if others:
        source = _split(name)[0]
        choices = ", ".join(f"{source}:{attribute}" for attribute in _agents_in(_import(source)))
        raise ConfigError(f"{name} has {len(others) + 1} agents. Name one: {choices or 'file.py:attribute'}.")
    return first


def load_neighbours(name: str) -> list[AgentProtocol[Any]]:
    """Every agent at the top of the named agent's file, alone or in a list or dict."""
    found: dict[int, AgentProtocol[Any]] = {}
    for value in vars(_import(_split(name)[0])).values():
        held = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        found |= {id(each): each for each in held if _is_agent(each)}
    return list(found.values())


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
    if source.endswith(".py"):
        if not os.path.isfile(source):
            raise ConfigError(f"There is no file {source}. Name an agent as {FORMS}.")
        return _explained(source, lambda: _import_file(Path(source).resolve()))
    if not all(part.isidentifier() for part in source.split(".")):
        raise ConfigError(f"{source!r} is no Python file or module. Name an agent as {FORMS}.")
    _search_first(Path.cwd())
    return _explained(source, lambda: importlib.import_module(source))


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import_file(path: Path) -> ModuleType:
    _search_first(path.parent)
    # Under its own name, a neighbour that imports it gets the same agents. That name may be taken.
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _explained(source: str, load: Callable[[], ModuleType]) -> ModuleType:
    try:
        return load()
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise ConfigError(f"There is no module {source}. Name an agent as {FORMS}.") from None
        problem = f"{type(error).__name__}: {error}"
        raise ConfigError(f"{source} could not be imported{_place(error)}. {problem}") from None


def _place(error: BaseException) -> str:
    """The innermost statement at the top of a module, which is the user's line rather than a library's."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
