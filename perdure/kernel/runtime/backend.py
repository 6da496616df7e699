"""What a backend must do. `perdure.testing.BackendConformance` checks each sentence.

Several workers share one database, and any of them may die, pause or lose its connection at any moment. The
engine stays correct by relying on four things:

- A run changes only through `Backend.commit` and the `Scheduler`. Readers see only whole commits.
- A commit is on disk before it returns, so an effect may follow the record of its intent.
- Each claim raises the run's epoch. A paused worker that wakes after another has taken its run has the
  old epoch, so its commits are refused.
- Any method may raise `Unavailable`, even after its write was applied. So every write is safe to resend.

The other Protocols here are the members of `Backend`, or optional abilities that a backend may add.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from perdure.kernel.core.identity import AgentId
from perdure.kernel.messaging.hints import Notifier
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.commit import Commit, Verdict
from perdure.kernel.runtime.meter import Meter
from perdure.kernel.runtime.records import (
    BENEATH,
    FORMAT,
    RequestKind,
    RequestRecord,
    RunRecord,
    Status,
    WorkerRecord,
)
from perdure.kernel.runtime.register import FollowGraph, Register
from perdure.kernel.storage.blobs import BlobStore
from perdure.kernel.storage.history import Entry, HistoryProvider


class Clock(Protocol):
    """A process's own time. It is corrected by the database's, unless its attribute `is_manual` is true."""

    def now(self) -> float:
        """Seconds since 1970."""

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        """Call back on the running event loop, unless the returned function is called first."""


class EventLog(Protocol):
    """Reads a run's events."""

    async def read(self, tenant: str, run_id: str, after: int, limit: int) -> Sequence[Entry]:
        """Up to `limit` events that follow number `after`, in order."""

    async def last(self, tenant: str, run_id: str) -> Entry | None:
        """The run's newest event, or None if it has none."""


class Journal(Protocol):
    """Reads a run's log for replay."""

    async def load(self, run: RunRecord) -> Sequence[Entry]:
        """What replay needs: the events from `run.base` to `run.seq`, both included."""


class Inbox(Protocol):
    """Reads the messages that commits have delivered to runs."""

    async def unread(self, tenant: str, run_id: str, after: int, limit: int) -> Sequence[Message]:
        """Up to `limit` messages not yet consumed whose number is above `after`, in order."""

    async def recipient(self, thread: AgentId, message_id: str) -> str | None:
        """The run of this thread that got the message, consumed or not."""

    async def dead(
        self, tenant: str, prefixes: Sequence[str], after: tuple[str, int], limit: int
    ) -> Sequence[Message]:
        """The unconsumed messages of ended runs whose subject has one of these prefixes.

        They go by run id and number, from the one that follows `after`.
        """


class Supervisor(Protocol):
    """The runs, each with its place in a tree of runs."""

    async def get(self, tenant: str, run_id: str) -> RunRecord | None:
        """The run's record, or None if this tenant has no such run."""

    async def find(
        self,
        tenant: str,
        *,
        statuses: Set[Status] | None = None,
        agent: str | None = None,
        thread: str | None = None,
        prefix: str | None = None,
        latest: bool = False,
        after: str | None = None,
        limit: int,
    ) -> Sequence[RunRecord]:
        """Matching runs, newest first and then by falling id, from the one that follows run `after`.

        With `prefix`, even an empty one, only root runs match, whose thread begins with it.
        With `latest`, a run does not match if its thread has a newer root run.
        """

    async def beneath(self, tenant: str, lineage: tuple[str, ...], limit: int) -> Sequence[RunRecord]:
        """The unfinished runs whose lineage continues this one, by depth and then by id."""

    async def threads(self, after: AgentId, before: float, limit: int) -> Sequence[AgentId]:
        """In order, the tenant's threads that follow `after` and have a root run that ended before then."""


class RequestBook(Protocol):
    """Reads the approvals, questions and doubts that runs have opened."""

    async def get(self, tenant: str, request_id: str) -> RequestRecord | None:
        """The request, open or not."""

    async def find(
        self,
        tenant: str,
        *,
        kind: RequestKind | None = None,
        to: str | None = None,
        under: tuple[str, ...] = (),
        after: str | None = None,
        limit: int,
    ) -> Sequence[RequestRecord]:
        """Open requests whose lineage begins with `under`, oldest first and then by id."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Claim:
    """A worker's request for runs. `agents` maps each name to its cap on runs at once, or to None.

    The cap counts over all workers.
    """

    worker: str
    agents: Mapping[str, int | None]
    limit: int
    now: float
    after_tenant: str = ""
    format: int = FORMAT
    families: Set[str] | None = None
    """If given, only runs whose thread has one of these as its `family` are leased."""

    @staticmethod
    def family(tenant: str, thread: str) -> str:
        """What a thread shares with the threads beneath it."""
        return f"{tenant}\n{thread.partition(BENEATH)[0]}"


@dataclass(frozen=True, slots=True)
class Lease:
    """A run as it was claimed. `recovered` is true if its last worker died."""

    run: RunRecord
    recovered: bool
    only: Entry | None = None
    """The run's last event, if replay needs no other. That saves a new run a read of its journal."""


class Scheduler(Protocol):
    """Hands runs to workers, and takes them back from workers that have died."""

    async def claim(self, claim: Claim) -> Sequence[Lease]:
        """Wake the runs whose time has come, then lease up to `limit` runs.

        Delayed runs join their threads' queues in the order of their times. If more are due than one claim
        wakes, each tenant gets a share.
        No two leases cover one run: each claim raises the run's epoch. Tenants take turns, in the order
        of their names from the one after `after_tenant`. Within a tenant the lowest rank goes first.
        """

    def heartbeat(self, worker: WorkerRecord) -> AbstractAsyncContextManager[Callable[[], Awaitable[None]]]:
        """Give a function that renews all of the worker's leases in one write. Leaving ends them.

        The heartbeat is entered and called on an event loop of its own, in another thread.
        """

    async def reap(self, worker: str, now: float) -> int:
        """Make the runs of other, dead workers claimable, raising their epochs. Gives their number."""

    async def held(self, worker: str) -> Sequence[RunRecord]:
        """The runs that are leased to this worker."""

    async def started(self, agents: Set[str], now: float) -> None:
        """Wake these agents' runs that wait for a worker to start."""

    async def workers(self) -> Sequence[WorkerRecord]:
        """The live workers, by id."""

    async def stranded(self, formats: Mapping[str, int], limit: int) -> Sequence[RunRecord]:
        """Unfinished runs of any tenant whose agent is not in `formats`, or is there with a lower format."""


class Presence(Protocol):
    """A `Scheduler` that can tell a dead worker from one that is paused or cut off.

    Without it, a person settles each call that `reconcile` cannot find after its worker has gone silent.
    """

    @property
    def shows_presence(self) -> bool:
        """Whether the heartbeats that are entered here can be seen by `is_present`."""

    async def is_present(self, worker: str) -> bool:
        """Whether that worker's process is still inside its heartbeat, whatever has become of its lease."""


class Routing(Protocol):
    """A `Scheduler` that can keep a run from the workers whose code does not fit it. It also promises:

    - Each `Transition` of a run that goes on sets `RunRecord.passed_by`. Claims and wake-ups keep it.
    - A claim leases no run whose `passed_by` has its worker.
    - `Claim.families` does not hold for a run that has a `passed_by`.

    Without it, a run is blocked by the first worker on which it diverges.
    """

    async def readmit(self, worker: str, agent: str, others: Set[str]) -> None:
        """Take the worker out of `passed_by`, in the agent's claimable runs that have all `others` there."""


@runtime_checkable
class Backend(Protocol):
    """A database, as the engine sees it."""

    @property
    def events(self) -> EventLog:
        """Reads runs' logs."""

    @property
    def journal(self) -> Journal:
        """Reads the part of a log that replay needs."""

    @property
    def inbox(self) -> Inbox:
        """Reads the messages that were sent to runs."""

    @property
    def history(self) -> HistoryProvider:
        """Reads threads' conversations."""

    @property
    def runs(self) -> Supervisor:
        """Finds runs' records."""

    @property
    def requests(self) -> RequestBook:
        """Finds approvals, questions and doubts."""

    @property
    def scheduler(self) -> Scheduler:
        """Hands runs to workers, and keeps their leases."""

    @property
    def blobs(self) -> BlobStore:
        """Keeps bytes that belong to a run."""

    @property
    def follows(self) -> FollowGraph:
        """Keeps who follows each topic."""

    @property
    def register(self) -> Register:
        """Keeps small records, such as schedules."""

    @property
    def meter(self) -> Meter:
        """Keeps the counters of limits."""

    @property
    def notifier(self) -> Notifier:
        """Carries wake-ups and live text between runtimes."""

    async def commit(self, commits: Sequence[Commit]) -> Sequence[Verdict]:
        """Judge and apply the commits in order, in one transaction that is synced before this returns.

        A message whose id the thread has seen is dropped, as is one for a run that does not exist. Any
        other raises its run's mail counter, and wakes the run if it is parked. When a thread's run ends,
        the next in its queue is admitted. An ended run goes on only if it is its thread's last.
        """

    async def erase(self, thread: AgentId, before: float | None, limit: int) -> Sequence[str] | None:
        """Erase up to `limit` of the thread's runs and of their trees, all or none, and give their ids.

        Children go first, then the oldest. A run's events, messages, requests and blobs go with it, and its
        id can never be used again. Gives None, and erases nothing, if any of those runs is unfinished, has an
        open request, or changed at or after the time `before`.
        """


@runtime_checkable
class Stocked(Protocol):
    """A backend that can also hold what augments keep."""

    @property
    def stores(self) -> Mapping[Any, Callable[[], Any]]:
        """For each Protocol that it has, a function, sync or async, that opens it."""


class Transaction(Protocol):
    """A database transaction in which a tool's writes commit together with its result."""

    @property
    def connection(self) -> Any:
        """The driver's own connection, inside the transaction."""

    async def commit(self, commit: Commit) -> Verdict:
        """Apply this too, and end the transaction: for good if it is applied, and otherwise by rollback."""


@runtime_checkable
class Transactional(Protocol):
    """A backend whose database can hold the application's own tables."""

    def transaction(self) -> AbstractAsyncContextManager[Transaction]:
        """Leaving it without a commit rolls it back."""
