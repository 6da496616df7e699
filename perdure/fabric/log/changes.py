"""What a run has recorded, on its way to a commit."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from perdure.fabric.log.events import DecodedEvent
from perdure.fabric.storage.weight import ROW, of_start
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.commit import NewRun, Settlement
from perdure.kernel.runtime.records import RequestRecord, Spend
from perdure.kernel.runtime.register import Slip


@dataclass(slots=True)
class PendingEvent:
    """An event that is not committed yet: its bytes, and what a replay will decode from them."""

    decoded: DecodedEvent
    encoded: bytes


@dataclass(slots=True)
class Changes:
    """What is to be committed together. The fields are those of the kernel's `Commit`."""

    events: list[PendingEvent] = field(default_factory=list)
    consume: tuple[str, ...] = ()
    open: tuple[RequestRecord, ...] = ()
    close: tuple[Settlement, ...] = ()
    deliver: tuple[Message, ...] = ()
    start: tuple[NewRun, ...] = ()
    spend: tuple[Spend, ...] = ()
    max_children: tuple[tuple[str, int], ...] = ()
    shared: tuple[Slip, ...] = ()

    @property
    def weight(self) -> int:
        """That of the events and the starts, which is what a request brings in any number."""
        return sum(ROW + len(event.encoded) for event in self.events) + sum(map(of_start, self.start))


def merged(parts: Sequence[Changes]) -> Changes:
    """All the changes, in order."""
    return Changes(
        events=[each for part in parts for each in part.events],
        consume=tuple(each for part in parts for each in part.consume),
        open=tuple(each for part in parts for each in part.open),
        close=tuple(each for part in parts for each in part.close),
        deliver=tuple(each for part in parts for each in part.deliver),
        start=tuple(each for part in parts for each in part.start),
        spend=tuple(each for part in parts for each in part.spend),
        max_children=tuple(each for part in parts for each in part.max_children),
        shared=tuple(each for part in parts for each in part.shared),
    )
