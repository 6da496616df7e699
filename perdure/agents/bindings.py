"""What a tool has besides its arguments: the values that a `partial` binds, or a method's object.

A workflow that calls `Client(account).pay` for one account after another makes different calls with equal
arguments. The bound values may be secrets or connections, so they are compared in memory and never stored.
"""

from collections.abc import Callable, Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any, NamedTuple
from uuid import UUID

from perdure.agents.foreign.base import ForeignTool

DEPTH = 3
"""Enough for a client, its settings and their fields. Deeper down lie pools and sockets."""

WIDTH = 50
"""The most items of one collection that are looked at, as this runs at each call."""

_PLAIN = (str, bytes, int, float, Decimal, UUID, date, Enum, PurePath)


class Binding(NamedTuple):
    values: list[Any]
    states: list[Any]
    """What each value held when the call was asked for."""

    def differs(self, other: "Binding") -> bool:
        """Whether two calls are bound to different things.

        One object is the same binding however it has changed, as a client does when it renews a token.
        """
        pairs = zip(self.values, other.values, self.states, other.states, strict=False)
        return any(ours is not theirs and state != their_state for ours, theirs, state, their_state in pairs)


def binding_of(fn: Callable[..., Any]) -> Binding | None:
    values: list[Any] = []
    while isinstance(fn, partial):
        values += [*fn.args, *(value for _, value in sorted(fn.keywords.items()))]
        fn = fn.func
    if isinstance(fn, MethodType):
        values.append(fn.__self__)
    elif not isinstance(fn, FunctionType | ForeignTool):  # an adapter is made anew for each call
        values.append(fn)
    return Binding(values, [_state(each, DEPTH) for each in values]) if values else None


def _state(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, _PLAIN):
        return value
    if not depth:
        return type(value)
    if isinstance(value, list | tuple):
        return [_state(item, depth - 1) for item in value[:WIDTH]]
    fields = value if isinstance(value, Mapping) else _attributes(value)
    return type(value), {name: _state(fields[name], depth - 1) for name in islice(fields, WIDTH)}


def _attributes(value: Any) -> Mapping[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return getattr(value, "__dict__", None) or slots
