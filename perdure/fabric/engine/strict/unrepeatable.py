"""The functions that read the time or a random source, and so give another value on replay."""

import datetime
import random
from collections.abc import Callable, Set
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from pydantic import BaseModel

_CLOCK = "the time", "ctx.now()"
_RANDOM = "a random source", "ctx.random(), ctx.uuid() or random.Random(ctx.random())"

# Matched by package and name, so that no library has to be imported.
_CLOCKS = {
    "time": {"time", "time_ns", "monotonic", "monotonic_ns", "clock_gettime", "clock_gettime_ns"},
    "arrow": {"now", "utcnow"},
    "django": {"now"},
    "pendulum": {"now", "today", "tomorrow", "yesterday"},
}
_RANDOM_SOURCES = {
    "uuid": {"uuid1", "uuid4", "uuid6", "uuid7"},
    "secrets": {"randbelow", "token_bytes", "token_hex", "token_urlsafe"},
    "posix": {"urandom", "getrandom"},
    "nt": {"urandom"},
}
_TIME_ARGUMENT = {"localtime": 1, "gmtime": 1, "ctime": 1, "asctime": 1, "strftime": 2}
"""Functions of `time` that read the clock unless they get this many arguments."""


@dataclass(frozen=True, slots=True)
class Unrepeatable:
    name: str
    reads: str
    instead: str

    def message(self, where: str) -> str:
        return (
            f"A workflow's body reads {self.reads} with {self.name}() at {where}, so a replay would get "
            f"another value. Use {self.instead}, or move it into a tool. "
            "@workflow(strict=False) turns this check off."
        )


def unrepeatable(function: object, arguments: int) -> Unrepeatable | None:
    """What a call of `function` with that many arguments reads, if a replay could not repeat it."""
    name = getattr(function, "__name__", "")
    owner = getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or type(owner).__module__
    package = module.partition(".")[0]

    if isinstance(owner, type) and issubclass(owner, datetime.date):
        reads_clock = name in ("now", "utcnow", "today")
    elif package == "time" and name in _TIME_ARGUMENT:
        reads_clock = arguments < _TIME_ARGUMENT[name]
    else:
        reads_clock = name in _CLOCKS.get(package, ())
    if reads_clock:
        return Unrepeatable(name, *_CLOCK)

    if function is random.Random:
        reads_random = arguments == 0  # it has no seed
    elif module.startswith("numpy.random"):
        makes_generator = isinstance(function, type) or name == "default_rng"
        reads_random = arguments == 0 or not makes_generator
    else:
        # A generator made outside the body has moved on by the time of a replay, even if it had a seed.
        reads_random = (
            isinstance(owner, random.Random)
            or function is random.SystemRandom
            or name in _RANDOM_SOURCES.get(package, ())
        )
    return Unrepeatable(name, *_RANDOM) if reads_random else None


def default_factories(kind: type, given: Set[int | str | None]) -> dict[str, Callable[..., Any]]:
    """The factories that a model or dataclass calls for the fields that are not `given`, by field."""
    declared: list[tuple[str, object, Any]] = []
    if issubclass(kind, BaseModel):
        declared = [
            (name, each.alias or name, each.default_factory) for name, each in kind.model_fields.items()
        ]
    elif is_dataclass(kind):
        declared = [(each.name, at, each.default_factory) for at, each in enumerate(fields(kind))]
    return {
        name: factory
        for name, alias_or_position, factory in declared
        if callable(factory) and given.isdisjoint({name, alias_or_position, None})
    }
