"""Ends a dead worker's leases early, when the server has seen all of its connections close.

The operating system closes the connections of a process that dies, and each of them holds its process's
advisory lock. But a live worker loses connections too, so a free lock is believed only if all of these hold:

- It has stayed free for `ABSENT_SECONDS`, with no beat meanwhile. A live worker reconnects much sooner.
- The worker last beat on this very server, which has not restarted since.
- The observer's own connection has stayed up. If it has not, the fault may be everybody's, and for one
  lease the observer leaves the matter to the leases.

A paused worker, a lost machine and a pooler all leave the connections open, so there the lease decides.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import datetime

from perdure.infrastructure.postgres.database import Connection, Database, Pool
from perdure.kernel.runtime.records import WorkerRecord

ABSENT_SECONDS = 1.0
RECONNECT_EVERY = 0.1
"""How often a worker looks at its heartbeat's connection. That sends nothing while it is open."""

PRESENCE_KEY = "hashtextextended('perdure worker ' || $1, 0)"
"""A second lock, held by the heartbeat's connection alone. It can be found without the worker's row."""

# CASE, so that no other row's lock is tried.
_IS_ABSENT = """CASE WHEN server_started_at = pg_postmaster_start_time()
    THEN pg_try_advisory_xact_lock(lock_key) END"""


class HeartbeatConnection:
    """A worker's own connection, and what it lets that worker conclude about others."""

    pool: Pool

    def __init__(self, database: Database, worker: WorkerRecord) -> None:
        self._database = database
        self._worker = worker
        self._has_connected = False
        self._reconnected_at = -math.inf
        self._absent_since: dict[tuple[str, datetime], float] = {}
        """By a worker's id and the end of its lease, so that a beat starts the count again."""

    # In the heartbeat's thread.

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        self.pool = await self._database.pool(1, init=self._on_connected)
        reconnecting = asyncio.create_task(self._stay_connected())
        try:
            yield
        finally:
            while reconnecting.cancel():  # before Python 3.12, `wait_for` can swallow a cancel
                await asyncio.wait([reconnecting], timeout=RECONNECT_EVERY)
            await self.pool.close()

    async def _on_connected(self, connection: Connection) -> None:
        if self._has_connected:
            self._reconnected_at = time.monotonic()
        self._has_connected = True
        if not self._database.pooled:
            await connection.execute(f"SELECT pg_advisory_lock_shared({PRESENCE_KEY})", self._worker.id)

    async def _stay_connected(self) -> None:
        """The next beat would be too late, and the worker's own loop may be blocked by a tool."""
        while not self._database.pooled:
            await asyncio.sleep(RECONNECT_EVERY)
            with suppress(Exception):  # the beats report an outage
                async with asyncio.timeout(ABSENT_SECONDS), self.pool.connection():
                    pass

    # In the worker's thread.

    def _has_stayed_up(self) -> bool:
        is_settled = time.monotonic() - self._reconnected_at > self._worker.lease
        return is_settled and self.pool.is_connected and not self._database.pooled

    async def remove_dead_workers(self, pool: Pool) -> None:
        """Delete their rows, which leaves their runs to `perdure.reap`."""
        asked_at = time.monotonic()
        sql = f"SELECT id, expires_at FROM perdure.workers WHERE {_IS_ABSENT}"
        rows = await pool.rows(sql) if self._has_stayed_up() else ()
        absent = [(row[0], row[1]) for row in rows]
        self._absent_since = {each: self._absent_since.get(each, time.monotonic()) for each in absent}
        for each, since in list(self._absent_since.items()):
            if asked_at - since >= ABSENT_SECONDS and self._has_stayed_up():
                sql = f"DELETE FROM perdure.workers WHERE id = $1 AND expires_at = $2 AND {_IS_ABSENT}"
                await pool.rows(sql, *each)
