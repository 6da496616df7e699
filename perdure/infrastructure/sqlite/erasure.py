"""`Erasure` in the SQLite file."""

import sqlite3
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from perdure.infrastructure.sqlite.database import BUSY_SECONDS, Connection
from perdure.infrastructure.sqlite.tables import SqliteTables
from perdure.infrastructure.storage import rules
from perdure.infrastructure.storage.links import PERSON
from perdure.kernel.core.errors import Unavailable
from perdure.kernel.runtime.erasure import Attribution

CHECKPOINT_WAIT_MS = 200
"""A checkpoint holds every writer up while it waits for readers, so it gives up soon and is tried again."""

_TENANTS = """WITH RECURSIVE found(tenant) AS (
        SELECT min(tenant) FROM runs WHERE tenant > ?
        UNION ALL
        SELECT (SELECT min(tenant) FROM runs WHERE runs.tenant > found.tenant) FROM found WHERE tenant NOTNULL
    ) SELECT tenant FROM found WHERE tenant NOTNULL LIMIT ?"""


@dataclass
class SqliteErasure:
    _path: str
    _reader: Connection
    _writer: Connection

    async def runs_of(self, tenant: str, caller: str) -> Sequence[str]:
        sql = """SELECT id FROM runs INDEXED BY runs_by_caller WHERE tenant = ? AND caller = ?
            UNION SELECT run_id FROM run_links INDEXED BY run_links_by_name
            WHERE tenant = ? AND kind = ? AND name = ? ORDER BY 1"""
        return [id for (id,) in await self._reader.rows(sql, tenant, caller, tenant, PERSON, caller)]

    async def unattributed(self, tenant: str, unfinished_only: bool, after: str, limit: int) -> Sequence[str]:
        runs = "runs_unattributed WHERE"
        if unfinished_only:
            runs = "runs_unattributed_live WHERE status IN ('queued', 'running', 'waiting', 'blocked') AND"
        sql = f"SELECT id FROM runs INDEXED BY {runs} caller IS NULL AND tenant = ? AND id > ?"
        return [id for (id,) in await self._reader.rows(f"{sql} ORDER BY id LIMIT ?", tenant, after, limit)]

    async def attribute(self, tenant: str, attributions: Mapping[str, Attribution]) -> None:
        await self._writer.write(lambda db: rules.attribute(SqliteTables(db), tenant, attributions))

    async def tombstoned(self, tenant: str, digests: Sequence[bytes]) -> Set[bytes]:
        sql = "SELECT digest FROM tombstones WHERE tenant = ? AND digest = ?"
        return await self._reader.read(
            lambda db: {found for digest in digests for (found,) in db.execute(sql, (tenant, digest))}
        )

    async def tenants(self, after: str, limit: int) -> Sequence[str]:
        return [tenant for (tenant,) in await self._reader.rows(_TENANTS, after, limit)]

    async def clear(self, tenant: str, space: str, scope: str) -> None:
        def delete(db: sqlite3.Connection) -> None:
            for table in ("passages", "postings", "vectors"):
                db.execute(f"DELETE FROM {table} WHERE tenant = ? AND space = ?", (tenant, space))
            db.execute("DELETE FROM edges WHERE tenant = ? AND scope = ?", (tenant, scope))

        await self._writer.write(delete)

    async def scrub(self) -> None:
        if not await self._writer.read(_empty_wal):
            raise Unavailable(
                f"The data is erased, but {self._path}-wal keeps a copy while another program is reading. "
                "End that program's transaction, and erase again."
            )

    async def sweep(self, tenant: str) -> None:
        # `secure_delete` zeroes a row where it is, but not the copies left where SQLite has moved it from.
        await self._writer.rows("VACUUM")
        await self.scrub()


def _empty_wal(db: sqlite3.Connection) -> bool:
    """Fold the write-ahead log into the file and truncate it. Returns False if a reader prevented that."""
    db.execute(f"PRAGMA busy_timeout = {CHECKPOINT_WAIT_MS}")
    try:
        [(busy, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    finally:
        db.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")
    return not busy
