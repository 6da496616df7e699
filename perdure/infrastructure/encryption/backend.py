"""Another backend, to which content goes only sealed.

Nothing is forwarded by default. A member that the kernel gains is missing here until somebody has decided
whether it carries content, and a test fails until then.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from perdure.infrastructure.encryption import records, stores
from perdure.infrastructure.encryption.blobs import SealedBlobStore
from perdure.infrastructure.encryption.catalog import SealedCatalog, SealedErasure
from perdure.infrastructure.encryption.cipher import Damaged
from perdure.infrastructure.encryption.hints import SealedNotifier
from perdure.infrastructure.encryption.keyring import LiveKeyring
from perdure.infrastructure.encryption.keys import KEY_ID, Keys
from perdure.infrastructure.hints import LocalNotifier
from perdure.infrastructure.storage.rows import read_span
from perdure.infrastructure.storage.sealing import mark_of
from perdure.kernel.core.identity import AgentId
from perdure.kernel.messaging.hints import Notifier
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.backend import (
    Backend,
    Claim,
    EventLog,
    Inbox,
    Journal,
    Lease,
    Presence,
    RequestBook,
    Scheduler,
    Supervisor,
    Transaction,
    Transactional,
)
from perdure.kernel.runtime.commit import Commit, Verdict
from perdure.kernel.runtime.records import RequestRecord, RunRecord, WorkerRecord
from perdure.kernel.runtime.register import Register, Slip, Timekeeping
from perdure.kernel.storage.history import Entry, HistoryEntry, HistoryProvider

logger = logging.getLogger("perdure")


class SealedBackend:
    def __init__(self, inner: Backend, keyring: LiveKeyring) -> None:
        self._inner = inner
        self.live_keyring = keyring
        self.events = SealedEventLog(inner.events, keyring)
        self.journal = SealedJournal(inner.journal, self.events, keyring)
        self.inbox = SealedInbox(inner.inbox, keyring)
        self.history = SealedHistoryProvider(inner.history, keyring)
        self.runs = SealedSupervisor(inner.runs, keyring)
        self.requests = SealedRequestBook(inner.requests, keyring)
        self.scheduler = SealedScheduler(inner.scheduler, keyring)
        self.blobs = SealedBlobStore(inner.blobs, keyring)
        self.register = SealedRegister(inner.register, keyring)
        erasure = getattr(inner, "erasure", None)
        self.erasure = erasure and SealedErasure(erasure, keyring)
        catalog = getattr(inner, "catalog", None)
        self.catalog = catalog and SealedCatalog(catalog, keyring)
        self.stores = stores.openers(getattr(inner, "stores", {}), keyring)
        self.transaction = self._transaction if getattr(inner, "transaction", None) else None
        self.notifier: Notifier = inner.notifier
        if not isinstance(inner.notifier, LocalNotifier):  # whose hints never leave the process
            self.notifier = SealedNotifier(inner.notifier, keyring)

        # These carry only ids, times and counts.
        self.follows = inner.follows
        self.meter = inner.meter
        self.erase = inner.erase
        self.outbox = getattr(inner, "outbox", None)
        self.failures = getattr(inner, "failures", None)
        self.census = getattr(inner, "census", None)

    async def commit(self, commits: Sequence[Commit]) -> Sequence[Verdict]:
        return await self.live_keyring.write(
            lambda keys: self._inner.commit([records.seal_commit(keys, each) for each in commits])
        )

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[Transaction]:
        async with cast(Transactional, self._inner).transaction() as transaction:
            yield SealedTransaction(transaction, self.live_keyring)


@dataclass
class SealedTransaction:
    _inner: Transaction
    _keyring: LiveKeyring

    @property
    def connection(self) -> Any:
        return self._inner.connection

    async def commit(self, commit: Commit) -> Verdict:
        # A refusal would roll the tool's writes back, so the keys are read first and not after one.
        return await self._inner.commit(records.seal_commit(await self._keyring.refresh(), commit))


def _entries(tenant: str, run_id: str, keys: Keys, entries: Sequence[Entry]) -> list[Entry]:
    return [records.open_entry_or_blank(keys, tenant, run_id, entry) for entry in entries]


def _runs(keys: Keys, runs: Sequence[RunRecord]) -> list[RunRecord]:
    return [records.open_run(keys, run) for run in runs]


def _messages(tenant: str, keys: Keys, messages: Sequence[Message]) -> list[Message]:
    return [records.open_message(keys, tenant, message) for message in messages]


@dataclass
class SealedEventLog:
    _inner: EventLog
    _keyring: LiveKeyring

    async def read(self, tenant: str, run_id: str, after: int, limit: int) -> Sequence[Entry]:
        reading = self._inner.read(tenant, run_id, after, limit)
        return await self._keyring.read(reading, partial(_entries, tenant, run_id))

    async def last(self, tenant: str, run_id: str) -> Entry | None:
        return await self._keyring.read(
            self._inner.last(tenant, run_id),
            lambda keys, entry: entry and records.open_entry_or_blank(keys, tenant, run_id, entry),
        )


@dataclass
class SealedJournal:
    _inner: Journal
    _log: EventLog
    _keyring: LiveKeyring

    async def load(self, run: RunRecord) -> Sequence[Entry]:
        keys = self._keyring.keys
        entries = await self._inner.load(run)
        if any(mark_of(entry.data) != keys.mark for entry in entries):
            # A cache may have copied them before `rekey` sealed them anew.
            return await read_span(self._log, run, run.base - 1)
        return _entries(run.tenant, run.id, keys, entries)


@dataclass
class SealedInbox:
    _inner: Inbox
    _keyring: LiveKeyring

    async def unread(self, tenant: str, run_id: str, after: int, limit: int) -> Sequence[Message]:
        reading = self._inner.unread(tenant, run_id, after, limit)
        return await self._keyring.read(reading, partial(_messages, tenant))

    async def recipient(self, thread: AgentId, message_id: str) -> str | None:
        return await self._inner.recipient(thread, message_id)

    async def dead(
        self, tenant: str, prefixes: Sequence[str], after: tuple[str, int], limit: int
    ) -> Sequence[Message]:
        reading = self._inner.dead(tenant, prefixes, after, limit)
        return await self._keyring.read(reading, partial(_messages, tenant))


@dataclass
class SealedHistoryProvider:
    _inner: HistoryProvider
    _keyring: LiveKeyring

    async def read(
        self, thread: AgentId, before: tuple[int, int] | None, limit: int
    ) -> Sequence[HistoryEntry]:
        def opened(keys: Keys, found: Sequence[HistoryEntry]) -> list[HistoryEntry]:
            return [
                replace(each, entry=records.open_entry_or_blank(keys, thread.tenant, each.run_id, each.entry))
                for each in found
            ]

        return await self._keyring.read(self._inner.read(thread, before, limit), opened)


@dataclass
class SealedSupervisor:
    _inner: Supervisor
    _keyring: LiveKeyring

    async def get(self, tenant: str, run_id: str) -> RunRecord | None:
        reading = self._inner.get(tenant, run_id)
        return await self._keyring.read(reading, lambda keys, run: run and records.open_run(keys, run))

    async def find(self, tenant: str, **filters: Any) -> Sequence[RunRecord]:
        return await self._keyring.read(self._inner.find(tenant, **filters), _runs)

    async def beneath(self, tenant: str, lineage: tuple[str, ...], limit: int) -> Sequence[RunRecord]:
        return await self._keyring.read(self._inner.beneath(tenant, lineage, limit), _runs)

    async def threads(self, after: AgentId, before: float, limit: int) -> Sequence[AgentId]:
        return await self._inner.threads(after, before, limit)


@dataclass
class SealedRequestBook:
    _inner: RequestBook
    _keyring: LiveKeyring

    async def get(self, tenant: str, request_id: str) -> RequestRecord | None:
        return await self._keyring.read(
            self._inner.get(tenant, request_id),
            lambda keys, request: request and records.open_request(keys, tenant, request),
        )

    async def find(self, tenant: str, **filters: Any) -> Sequence[RequestRecord]:
        return await self._keyring.read(
            self._inner.find(tenant, **filters),
            lambda keys, requests: [records.open_request(keys, tenant, each) for each in requests],
        )


class SealedScheduler:
    def __init__(self, inner: Scheduler, keyring: LiveKeyring) -> None:
        self._inner = inner
        self._keyring = keyring
        self.reap = inner.reap
        self.started = inner.started
        self.readmit = getattr(inner, "readmit", None)

    async def claim(self, claim: Claim) -> Sequence[Lease]:
        return await self._keyring.read(self._inner.claim(claim), _leases)

    def heartbeat(self, worker: WorkerRecord) -> AbstractAsyncContextManager[Callable[[], Awaitable[None]]]:
        # The ids of its keys are listed among its agents, where the database checks them at each claim.
        return self._inner.heartbeat(replace(worker, agents=(*worker.agents, *self._keyring.secrets.ids)))

    async def workers(self) -> Sequence[WorkerRecord]:
        return [
            replace(worker, agents=tuple(name for name in worker.agents if not name.startswith(KEY_ID)))
            for worker in await self._inner.workers()
        ]

    async def held(self, worker: str) -> Sequence[RunRecord]:
        return await self._keyring.read(self._inner.held(worker), _runs)

    async def stranded(self, formats: Mapping[str, int], limit: int) -> Sequence[RunRecord]:
        return await self._keyring.read(self._inner.stranded(formats, limit), _runs)

    @property
    def shows_presence(self) -> bool:
        return bool(getattr(self._inner, "shows_presence", False))

    async def is_present(self, worker: str) -> bool:
        return await cast(Presence, self._inner).is_present(worker)


def _leases(keys: Keys, leases: Sequence[Lease]) -> list[Lease]:
    return [
        Lease(
            records.open_run(keys, lease.run),
            lease.recovered,
            lease.only and records.open_entry_or_blank(keys, lease.run.tenant, lease.run.id, lease.only),
        )
        for lease in leases
    ]


class SealedRegister:
    def __init__(self, inner: Register, keyring: LiveKeyring) -> None:
        self._inner = inner
        self._keyring = keyring
        self.now = getattr(inner, "now", None)

    async def get(self, tenant: str, shelf: str, key: str) -> Slip | None:
        reading = self._inner.get(tenant, shelf, key)
        return await self._keyring.read(reading, lambda keys, slip: slip and records.open_slip(keys, slip))

    async def find(self, tenant: str, shelf: str, after: str, limit: int) -> Sequence[Slip]:
        return await self._keyring.read(
            self._inner.find(tenant, shelf, after, limit),
            lambda keys, slips: [records.open_slip(keys, slip) for slip in slips],
        )

    async def due(self, now: float, limit: int) -> Sequence[Slip]:
        return await self._keyring.read(self._inner.due(now, limit), _undamaged)

    async def upcoming(self, after: tuple[float, str, str, str], limit: int) -> Sequence[Slip]:
        return await self._keyring.read(cast(Timekeeping, self._inner).upcoming(after, limit), _undamaged)

    async def put(self, slip: Slip, replacing: str | None) -> bool:
        return await self._keyring.write(
            lambda keys: self._inner.put(records.seal_slip(keys, slip), replacing)
        )

    async def remove(self, tenant: str, shelf: str, key: str, stamp: str | None) -> bool:
        return await self._inner.remove(tenant, shelf, key, stamp)


def _undamaged(keys: Keys, slips: Sequence[Slip]) -> list[Slip]:
    """Open the records that can be opened. One damaged record must not stop every tenant's schedules."""
    opened = []
    for slip in slips:
        try:
            opened.append(records.open_slip(keys, slip))
        except Damaged as error:
            logger.error("The %s %s is passed over. %s", slip.shelf, slip.key, error)
    return opened
