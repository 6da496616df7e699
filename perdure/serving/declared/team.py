"""From declarations to agents."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from perdure import capabilities
from perdure.agents.agent import Agent
from perdure.agents.router import Model, Router
from perdure.infrastructure.serving_factory import ConfigFile, KeyPath, Settings, merged, nearest
from perdure.kernel.agent.bounds import Budget, ContextLimits, Retry
from perdure.kernel.agent.extensions import Augment
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.llm.client import GenerationOptions
from perdure.serving.declared import schema

# A prompt goes to a provider and may be repeated to a user, so no variable is filled into one.
_PROSE = ("instructions", "description", "persona", "memory")
_BOUNDS = {"options": GenerationOptions, "budget": Budget, "retries": Retry, "context": ContextLimits}

Parts = list[tuple[KeyPath, schema.Role]]
"""The tables that make one agent, each with its place: the defaults, its roles, and its own."""


class Team:
    """Builds the agents of perdure.toml, each once and only when it is needed.

    `find` gives the tools that `file.py:attribute` or `module:attribute` names.
    """

    def __init__(self, file: ConfigFile, find: Callable[[str], list[Any]]) -> None:
        self._file = file
        self._find = find
        values = {key: file.values[key] for key in schema.Declarations.model_fields if key in file.values}
        values = file.expanded(values, verbatim=_PROSE)
        self._declared = file.checked(schema.Declarations, values, Settings.model_fields)
        self._agents: dict[str, Agent[Any]] = {}
        self._servers: dict[str, Augment] = {}

    def everyone(self) -> list[Agent[Any]]:
        return [self._agent(name) for name in self._declared.agents]

    def around(self, name: str) -> list[Agent[Any]]:
        """The named agent, and then every declared one that it leads to."""
        names = [name]
        for each in names:
            reached = [getattr(other, "name", other) for other in self._agent(each).profile.reaches]
            names += [other for other in self._declared.agents if other in reached and other not in names]
        return [self._agent(each) for each in names]

    def _agent(self, name: str, callers: tuple[str, ...] = ()) -> Agent[Any]:
        if name in callers:
            raise ConfigError(
                f"{self._file.place(('agents', callers[-1], 'tools'))} goes in a circle: "
                f"{' > '.join([*callers, name])}. Use handoffs to pass a conversation back."
            )
        if name not in self._agents:
            self._agents[name] = self._build(name, (*callers, name))
        return self._agents[name]

    def _build(self, name: str, callers: tuple[str, ...]) -> Agent[Any]:
        declared = self._declared
        ends: Parts = [(("defaults",), declared.defaults), (("agents", name), declared.agents[name])]
        roles = self._names(ends, "roles", declared.roles, "roles")
        parts: Parts = [ends[0], *((("roles", role), declared.roles[role]) for role in roles), ends[1]]
        values: dict[str, Any] = {}
        for _, part in parts:
            values = merged(values, part.given())
        options = {key: values[key] for key in (*_PROSE, "omit", "concurrency") if key in values}
        options["instructions"] = "\n\n".join(filter(None, (part.instructions.strip() for _, part in parts)))
        for key, kind in _BOUNDS.items():
            with errors_located(self._file, _last(parts, key)):
                options[key] = kind(**values.get(key, {}))
        handoffs = self._names(ends, "handoffs", declared.agents, "agents")
        options["handoffs"] = [each for each in handoffs if each != name]
        options["model"] = self._model(name)
        options["tools"] = list(self._tools(parts, callers))
        options["augments"] = [
            *(
                self._augment(kind, given, _last(parts, "augments", kind))
                for kind, given in values.get("augments", {}).items()
                if given is not None
            ),
            *map(self._server, self._names(parts, "mcp", declared.mcp, "MCP servers")),
            *map(self._remote_agent, self._names(parts, "a2a", declared.a2a, "A2A agents")),
        ]
        with errors_located(self._file, ("agents", name)):
            return Agent(name, **options)

    def _names(self, parts: Parts, key: str, known: Collection[str], plural: str) -> list[str]:
        names = {name: (*path, key) for path, part in parts for name in getattr(part, key)}
        for name, path in names.items():
            with errors_located(self._file, path):
                check_name(name, known, plural)
        return list(names)

    def _model(self, name: str) -> Model:
        own = self._declared.agents[name].model
        if not (model := own or self._declared.defaults.model):
            raise ConfigError(
                f"{self._file.place(('agents', name))} has no model. "
                'Add model = "provider:name" there, or under [defaults].'
            )
        with errors_located(self._file, ("agents", name, "model") if own else ("defaults", "model")):
            tiers = list(model.tiers.values())
            if any(":" not in each for each in (*tiers, *model.fallbacks)):
                raise ConfigError('Write each model as "provider:name".')
            if len(tiers) == 1 and not model.fallbacks:
                return tiers[0]
            return Router(model.tiers, fallbacks=model.fallbacks)

    def _tools(self, parts: Parts, callers: tuple[str, ...]) -> Iterator[Any]:
        for name, path in {name: path for path, part in parts for name in part.tools}.items():
            if name not in self._declared.agents:
                with errors_located(self._file, (*path, "tools")):
                    if ":" not in name:
                        advice = nearest(name, self._declared.agents, "agents")
                        raise ConfigError(f"{name} is neither file.py:attribute nor an agent. {advice}")
                    found = self._find(name)
                yield from found
            elif name != callers[-1] or path[0] == "agents":  # what all share is not for that agent itself
                yield self._agent(name, callers)

    def _augment(self, kind: str, options: dict[str, Any], path: KeyPath) -> Augment:
        with errors_located(self._file, path):
            for secrets in filter(Path.is_file, self._file.env_files):
                # Files and a sandboxed Shell hide it in their root.
                exposed = options.get("sandbox") is False or secrets.is_symlink()
                root = options.get("root") if exposed else None
                for folder in filter(None, [root, *options.get("readable", ())]):
                    if secrets.resolve().is_relative_to(Path(folder).expanduser().resolve()):
                        raise ConfigError(
                            f"The agent could read the keys in {secrets.name}. Give a folder that does not "
                            'hold it, such as "workspace".'
                        )
            augment: Augment = getattr(capabilities, kind.capitalize())(**options)
        return augment

    def _server(self, name: str) -> Augment:
        if name not in self._servers:
            with errors_located(self._file, ("mcp", name)):
                options = self._declared.mcp[name].given()
                if file := options.pop("file", None):
                    self._servers[name] = capabilities.MCP.from_file(file, name, **options)[0]
                else:
                    self._servers[name] = capabilities.MCP(**options)
        return self._servers[name]

    def _remote_agent(self, name: str) -> Augment:
        with errors_located(self._file, ("a2a", name)):
            return capabilities.A2A(**{"name": f"ask_{name}", **self._declared.a2a[name].given()})


def _last(parts: Parts, *keys: str) -> KeyPath:
    """The place of the last table that gives this key."""
    for path, part in reversed(parts):
        if keys[0] in (given := part.given()) and all(key in given[keys[0]] for key in keys[1:]):
            return (*path, *keys)
    return parts[-1][0]


def check_name(name: str, known: Collection[str], plural: str) -> None:
    if name not in known:
        raise ConfigError(f"{name} is not among the {plural}. {nearest(name, known, plural)}")


@contextmanager
def errors_located(file: ConfigFile, path: KeyPath) -> Iterator[None]:
    """Add the file and line of `path` to a `ConfigError`, and mask the values of variables in it."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{file.place(path)} is wrong. {file.masked(str(error))}") from None
