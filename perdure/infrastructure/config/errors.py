"""Errors that name the wrong key of a setting and suggest the right one, and the paths of such keys."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from perdure.kernel.core.errors import ConfigError

KeyPath = tuple[str | int, ...]


def explained(
    error: ValidationError, table: type[BaseModel], place: Callable[[KeyPath], str], top: Collection[str]
) -> ConfigError:
    """Turn pydantic's error into a `ConfigError` about one key.

    `place` says where a key was given, such as a file and line. `top` lists the keys of the top level.
    """
    # A misspelt key is also a missing one, so an unknown key is reported before any other problem.
    problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    # Where a key is wrong and not its value, pydantic adds a step to the path.
    path = tuple(key for key in problem["loc"] if key != "[key]")
    if problem["type"] == "missing":
        return ConfigError(f"The setting {place(path)} is missing. Add it.")
    if problem["type"] != "extra_forbidden":
        reason = "Input should be a table" if problem["type"] == "model_type" else problem["msg"]
        return ConfigError(f"The setting {place(path)} is wrong: {reason.removeprefix('Value error, ')}.")
    if len(path) > 1 and path[-1] in top:
        advice = "It belongs at the top of the file, above the first [table]."
    else:
        advice = nearest(str(path[-1]), _keys_at(table, path[:-1]) if path[1:] else top, "settings")
    return ConfigError(f"There is no setting {place(path)}. {advice}")


def nearest(name: str, known: Iterable[str], plural: str) -> str:
    """A sentence that suggests the known name closest to `name`, or lists them all if none is close."""
    names = {each.lower(): each for each in known}
    if near := difflib.get_close_matches(name.lower(), names, 1):
        return f"Did you mean {names[near[0]]}?"
    return f"The {plural} are: {', '.join(names.values())}." if names else f"There are no {plural}."


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`under` with `over` laid on top. Tables are merged key by key, and any other value is replaced."""
    result = dict(under)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both else value
    return result


def holds(values: Any, path: KeyPath) -> bool:
    """Whether nested tables and lists have a value at this path."""
    for key in path:
        in_list = isinstance(values, list) and key in range(len(values))
        in_table = isinstance(values, dict) and key in values
        if not (in_list or in_table):
            return False
        values = values[key]
    return True


def dotted(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


def _keys_at(kind: Any, path: KeyPath) -> list[str]:
    """The keys that the table at this path of a model may have."""
    if get_origin(kind) in (dict, list):
        return _keys_at(get_args(kind)[-1], path[1:])
    if get_origin(kind):  # optional or annotated
        return _keys_at(get_args(kind)[0], path)
    return _keys_at(kind.model_fields[path[0]].annotation, path[1:]) if path else list(kind.model_fields)
