"""What a run has recorded, on its way to a commit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from perdure.fabric.log.events import DecodedEvent
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.commit import NewRun, Settlement
from perdure.kernel.runtime.records import RequestRecord, Spend


@dataclass(slots=True)
class PendingEvent:
    """An event that is not committed yet: its bytes, and what a replay will decode from them."""

    decoded: DecodedEvent
    encoded: bytes


@dataclass(slots=True)
class Changes:
    """The fields are those of the kernel's `Commit`."""

    events: list[PendingEvent] = field(default_factory=list)
    consume: tuple[str, ...] = ()
    open: tuple[RequestRecord, ...] = ()
    close: tuple[Settlement, ...] = ()
    deliver: tuple[Message, ...] = ()
    start: tuple[NewRun, ...] = ()
    spend: tuple[Spend, ...] = ()
    max_children: tuple[tuple[str, int], ...] = ()


def merged(parts: Sequence[Changes]) -> Changes:
    """All the changes, in order."""
    return Changes(
        [event for part in parts for event in part.events],
        *[tuple(chain(*[getattr(part, name) for part in parts])) for name in Changes.__slots__[1:]],
    )
