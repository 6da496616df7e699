"""What a run has recorded, on its way to a commit."""

import asyncio
from dataclasses import dataclass, field

from perdure.fabric.log.ledger import Fact
from perdure.fabric.log.patience import Backoff
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.commit import Commit, NewRun, Settlement, Transition, Verdict
from perdure.kernel.runtime.records import RequestRecord, Spend


@dataclass(slots=True)
class Draft:
    fact: Fact
    encoded: bytes


@dataclass(slots=True)
class Changes:
    events: list[Draft] = field(default_factory=list)
    consume: tuple[str, ...] = ()
    open: tuple[RequestRecord, ...] = ()
    close: tuple[Settlement, ...] = ()
    deliver: tuple[Message, ...] = ()
    start: tuple[NewRun, ...] = ()
    spend: tuple[Spend, ...] = ()
    max_children: tuple[tuple[str, int], ...] = ()

    def __add__(self, later: "Changes") -> "Changes":
        return Changes(*[getattr(self, name) + getattr(later, name) for name in Changes.__slots__])


@dataclass(slots=True)
class Job:
    """A call for a commit. `verdict` is None if nobody waits for it."""

    verdict: asyncio.Future[Verdict] | None
    extra: Changes | None = None
    next: Transition | None = None
    mail: int | None = None
    """The mail that had been seen when the transition was chosen."""

    @property
    def shares(self) -> bool:
        """Whether later jobs can go in the same commit."""
        return not (self.extra or self.next)


NUDGE = Job(None)


@dataclass(slots=True)
class Flight:
    """What has left `pending` and awaits its verdict."""

    jobs: list[Job]
    own: Changes
    recorded: int
    since: float
    commit: Commit | None = None
    """None while its large events are being stowed."""
    backoff: Backoff | None = None
