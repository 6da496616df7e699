"""The backend as the rest of the fabric uses it: with the codec, the clock, retries and hints.

`store.runs`, `store.inbox` and the like are the backend's readers, with every call tried again while the
database is unavailable. A client's store gives up after a while. A worker uses `store.forever`.
"""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from typing import Any, TypeVar, cast

from perdure.fabric.storage.committer import Committer
from perdure.fabric.storage.database_clock import DatabaseClock
from perdure.fabric.storage.hash_chain import HashChain, blob_reference
from perdure.fabric.storage.hints import HintBus
from perdure.fabric.storage.retry import CLIENT_RETRY_SECONDS, FOREVER, retrying
from perdure.fabric.storage.totals import Totals
from perdure.kernel.core.commands import command
from perdure.kernel.core.errors import ConfigError, Conflict, RunNotFound
from perdure.kernel.core.options import checked_name
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.backend import (
    Backend,
    Clock,
    EventLog,
    Inbox,
    Journal,
    RequestBook,
    Scheduler,
    Supervisor,
)
from perdure.kernel.runtime.catalog import Catalog, FailureCounts
from perdure.kernel.runtime.census import Census
from perdure.kernel.runtime.commit import Commit, Verdict
from perdure.kernel.runtime.erasure import Erasure, tombstone
from perdure.kernel.runtime.meter import Meter
from perdure.kernel.runtime.records import RunRecord
from perdure.kernel.runtime.register import FollowGraph, Register
from perdure.kernel.runtime.telemetry import Monitoring
from perdure.kernel.storage.blobs import BlobStore
from perdure.kernel.storage.codec import ObjectCodec
from perdure.kernel.storage.history import Entry, HistoryProvider

T = TypeVar("T")
Data = Mapping[str, Any]

logger = logging.getLogger("perdure")

PAGE = 200
"""The events that one read gives. At most 13 MB, as larger events lie in the blob store."""

TENANTS_PAGE = 1000
"""The tenants that one read gives. Each costs one look into an index, however many runs it has."""

INLINE_BYTES = 64 * 1024
"""A larger event goes to the blob store, and the log keeps its key."""


def new_id(prefix: str = "") -> str:
    """A random id of 80 bits, which is too many to collide or to be guessed."""
    return prefix + os.urandom(10).hex()


def rebuilt(kind: type[T], data: Data) -> T:
    """A stored dataclass, without the fields that a newer version has added."""
    known = cast(Any, kind).__dataclass_fields__
    return kind(**{name: value for name, value in data.items() if name in known})


class _Retrying:
    """Stands in for one member of the backend, and retries each call of its methods."""

    def __init__(self, store: "Store", member: str) -> None:
        self._store = store
        self._member = member

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        call = getattr(getattr(self._store.backend, self._member), method)
        return lambda *args, **kwargs: self._store.retrying(partial(call, *args, **kwargs))


class Store:
    """One process's access to the database, shared by all its tenants and runs."""

    def __init__(
        self,
        backend: Backend,
        codec: ObjectCodec,
        clock: Clock,
        poll: float,
        chain: HashChain,
        telemetry: Monitoring | None = None,
    ) -> None:
        self.backend = backend
        self.codec = codec
        self.clock = DatabaseClock(backend.register, clock)
        self.chain = chain
        self.telemetry = telemetry
        self.totals = Totals(getattr(backend, "census", None), telemetry)
        self.hints = HintBus(backend.notifier, poll)
        self.committer = Committer(backend, self.hints)
        self._retry_for(CLIENT_RETRY_SECONDS)

    def _retry_for(self, seconds: float) -> None:
        self.retry_for = seconds
        self.events = cast(EventLog, _Retrying(self, "events"))
        self.journal = cast(Journal, _Retrying(self, "journal"))
        self.inbox = cast(Inbox, _Retrying(self, "inbox"))
        self.history = cast(HistoryProvider, _Retrying(self, "history"))
        self.runs = cast(Supervisor, _Retrying(self, "runs"))
        self.requests = cast(RequestBook, _Retrying(self, "requests"))
        self.scheduler = cast(Scheduler, _Retrying(self, "scheduler"))
        self.blobs = cast(BlobStore, _Retrying(self, "blobs"))
        self.follows = cast(FollowGraph, _Retrying(self, "follows"))
        self.register = cast(Register, _Retrying(self, "register"))
        self.meter = cast(Meter, _Retrying(self, "meter"))

    @cached_property
    def forever(self) -> "Store":
        """The same store, outwaiting any outage."""
        store = copy(self)
        store._retry_for(FOREVER)
        return store

    def _optional(self, member: str) -> _Retrying | None:
        """None if the backend lacks this member."""
        return None if getattr(self.backend, member, None) is None else _Retrying(self, member)

    @property
    def erasure(self) -> Erasure | None:
        return cast("Erasure | None", self._optional("erasure"))

    def need_erasure(self, feature: str) -> Erasure:
        if self.erasure is None:
            raise ConfigError(
                f"{feature} needs a backend with the member `erasure`, and this one has none. "
                "Implement perdure.kernel.Erasure, or use a built-in backend."
            )
        return self.erasure

    @property
    def catalog(self) -> Catalog | None:
        return cast("Catalog | None", self._optional("catalog"))

    def need_failures(self) -> FailureCounts:
        if self.catalog is None or getattr(self.backend, "failures", None) is None:
            raise ConfigError(
                "Counting failures needs a backend with the members `catalog` and `failures`. "
                "Implement perdure.kernel.Catalog and FailureCounts, or use a built-in backend."
            )
        return cast(FailureCounts, _Retrying(self, "failures"))

    @property
    def census(self) -> Census | None:
        return cast("Census | None", self._optional("census"))

    async def database_time(self) -> float:
        """`clock.now()` after a fresh reading, for where a wrong time would do lasting harm."""
        return await self.retrying(self.clock.read)

    async def tenants(self) -> AsyncIterator[str]:
        """The tenants that have a run, in order."""
        erasure = self.need_erasure("Listing the tenants")
        after = ""
        while page := await erasure.tenants(after, TENANTS_PAGE):
            for tenant in page:
                yield tenant
            after = page[-1]

    async def close(self) -> None:
        self.hints.close()
        await self.committer.close()
        await self.totals.close()

    def retrying(self, call: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Retry any other call of the backend, as the readers' calls are retried."""
        self.committer.check_open()
        return retrying(call, self.retry_for)

    def commit(self, commit: Commit, root: str = "") -> Awaitable[Verdict]:
        """Commit, and resend during an outage. The backend recognises a commit that it has applied."""
        return self.retrying(lambda: self.committer.submit(commit, root))

    async def send(self, tenant: str, run_id: str, root: str = "", **changes: Any) -> Verdict:
        """Commit as a client."""
        commit = Commit(id=new_id(), tenant=tenant, run_id=run_id, at=self.clock.now(), **changes)
        return await self.commit(commit, root)

    def message(
        self, run_id: str, subject: str, data: Data, id: str | None = None, what: str = "The value"
    ) -> Message:
        # Ids are unique in a thread, and the same id may go to each of its runs.
        return Message(
            f"{run_id}/{id or new_id()}", run_id, subject, self.codec.encode(data, what), self.clock.now()
        )

    async def run(self, tenant: str, run_id: str) -> RunRecord:
        """The run's record. Raises `RunNotFound`."""
        checked_name(run_id, "The run's id")
        run = await self.runs.get(tenant, run_id)
        if run is None:
            raise RunNotFound(
                f"Tenant {tenant} has no run {run_id} in this database. "
                f"Check the URL (--url) and the tenant. `{command('runs', tenant=tenant)}` lists the runs."
            )
        return run

    async def is_erased(self, tenant: str, id: str) -> bool:
        """Whether this id has a tombstone, and no run. A backend without `Erasure` cannot say."""
        if self.erasure is None:
            return False
        found = await self.erasure.tombstoned(tenant, [tombstone(tenant, id)])
        return bool(found) and not await self.runs.get(tenant, id)

    async def entries(self, tenant: str, run_id: str, after: int = 0) -> AsyncIterator[Entry]:
        """The run's entries after the number `after`, as far as its log goes now."""
        while True:
            found = await self.events.read(tenant, run_id, after, PAGE)
            for entry in found:
                yield entry
            if len(found) < PAGE:
                return
            after = found[-1].seq

    async def next_entry(self, run: RunRecord, kind: str, data: Data) -> Entry:
        """An event to follow the run's last, for a writer that has no log. Commit it with a fence."""
        last = await self.events.last(run.tenant, run.id)
        entry_after = self.chain.hasher(run.tenant, run.id).entry_after
        return entry_after(
            last.link if last else b"", run.seq + 1, kind, self.clock.now(), self.codec.encode(data)
        )

    async def offload_large(self, tenant: str, run_id: str, data: bytes) -> bytes:
        """The bytes that the log is to hold for an event: its own, or a reference to a blob that has them."""
        if len(data) <= INLINE_BYTES:
            return data
        key = new_id()
        await self.blobs.put(tenant, run_id, key, data)
        return self.codec.encode(blob_reference(key, data))

    async def discard(self, tenant: str, run_id: str, stored: bytes) -> None:
        """Undo `offload_large`, for an event that was refused."""
        if key := self.codec.decode(stored).get("blob"):
            await self.blobs.delete(tenant, run_id, key)

    async def data(self, tenant: str, run_id: str, entry: Entry) -> Data:
        """An entry's fields, from its blob if it has one. Raises `Conflict` if they are damaged."""
        data = self._readable(tenant, run_id, entry, entry.data)
        if key := data.get("blob"):
            blob = await self.blobs.get(tenant, run_id, key)
            if blob is None:
                raise RunNotFound(f"Event {entry.seq} of run {run_id} has been erased.")
            data = self._readable(tenant, run_id, entry, blob)
        return data

    def _readable(self, tenant: str, run_id: str, entry: Entry, encoded: bytes) -> Data:
        with suppress(ValueError, TypeError, AttributeError):
            if isinstance(data := self.codec.decode(encoded), dict):
                return data
        verify = command("verify", run_id, tenant=tenant)
        raise Conflict(f"Event {entry.seq} of run {run_id} is damaged. See: {verify}")
