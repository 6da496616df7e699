"""PostgreSQL's part in encryption at rest. The rules that refuse a writer are in `migrations/`."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import asyncpg

from perdure.infrastructure.postgres.database import Connection, Pool
from perdure.infrastructure.storage import sealing
from perdure.kernel.core.errors import Contended
from perdure.kernel.runtime.sealing import Keyring

T = TypeVar("T")

SEAL_SECONDS = 60
"""How long sealing waits for open transactions on Perdure's tables: as long as a tool's may be idle."""

_ANALYZE = "ANALYZE runs, events, inbox, requests, blobs, slips, tasks, edges, passages, postings, vectors"
_PRIMARY_KEY = """SELECT attname FROM pg_index, unnest(indkey) WITH ORDINALITY k(number, place), pg_attribute
    WHERE indrelid = $1::text::regclass AND indisprimary AND attrelid = indrelid AND attnum = number
    ORDER BY place"""


@dataclass
class PostgresSealing:
    _pool: Pool

    async def keyring(self) -> Keyring | None:
        sql = "SELECT stamp, data FROM perdure.slips WHERE (tenant, shelf, key) = ($1, $2, $3)"
        rows = await self._pool.rows(sql, *sealing.KEYRING)
        return sealing.keyring_of(*rows[0]) if rows else None

    async def seal(self, keyring: Keyring, replacing: Keyring | None) -> bool:
        slip = sealing.slip_of(keyring)
        stamp = sealing.slip_of(replacing).stamp if replacing else None
        deadline = time.monotonic() + SEAL_SECONDS
        while time.monotonic() < deadline:
            try:
                rows = await self._pool.rows("SELECT perdure.seal($1, $2, $3)", slip.stamp, slip.data, stamp)
                return bool(rows[0][0])
            except Contended:
                await asyncio.sleep(random.uniform(0.1, 1))  # lets the writers that queued behind it through
        raise Contended(
            f"{self._pool.database.url.label} cannot be sealed while a transaction that has written to "
            "Perdure's tables stays open. End that transaction, and try again."
        )

    async def holds_unsealed(self, mark: str) -> bool:
        sql = sealing.holds_unsealed_sql("perdure", "$1", "$2")
        return bool((await self._pool.rows(sql, mark.encode(), mark))[0][0])

    @asynccontextmanager
    async def tables(self) -> AsyncIterator["PostgresSql"]:
        """A connection of its own to the tables, for `perdure rekey`."""
        connection = await self._pool.database.connect()
        try:
            with self._pool.database.translated():
                yield PostgresSql(connection)
        finally:
            connection.terminate()


@dataclass
class PostgresSql:
    """The `Sql` of `encryption/rows.py`."""

    _connection: Connection
    locking = "FOR UPDATE"
    postings = "postings"

    async def primary_key(self, table: str) -> list[str]:
        return [name for (name,) in await self.rows(_PRIMARY_KEY, table)]

    async def rows(self, sql: str, *values: Any) -> Sequence[Any]:
        if not self._connection.is_in_transaction():
            return await self.atomically(lambda: self.rows(sql, *values))
        rows: Sequence[Any] = await self._connection.fetch(sql, *values)
        return rows

    async def each(self, sql: str, values: Sequence[Sequence[Any]]) -> None:
        await self._connection.executemany(sql, values)

    async def atomically(self, work: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                async with self._connection.transaction(isolation="read_committed"):
                    # One statement may have to pass over every row that is already done.
                    await self._connection.execute(
                        "SET LOCAL search_path = perdure; SET LOCAL statement_timeout = 0; SELECT sync()"
                    )
                    return await work()
            except (asyncpg.DeadlockDetectedError, asyncpg.UniqueViolationError):
                await asyncio.sleep(random.uniform(0, 0.1))

    async def scrub(self) -> None:
        """Renew the planner's statistics, which hold samples of old values.

        Only VACUUM FULL drops old rows.
        """
        await self.rows(_ANALYZE)
