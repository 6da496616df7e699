"""Finds that a value is too large before anything has copied it.

A value can take little memory and be endless once written: forty lists, each of which holds the next twice,
are a trillion items. So each container is measured once, however often it is shared, and measuring stops at
the limit. The measure errs on the low side, and the codec checks the exact size of what it then writes.
"""

from collections import deque
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any

from pydantic import BaseModel, SecretBytes, SecretStr

from perdure.infrastructure.codec import objects
from perdure.infrastructure.codec.packing import MAX_DEPTH, TOO_DEEP, Mode
from perdure.kernel.core.errors import Unstorable
from perdure.kernel.storage.codec import StoredObject

_REMEMBERED = 100_000
_WORTH_REMEMBERING = 256
"""After `_REMEMBERED` containers, only those of this many bytes are remembered, which bounds the memory."""

_SHORT = frozenset({float, bool, type(None)})


def check_size(value: Any, what: str, mode: Mode, max_bytes: int) -> None:
    """Raise `Unstorable` if the value is sure to take more than `max_bytes`."""
    measure = _Measure(mode, max_bytes)
    # The margin leaves it to packing to refuse a deep value, as that can name the place.
    if measure.size(value, 2 * MAX_DEPTH) <= max_bytes:
        return
    if measure.is_too_deep:
        raise Unstorable(f"{what} cannot be stored: it has {TOO_DEEP}.")
    raise too_large(what, f"more than {max_bytes:,}", max_bytes)


def too_large(what: str, size: str, max_bytes: int) -> Unstorable:
    return Unstorable(
        f"{what} takes {size} bytes, and the limit is {max_bytes:,}. "
        "Store it elsewhere and pass a reference, or raise the setting max_value_bytes."
    )


class _Measure:
    def __init__(self, mode: Mode, max_bytes: int) -> None:
        self._mode = mode
        self._max_bytes = max_bytes
        self._known: dict[int, tuple[int, Any]] = {}
        """Sizes by id. Each has its value beside it, so that no other can get that id."""
        self.is_too_deep = False

    def size(self, value: Any, depth: int) -> int:
        """The bytes that the value takes at least. Past the limit, counting stops."""
        if known := self._known.get(id(value)):
            return known[0]
        if isinstance(value, str | bytes | bytearray):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 4  # as hexadecimal digits, in which the longest are written
        if not depth:
            self.is_too_deep = True
            return 0
        size = 0
        for items in self._contents(value):
            size += 2 * len(items)  # each has a character of its own, and a comma or a bracket
            for item in items:
                if size > self._max_bytes:
                    return size
                kind = type(item)
                if kind is str:
                    size += len(item) + 1
                elif kind is int:
                    size += item.bit_length() // 4
                elif kind in _SHORT:
                    size += 2
                else:
                    size += self.size(item, depth - 1)
        if len(self._known) < _REMEMBERED or size >= _WORTH_REMEMBERING:
            self._known[id(value)] = (size, value)
        return size

    def _contents(self, value: Any) -> list[Collection[Any]]:
        """The collections of what is written for this value. None of them is a copy of a large one."""
        if isinstance(value, list | tuple | set | frozenset | deque):
            return [value]
        if isinstance(value, Mapping):
            return [value.keys(), value.values()]
        if isinstance(value, StoredObject):
            if self._mode is Mode.FLAT:
                return [[value.view]]
            return [[value.state], value.extra.values(), value.private.values()]
        if isinstance(value, Enum):
            return [[value.value]]
        if isinstance(value, SecretStr | SecretBytes):
            return [[value.get_secret_value()]]
        if isinstance(value, BaseModel) or hasattr(type(value), "__dataclass_fields__"):
            return [objects.written_attributes(value, whole=self._mode is Mode.WHOLE)]
        return []
