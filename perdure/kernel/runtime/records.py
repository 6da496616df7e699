"""The rows that a backend keeps beside the log.

The log is the truth about a run, but nobody can list, claim or wake runs by reading logs. So each run also
has a row, with its status, its place in its thread and its counters. The commit that appends a run's events
changes its row too, so the two always agree.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from perdure.kernel.core.identity import AgentId
from perdure.kernel.core.usage import Usage

FORMAT = 2
"""The version of what a run stores. A worker claims only runs whose format it knows."""

SECONDS_PER_PRIORITY = 60
"""A point of priority counts as this much waiting, so a low priority is late but never starved."""


BENEATH = " > "
"""A child's thread is named for its root's, then this, and then its own part."""


class Status(StrEnum):
    """Where a run stands. A waiting run goes on when its wait ends, and a blocked one needs a person."""

    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    BLOCKED = "blocked"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        """Whether the run has completed, failed or been cancelled."""
        return self in _ENDED


_ENDED = frozenset({Status.COMPLETED, Status.FAILED, Status.CANCELLED})


class RequestKind(StrEnum):
    """What a person is asked for: an approval of a call, an answer, or a call's unknown outcome."""

    APPROVAL = "approval"
    QUESTION = "question"
    DOUBT = "doubt"


@dataclass(frozen=True, slots=True)
class Spend:
    """Model usage, seconds not parked, and children started."""

    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    children: int = 0

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(self.usage + other.usage, self.seconds + other.seconds, self.children + other.children)


@dataclass(frozen=True)
class RunRecord:
    """One run, as its last commit or claim left it."""

    tenant: str
    id: str
    agent: str
    thread: str
    lineage: tuple[str, ...]
    """The ids of the runs from the root of this run's tree down to this run."""
    format: int
    priority: int
    created_at: float
    updated_at: float
    status: Status = Status.QUEUED
    reason: str = ""
    seq: int = 1
    """The number of the run's last event."""
    base: int = 1
    """The event at which replay begins."""
    epoch: int = 0
    """Raised whenever the run changes hands, which fences whoever had it."""
    mail: int = 0
    """How many messages were ever delivered to the run."""
    turn: int = 0
    """The run's place in its thread, from 1. A delayed run has none yet."""
    admitted: bool = False
    """True once the earlier runs of its thread have ended, so that this one may execute."""
    rank: float | None = None
    """The run's place in the queue for workers, lowest first, or None while it cannot be claimed."""
    wake_at: float | None = None
    wake_on_start: bool = False
    worker: str | None = None
    """The worker that holds the run. On a run that is not running, this is the worker that died."""
    last_commit: str = ""
    spend: Spend = field(default_factory=Spend)
    caller: str | None = None
    """The id of the run's caller, if the backend has `Erasure` and has been told."""
    passed_by: tuple[str, ...] = ()
    """The workers that have left the run to others, and so do not claim it. See `Routing`."""
    code: str = ""
    """That of its failure or block, while it has that status. Format 1 left it empty."""

    def changed(self, **changes: Any) -> "RunRecord":
        """A copy with these changes. `dataclasses.replace` is ten times slower for so many fields."""
        record = object.__new__(RunRecord)
        vars(record).update(vars(self), **changes)
        return record

    @property
    def address(self) -> AgentId:
        """The address of the run's thread."""
        return AgentId(self.tenant, self.agent, self.thread)


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """An approval, question or doubt. `lineage` is that of the run that asks.

    `outcome` is None while the request is open.
    """

    id: str
    lineage: tuple[str, ...]
    kind: RequestKind
    to: str | None
    opened_at: float
    data: bytes
    outcome: bytes | None = None


@dataclass(frozen=True, slots=True)
class WorkerRecord:
    """A worker as the scheduler knows it: its id, the names of its agents, and its stored format."""

    id: str
    agents: tuple[str, ...]
    lease: float
    """The seconds for which one heartbeat keeps all of this worker's runs."""
    format: int = FORMAT
