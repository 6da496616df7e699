"""Where settings come from, and which source is to blame for a wrong one."""

import difflib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from perdure.infrastructure import env_file
from perdure.infrastructure.config_file import PROFILE, ConfigFile, Table
from perdure.infrastructure.config_keys import KeyPath, dotted, explained, holds, merged, nearest
from perdure.infrastructure.warning import warn_once
from perdure.kernel.core.errors import ConfigError

PREFIX = "PERDURE_"
_NOT_SETTINGS = (PROFILE, "PERDURE_TOKEN")
# Kubernetes sets PORT and SERVICE variables for each service whose name starts with perdure.
_FOREIGN = re.compile(r"PERDURE_(TEST_.*|(.*_)?(PORT|SERVICE)(_.*)?)")


class _Layer(NamedTuple):
    origin: str
    values: Mapping[str, Any]


def resolved(table: type[Table], given: Mapping[str, Any]) -> Table:
    environment = env_file.Environment()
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

    try:
        return table.model_validate(merged(file.expanded(below), above))
    except ValidationError as error:
        sections = [name for name in (*file.SECTIONS, "profiles") if name not in given]
        raise explained(error, table, place, [*table.model_fields, *sections]) from None


def _variables(
    table: type[BaseModel], environment: env_file.Environment, file: ConfigFile
) -> Iterator[_Layer]:
    """One for each variable, the weakest first."""
    known = [PREFIX + name.upper() for name in table.model_fields]
    for name in sorted(
        environment.names(PREFIX), key=lambda name: (not environment.line_of(name), name.upper())
    ):
        line = environment.line_of(name)
        variable = f"{name} in {env_file.ENV_FILE} (line {line})" if line else name
        if name.upper().partition("__")[0] in known:
            source = EnvSettingsSource(_shape(table), env_prefix=PREFIX, env_nested_delimiter="__")
            source.env_vars = {name.lower(): environment.get(name)}
            try:
                values = source()
            except SettingsError:
                raise ConfigError(f"The setting {variable} is wrong: it is not JSON.") from None
            if values:
                yield _Layer(f" from {variable}", values)
                continue
        if name in _NOT_SETTINGS or _FOREIGN.fullmatch(name) or file.mentions(name):
            continue
        every = {each.removeprefix(PREFIX): each for each in (*known, *_NOT_SETTINGS)}
        near = difflib.get_close_matches(short := name.upper().removeprefix(PREFIX), every, 1)
        advice = f"Did you mean {every[near[0]]}?" if near else nearest("", every.values(), "variables")
        # The environment is shared with other programs, so only a near miss there is surely a mistake.
        if line or difflib.get_close_matches(short, every, 1, 0.8):
            raise ConfigError(f"There is no setting {variable}. {advice}")
        warn_once(f"There is no setting {variable}, so it is ignored. {advice}")


@functools.cache
def _shape(table: type[BaseModel]) -> type[BaseSettings]:
    return type(table.__name__, (table, BaseSettings), {"model_config": {"defer_build": True}})
