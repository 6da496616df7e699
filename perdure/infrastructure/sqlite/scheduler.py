"""Claims and leases.

A worker is alive while its row in `workers` has not expired. It also holds a file lock, which the operating
system frees the moment its process dies, so the runs of a killed worker are taken over without waiting for
its lease. A worker that is only paused keeps the lock, and loses its runs when its row expires.
"""

import json
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence, Set
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from perdure.infrastructure.sqlite.database import Connection, connect, translated
from perdure.infrastructure.sqlite.forking import KeptConnection
from perdure.infrastructure.sqlite.tables import SqliteTables, lineage_of, path_of
from perdure.infrastructure.storage import rules
from perdure.kernel.core.errors import Unavailable
from perdure.kernel.runtime.backend import Claim, Lease
from perdure.kernel.runtime.records import RunRecord, WorkerRecord


@dataclass
class SqliteScheduler:
    _path: Path
    _reader: Connection
    _writer: Connection
    shows_presence = True

    async def claim(self, claim: Claim) -> Sequence[Lease]:
        return await self._writer.write(lambda db: rules.claim(SqliteTables(db), claim))

    def _lock_file(self, worker: str) -> Path:
        return Path(f"{self._path}-workers", f"{worker}.lock")

    @asynccontextmanager
    async def heartbeat(self, worker: WorkerRecord) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        # This runs in the heartbeat's own thread, which may block.
        async def beat() -> None:
            with translated(self._path):
                row = (
                    worker.id,
                    path_of(worker.agents),
                    worker.lease,
                    worker.format,
                    time.time() + worker.lease,
                )
                kept.use(lambda db: db.execute("INSERT OR REPLACE INTO workers VALUES (?, ?, ?, ?, ?)", row))

        file = self._lock_file(worker.id)
        try:
            file.parent.mkdir(exist_ok=True)
            lock = FileLock(file).acquire()
        except OSError as error:
            raise Unavailable(f"{file} cannot be made ({error}). Check the folder and the disk.") from None
        with lock, translated(self._path), closing(KeptConnection(self._path, connect)) as kept:
            try:
                yield beat
            finally:
                with suppress(sqlite3.Error):
                    kept.use(lambda db: db.execute("DELETE FROM workers WHERE id = ?", [worker.id]))
        file.unlink(missing_ok=True)

    async def is_present(self, worker: str) -> bool:
        return await self._reader.read(
            lambda _: self._lock_file(worker).exists() and not self._lock_is_free(worker)
        )

    def _lock_is_free(self, worker: str) -> bool:
        """Whether the worker left its lock file behind, unlocked, which proves that its process has ended."""
        file = self._lock_file(worker)
        if not file.exists():
            return False
        try:
            with FileLock(file, blocking=False):
                return True
        except (Timeout, OSError):
            return False

    def _dead(self, db: sqlite3.Connection, asking: str) -> list[str]:
        """The workers, other than the one `asking`, whose lease has expired or whose process has ended."""
        expiry = dict(db.execute("SELECT id, expires_at FROM workers"))
        holders = db.execute("SELECT DISTINCT worker FROM runs WHERE status = 'running'")
        others = {*expiry, *(row[0] for row in holders)} - {asking}
        return [other for other in others if expiry.get(other, 0) < time.time() or self._lock_is_free(other)]

    async def reap(self, worker: str, now: float) -> int:
        def take_over(db: sqlite3.Connection) -> int:
            dead = self._dead(db, worker)
            for other in dead:
                db.execute("DELETE FROM workers WHERE id = ?", [other])
            reaped = rules.reap(SqliteTables(db), dead, now)
            for other in filter(self._lock_is_free, dead):
                self._lock_file(other).unlink(missing_ok=True)
            return reaped

        return await self._writer.write(take_over)

    async def held(self, worker: str) -> Sequence[RunRecord]:
        return await self._reader.read(lambda db: SqliteTables(db).held(worker))

    async def started(self, agents: Set[str], now: float) -> None:
        await self._writer.write(lambda db: rules.started(SqliteTables(db), agents, now))

    async def readmit(self, worker: str, agent: str, others: Set[str]) -> None:
        await self._writer.write(lambda db: rules.readmit(SqliteTables(db), worker, agent, others))

    async def workers(self) -> Sequence[WorkerRecord]:
        def live(db: sqlite3.Connection) -> list[WorkerRecord]:
            rows = db.execute(
                "SELECT * FROM workers WHERE expires_at >= ? ORDER BY id", [time.time()]
            ).fetchall()
            return [
                WorkerRecord(row[0], lineage_of(row[1]), row[2], row[3])
                for row in rows
                if not self._lock_is_free(row[0])
            ]

        return await self._reader.read(live)

    async def stranded(self, formats: Mapping[str, int], limit: int) -> Sequence[RunRecord]:
        where = """INDEXED BY runs_unfinished WHERE status IN ('queued', 'running', 'waiting', 'blocked')
            AND format > coalesce((SELECT value FROM json_each(?) WHERE key = agent), 0)
            ORDER BY tenant, id LIMIT ?"""
        return await self._reader.read(
            lambda db: SqliteTables(db).runs(where, json.dumps(dict(formats)), limit)
        )
