"""How options are read: durations, enums and names."""

import math
import re
from datetime import timedelta
from enum import Enum
from typing import TypeAlias, TypeVar

from perdure.kernel.core.errors import InvalidInput, PerdureError

Duration: TypeAlias = float | timedelta
E = TypeVar("E", bound=Enum)

MAX_NAME_BYTES = 400
"""Several names must fit in one key of a PostgreSQL index, which takes about 2,700 bytes."""
MAX_SECONDS = 100 * 366 * 86_400
"""A hundred years. A longer duration is a mistake in units, and could overflow a date."""

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_AGE = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?([smhdw])")


def seconds(duration: Duration, what: str, error: type[PerdureError] = InvalidInput) -> float:
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise error(f"{what} is {duration!r}. Give a number of seconds or a timedelta.")
    if not 0 <= value <= MAX_SECONDS:
        raise error(f"{what} is {duration!r}. Give a duration between zero and 100 years.")
    return float(value)


def typed_seconds(text: str) -> float | None:
    """The seconds of a duration as people type it, such as 90m or 30d. None if it is not one."""
    units = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
    found = _AGE.fullmatch(text.strip())
    return float(found[1]) * units[found[2]] if found else None


def choice(kind: type[E], value: E | str, what: str, error: type[PerdureError] = InvalidInput) -> E:
    try:
        return kind(value)
    except ValueError:
        known = ", ".join(repr(member.value) for member in kind)
        raise error(f"{what} is {value!r}. Use one of {known}.") from None


def whole(value: int, what: str, low: int, high: int, error: type[PerdureError] = InvalidInput) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise error(f"{what} is {value!r}. Give a whole number from {low:,} to {high:,}.")
    return value


def checked_name(name: str, what: str) -> str:
    """A name that every backend can use in a key, and any terminal can print."""
    if not isinstance(name, str) or not name:
        raise InvalidInput(f"{what} is {name!r}. Give a string that is not empty.")
    if _UNPRINTABLE.search(name):
        raise InvalidInput(f"{what} {name[:80]!r} has a control character or a lone surrogate. Remove it.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise InvalidInput(f"{what} {name[:40]!r}... is over {MAX_NAME_BYTES} bytes. Shorten or hash it.")
    return name
