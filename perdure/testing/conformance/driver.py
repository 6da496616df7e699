"""Short ways to build commits and to bring runs to a state, through the Protocols alone."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from threading import Thread
from typing import Any, TypeVar
from uuid import uuid4

from perdure.kernel.core.identity import AgentId
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.backend import Backend, Claim, Lease
from perdure.kernel.runtime.commit import Commit, Fence, NewRun, Outcome, Transition, Verdict
from perdure.kernel.runtime.records import RequestKind, RequestRecord, RunRecord, Status, WorkerRecord
from perdure.kernel.storage.history import Entry

T = TypeVar("T")

NOW = 1_700_000_000.25
"""The time of every commit. It is far from the database's own, which must matter only to leases."""
ALL = 10_000
"""A limit above what these checks store, for a read that is to give everything."""
AGENT = "agent"
WORKER = "worker"

PARK = Transition(Status.WAITING, "a signal")
END = Transition(Status.COMPLETED)
FAIL = Transition(Status.FAILED, "it broke")
REQUEUE = Transition(Status.QUEUED)


def entry(seq: int, *, spoken: bool = False) -> Entry:
    return Entry(seq, "kind", NOW + seq, b"event %d" % seq, spoken, b"\0\xfflink %d" % seq)


def entries(first: int, last: int) -> tuple[Entry, ...]:
    return tuple(entry(seq) for seq in range(first, last + 1))


def new_run(*lineage: str, agent: str = AGENT, thread: str | None = None, **options: Any) -> NewRun:
    """On a thread named after the run, unless one is given."""
    return NewRun(lineage, agent, thread or lineage[-1], entry(1, spoken=True), **options)


def message(id: str, run_id: str, data: bytes = b"data") -> Message:
    return Message(id, run_id, "subject", data, NOW)


def request(
    id: str, *lineage: str, kind: RequestKind = RequestKind.APPROVAL, to: str | None = None, at: float = NOW
) -> RequestRecord:
    return RequestRecord(id, lineage, kind, to, at, b"asked")


def ids(records: Iterable[RunRecord | RequestRecord | Message]) -> list[str]:
    return [record.id for record in records]


async def eventually(condition: Callable[[], Awaitable[T]]) -> T:
    async with asyncio.timeout(60):
        while not (value := await condition()):
            await asyncio.sleep(0.01)
        return value


@dataclass(frozen=True)
class Driver:
    """A backend as one tenant sees it."""

    backend: Backend
    tenant: str = "tenant"

    def commit(self, run_id: str, at: float = NOW, **changes: Any) -> Commit:
        return Commit(id=uuid4().hex, tenant=self.tenant, run_id=run_id, at=at, **changes)

    def fenced(self, run: RunRecord, **changes: Any) -> Commit:
        return self.commit(run.id, fence=Fence(run.epoch, run.seq), **changes)

    def starting(self, *lineage: str, at: float = NOW, **options: Any) -> Commit:
        return self.commit(lineage[-1], at, start=(new_run(*lineage, **options),))

    def delivering(self, message_id: str, run_id: str, **changes: Any) -> Commit:
        return self.commit(run_id, deliver=(message(message_id, run_id),), **changes)

    async def send(self, commit: Commit) -> Verdict:
        [verdict] = await self.backend.commit([commit])
        return verdict

    async def outcomes(self, *commits: Commit) -> list[Outcome]:
        """Send the commits as one batch, and give the outcome of each."""
        return [verdict.outcome for verdict in await self.backend.commit(commits)]

    async def apply(self, *commits: Commit) -> None:
        assert await self.outcomes(*commits) == [Outcome.APPLIED] * len(commits)

    async def assert_unchanged_by(self, commit: Commit, outcome: Outcome) -> None:
        before = await self.everything()
        verdict = await self.send(commit)
        assert (verdict.outcome, verdict.woke) == (outcome, False)
        assert await self.everything() == before

    async def everything(self) -> list[object]:
        runs = await self.backend.runs.find(self.tenant, limit=ALL)
        contents = [(run, await self.log(run.id), await self.unread(run.id)) for run in runs]
        return [*contents, *await self.backend.requests.find(self.tenant, limit=ALL)]

    async def get(self, run_id: str) -> RunRecord:
        run = await self.backend.runs.get(self.tenant, run_id)
        assert run is not None, f"There is no run {run_id}."
        return run

    async def start(self, *lineage: str, **options: Any) -> RunRecord:
        await self.apply(self.starting(*lineage, **options))
        return await self.get(lineage[-1])

    async def running(self, *lineage: str, worker: str = WORKER, **options: Any) -> RunRecord:
        """Start a run and lease it. No other run of its agent may be claimable."""
        run = await self.start(*lineage, **options)
        [lease] = await self.claim(worker=worker, agents={run.agent: None})
        return lease.run

    async def write(self, run_id: str, **changes: Any) -> RunRecord:
        """Commit with the run's present fence, and give the run as it is then."""
        await self.apply(self.fenced(await self.get(run_id), **changes))
        return await self.get(run_id)

    async def claim(
        self,
        limit: int = 100,
        *,
        now: float = NOW,
        worker: str = WORKER,
        agents: Mapping[str, int | None] | None = None,
        **options: Any,
    ) -> list[Lease]:
        agents = {AGENT: None} if agents is None else agents
        claim = Claim(worker=worker, agents=agents, limit=limit, now=now, **options)
        return list(await self.backend.scheduler.claim(claim))

    async def claimed(self, limit: int = 100, **options: Any) -> list[str]:
        return ids(lease.run for lease in await self.claim(limit, **options))

    async def log(self, run_id: str, after: int = 0, limit: int = ALL) -> tuple[Entry, ...]:
        return tuple(await self.backend.events.read(self.tenant, run_id, after, limit))

    async def unread(self, run_id: str, after: int = 0, limit: int = ALL) -> list[Message]:
        return list(await self.backend.inbox.unread(self.tenant, run_id, after, limit))

    async def history(
        self, thread: str, before: tuple[int, int] | None = None, limit: int = ALL
    ) -> list[tuple[str, int]]:
        """The run and the number of each entry."""
        found = await self.backend.history.read(AgentId(self.tenant, AGENT, thread), before, limit)
        return [(each.run_id, each.entry.seq) for each in found]

    async def find_runs(self, limit: int = ALL, **filters: Any) -> list[str]:
        return ids(await self.backend.runs.find(self.tenant, limit=limit, **filters))

    async def find_requests(self, limit: int = ALL, **filters: Any) -> list[str]:
        return ids(await self.backend.requests.find(self.tenant, limit=limit, **filters))

    async def settled_as(self, request_id: str) -> bytes | None:
        found = await self.backend.requests.get(self.tenant, request_id)
        assert found is not None, f"There is no request {request_id}."
        return found.outcome


@asynccontextmanager
async def alive(
    backend: Backend, worker: str, lease: float = 3600
) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Enter a worker's heartbeat in a thread of its own, beat once, and give a way to beat again."""
    loop = asyncio.new_event_loop()
    stack = AsyncExitStack()
    thread = Thread(target=loop.run_forever, daemon=True)

    async def there(call: Callable[[], Awaitable[T]]) -> T:
        async def awaited() -> T:
            return await call()

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(awaited(), loop))

    thread.start()
    try:
        record = WorkerRecord(worker, (AGENT,), lease)
        beat = await there(lambda: stack.enter_async_context(backend.scheduler.heartbeat(record)))
        await there(beat)
        yield lambda: there(beat)
    finally:
        await there(stack.aclose)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
