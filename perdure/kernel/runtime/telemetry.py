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
    """One traced operation. `parent` is a W3C traceparent, or empty.

    A `seed` fixes the span's ids, so that any process can report it.
    """

    name: str
    parent: str
    attributes: dict[str, Any]
    seed: str
    remote: bool
    """True for a call to another service."""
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
        """Make `span` the current one inside the block, and report it as it stands when the block ends."""

    def report(self, span: Span, start: float, end: float) -> None:
        """Report a span that has already ended."""

    def sample(self, measure: Measure, value: float, attributes: Mapping[str, str]) -> None: ...


class Monitoring(Telemetry, Protocol):
    """`Telemetry` that also takes counts and levels. Their measures have no `bounds`."""

    @property
    def metering(self) -> bool:
        """Whether anything receives measurements."""

    def count(self, measure: Measure, attributes: Mapping[str, str]) -> None: ...

    def gauge(self, measure: Measure, value: float, attributes: Mapping[str, str]) -> None: ...
