"""One run's log, held by whoever has its fence: events are written behind, and committed at barriers."""

import asyncio
import hashlib
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from itertools import count
from typing import Any, NamedTuple

from perdure.fabric.history import is_spoken
from perdure.fabric.ledger import Fact, Ledger
from perdure.fabric.mailbox import Mailbox
from perdure.fabric.observer import Observer
from perdure.fabric.store import INLINE_BYTES, Data, Store, new_id
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.commit import Commit, Fence, NewRun, Outcome, Settlement, Transition, Verdict
from perdure.kernel.runtime.records import RequestRecord, RunRecord, Spend
from perdure.kernel.storage.history import Entry

WRITE_BEHIND = 0.002
"""How long an event that nobody waits for is held, to share a commit with the next."""

EVENTS_PER_TURN = 20
"""How many stored events a run works through before it lets other runs move."""


class LeaseLost(Exception):
    """Somebody else has the run now."""


class Draft(NamedTuple):
    fact: Fact
    encoded: bytes


@dataclass(slots=True)
class Changes:
    events: list[Draft] = field(default_factory=list)
    consume: list[str] = field(default_factory=list)
    open: list[RequestRecord] = field(default_factory=list)
    close: list[Settlement] = field(default_factory=list)
    deliver: list[Message] = field(default_factory=list)
    start: list[NewRun] = field(default_factory=list)
    spend: list[Spend] = field(default_factory=list)
    max_children: list[tuple[str, int]] = field(default_factory=list)

    def __add__(self, later: "Changes") -> "Changes":
        return Changes(*(getattr(self, each.name) + getattr(later, each.name) for each in fields(self)))


class _Job(NamedTuple):
    verdict: asyncio.Future[Verdict] | None
    extra: Changes | None = None
    next: Transition | None = None
    mail: int | None = None
    """The mail that had been seen when the transition was chosen."""


class RunLog:
    def __init__(self, store: Store, run: RunRecord, patience: float = math.inf) -> None:
        self.store, self.run = store, run
        self.ledger = Ledger()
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
        self._seal, self._link = store.chain.sealer(run.tenant, run.id), b""
        self._jobs: deque[_Job] = deque()
        self._writer: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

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
        if self.timed_since is not None:
            self.timed_since = self.store.clock.now()

    def name(self, prefix: str, *parts: object) -> str:
        """An id that every worker derives alike, and that nothing else has."""
        text = "\0".join([self._seed, *map(str, parts)])
        return prefix + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:20]

    def draft(self, kind: str, data: Data, what: str = "The value") -> Draft:
        """An event with its data as replay will see it. Raises `Unstorable`."""
        encoded, stored = self.store.codec.round_trip(data, what)
        return Draft(Fact(kind, self.store.clock.now(), stored), encoded)

    def record(self, kind: str, /, **data: Any) -> None:
        self.append(self.draft(kind, data))

    def append(self, draft: Draft) -> None:
        self.ledger.fold(draft.fact.kind, draft.fact.data)
        self.pending.events.append(draft)
        self.recorded += 1
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(WRITE_BEHIND, self.nudge)

    def take(self, subject: str) -> Data | None:
        """The next message on this subject. Record what it means at once: the two commit together."""
        if mail := self.mailbox.pop(subject):
            self.pending.consume.append(mail.id)
            return mail.data
        return None

    def send(self, run_id: str, subject: str, data: Data, id: str) -> None:
        """Deliver a message to another run, in the next commit."""
        self.pending.deliver.append(self.store.message(run_id, subject, data, id))

    def nudge(self) -> None:
        """Commit now without waiting, even nothing, which shows whether the lease still holds."""
        self._stop_timer()
        if self.held:
            self._enqueue(_Job(None))

    async def commit(self, extra: Changes | None = None, next: Transition | None = None) -> Verdict:
        """Commit everything recorded so far, with `extra`. If that is refused, only `extra` is dropped.

        A transition gives the run up, and is refused while there is unseen mail. Raises `LeaseLost`.
        """
        if not self.held:
            raise LeaseLost
        verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._enqueue(_Job(verdict, extra, next, self.mailbox.seen if next else None))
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
        self._stop_timer()
        if self._writer:
            self._writer.cancel()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _enqueue(self, job: _Job) -> None:
        # A task of its own, so that a cancelled caller cannot leave a commit half accounted for.
        self._jobs.append(job)
        self._writer = self._writer or asyncio.create_task(self._write())

    async def _write(self) -> None:
        jobs: list[_Job] = []
        failure: Exception = LeaseLost()
        try:
            while self._jobs and self.held:
                jobs = [self._jobs.popleft()]
                while self._jobs and not (jobs[-1].extra or jobs[-1].next):
                    jobs.append(self._jobs.popleft())
                verdict = await self._send(jobs[-1])
                if verdict.ok or not self.lost:
                    self._answer(jobs, verdict)
        except Exception as error:
            self.fail(error)
            failure = failure if self._patience == math.inf else error
        finally:
            self._writer = None
            for job in (*jobs, *self._jobs):
                if job.verdict and not job.verdict.done():
                    job.verdict.set_exception(failure)
            self._jobs.clear()
            if self.lost:
                self.on_news()

    def _answer(self, jobs: list[_Job], verdict: Verdict) -> None:
        if not verdict.ok:
            # Only the last job asked for what was refused. The others go again without it.
            self._jobs.extendleft(reversed(jobs[:-1]))
            del jobs[:-1]
        for job in jobs:
            if job.verdict and not job.verdict.done():
                job.verdict.set_result(verdict)

    async def _send(self, job: _Job) -> Verdict:
        extra = job.extra
        self._stop_timer()
        if self.timed_since is not None:
            since, self.timed_since = self.timed_since, self.store.clock.now()
            self.pending.spend.append(Spend(seconds=max(0, self.timed_since - since)))
        own, self.pending = self.pending, Changes()
        recorded, applied = self.recorded, False
        try:
            commit = await self._build(own + extra if extra else own, job)
            verdict = await self.store.commit(commit, self.run.lineage[0], self._patience)
            applied = verdict.ok
        finally:
            if not applied:
                self.pending = own + self.pending
        if applied:
            self.seq += len(commit.events)
            self._link = commit.events[-1].link if commit.events else self._link
            self.committed, self.held = recorded, job.next is None
            for draft in extra.events if extra else ():
                self.ledger.fold(draft.fact.kind, draft.fact.data)
            if self.observer:
                self.observer.committed(draft.fact for draft in own.events + (extra.events if extra else []))
        elif verdict.outcome in (Outcome.STALE, Outcome.NO_RUN):
            self.held, self.lost = False, True
        elif self.pending.events and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(WRITE_BEHIND, self.nudge)
        self.mailbox.hear(verdict.mail)
        if self.mailbox.behind:
            self.on_news()
        return verdict

    async def _build(self, changes: Changes, job: _Job) -> Commit:
        run = self.run
        events, base, link = [], None, self._link
        for seq, ((kind, at, data), encoded) in enumerate(changes.events, self.seq + 1):
            if len(encoded) > INLINE_BYTES:
                encoded = await self.store.stow(run.tenant, run.id, encoded, self._patience)
            events.append(self._seal(link, seq, kind, at, encoded, is_spoken(kind, data)))
            link = events[-1].link
            base = seq if kind == Kind.RUN_RESTARTED else base
        return Commit(
            id=f"{self._writer_id}.{next(self._commits)}",
            tenant=run.tenant,
            run_id=run.id,
            at=self.store.clock.now(),
            fence=Fence(run.epoch, self.seq),
            mail=job.mail,
            max_children=tuple(changes.max_children),
            start=tuple(changes.start),
            events=tuple(events),
            spend=sum(changes.spend[1:], changes.spend[0]) if changes.spend else None,
            base=base,
            charge=self.payers if changes.spend else (),
            consume=tuple(changes.consume),
            open=tuple(changes.open),
            close=tuple(changes.close),
            next=job.next,
            deliver=tuple(changes.deliver),
        )
