"""The backend's Protocols over `MemoryTables`. No method awaits, so each is a transaction."""

import time
from bisect import bisect_right
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence, Set
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from heapq import nlargest, nsmallest
from itertools import islice
from typing import Any

from perdure.infrastructure.hints import LocalNotifier
from perdure.infrastructure.in_memory.catalog import InMemoryCatalog, InMemoryFailureCounts
from perdure.infrastructure.in_memory.erasure import InMemoryErasure
from perdure.infrastructure.in_memory.monitoring import InMemoryCensus, InMemoryOutbox
from perdure.infrastructure.in_memory.register import InMemoryFollowGraph, InMemoryMeter, InMemoryRegister
from perdure.infrastructure.in_memory.sealing import InMemorySealing, contents
from perdure.infrastructure.in_memory.stores import (
    InMemoryGraphStore,
    InMemoryMemory,
    InMemoryTaskStore,
    InMemoryVectorStore,
)
from perdure.infrastructure.in_memory.tables import NUMBER, MemoryTables
from perdure.infrastructure.storage import rules
from perdure.infrastructure.storage.rows import LogJournal
from perdure.kernel.core.identity import AgentId
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.backend import Claim, Lease
from perdure.kernel.runtime.commit import Commit, Verdict
from perdure.kernel.runtime.records import RequestKind, RequestRecord, RunRecord, Status, WorkerRecord
from perdure.kernel.storage.graph import GraphStore
from perdure.kernel.storage.history import Entry, HistoryEntry
from perdure.kernel.storage.search import Memory, Namespace, VectorStore
from perdure.kernel.storage.tasks import TaskStore


class InMemoryBackend:
    """A backend that lasts as long as this object. Several `perdure.connect` calls can share one."""

    def __init__(self) -> None:
        self._tables = MemoryTables()
        self.sealing = InMemorySealing()
        self.events = InMemoryEventLog(self._tables)
        self.journal = LogJournal(self.events)
        self.inbox = InMemoryInbox(self._tables)
        self.history = InMemoryHistoryProvider(self._tables)
        self.runs = InMemorySupervisor(self._tables)
        self.requests = InMemoryRequestBook(self._tables)
        self.scheduler = InMemoryScheduler(self._tables, self.sealing)
        self.blobs = InMemoryBlobStore(self._tables, self.sealing)
        self.follows = InMemoryFollowGraph()
        self.meter = InMemoryMeter(self._tables)
        self.register = InMemoryRegister(self._tables, self.sealing)
        self.outbox = InMemoryOutbox(self._tables)
        self.failures = InMemoryFailureCounts(self._tables)
        self.census = InMemoryCensus(self._tables)
        self.notifier = LocalNotifier()
        self._graph = InMemoryGraphStore(self.sealing)
        self._tasks = InMemoryTaskStore(self.sealing)
        self._memory = InMemoryMemory(self.sealing)
        self._vectors: InMemoryVectorStore | None = None
        self.stores: dict[Any, Callable[[], Any]] = {
            GraphStore: lambda: self._graph,
            TaskStore: lambda: self._tasks,
            Memory: lambda: self._memory,
            VectorStore: self._open_vectors,
        }
        self.erasure = InMemoryErasure(self._tables, self._clear_stores)
        self.catalog = InMemoryCatalog(self._tables)

    def _open_vectors(self) -> InMemoryVectorStore:
        """The vector store, which is made on first use because it needs numpy."""
        self._vectors = self._vectors or InMemoryVectorStore(self.sealing)
        return self._vectors

    async def _clear_stores(self, tenant: str, space: str, scope: str) -> None:
        await self._memory.clear(Namespace(tenant, space))
        if self._vectors:
            await self._vectors.clear(Namespace(tenant, space))
        await self._graph.clear(tenant, scope)

    async def commit(self, commits: Sequence[Commit]) -> Sequence[Verdict]:
        self.sealing.admit(contents(commits))
        return [rules.apply(self._tables, commit) for commit in commits]

    async def erase(self, thread: AgentId, before: float | None, limit: int) -> Sequence[str] | None:
        erased = rules.erase(self._tables, thread, before, limit)
        self._tasks.erase(thread.tenant, erased or ())
        return erased


@dataclass
class InMemoryEventLog:
    _tables: MemoryTables

    async def read(self, tenant: str, run_id: str, after: int, limit: int) -> Sequence[Entry]:
        after = max(after, 0)
        return self._tables.logs.get((tenant, run_id), [])[after : after + limit]

    async def last(self, tenant: str, run_id: str) -> Entry | None:
        log = self._tables.logs.get((tenant, run_id))
        return log[-1] if log else None


@dataclass
class InMemoryInbox:
    _tables: MemoryTables

    async def unread(self, tenant: str, run_id: str, after: int, limit: int) -> Sequence[Message]:
        messages = self._tables.unread.get((tenant, run_id), [])
        first = bisect_right(messages, after, key=NUMBER)
        return messages[first : first + limit]

    async def recipient(self, thread: AgentId, message_id: str) -> str | None:
        place = self._tables.message_ids.get(thread, {}).get(message_id)
        return place[0] if place else None

    async def dead(
        self, tenant: str, prefixes: Sequence[str], after: tuple[str, int], limit: int
    ) -> Sequence[Message]:
        messages = (
            message
            for key, unread in self._tables.unread.items()
            if key[0] == tenant and self._tables.runs[key].status.ended
            for message in unread
            if (message.run_id, message.number) > after and message.subject.startswith(tuple(prefixes))
        )
        return nsmallest(limit, messages, key=lambda message: (message.run_id, message.number))


@dataclass
class InMemoryHistoryProvider:
    _tables: MemoryTables

    async def read(
        self, thread: AgentId, before: tuple[int, int] | None, limit: int
    ) -> Sequence[HistoryEntry]:
        entries = (
            HistoryEntry(run_id, turn, entry)
            for turn, run_id in reversed(self._tables.turns.get(thread, []))
            if (before is None or turn <= before[0]) and self._tables.runs[thread.tenant, run_id].admitted
            for entry in reversed(self._tables.logs[thread.tenant, run_id])
            if entry.spoken and (before is None or (turn, entry.seq) < before)
        )
        return list(islice(entries, limit))


@dataclass
class InMemorySupervisor:
    _tables: MemoryTables

    async def get(self, tenant: str, run_id: str) -> RunRecord | None:
        return self._tables.run(tenant, run_id)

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
        last = None if after is None else self._tables.run(tenant, after)
        candidates: Collection[RunRecord] = self._tables.runs.values()
        if agent is not None and thread is not None:
            candidates = self._tables.of_thread(AgentId(tenant, agent, thread))
        newest: dict[AgentId, tuple[float, str]] = {}
        if latest:
            for run in candidates:
                if len(run.lineage) == 1:
                    place = (run.created_at, run.id)
                    newest[run.address] = max(place, newest.get(run.address, place))
        runs = (
            run
            for run in candidates
            if run.tenant == tenant
            and (statuses is None or run.status in statuses)
            and agent in (None, run.agent)
            and thread in (None, run.thread)
            and (prefix is None or (len(run.lineage) == 1 and run.thread.startswith(prefix)))
            and (run.address not in newest or newest[run.address] <= (run.created_at, run.id))
            and (after is None or (last and (run.created_at, run.id) < (last.created_at, last.id)))
        )
        return nlargest(limit, runs, key=lambda run: (run.created_at, run.id))

    async def beneath(self, tenant: str, lineage: tuple[str, ...], limit: int) -> Sequence[RunRecord]:
        depth = len(lineage)
        candidates = self._tables.of_root(tenant, lineage[0]) if lineage else self._tables.runs.values()
        runs = (run for run in candidates if run.tenant == tenant and not run.status.ended)
        below = (run for run in runs if len(run.lineage) > depth and run.lineage[:depth] == lineage)
        return nsmallest(limit, below, key=lambda run: (len(run.lineage), run.id))

    async def threads(self, after: AgentId, before: float, limit: int) -> Sequence[AgentId]:
        roots = (
            run for run in self._tables.runs.values() if run.tenant == after.tenant and len(run.lineage) == 1
        )
        old = {run.address for run in roots if run.status.ended and run.updated_at < before}
        return nsmallest(limit, (thread for thread in old if thread > after))


@dataclass
class InMemoryRequestBook:
    _tables: MemoryTables

    async def get(self, tenant: str, request_id: str) -> RequestRecord | None:
        return self._tables.requests.get((tenant, request_id))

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
        last = None if after is None else await self.get(tenant, after)
        requests = (
            request
            for request in (
                self._tables.requests[key] for key in self._tables.open_requests if key[0] == tenant
            )
            if kind in (None, request.kind)
            and to in (None, request.to)
            and request.lineage[: len(under)] == under
            and (after is None or (last and (request.opened_at, request.id) > (last.opened_at, last.id)))
        )
        return nsmallest(limit, requests, key=lambda request: (request.opened_at, request.id))


@dataclass
class InMemoryScheduler:
    _tables: MemoryTables
    _sealing: InMemorySealing
    # Heartbeat threads write here, each only to its own key.
    _expiry: dict[WorkerRecord, float] = field(default_factory=dict)
    shows_presence = True

    async def claim(self, claim: Claim) -> Sequence[Lease]:
        self._sealing.admit_worker(claim.worker, self._expiry)
        return rules.claim(self._tables, claim)

    @asynccontextmanager
    async def heartbeat(self, worker: WorkerRecord) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        async def beat() -> None:
            self._sealing.admit_worker(worker.id, [worker])
            self._expiry[worker] = time.monotonic() + worker.lease

        try:
            yield beat
        finally:
            self._expiry.pop(worker, None)

    async def is_present(self, worker: str) -> bool:
        return any(each.id == worker for each in list(self._expiry))

    async def reap(self, worker: str, now: float) -> int:
        others = {run.worker for run in self._tables.leased.values() if run.worker and run.worker != worker}
        dead = others - {each.id for each in await self.workers()}
        return rules.reap(self._tables, sorted(dead), now)

    async def held(self, worker: str) -> Sequence[RunRecord]:
        return self._tables.held(worker)

    async def started(self, agents: Set[str], now: float) -> None:
        rules.started(self._tables, agents, now)

    async def readmit(self, worker: str, agent: str, others: Set[str]) -> None:
        rules.readmit(self._tables, worker, agent, others)

    async def workers(self) -> Sequence[WorkerRecord]:
        live = [worker for worker, expiry in list(self._expiry.items()) if expiry >= time.monotonic()]
        return sorted(live, key=lambda worker: worker.id)

    async def stranded(self, formats: Mapping[str, int], limit: int) -> Sequence[RunRecord]:
        runs = (run for run in self._tables.runs.values() if not run.status.ended)
        lost = (run for run in runs if run.format > formats.get(run.agent, 0))
        return nsmallest(limit, lost, key=lambda run: (run.tenant, run.id))


@dataclass
class InMemoryBlobStore:
    _tables: MemoryTables
    _sealing: InMemorySealing

    async def put(self, tenant: str, run_id: str, key: str, data: bytes) -> None:
        self._sealing.admit([data])
        if self._tables.run(tenant, run_id) or not self._tables.has_tombstone(tenant, run_id):
            self._tables.blobs.setdefault((tenant, run_id), {})[key] = data

    async def get(self, tenant: str, run_id: str, key: str) -> bytes | None:
        return self._tables.blobs.get((tenant, run_id), {}).get(key)

    async def delete(self, tenant: str, run_id: str, key: str) -> None:
        self._tables.blobs.get((tenant, run_id), {}).pop(key, None)
