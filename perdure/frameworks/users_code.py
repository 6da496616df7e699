"""Finds out whether an agent holds any code that its framework's loop could call.

Watching a body's every call more than doubles the time that a framework's loop takes. Most agents need none
of that, as all of their own code is in tools and in recorded callbacks. No list of the places where a
framework keeps callbacks could be complete, so this follows every reference, and any doubt counts as code.
"""

import gc
import sys
from collections.abc import Collection, Iterable
from types import FunctionType, ModuleType
from typing import Any

MAX_OBJECTS = 200_000
"""An agent that refers to more than this is not searched to the end, and is taken to hold code."""

_NO_IO = frozenset({"perdure", "pydantic", "pydantic_core", "typing_extensions", "annotated_types"})
_STANDARD_WITHOUT_IO = frozenset(
    {
        *("builtins", "types", "typing", "abc", "collections", "dataclasses", "enum", "functools", "inspect"),
        *("_contextvars", "weakref", "_weakrefset", "_abc", "re", "datetime", "decimal", "uuid", "reprlib"),
    }
)


def holds_users_code(agent: object, framework: Collection[str], recorded: Iterable[object]) -> bool:
    """`framework` names its packages. `recorded` are the functions and objects that only effects call."""
    trusted = {*_NO_IO, *_STANDARD_WITHOUT_IO, *framework}
    seen = {id(each): each for each in recorded}
    waiting: list[Any] = [agent]
    while waiting:
        each = waiting.pop()
        if id(each) in seen or isinstance(each, ModuleType):
            continue
        seen[id(each)] = each
        if len(seen) > MAX_OBJECTS:
            return True
        if isinstance(each, FunctionType):
            # `dataclasses` writes methods as text, and those only call others of their class.
            if _package(each.__globals__.get("__name__")) not in trusted and not _is_generated(each):
                return True
            waiting += [each.__closure__, each.__defaults__]
        elif isinstance(each, type):
            if _package(each.__module__) not in trusted:
                if _package(each.__module__) in sys.stdlib_module_names:
                    return True  # such as a file, whose `write` may have been given as a callback
                waiting += [*each.__bases__, *vars(each).values()]
        else:
            waiting += [type(each), *gc.get_referents(each)]
    return False


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_generated(function: FunctionType) -> bool:
    return function.__code__.co_filename == "<string>" and function.__name__.startswith("__")
