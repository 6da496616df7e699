"""The backend's Protocols over one SQLite file."""

import asyncio
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from perdure.infrastructure.hints import LocalNotifier
from perdure.infrastructure.sqlite import readers
from perdure.infrastructure.sqlite.catalog import SqliteCatalog, SqliteFailureCounts
from perdure.infrastructure.sqlite.commits import apply
from perdure.infrastructure.sqlite.database import Connection, pending_sql, prepare
from perdure.infrastructure.sqlite.erasure import SqliteErasure
from perdure.infrastructure.sqlite.monitoring import SqliteCensus, SqliteOutbox
from perdure.infrastructure.sqlite.register import SqliteFollowGraph, SqliteMeter, SqliteRegister
from perdure.infrastructure.sqlite.scheduler import SqliteScheduler
from perdure.infrastructure.sqlite.sealing import SqliteSealing
from perdure.infrastructure.sqlite.stores import (
    SqliteGraphStore,
    SqliteMemory,
    SqliteTaskStore,
    SqliteVectorStore,
)
from perdure.infrastructure.sqlite.tables import SqliteTables
from perdure.infrastructure.storage import migrations, rules
from perdure.infrastructure.storage.rows import LogJournal
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.commit import Commit, Verdict
from perdure.kernel.storage.graph import GraphStore
from perdure.kernel.storage.search import Memory, VectorStore
from perdure.kernel.storage.tasks import TaskStore
from perdure.kernel.tools.sandbox import RuntimeFiles


class SqliteBackend:
    """An async context manager, which opens and closes the file.

    Reads, writes and searches each have a connection and a thread, so none of them waits for another.
    """

    def __init__(self, path: str | Path, *, migrate: bool = True) -> None:
        self._migrate = migrate
        self._path = Path(os.path.realpath(os.path.expanduser(path)))
        self.identity = str(self._path)
        self._reader = Connection(self._path)
        self._writer = Connection(self._path)
        self._searcher = Connection(self._path)
        self.events = readers.SqliteEventLog(self._reader)
        self.journal = LogJournal(self.events)
        self.inbox = readers.SqliteInbox(self._reader)
        self.history = readers.SqliteHistoryProvider(self._reader)
        self.runs = readers.SqliteSupervisor(self._reader)
        self.requests = readers.SqliteRequestBook(self._reader)
        self.scheduler = SqliteScheduler(self._path, self._reader, self._writer)
        self.blobs = readers.SqliteBlobStore(self._reader, self._writer)
        self.follows = SqliteFollowGraph(self._reader, self._writer)
        self.meter = SqliteMeter(self._reader, self._writer)
        self.register = SqliteRegister(self._reader, self._writer)
        self.sealing = SqliteSealing(self._path, self._reader, self._writer)
        self.erasure = SqliteErasure(self.identity, self._reader, self._writer)
        self.catalog = SqliteCatalog(self._reader, self._writer)
        self.outbox = SqliteOutbox(self._reader, self._writer)
        self.failures = SqliteFailureCounts(self._searcher)
        self.census = SqliteCensus(self._searcher, self._writer)
        self.notifier = LocalNotifier()
        self.stores: dict[Any, Callable[[], Any]] = {
            GraphStore: lambda: SqliteGraphStore(self._reader, self._writer),
            TaskStore: lambda: SqliteTaskStore(self._reader, self._writer),
            Memory: lambda: SqliteMemory(self._searcher, self._writer),
            VectorStore: lambda: SqliteVectorStore(self._searcher, self._writer),
        }
        files = [f"{self._path}{suffix}" for suffix in ("", "-wal", "-shm", "-journal")]
        self.files = RuntimeFiles(files, [f"{self._path}-workers"])

    async def __aenter__(self) -> Self:
        if not self._migrate and await self.pending_sql():
            raise migrations.behind(str(self._path))
        await asyncio.to_thread(self._writer.apart, prepare)
        return self

    async def pending_sql(self) -> list[str]:
        """The migrations that opening the file would apply. This changes nothing."""
        return await asyncio.to_thread(self._reader.apart, pending_sql)

    async def __aexit__(self, *error: object) -> None:
        await self._searcher.close()
        await self._reader.close()
        await self._writer.close()

    async def commit(self, commits: Sequence[Commit]) -> Sequence[Verdict]:
        return await self._writer.write(lambda db: apply(db, commits))

    async def erase(self, thread: AgentId, before: float | None, limit: int) -> Sequence[str] | None:
        return await self._writer.write(lambda db: rules.erase(SqliteTables(db), thread, before, limit))
