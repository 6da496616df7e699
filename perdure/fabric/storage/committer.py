"""Lets the commits of many runs share a transaction.

A transaction that is synced to disk costs about the same for one commit as for a hundred. So there is one
transaction in flight for the whole process, and whatever queues during it goes in the next. Each commit
still has its own verdict, and one that the backend cannot take fails alone.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from perdure.fabric.storage import weight
from perdure.fabric.storage.hints import HintBus
from perdure.fabric.storage.subjects import CANCEL, FORCE
from perdure.kernel.core.errors import Contended, PerdureError, Unavailable
from perdure.kernel.messaging.hints import Hint, HintKind
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Commit, Verdict
from perdure.kernel.runtime.outbox import Notice

BATCH = 256
"""The most commits in a transaction, which holds the locks of all their runs."""

SMALL_BATCH = 16
"""Up to this many go together. A longer queue is halved (see `_drain`)."""

WRITE_BEHIND = 0.002
"""How long an event that nobody waits for is held, to share a commit with the next."""

_CLOSED = (
    "This runtime is closed. Use it inside its `async with perdure.connect(...)`. "
    "After connecting again, get each run from the new runtime, with rt.get(id)."
)


class Writer(Protocol):
    """A source of commits. None of its methods raises.

    The committer asks for the commit only as the batch leaves, so that it holds all that was recorded while
    the writer was queued.
    """

    @property
    def root(self) -> str:
        """The root of the run's tree, whose watchers are told too."""

    def next_commit(self) -> Commit | None: ...

    def on_verdict(self, verdict: Verdict | Exception) -> None: ...

    def flush(self) -> None:
        """What the writer holds back has waited long enough."""


class _ClientCommit(NamedTuple):
    """A `Writer` of one commit that is ready."""

    commit: Commit
    root: str
    verdict: asyncio.Future[Verdict]

    def next_commit(self) -> Commit:
        return self.commit

    def on_verdict(self, verdict: Verdict | Exception) -> None:
        if not self.verdict.done():
            if isinstance(verdict, Exception):
                self.verdict.set_exception(verdict)
            else:
                self.verdict.set_result(verdict)

    def flush(self) -> None:
        pass


class Committer:
    """The queue of this process's writers, and the one task that commits for them."""

    def __init__(self, backend: Backend, hints: HintBus) -> None:
        self._backend = backend
        self._hints = hints
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Writer] = deque()
        self._task: asyncio.Task[None] | None = None
        self._flush_at: dict[Writer, float] = {}
        """When each is to be flushed, earliest first. One timer for all costs far less than one for each."""
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False
        self.on_committed: Callable[[Commit], None] | None = None
        """Told of the last commit in each transaction that has added events."""
        self.on_notices: Callable[[Sequence[Notice]], None] | None = None
        """Told of the notices of each commit that has applied."""

    @property
    def is_closed(self) -> bool:
        return self._closed

    def check_open(self) -> None:
        if self._closed:
            raise PerdureError(_CLOSED)

    def submit(self, commit: Commit, root: str) -> asyncio.Future[Verdict]:
        """Queue a client's commit. The future gives its verdict."""
        client = _ClientCommit(commit, root, self._loop.create_future())
        self.enqueue(client)
        return client.verdict

    def enqueue(self, writer: Writer) -> None:
        if self._closed:
            writer.on_verdict(PerdureError(_CLOSED))
        else:
            self._queue.append(writer)
            if self._task is None:
                self._task = self._loop.create_task(self._drain())

    def flush_soon(self, writer: Writer) -> None:
        """Call the writer's `flush` after `WRITE_BEHIND`, unless `forget` comes first."""
        if writer not in self._flush_at:
            self._flush_at[writer] = self._loop.time() + WRITE_BEHIND
            if self._timer is None:
                self._timer = self._loop.call_later(WRITE_BEHIND, self._flush_due)

    def forget(self, writer: Writer) -> None:
        """Take back `flush_soon`."""
        self._flush_at.pop(writer, None)

    async def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()
        if task := self._task:
            task.cancel()
            await asyncio.wait([task])
        while self._queue:
            self._queue.popleft().on_verdict(PerdureError(_CLOSED))

    def _flush_due(self) -> None:
        self._timer = None
        now = self._loop.time()
        for writer, due in list(self._flush_at.items()):
            if due > now + WRITE_BEHIND / 10:  # one that is nearly due is not worth another timer
                self._timer = self._loop.call_at(due, self._flush_due)
                return
            self.forget(writer)
            writer.flush()

    async def _drain(self) -> None:
        batch: list[tuple[Writer, Commit]] = []
        try:
            while self._queue:
                # With half of the runs in each batch, this process and the database work at the same time.
                half = max(SMALL_BATCH, (len(self._queue) + len(batch)) // 2)
                if batch := self._next_batch(min(BATCH, half, len(self._queue))):
                    await self._send(batch)
        except asyncio.CancelledError:
            for writer, _ in batch:
                writer.on_verdict(PerdureError(_CLOSED))
            raise
        finally:
            self._task = None

    def _next_batch(self, writers: int) -> list[tuple[Writer, Commit]]:
        """The commits of this many writers, or of fewer if those fill a transaction."""
        batch: list[tuple[Writer, Commit]] = []
        room = weight.FULL_TRANSACTION
        while writers and room > 0:
            writers -= 1
            writer = self._queue.popleft()
            if commit := writer.next_commit():
                batch.append((writer, commit))
                if writers:
                    room -= weight.of_commit(commit)
        return batch

    async def _send(self, batch: Sequence[tuple[Writer, Commit]]) -> None:
        try:
            answers = list(
                zip(batch, await self._backend.commit([commit for _, commit in batch]), strict=True)
            )
        except Exception as error:
            outage = isinstance(error, Unavailable) and not isinstance(error, Contended)
            for writer, commit in batch:
                if len(batch) > 1 and not outage:
                    await self._send([(writer, commit)])  # one bad commit must not fail its neighbours
                else:
                    writer.on_verdict(error)
            return
        work = False
        latest = None
        for (writer, commit), verdict in answers:
            writer.on_verdict(verdict)
            if verdict.ok:
                self._announce(commit, writer.root)
                if commit.events:
                    latest = commit
            # A claim steps over a queued run whose row is locked, as a parent's is by its children's commits.
            work = work or verdict.woke or bool(commit.deliver or commit.charge)
        if latest and self.on_committed:
            self.on_committed(latest)
        if work:
            self._hints.emit(Hint(HintKind.WORK))

    def _announce(self, commit: Commit, root: str) -> None:
        """Send the hints that an applied commit calls for."""
        if commit.next and commit.next.status.ended and commit.events:
            self._hints.ended(commit.tenant, commit.run_id, commit.events[-1])
        if commit.next or commit.open or commit.close:
            self._hints.emit(Hint(HintKind.STATE, commit.tenant, commit.run_id, root))
        elif commit.events:
            self._hints.emit(Hint(HintKind.LOG, commit.tenant, commit.run_id, root))
        if commit.notices and self.on_notices:
            self.on_notices(commit.notices)
        if commit.deliver:
            mail = dict.fromkeys((each.run_id, each.subject in (CANCEL, FORCE)) for each in commit.deliver)
            for run_id, cancel in mail:
                self._hints.emit(Hint(HintKind.CANCEL if cancel else HintKind.MAIL, commit.tenant, run_id))
