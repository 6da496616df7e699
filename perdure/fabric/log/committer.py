"""Lets the commits of many runs share a transaction: whatever queues during one goes in the next."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from perdure.fabric.log.hub import Hub
from perdure.fabric.log.subjects import CANCEL, FORCE
from perdure.kernel.core.errors import Contended, PerdureError, Unavailable
from perdure.kernel.messaging.hints import Hint, HintKind
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Commit, Verdict

BATCH = 256
SMALL_BATCH = 16

WRITE_BEHIND = 0.002
"""How long an event that nobody waits for is held, to share a commit with the next."""

_CLOSED = "This runtime is closed. Use it inside its `async with perdure.connect(...)`."


class Writer(Protocol):
    """It is asked for its commit as the batch leaves, and then hears what came of it. None of this raises."""

    @property
    def root(self) -> str:
        """The root of the run's tree, whose watchers are told too."""

    def next_commit(self) -> Commit | None: ...

    def hear(self, outcome: Verdict | Exception) -> None: ...

    def nudge(self) -> None:
        """What it holds back has waited long enough."""


class _Client(NamedTuple):
    commit: Commit
    root: str
    verdict: asyncio.Future[Verdict]

    def next_commit(self) -> Commit:
        return self.commit

    def hear(self, outcome: Verdict | Exception) -> None:
        if not self.verdict.done():
            if isinstance(outcome, Exception):
                self.verdict.set_exception(outcome)
            else:
                self.verdict.set_result(outcome)

    def nudge(self) -> None:
        pass


class Committer:
    def __init__(self, backend: Backend, hub: Hub) -> None:
        self._backend, self._hub = backend, hub
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Writer] = deque()
        self._task: asyncio.Task[None] | None = None
        self._holding: dict[Writer, float] = {}
        """When each is to be nudged, earliest first. One timer for all costs far less than one for each."""
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def check_open(self) -> None:
        if self._closed:
            raise PerdureError(_CLOSED)

    def submit(self, commit: Commit, root: str) -> asyncio.Future[Verdict]:
        client = _Client(commit, root, self._loop.create_future())
        self.enqueue(client)
        return client.verdict

    def enqueue(self, writer: Writer) -> None:
        if self._closed:
            writer.hear(PerdureError(_CLOSED))
        else:
            self._queue.append(writer)
            self._task = self._task or self._loop.create_task(self._drain())

    def nudge_soon(self, writer: Writer) -> None:
        if writer not in self._holding:
            self._holding[writer] = self._loop.time() + WRITE_BEHIND
            self._timer = self._timer or self._loop.call_later(WRITE_BEHIND, self._nudge_due)

    def forget(self, writer: Writer) -> None:
        """It needs no nudge."""
        self._holding.pop(writer, None)

    async def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()
        if task := self._task:
            task.cancel()
            await asyncio.wait([task])
        while self._queue:
            self._queue.popleft().hear(PerdureError(_CLOSED))

    def _nudge_due(self) -> None:
        self._timer, now = None, self._loop.time()
        for writer, due in list(self._holding.items()):
            if due > now + WRITE_BEHIND / 10:
                self._timer = self._loop.call_at(due, self._nudge_due)
                return
            self.forget(writer)
            writer.nudge()

    async def _drain(self) -> None:
        batch: list[tuple[Writer, Commit]] = []
        try:
            while self._queue:
                # With half of the runs in each batch, this process and the database work at the same time.
                half = max(SMALL_BATCH, (len(self._queue) + len(batch)) // 2)
                writers = [self._queue.popleft() for _ in range(min(BATCH, half, len(self._queue)))]
                if batch := [(writer, commit) for writer in writers if (commit := writer.next_commit())]:
                    await self._send(batch)
        except asyncio.CancelledError:
            for writer, _ in batch:
                writer.hear(PerdureError(_CLOSED))
            raise
        finally:
            self._task = None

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
                    writer.hear(error)
            return
        work = False
        for (writer, commit), verdict in answers:
            writer.hear(verdict)
            if verdict.ok:
                self._announce(commit, writer.root)
            # A claim steps over a queued run whose row is locked, as a parent's is by its children's commits.
            work = work or verdict.woke or bool(commit.deliver or commit.charge)
        if work:
            self._hub.emit(Hint(HintKind.WORK))

    def _announce(self, commit: Commit, root: str) -> None:
        if commit.next and commit.next.status.ended and commit.events:
            self._hub.ended(commit.tenant, commit.run_id, commit.events[-1])
        if commit.next or commit.open or commit.close:
            self._hub.emit(Hint(HintKind.STATE, commit.tenant, commit.run_id, root))
        elif commit.events:
            self._hub.emit(Hint(HintKind.LOG, commit.tenant, commit.run_id, root))
        if commit.deliver:
            mail = dict.fromkeys((each.run_id, each.subject in (CANCEL, FORCE)) for each in commit.deliver)
            for run_id, cancel in mail:
                self._hub.emit(Hint(HintKind.CANCEL if cancel else HintKind.MAIL, commit.tenant, run_id))
