"""Turns what one run records into commits, one at a time and in order.

Callers never carry a commit themselves. They leave a `CommitRequest` and wait for its verdict, and the
process's `Committer` asks for the commit when the next batch leaves. So a caller that is cancelled cannot
leave a commit half made, and whatever is recorded up to the last moment shares the round trip.

- Every commit is fenced with the lease's epoch and the number of the last event. Once one is refused as
  stale, the lease is lost and nothing more is written.
- The buffer is never dropped. A request may bring changes of its own, with a condition. If that does not
  hold, only those changes are dropped, and the buffer goes again without them.
- After an outage the very same commit is sent again, so the backend can tell that it has applied it.
- A commit's size is bounded. A buffer that is full is set aside as a *batch*, and batches are committed in
  order. That happens only between two tasks' turns, or where the recorder allows it, so what is recorded
  between two `await`s stays together. No request leaves before what was recorded ahead of it.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import count
from typing import Any, NamedTuple

from perdure.fabric.log.changes import Changes, PendingEvent, merged
from perdure.fabric.log.events import RUN_RESTARTED
from perdure.fabric.log.history import is_spoken
from perdure.fabric.log.mailbox import Mailbox
from perdure.fabric.log.notices import notices_for
from perdure.fabric.storage.retry import FOREVER, Backoff
from perdure.fabric.storage.store import INLINE_BYTES, Store, new_id
from perdure.fabric.storage.weight import FULL_COMMIT, ROW
from perdure.kernel.runtime.commit import Commit, Fence, Outcome, Overlooked, Transition, Verdict
from perdure.kernel.runtime.outbox import Notice
from perdure.kernel.runtime.records import RunRecord, Spend


class LeaseLost(Exception):
    """Somebody else has the run now."""


class LeaseState(StrEnum):
    HELD = "held"
    RELEASED = "released"
    """This log has parked or ended the run, or has been closed."""
    LOST = "lost"
    """Somebody else has the run, or its log cannot be written."""


HELD = LeaseState.HELD


@dataclass(slots=True)
class CommitRequest:
    verdict: asyncio.Future[Verdict] | None = None
    """None if nobody waits."""
    mail: int | None = None
    """The condition: no message beyond this counter has come, but those that are `overlooked`."""
    overlooked: Overlooked | None = None
    changes: Changes | None = None
    next: Transition | None = None
    alone: bool = False
    """The request can be refused for a reason of its own, so no other with a condition shares its commit."""
    batch: int = 0
    """The number of the batch that the buffer was to become when the request was made."""


class Batch(NamedTuple):
    """A buffer that takes no more."""

    changes: Changes
    weight: int


@dataclass(slots=True)
class InFlightCommit:
    requests: list[CommitRequest]
    buffer: Changes
    weight: int
    """That of `buffer`."""
    since: float
    commit: Commit | None = None
    """None while its large events are being moved to the blob store."""
    backoff: Backoff | None = None


class CommitPipeline:
    """The committer's `Writer` for one run. Only `RunLog` uses it."""

    def __init__(
        self,
        store: Store,
        run: RunRecord,
        link: bytes,
        mailbox: Mailbox,
        payers: tuple[str, ...],
        on_committed: Callable[[Sequence[PendingEvent], Sequence[PendingEvent]], None],
    ) -> None:
        """`link` is that of the last stored event, and `payers` are the other runs that its spend counts for.

        `on_committed` is given the buffer's events, and those that requests brought.
        """
        self._store = store
        self._run = run
        self._link = link
        self._mailbox = mailbox
        self._payers = payers
        self._on_committed = on_committed
        self._hasher = store.chain.hasher(run.tenant, run.id)
        self._id = new_id()
        self._numbers = count()
        self.root = run.lineage[0]
        self.lease = HELD
        self.error: Exception | None = None
        self.buffer = Changes()
        self._weight = 0
        self._filled_by: asyncio.Task[Any] | None = None
        """The task that has filled the buffer, and may have more to record with that."""
        self._batches: deque[Batch] = deque()
        """Those that wait to be committed ahead of the buffer."""
        self._next_batch = 0
        self.seq = run.seq
        self.recorded = 0
        """How many events have been put in the buffer."""
        self.committed = 0
        """How many of those are committed."""
        self.timed_since: float | None = None
        """Set if a budget counts the run's seconds: the time up to which they have been charged."""
        self._requests: list[CommitRequest] = []
        self._in_flight: InFlightCommit | None = None
        self._is_queued = False
        """True while this is in the committer's queue, or has a commit in flight."""
        self._offloading: asyncio.Task[None] | None = None

    def add(self, event: PendingEvent) -> None:
        events = self.buffer_for(len(event.encoded)).events
        if not events:
            self._store.committer.flush_soon(self)
        events.append(event)
        self.recorded += 1

    def buffer_for(self, size: int) -> Changes:
        """The buffer in which to put a row of this many bytes."""
        if self._filled_by and self._filled_by is not asyncio.current_task():
            self.split_if_full()
        self._weight += ROW + size
        if self._weight >= FULL_COMMIT:
            self._filled_by = asyncio.current_task()
        return self.buffer

    def split_if_full(self) -> None:
        if self._weight >= FULL_COMMIT:
            self.flush()
            self._batches.append(Batch(*self._take_buffer()))
            self._next_batch += 1

    def _take_buffer(self) -> tuple[Changes, int]:
        taken = self.buffer, self._weight
        self.buffer = Changes()
        self._weight = 0
        self._filled_by = None
        return taken

    def flush(self) -> None:
        """Commit now without waiting, even nothing, which shows whether the lease still holds."""
        last = self._requests[-1] if self._requests else None
        if self.lease is HELD and (last is None or last.alone or last.batch < self._next_batch):
            self._enqueue(CommitRequest())

    def submit(self, request: CommitRequest) -> asyncio.Future[Verdict]:
        if self.lease is not HELD:
            raise LeaseLost
        request.verdict = asyncio.get_running_loop().create_future()
        self._enqueue(request)
        return request.verdict

    def renew(self, run: RunRecord) -> None:
        self._run = run
        self.lease = HELD
        if self.buffer.events or self._batches:
            self._store.committer.flush_soon(self)
        if self.timed_since is not None:
            self.timed_since = self._store.clock.now()

    def fail(self, error: Exception) -> None:
        """Something went wrong that trying again will not mend. Nothing more is written."""
        self.lease = LeaseState.LOST
        self.error = error
        # A worker blocks the run, and its effects need only stop. A client is told the cause.
        self._reject_all(LeaseLost() if self._store.retry_for == FOREVER else error)

    def close(self) -> None:
        if self.lease is HELD:
            self.lease = LeaseState.RELEASED
        self._store.committer.forget(self)
        if self._offloading:
            self._offloading.cancel()
        self._reject_all(LeaseLost())

    def _enqueue(self, request: CommitRequest) -> None:
        request.batch = self._next_batch
        self._requests.append(request)
        if not self._is_queued:
            self._is_queued = True
            self._store.committer.enqueue(self)

    # What the committer calls.

    def next_commit(self) -> Commit | None:
        try:
            if self.lease is not HELD:
                self._reject_all(LeaseLost())
                return None
            in_flight = self._in_flight or self._begin_commit()
            return in_flight.commit
        except Exception as error:
            self.fail(error)
            return None

    def on_verdict(self, verdict: Verdict | Exception) -> None:
        in_flight = self._in_flight
        try:
            if not isinstance(verdict, Exception):
                if in_flight:
                    self._on_verdict(in_flight, verdict)
            elif in_flight:
                in_flight.backoff = in_flight.backoff or Backoff(self._store.retry_for, in_flight.since)
                pause = in_flight.backoff.pause(verdict)
                asyncio.get_running_loop().call_later(pause, self._store.committer.enqueue, self)
            elif self.lease is HELD:
                raise verdict
            else:
                self._reject_all(LeaseLost())
        except Exception as error:
            self.fail(error)

    def _begin_commit(self) -> InFlightCommit:
        if self._batches:
            requests = self._take_requests(self._next_batch - len(self._batches)) or [CommitRequest()]
            changes, weight = self._batches.popleft()
        else:
            self._store.committer.forget(self)
            requests = self._take_requests()
            changes, weight = self._take_buffer()
        if self.timed_since is not None:
            now = self._store.clock.now()
            changes.spend += (Spend(seconds=max(0, now - self.timed_since)),)
            self.timed_since = now
        in_flight = InFlightCommit(requests, changes, weight, time.monotonic())
        self._in_flight = in_flight
        if brought := [request.changes for request in requests if request.changes]:
            changes = merged([changes, *brought])
        if [event for event in changes.events if len(event.encoded) > INLINE_BYTES]:
            self._offloading = asyncio.create_task(self._offload_large(in_flight, changes))
        else:
            in_flight.commit = self._build(changes, requests)
        return in_flight

    def _take_requests(self, batch: int | None = None) -> list[CommitRequest]:
        """As many as can share a commit with that batch, or with the buffer.

        One that goes `alone` takes only unconditional ones along. One that gives the run up goes last of all.
        """
        requests = self._requests
        if len(requests) == 1 and batch is None:
            self._requests = []
            return requests
        taken = 0
        has_condition = False
        room = FULL_COMMIT
        for request in requests:
            if room <= 0 or (batch is not None and (request.batch > batch or request.next)):
                break
            if request.changes:
                room -= request.changes.weight
            if request.alone:
                taken += not has_condition
                break
            has_condition = has_condition or request.mail is not None
            taken += 1
        self._requests = requests[taken:]
        return requests[:taken]

    async def _offload_large(self, in_flight: InFlightCommit, changes: Changes) -> None:
        store = self._store
        try:
            for index, event in enumerate(changes.events):
                reference = await store.offload_large(self._run.tenant, self._run.id, event.encoded)
                changes.events[index] = PendingEvent(event.decoded, reference)
            in_flight.commit = self._build(changes, in_flight.requests)
        except Exception as error:
            self.fail(error)
        else:
            store.committer.enqueue(self)

    def _build(self, changes: Changes, requests: Sequence[CommitRequest]) -> Commit:
        entries = []
        base = None
        link = self._link
        for seq, pending in enumerate(changes.events, self.seq + 1):
            event = pending.decoded
            spoken = is_spoken(event.kind, event.data)
            entry = self._hasher.entry_after(link, seq, event.kind, event.at, pending.encoded, spoken)
            entries.append(entry)
            link = entry.link
            if event.kind == RUN_RESTARTED.kind:
                base = seq
        # Conditions that share a commit differ only in their counters, and the first is the strictest.
        condition = requests[-1]
        for request in requests:
            if request.mail is not None:
                condition = request
                break
        now = self._store.clock.now()
        notices: tuple[Notice, ...] = ()
        if condition.next or changes.open:
            notices = notices_for(self._run, self.seq + len(entries), now, condition.next, changes.open)
        return Commit(
            id=f"{self._id}.{next(self._numbers)}",
            tenant=self._run.tenant,
            run_id=self._run.id,
            at=now,
            fence=Fence(self._run.epoch, self.seq),
            mail=condition.mail,
            overlooked=condition.overlooked,
            max_children=changes.max_children,
            start=changes.start,
            events=tuple(entries),
            spend=sum(changes.spend[1:], changes.spend[0]) if changes.spend else None,
            base=base,
            charge=self._payers if changes.spend else (),
            consume=changes.consume,
            open=changes.open,
            close=changes.close,
            next=condition.next,
            deliver=changes.deliver,
            notices=notices,
            shared=changes.shared,
        )

    def _on_verdict(self, in_flight: InFlightCommit, verdict: Verdict) -> None:
        if verdict.mail:
            self._mailbox.on_counter(verdict.mail)
        answered = in_flight.requests
        if verdict.ok:
            self._on_applied(in_flight)
        elif verdict.outcome in (Outcome.STALE, Outcome.NO_RUN):
            self.lease = LeaseState.LOST
            self._reject_all(LeaseLost())
            return
        else:
            # Only the requests with a condition asked for what was refused. The rest goes again.
            answered = [request for request in in_flight.requests if request.mail is not None]
            self._requests[:0] = [request for request in in_flight.requests if request.mail is None]
            self._put_back(Batch(in_flight.buffer, in_flight.weight))
        for request in answered:
            if request.verdict and not request.verdict.done():
                request.verdict.set_result(verdict)
        self._in_flight = None
        self._is_queued = bool(self._requests)
        if self._requests:
            self._store.committer.enqueue(self)

    def _put_back(self, refused: Batch) -> None:
        if self._batches or refused.weight + self._weight >= FULL_COMMIT:
            self._batches.appendleft(refused)
        else:
            self.buffer = merged([refused.changes, self.buffer])
            self._weight += refused.weight
        if self.buffer.events or self._batches:
            self._store.committer.flush_soon(self)

    def _on_applied(self, in_flight: InFlightCommit) -> None:
        commit = in_flight.commit
        assert commit is not None
        if commit.events:
            self.seq += len(commit.events)
            self._link = commit.events[-1].link
        self.committed += len(in_flight.buffer.events)
        if commit.next and self.lease is HELD:
            self.lease = LeaseState.RELEASED
        brought: list[PendingEvent] = []
        for request in in_flight.requests:
            if request.changes:
                brought += request.changes.events
        self._on_committed(in_flight.buffer.events, brought)

    def _reject_all(self, error: Exception) -> None:
        in_flight = self._in_flight.requests if self._in_flight else []
        for request in in_flight + self._requests:
            if request.verdict and not request.verdict.done():
                request.verdict.set_exception(error)
        self._requests = []
        self._in_flight = None
        self._is_queued = False
        if self.lease is LeaseState.LOST:
            self._mailbox.wake.set()
