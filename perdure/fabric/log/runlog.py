"""One run's log, held by whoever has its fence: events are written behind, and committed at barriers."""

import asyncio
import hashlib
import math
import time
from collections.abc import Callable
from itertools import count
from typing import Any

from perdure.fabric.log.changes import NUDGE, Changes, Draft, Flight, Job
from perdure.fabric.log.history import is_spoken
from perdure.fabric.log.ledger import Fact, Ledger
from perdure.fabric.log.mailbox import Mailbox
from perdure.fabric.log.observer import Observer
from perdure.fabric.log.patience import Backoff
from perdure.fabric.log.recording import recording
from perdure.fabric.log.store import INLINE_BYTES, Data, Store, new_id
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.commit import Commit, Fence, Outcome, Transition, Verdict
from perdure.kernel.runtime.records import RunRecord, Spend
from perdure.kernel.storage.history import Entry

EVENTS_PER_TURN = 20
"""How many stored events a run works through before it lets other runs move."""


class LeaseLost(Exception):
    """Somebody else has the run now."""


class RunLog:
    """The committer's `Writer`. No caller carries a commit, so a cancel cannot leave one half made."""

    def __init__(self, store: Store, run: RunRecord, patience: float = math.inf) -> None:
        self.store, self.run, self.root = store, run, run.lineage[0]
        self.ledger = Ledger()
        self.values = recording(run.format, store.codec)
        self.mailbox = Mailbox(store, run)
        self.observer: Observer | None = None
        self.pending = Changes()
        self.seq = run.seq
        self.recorded = self.committed = 0
        """How many events were recorded here, and how many of those are committed."""
        self.held, self.lost = True, False
        self.payers: tuple[str, ...] = ()
        """The other runs that are charged with its spend."""
        self.timed_since: float | None = None
        """Set if a budget counts its seconds."""
        self.error: Exception | None = None
        self.on_news: Callable[[], None] = lambda: None
        """Called when a commit shows new mail or a lost lease."""
        self._seed = f"{run.tenant}\0{run.id}\0{run.created_at}\0{run.base}"
        self._writer_id, self._commits = new_id(), count()
        self._patience = patience
        self._seal, self._link = store.chain.sealer(run.tenant, run.id).seal, b""
        self._jobs: list[Job] = []
        self._queued = False
        """Whether the committer will come to it, or has."""
        self._flight: Flight | None = None
        self._stowing: asyncio.Task[None] | None = None

    async def load(self, only: Entry | None = None) -> None:
        """`only` is the whole journal, if that is at hand."""
        store, run = self.store, self.run
        facts = []
        for entry in (
            [only] if only else await store.ask(lambda: store.backend.journal.load(run), self._patience)
        ):
            facts.append(
                Fact(entry.kind, entry.at, await store.data(run.tenant, run.id, entry, self._patience))
            )
            self._link = entry.link
            if len(facts) % EVENTS_PER_TURN == 0:
                await asyncio.sleep(0)
        self.ledger.load(facts)
        if store.telemetry:
            self.observer = Observer(store.telemetry, store.codec, run, facts)
        if self.mailbox.behind:
            await self.mailbox.read(self._patience)

    def renew(self, run: RunRecord) -> None:
        """Go on under a new lease. The log has not moved since the last one."""
        self.run, self.held = run, True
        self.mailbox.hear(run.mail)
        if self.pending.events:
            self.store.committer.nudge_soon(self)
        if self.timed_since is not None:
            self.timed_since = self.store.clock.now()

    def name(self, prefix: str, key: str, *parts: object) -> str:
        """An id that every worker derives alike, and that nothing else has."""
        text = f"{self._seed}\0{self.ledger.start.get('salt', '')}\0{key}"
        for part in parts:
            text += f"\0{part}"
        return prefix + hashlib.blake2s(text.encode("utf-8", "surrogatepass"), digest_size=10).hexdigest()

    def draft(self, kind: str, data: Data, what: str = "The value") -> Draft:
        """An event with its data as replay will see it. Raises `Unstorable`."""
        if not self.values.fixes:  # a message or a child may have brought objects, which format 1 lacks
            data = self.values.stored(data, what)
        encoded, stored = self.store.codec.round_trip(data, what)
        return Draft(Fact(kind, self.store.clock.now(), stored), encoded)

    def record(self, kind: str, /, **data: Any) -> None:
        self.append(self.draft(kind, data))

    def append(self, draft: Draft) -> None:
        self.ledger.fold(draft.fact.kind, draft.fact.data)
        if not self.pending.events:
            self.store.committer.nudge_soon(self)
        self.pending.events.append(draft)
        self.recorded += 1

    def take(self, subject: str) -> Data | None:
        """The next message on this subject. Record what it means at once: the two commit together."""
        if mail := self.mailbox.pop(subject):
            self.pending.consume += (mail.id,)
            return mail.data
        return None

    def send(self, run_id: str, subject: str, data: Data, id: str) -> None:
        """Deliver a message to another run, in the next commit."""
        self.pending.deliver += (self.store.message(run_id, subject, data, id),)

    def nudge(self) -> None:
        """Commit now without waiting, even nothing, which shows whether the lease still holds."""
        if self.held and not (self._jobs and self._jobs[-1].shares):
            self._enqueue(NUDGE)

    async def commit(self, extra: Changes | None = None, next: Transition | None = None) -> Verdict:
        """Commit everything recorded so far, with `extra`. If that is refused, only `extra` is dropped.

        A transition gives the run up, and is refused while there is unseen mail. Raises `LeaseLost`.
        """
        if not self.held:
            raise LeaseLost
        verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._enqueue(Job(verdict, extra, next, self.mailbox.seen if next else None))
        return await verdict

    def fail(self, error: Exception) -> None:
        """Something went wrong that trying again will not mend. Nothing more is written."""
        self.held, self.lost, self.error = False, True, error

    @property
    def end(self) -> int:
        """The number that the last recorded event has, or will have."""
        return self.seq + self.recorded - self.committed

    def close(self) -> None:
        self.held = False
        self.store.committer.forget(self)
        if self._stowing:
            self._stowing.cancel()
        self._give_up(LeaseLost())

    def _enqueue(self, job: Job) -> None:
        self._jobs.append(job)
        if not self._queued:
            self._queued = True
            self.store.committer.enqueue(self)

    def next_commit(self) -> Commit | None:
        try:
            if not self.held:
                self._give_up(LeaseLost())
                return None
            flight = self._flight = self._flight or self._take_off()
            if flight.commit is None:
                extra = flight.jobs[-1].extra
                changes = flight.own + extra if extra else flight.own
                if [draft for draft in changes.events if len(draft.encoded) > INLINE_BYTES]:
                    self._stowing = asyncio.create_task(self._stow(flight, changes))
                else:
                    flight.commit = self._build(changes, flight.jobs[-1])
            return flight.commit
        except Exception as error:
            self._break(error)
            return None

    def hear(self, outcome: Verdict | Exception) -> None:
        flight, committer = self._flight, self.store.committer
        try:
            if not isinstance(outcome, Exception):
                if flight:
                    self._land(flight, outcome)
            elif flight:  # the same commit goes again
                flight.backoff = flight.backoff or Backoff(self._patience, flight.since)
                asyncio.get_running_loop().call_later(flight.backoff.pause(outcome), committer.enqueue, self)
            elif self.held:
                raise outcome
            else:
                self._give_up(LeaseLost())
        except Exception as error:
            self._break(error)

    def _take_off(self) -> Flight:
        """Jobs share a commit, up to the first that has changes of its own."""
        sharing = 1
        while sharing < len(self._jobs) and self._jobs[sharing - 1].shares:
            sharing += 1
        self.store.committer.forget(self)
        if self.timed_since is not None:
            since, self.timed_since = self.timed_since, self.store.clock.now()
            self.pending.spend += (Spend(seconds=max(0, self.timed_since - since)),)
        flight = Flight(self._jobs[:sharing], self.pending, self.recorded, time.monotonic())
        self.pending, self._jobs = Changes(), self._jobs[sharing:]
        return flight

    async def _stow(self, flight: Flight, changes: Changes) -> None:
        store, run = self.store, self.run
        try:
            for index, draft in enumerate(changes.events):
                stowed = await store.stow(run.tenant, run.id, draft.encoded, self._patience)
                changes.events[index] = Draft(draft.fact, stowed)
            flight.commit = self._build(changes, flight.jobs[-1])
        except Exception as error:
            self._break(error)
        else:
            self.store.committer.enqueue(self)

    def _land(self, flight: Flight, verdict: Verdict) -> None:
        if verdict.mail:
            self.mailbox.hear(verdict.mail)
        if verdict.ok:
            self._apply(flight)
        elif verdict.outcome in (Outcome.STALE, Outcome.NO_RUN):
            self.held, self.lost = False, True
            self._give_up(LeaseLost())
            return
        else:
            # Only the last job asked for what was refused. The others go again without it.
            self.pending = flight.own + self.pending
            self._jobs[:0], flight.jobs = flight.jobs[:-1], flight.jobs[-1:]
            if self.pending.events:
                self.store.committer.nudge_soon(self)
        if self.mailbox.behind:
            self.on_news()
        for job in flight.jobs:
            if job.verdict and not job.verdict.done():
                job.verdict.set_result(verdict)
        self._flight, self._queued = None, bool(self._jobs)
        if self._jobs:
            self.store.committer.enqueue(self)

    def _apply(self, flight: Flight) -> None:
        assert flight.commit
        events, extra = flight.commit.events, flight.jobs[-1].extra
        self.seq += len(events)
        self._link = events[-1].link if events else self._link
        self.committed, self.held = flight.recorded, self.held and flight.commit.next is None
        for draft in extra.events if extra else ():
            self.ledger.fold(draft.fact.kind, draft.fact.data)
        if self.observer:
            self.observer.committed(
                draft.fact for draft in flight.own.events + (extra.events if extra else [])
            )

    def _break(self, error: Exception) -> None:
        self.fail(error)
        self._give_up(LeaseLost() if self._patience == math.inf else error)

    def _give_up(self, failure: Exception) -> None:
        for job in self._flight.jobs + self._jobs if self._flight else self._jobs:
            if job.verdict and not job.verdict.done():
                job.verdict.set_exception(failure)
        self._jobs, self._flight, self._queued = [], None, False
        if self.lost:
            self.on_news()

    def _build(self, changes: Changes, job: Job) -> Commit:
        run = self.run
        events, base, link, restarted = [], None, self._link, Kind.RUN_RESTARTED
        for seq, draft in enumerate(changes.events, self.seq + 1):
            fact = draft.fact
            entry = self._seal(link, seq, fact.kind, fact.at, draft.encoded, is_spoken(fact.kind, fact.data))
            events.append(entry)
            link = entry.link
            base = seq if fact.kind == restarted else base
        return Commit(
            id=f"{self._writer_id}.{next(self._commits)}",
            tenant=run.tenant,
            run_id=run.id,
            at=self.store.clock.now(),
            fence=Fence(run.epoch, self.seq),
            mail=job.mail,
            max_children=changes.max_children,
            start=changes.start,
            events=tuple(events),
            spend=sum(changes.spend[1:], changes.spend[0]) if changes.spend else None,
            base=base,
            charge=self.payers if changes.spend else (),
            consume=changes.consume,
            open=changes.open,
            close=changes.close,
            next=job.next,
            deliver=changes.deliver,
        )
