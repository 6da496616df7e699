"""One run's log, in the hands of whoever has its lease.

Waiting for the database at every event would make a run slow, and not waiting before a payment would let a
crash forget it. So events are *written behind*: `record` puts an event in a buffer and folds it into
`progress` at once, and the buffer is committed a moment later. Code that needs an event to be durable
awaits `commit`, which is called a barrier.

- What is recorded between two `await`s is committed together. So a message is consumed in the same commit
  as the event that says what it meant. Code that records without bound calls `allow_split` as it goes.
- Every commit is fenced. A worker that has lost the lease writes nothing, and gets `LeaseLost`.
- A run is parked or ended only if no message has come that it has not seen. Otherwise the wake-up that
  came with the message would be lost. Signals that it does not wait for are overlooked, or a steady
  stream of them would keep it from ever parking or ending.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from perdure.fabric.log.changes import Changes, PendingEvent
from perdure.fabric.log.events import DecodedEvent, NewEvent
from perdure.fabric.log.mailbox import Mailbox
from perdure.fabric.log.pipeline import HELD, CommitPipeline, CommitRequest, LeaseState
from perdure.fabric.log.progress import RunProgress
from perdure.fabric.log.recording import recording
from perdure.fabric.storage.store import Data, Store
from perdure.fabric.storage.subjects import CANCEL, FORCE, SIGNAL
from perdure.kernel.runtime.commit import Overlooked, Settlement, Transition, Verdict
from perdure.kernel.runtime.records import RequestRecord, RunRecord, Spend
from perdure.kernel.runtime.register import Slip
from perdure.kernel.storage.history import Entry

EVENTS_PER_TURN = 20
"""How many stored events a run works through before it lets other runs move. That takes about 1 ms."""

SIGNALS = Overlooked(SIGNAL)
ALL_MAIL = Overlooked("")
_ALL_BUT_CANCELS = Overlooked("", (CANCEL, FORCE))


class Journal(NamedTuple):
    """The events that a replay needs, and the link of the last in the hash chain."""

    events: Sequence[DecodedEvent]
    link: bytes


async def read_journal(store: Store, run: RunRecord, only: Entry | None = None) -> Journal:
    """`only` is the whole journal, if that is at hand."""
    entries = [only] if only else await store.journal.load(run)
    events = []
    for entry in entries:
        events.append(DecodedEvent(entry.kind, entry.at, await store.data(run.tenant, run.id, entry)))
        if len(events) % EVENTS_PER_TURN == 0:
            await asyncio.sleep(0)
    return Journal(events, entries[-1].link)


class RunLog:
    """`observe` is told of the events that this log commits."""

    def __init__(
        self,
        store: Store,
        run: RunRecord,
        journal: Journal,
        mailbox: Mailbox,
        observe: Callable[[Sequence[DecodedEvent]], None] | None = None,
    ) -> None:
        self.store = store
        self.run = run
        self.mailbox = mailbox
        self.progress = RunProgress(journal.events)
        if self.progress.cancel:
            mailbox.ignore_further_cancels()
        self.values = recording(run.format, store.codec)
        self._observe = observe
        start = self.progress.start
        self._id_seed = f"{run.tenant}\0{run.id}\0{run.created_at}\0{run.base}\0{start.get('salt', '')}"
        # A detached run is in no tree but its own, and still counts against its starters' budgets.
        budgeted = [id for id, limits in start.get("limits", {}).items() if limits.keys() - {"steps"}]
        payers = tuple(sorted({*run.lineage, *budgeted} - {run.id}))
        self._pipeline = CommitPipeline(store, run, journal.link, mailbox, payers, self._on_committed)

    @classmethod
    async def load(cls, store: Store, run: RunRecord) -> "RunLog":
        """The log of a run that is only to be looked at."""
        mailbox = Mailbox(store, run)
        log = cls(store, run, await read_journal(store, run), mailbox)
        await mailbox.sync()
        return log

    def derive_id(self, prefix: str, key: str, *parts: object) -> str:
        """An id that every worker derives alike, and that nothing else has."""
        text = f"{self._id_seed}\0{key}"
        for part in parts:
            text += f"\0{part}"
        return prefix + hashlib.blake2s(text.encode("utf-8", "surrogatepass"), digest_size=10).hexdigest()

    # Recording. Nothing here waits.

    def encode(self, event: NewEvent, what: str = "The value") -> PendingEvent:
        """The event with its data as a replay will see it. Raises `Unstorable`, which names `what`."""
        kind, data = event
        if not self.values.fixes:  # a message or a child may have brought objects, which format 1 lacks
            data = self.values.stored(data, what)
        encoded, stored = self.store.codec.round_trip(data, what)
        return PendingEvent(DecodedEvent(kind, self.store.clock.now(), stored), encoded)

    def append(self, event: PendingEvent) -> None:
        self.progress.fold(event.decoded.kind, event.decoded.data)
        self._pipeline.add(event)

    def record(self, event: NewEvent) -> None:
        self.append(self.encode(event))

    def take(self, subject: str) -> Data | None:
        """The next message on this subject. Record what it means at once, so that the two commit together."""
        if message := self.mailbox.pop(subject):
            self._pipeline.buffer_for(0).consume += (message.id,)
            return message.data
        return None

    def send(self, run_id: str, subject: str, data: Data, id: str) -> None:
        message = self.store.message(run_id, subject, data, id)
        self._pipeline.buffer_for(len(message.data)).deliver += (message,)

    def open_request(self, request: RequestRecord) -> None:
        self._pipeline.buffer_for(len(request.data)).open += (request,)

    def close_request(self, id: str, decision: Data) -> None:
        outcome = self.store.codec.encode(decision)
        self._pipeline.buffer_for(len(outcome)).close += (Settlement(id, outcome),)

    def share(self, slip: Slip) -> None:
        """Keep a slip for as long as this run, or another that shares it, is kept."""
        self._pipeline.buffer_for(len(slip.data)).shared += (slip,)

    def charge(self, spend: Spend) -> None:
        """Add to the spend of the run, and of each run whose budget covers it."""
        self._pipeline.buffer_for(0).spend += (spend,)

    def allow_split(self) -> None:
        """What has been recorded so far makes sense without what follows, so a full commit may end here."""
        self._pipeline.split_if_full()

    def count_seconds(self) -> None:
        """From now on, charge with each commit the time for which the run has not been parked."""
        self._pipeline.timed_since = self.store.clock.now()

    # Committing. Each of these commits all that has been recorded, and raises `LeaseLost`.

    def commit(self) -> Awaitable[Verdict]:
        return self._pipeline.submit(CommitRequest())

    def commit_unless_cancelled(
        self, changes: Changes | None = None, alone: bool = False
    ) -> Awaitable[Verdict]:
        """Commit `changes` too, unless the inbox has a cancel that has not been fetched.

        Give `alone` if the backend may refuse them for another reason as well.
        """
        request = CommitRequest(None, self.mailbox.seen, _ALL_BUT_CANCELS, changes, alone=alone)
        return self._pipeline.submit(request)

    def commit_unless_mail(
        self, changes: Changes | None = None, next: Transition | None = None, overlooked: Overlooked = SIGNALS
    ) -> Awaitable[Verdict]:
        """Commit `changes` too, and with `next` give the run up, unless there is unfetched mail."""
        return self._pipeline.submit(CommitRequest(None, self.mailbox.seen, overlooked, changes, next, True))

    def flush(self) -> None:
        """Commit without waiting, even nothing, which shows whether the lease still holds."""
        self._pipeline.flush()

    def _on_committed(self, buffered: Sequence[PendingEvent], conditional: Sequence[PendingEvent]) -> None:
        for event in conditional:
            self.progress.fold(event.decoded.kind, event.decoded.data)
        if self._observe:
            self._observe([event.decoded for event in (*buffered, *conditional)])

    # Where the log stands.

    @property
    def seq(self) -> int:
        """The number of the last committed event."""
        return self._pipeline.seq

    @property
    def end(self) -> int:
        """The number that the last recorded event has, or will have at least."""
        pipeline = self._pipeline
        return pipeline.seq + pipeline.recorded - pipeline.committed

    @property
    def recorded(self) -> int:
        """How many events have been recorded through this object."""
        return self._pipeline.recorded

    @property
    def committed(self) -> int:
        """How many of those are committed."""
        return self._pipeline.committed

    # The lease.

    @property
    def held(self) -> bool:
        return self._pipeline.lease is HELD

    @property
    def lost(self) -> bool:
        return self._pipeline.lease is LeaseState.LOST

    @property
    def error(self) -> Exception | None:
        """Why the log cannot be written, if it is not that somebody else has the run."""
        return self._pipeline.error

    def renew(self, run: RunRecord) -> None:
        """Go on under a new lease. The log has not moved since the last one."""
        self.run = run
        self._pipeline.renew(run)

    def fail(self, error: Exception) -> None:
        self._pipeline.fail(error)

    def close(self) -> None:
        self._pipeline.close()
        self.mailbox.close()
