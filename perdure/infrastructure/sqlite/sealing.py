"""SQLite's part in encryption at rest.

The triggers that refuse other writers are made by sealing, so a file with no key pays nothing for them.
"""

import asyncio
import re
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, TypeVar

from perdure.infrastructure.sqlite.database import Connection
from perdure.infrastructure.sqlite.tables import INTO_SLIPS
from perdure.infrastructure.storage import sealing
from perdure.infrastructure.storage.links import TAG
from perdure.kernel.core.errors import Unavailable
from perdure.kernel.runtime.sealing import Keyring

T = TypeVar("T")

SCRUB_SECONDS = 60
"""How long `rekey` waits for readers that keep the write-ahead log from being emptied, such as a backup."""

_GUARDED = (
    ("runs", "reason", "UPDATE OF reason", "NEW.reason <> '' AND NEW.reason <> OLD.reason"),
    ("run_links", "name", "INSERT", f"NEW.kind = '{TAG}'"),
    ("events", "data", "INSERT", "true"),
    ("inbox", "data", "INSERT", "true"),
    ("requests", "data", "INSERT", "true"),
    ("requests", "outcome", "UPDATE OF outcome", "NEW.outcome IS NOT NULL"),
    ("blobs", "data", "INSERT", "true"),
    ("slips", "data", "INSERT", f"NEW.{sealing.NOT_KEYRING}"),
    ("tasks", "title", "INSERT", "true"),
    ("passages", "text", "INSERT", "true"),
    ("vectors", "id", "INSERT", "true"),
    ("edges", "relation", "INSERT", "true"),
)
"""Each table with a column of content, the writes that set it, and when they count."""


def _guards(keyring: Keyring) -> Iterator[tuple[str, str, str]]:
    """The name of each trigger, the writes that it looks at, and when it refuses them."""
    mark, key_id = (f"X'{text.encode().hex()}'" for text in (keyring.mark, f"\n{keyring.key_id}\n"))
    for table, column, writes, condition in _GUARDED:
        unsealed = f"CAST(substr(NEW.{column}, 1, {len(keyring.mark)}) AS BLOB) IS NOT {mark}"
        yield f"sealed_{table}_{column}", f"{writes} ON {table}", f"{condition} AND {unsealed}"
    has_key = f"instr(char(10) || {{}}, CAST({key_id} AS TEXT))"
    yield "sealed_heartbeat", "INSERT ON workers", f"NOT {has_key.format('NEW.agents')}"
    keyed = f"SELECT 1 FROM workers WHERE id = NEW.worker AND {has_key.format('agents')}"
    yield "sealed_claim", "UPDATE OF worker ON runs", f"NEW.status = 'running' AND NOT EXISTS ({keyed})"


def _keyring(db: sqlite3.Connection) -> Keyring | None:
    select = "SELECT stamp, data FROM slips WHERE (tenant, shelf, key) = (?, ?, ?)"
    rows = db.execute(select, sealing.KEYRING).fetchall()
    return sealing.keyring_of(*rows[0]) if rows else None


def _seal(db: sqlite3.Connection, keyring: Keyring, replacing: Keyring | None) -> bool:
    stored = _keyring(db)
    if stored != replacing:
        return stored == keyring
    db.execute(f"REPLACE {INTO_SLIPS}", astuple(sealing.slip_of(keyring)))
    # ABORT would make each statement keep a journal of its own. Its whole transaction is rolled back anyway.
    refuse = f"SELECT RAISE(FAIL, '{sealing.REFUSAL}')"
    for name, writes, refused in _guards(keyring):
        db.execute(f"DROP TRIGGER IF EXISTS {name}")
        db.execute(f"CREATE TRIGGER {name} BEFORE {writes} WHEN {refused} BEGIN {refuse}; END")
    return True


@dataclass
class SqliteSealing:
    _path: Path
    _reader: Connection
    _writer: Connection

    async def keyring(self) -> Keyring | None:
        return await self._reader.read(_keyring)

    async def seal(self, keyring: Keyring, replacing: Keyring | None) -> bool:
        return await self._writer.write(lambda db: _seal(db, keyring, replacing))

    async def holds_unsealed(self, mark: str) -> bool:
        sql = sealing.holds_unsealed_sql("main", "?1", "?2")
        return bool((await self._reader.rows(sql, mark.encode(), mark))[0][0])

    @asynccontextmanager
    async def tables(self) -> AsyncIterator["SqliteSql"]:
        """A connection of its own to the tables, for `perdure rekey`."""
        connection = Connection(self._path)
        try:
            yield SqliteSql(connection, self._path)
        finally:
            await connection.close()


def _numbered(sql: str) -> str:
    return re.sub(r"\$(\d+)", r"?\1", sql)


@dataclass
class SqliteSql:
    """The `Sql` of `encryption/rows.py`. No row needs locking, since a transaction locks the whole file."""

    _db: Connection
    _path: Path
    locking = ""
    postings = "postings INDEXED BY postings_by_passage"

    async def primary_key(self, table: str) -> list[str]:
        columns = await self.rows("SELECT name FROM pragma_table_info($1) WHERE pk ORDER BY pk", table)
        return [name for (name,) in columns]

    async def rows(self, sql: str, *values: Any) -> Sequence[Any]:
        return await self._db.rows(_numbered(sql), *values)

    async def each(self, sql: str, values: Sequence[Sequence[Any]]) -> None:
        await self._db.read(lambda db: db.executemany(_numbered(sql), values).close())

    async def atomically(self, work: Callable[[], Awaitable[T]]) -> T:
        await self.rows("BEGIN IMMEDIATE")
        try:
            result = await work()
            await self.rows("COMMIT")
            return result
        finally:
            await self._db.read(lambda db: db.rollback())

    async def scrub(self) -> None:
        """Rewrite the file.

        Deleted rows are zeroed, but a page that was split can keep a copy in its spare room.
        """
        await self.rows("VACUUM")
        deadline = time.monotonic() + SCRUB_SECONDS
        while (await self.rows("PRAGMA wal_checkpoint(TRUNCATE)"))[0][0]:
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"Another program is reading {self._path}, so its write-ahead log still holds old rows. "
                    "End that program's transaction, and run this again."
                )
            await asyncio.sleep(0.05)
