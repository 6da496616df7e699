"""The backend as the rest of the fabric uses it: with the codec, the clock, retries and hints."""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from perdure.fabric.log.chain import Chain, blob_reference
from perdure.fabric.log.committer import Committer
from perdure.fabric.log.hub import Hub
from perdure.fabric.log.patience import PATIENCE, retrying
from perdure.kernel.core.commands import command
from perdure.kernel.core.errors import ConfigError, Conflict, RunNotFound
from perdure.kernel.core.options import checked_name
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.backend import Backend, Clock
from perdure.kernel.runtime.commit import Commit, Verdict
from perdure.kernel.runtime.erasure import Erasure, tombstone
from perdure.kernel.runtime.records import RunRecord
from perdure.kernel.runtime.telemetry import Telemetry
from perdure.kernel.storage.codec import ObjectCodec
from perdure.kernel.storage.history import Entry

T = TypeVar("T")
Data = Mapping[str, Any]

logger = logging.getLogger("perdure")

PAGE = 200

INLINE_BYTES = 64 * 1024
"""A larger event goes to the blob store, and the log keeps its key."""


def new_id(prefix: str = "") -> str:
    return prefix + os.urandom(10).hex()


def rebuilt(kind: type[T], data: Data) -> T:
    """A stored dataclass, without the fields that a newer version has added."""
    known = cast(Any, kind).__dataclass_fields__
    return kind(**{name: value for name, value in data.items() if name in known})


class Store:
    telemetry: Telemetry | None = None

    def __init__(self, backend: Backend, codec: ObjectCodec, clock: Clock, poll: float, chain: Chain) -> None:
        self.backend, self.codec, self.clock, self.chain = backend, codec, clock, chain
        self.hub = Hub(backend.notifier, poll)
        self.committer = Committer(backend, self.hub)

    @property
    def erasure(self) -> Erasure | None:
        return getattr(self.backend, "erasure", None)

    def need_erasure(self, feature: str) -> Erasure:
        if self.erasure is None:
            raise ConfigError(
                f"{feature} needs a backend with the member `erasure`, and this one has none. "
                "Implement perdure.kernel.Erasure, or use a built-in backend."
            )
        return self.erasure

    async def close(self) -> None:
        self.hub.close()
        await self.committer.close()

    def ask(self, call: Callable[[], Awaitable[T]], patience: float = PATIENCE) -> Awaitable[T]:
        self.committer.check_open()
        return retrying(call, patience)

    def commit(self, commit: Commit, root: str = "", patience: float = PATIENCE) -> Awaitable[Verdict]:
        """A resend is harmless: the backend knows a commit that it has applied."""
        return self.ask(lambda: self.committer.submit(commit, root), patience)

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

    async def find_run(self, tenant: str, run_id: str) -> RunRecord | None:
        return await self.ask(lambda: self.backend.runs.get(tenant, run_id))

    async def run(self, tenant: str, run_id: str) -> RunRecord:
        checked_name(run_id, "The run's id")
        run = await self.find_run(tenant, run_id)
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
        found = await self.ask(partial(self.erasure.tombstoned, tenant, [tombstone(tenant, id)]))
        return bool(found) and not await self.find_run(tenant, id)

    async def start_of(self, run: RunRecord) -> Data:
        """The data of the run's first event."""
        for first in await self.ask(lambda: self.backend.events.read(run.tenant, run.id, 0, 1)):
            return await self.data(run.tenant, run.id, first)
        raise RunNotFound(f"Run {run.id} has been erased.")

    async def entries(
        self, tenant: str, run_id: str, after: int = 0, patience: float = PATIENCE
    ) -> AsyncIterator[Entry]:
        """Those that are in the log now."""
        while True:
            found = await self.ask(partial(self.backend.events.read, tenant, run_id, after, PAGE), patience)
            for entry in found:
                yield entry
            if len(found) < PAGE:
                return
            after = found[-1].seq

    async def next_entry(self, run: RunRecord, kind: str, data: Data) -> Entry:
        """An event to follow the run's last, for a writer that has no log. Commit it with a fence."""
        last = await self.ask(lambda: self.backend.events.last(run.tenant, run.id))
        seal = self.chain.sealer(run.tenant, run.id).seal
        return seal(last.link if last else b"", run.seq + 1, kind, self.clock.now(), self.codec.encode(data))

    async def stow(self, tenant: str, run_id: str, data: bytes, patience: float = PATIENCE) -> bytes:
        """What the log holds for this event."""
        if len(data) <= INLINE_BYTES:
            return data
        key = new_id()
        await self.ask(lambda: self.backend.blobs.put(tenant, run_id, key, data), patience)
        return self.codec.encode(blob_reference(key, data))

    async def discard(self, tenant: str, run_id: str, stowed: bytes) -> None:
        """Undo `stow`, for an event that was refused."""
        if key := self.codec.decode(stowed).get("blob"):
            await self.ask(lambda: self.backend.blobs.delete(tenant, run_id, key))

    async def data(self, tenant: str, run_id: str, entry: Entry, patience: float = PATIENCE) -> Data:
        data = self._readable(tenant, run_id, entry, entry.data)
        if key := data.get("blob"):
            blob = await self.ask(lambda: self.backend.blobs.get(tenant, run_id, key), patience)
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
