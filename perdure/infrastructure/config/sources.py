"""Merges settings from arguments, the environment and files, and names the source of a wrong one."""

import difflib
import functools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from perdure.infrastructure.config import env_file, project
from perdure.infrastructure.config.errors import KeyPath, dotted, explained, holds, merged, nearest
from perdure.infrastructure.config.toml_file import PROFILE, ConfigFile, Table
from perdure.infrastructure.extras import warn_once
from perdure.kernel.core.errors import ConfigError

PREFIX = "PERDURE_"
_NEAR_MISS = 0.8
"""The similarity at which a name is taken for a typing mistake: about one wrong letter in five."""
_NOT_SETTINGS = (PROFILE, "PERDURE_TOKEN")
# Kubernetes sets PORT and SERVICE variables for each service whose name starts with perdure.
_FOREIGN = re.compile(r"PERDURE_(TEST_.*|(.*_)?(PORT|SERVICE)(_.*)?)")
_SQLITE_FILE = re.compile(r"(sqlite(?:\+\w+)?:///)(?!:memory:)(.+)", re.IGNORECASE)


class _Layer(NamedTuple):
    """The settings from one source. `origin` is how an error names that source."""

    origin: str
    values: Mapping[str, Any]


def resolved(table: type[Table], given: Mapping[str, Any], has_database: bool) -> Table:
    """Validate the merged settings. `has_database` says that the caller has an open one, and needs no URL."""
    environment = env_file.Environment()
    _check_readable(environment, has_database or "url" in given)
    file = ConfigFile(environment)
    layers: list[_Layer] = [*_variables(table, environment, file), _Layer("", given)]
    above: dict[str, Any] = functools.reduce(merged, (layer.values for layer in layers), {})
    # A value that is overridden needs none of its variables.
    below = {
        key: value
        for key, value in file.values.items()
        if key not in file.SECTIONS and (key not in above or isinstance(value, dict))
    }

    def place(path: KeyPath) -> str:
        for layer in reversed(layers):
            if holds(dict(layer.values), path):
                return f"{dotted(path)}{layer.origin}"
        return file.place(path) if holds(below, path) else dotted(path)

    defaults = {"url": table.model_fields["url"].default}
    try:
        return table.model_validate(merged(_anchored(defaults | file.expanded(below), file.folder), above))
    except ValidationError as error:
        sections = [name for name in (*file.SECTIONS, "profiles") if name not in given]
        raise explained(error, table, place, [*table.model_fields, *sections]) from None


def _check_readable(environment: env_file.Environment, url_given: bool) -> None:
    """A `.env` outranks `perdure.toml`, so only an argument or the environment makes its URL irrelevant."""
    for problem in environment.unreadable:
        if not (url_given or os.environ.get(env_file.URL_VARIABLE, "").strip()):
            raise ConfigError(
                f"{problem} It may name the database. To do without it, give a URL or set PERDURE_URL."
            )
        warn_once(f"{problem} Until then, it is ignored.")


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Settings from a file in `folder`, with their relative paths starting there."""
    values = dict(values)
    if isinstance(url := values.get("url"), str) and (found := _SQLITE_FILE.fullmatch(url.strip())):
        values["url"] = found[1] + project.anchored(found[2], folder)
    if isinstance(artifacts := values.get("artifacts"), str):
        values["artifacts"] = project.anchored(artifacts, folder)
    return values


def _variables(
    table: type[BaseModel], environment: env_file.Environment, file: ConfigFile
) -> Iterator[_Layer]:
    """A layer for each `PERDURE_` variable that is a setting, the weakest first.

    Reports unknown variables.
    """
    known = [PREFIX + name.upper() for name in table.model_fields]
    for name in sorted(
        environment.names(PREFIX), key=lambda name: (not environment.place_of(name), name.upper())
    ):
        path, line = environment.place_of(name) or (Path(), 0)
        variable = f"{name} in {path} (line {line})" if line else name
        if name.upper().partition("__")[0] in known:
            source = EnvSettingsSource(_shape(table), env_prefix=PREFIX, env_nested_delimiter="__")
            source.env_vars = {name.lower(): environment.get(name)}
            try:
                values = source()
            except SettingsError:
                raise ConfigError(f"The setting {variable} is wrong: it is not JSON.") from None
            if values:
                yield _Layer(f" from {variable}", _anchored(values, path.parent))
                continue
        if name in _NOT_SETTINGS or _FOREIGN.fullmatch(name) or file.mentions(name):
            continue
        every = {each.removeprefix(PREFIX): each for each in (*known, *_NOT_SETTINGS)}
        near = difflib.get_close_matches(short := name.upper().removeprefix(PREFIX), every, 1)
        advice = f"Did you mean {every[near[0]]}?" if near else nearest("", every.values(), "variables")
        # The environment is shared with other programs, so only a near miss there is surely a mistake.
        if line or difflib.get_close_matches(short, every, 1, _NEAR_MISS):
            raise ConfigError(f"There is no setting {variable}. {advice}")
        warn_once(f"There is no setting {variable}, so it is ignored. {advice}")


@functools.cache
def _shape(table: type[BaseModel]) -> type[BaseSettings]:
    """The table as a `BaseSettings`, which pydantic-settings needs to parse a variable.

    It validates nothing.
    """
    return type(table.__name__, (table, BaseSettings), {"model_config": {"defer_build": True}})
