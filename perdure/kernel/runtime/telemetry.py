"""Where spans and measurements go."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Measure:
    """A figure that is the mean of its samples. `bounds` divide them into buckets."""

    name: str
    unit: str
    meaning: str
    bounds: tuple[float, ...]


class Span(Protocol):
    """`parent` is a W3C traceparent, or empty. A `seed` fixes the ids, so any process can report the span."""

    name: str
    parent: str
    attributes: dict[str, Any]
    seed: str
    remote: bool
    """It is a call to another service."""
    error: tuple[str, str] | None
    """A type, and a message that has been redacted."""


class Telemetry(Protocol):
    @property
    def content(self) -> bool:
        """Whether spans are to hold messages, arguments and results."""

    def current(self) -> str:
        """The traceparent of the calling code's span, or an empty string."""

    def locate(self, span: Span) -> str:
        """The traceparent that a span with a seed has, or will have. Empty if nothing is traced."""

    def during(self, span: Span) -> AbstractContextManager[None]:
        """Make it the current span, and report it as it stands when the block is left."""

    def report(self, span: Span, start: float, end: float) -> None:
        """A span that is over."""

    def sample(self, measure: Measure, value: float, attributes: Mapping[str, str]) -> None: ...
