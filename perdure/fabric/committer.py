"""Lets the commits of many runs share a transaction: whatever queues during one goes in the next."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from perdure.fabric.hub import Hub
from perdure.kernel.core.errors import Contended, Unavailable
from perdure.kernel.messaging.hints import Hint, HintKind
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Commit, Verdict

BATCH = 256
SMALL_BATCH = 16


class _Queued(NamedTuple):
    commit: Commit
    root: str
    verdict: asyncio.Future[Verdict]


class Committer:
    def __init__(self, backend: Backend, hub: Hub) -> None:
        self._backend, self._hub = backend, hub
        self._queue: deque[_Queued] = deque()
        self._task: asyncio.Task[None] | None = None

    def submit(self, commit: Commit, root: str) -> asyncio.Future[Verdict]:
        """`root` is the root of the run's tree, whose watchers are told too."""
        verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._queue.append(_Queued(commit, root, verdict))
        self._task = self._task or asyncio.create_task(self._drain())
        return verdict

    async def close(self) -> None:
        if task := self._task:
            task.cancel()
            await asyncio.wait([task])

    async def _drain(self) -> None:
        batch: list[_Queued] = []
        try:
            while self._queue:
                # With half of the runs in each batch, this process and the database work at the same time.
                half = max(SMALL_BATCH, (len(self._queue) + len(batch)) // 2)
                batch = [self._queue.popleft() for _ in range(min(BATCH, half, len(self._queue)))]
                await self._send(batch)
        finally:
            self._task = None
            for queued in (*batch, *self._queue):
                queued.verdict.cancel()
            self._queue.clear()

    async def _send(self, batch: Sequence[_Queued]) -> None:
        try:
            verdicts = await self._backend.commit([queued.commit for queued in batch])
        except Exception as error:
            outage = isinstance(error, Unavailable) and not isinstance(error, Contended)
            for queued in batch:
                if len(batch) > 1 and not outage:
                    await self._send([queued])  # one bad commit must not fail its neighbours
                elif not queued.verdict.done():
                    queued.verdict.set_exception(error)
            return
        for queued, verdict in zip(batch, verdicts, strict=True):
            if not queued.verdict.done():
                queued.verdict.set_result(verdict)
            if verdict.ok:
                self.announce(queued.commit, queued.root)
        # A claim steps over a queued run whose row is locked, as a parent's is by its children's commits.
        if any(verdict.woke for verdict in verdicts) or any(
            each.commit.deliver or each.commit.charge for each in batch
        ):
            self._hub.emit(Hint(HintKind.WORK))

    def announce(self, commit: Commit, root: str) -> None:
        if commit.next and commit.next.status.ended and commit.events:
            self._hub.ended(commit.tenant, commit.run_id, commit.events[-1])
        if commit.next or commit.open or commit.close:
            self._hub.emit(Hint(HintKind.STATE, commit.tenant, commit.run_id, root))
        elif commit.events:
            self._hub.emit(Hint(HintKind.LOG, commit.tenant, commit.run_id, root))
        for run_id in dict.fromkeys(message.run_id for message in commit.deliver) if commit.deliver else ():
            self._hub.emit(Hint(HintKind.MAIL, commit.tenant, run_id))
