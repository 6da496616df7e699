"""`Catalog` and `FailureCounts` in the SQLite file."""

import sqlite3
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from perdure.infrastructure.sqlite.database import Connection
from perdure.infrastructure.sqlite.tables import lineage_of
from perdure.infrastructure.storage.links import TAG
from perdure.infrastructure.storage.rows import run_record
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.catalog import Facet
from perdure.kernel.runtime.records import RunRecord

_TROUBLED = "status IN ('failed', 'blocked')"
_ORDER = "ORDER BY created_at DESC, id DESC LIMIT :limit"
_SPAN = f"tenant = :tenant AND created_at >= :since AND (created_at, id) < (:at, :id) {_ORDER}"
_PARENTS_LINEAGE = """CASE :name WHEN '' THEN ''
    ELSE (SELECT lineage FROM runs WHERE tenant = :tenant AND id = :name) END"""
_LISTINGS = {
    Facet.TAG: f"""SELECT runs.* FROM (
            SELECT tenant, run_id AS id FROM run_links INDEXED BY run_links_by_name
            WHERE kind = '{TAG}' AND name = :name AND {_SPAN}
        ) CROSS JOIN runs USING (tenant, id)""",
    Facet.CALLER: f"SELECT * FROM runs INDEXED BY runs_by_caller WHERE caller = :name AND {_SPAN}",
    Facet.CODE: f"SELECT * FROM runs INDEXED BY runs_by_code WHERE code = :name AND {_TROUBLED} AND {_SPAN}",
    Facet.PARENT: f"""SELECT * FROM runs INDEXED BY runs_by_parent
        WHERE substr(lineage, 1, length(lineage) - length(id) - 1) = {_PARENTS_LINEAGE} AND {_SPAN}""",
}


@dataclass
class SqliteCatalog:
    _reader: Connection
    _writer: Connection

    async def listed(
        self, tenant: str, facet: Facet, names: Set[str], before: tuple[float, str], since: float, limit: int
    ) -> Sequence[RunRecord]:
        values = {"tenant": tenant, "since": since, "at": before[0], "id": before[1], "limit": limit}
        # One statement, so that `rekey` cannot move a tag from one name to another between two reads.
        parts = []
        for number, name in enumerate(names):
            values[f"name{number}"] = name
            parts.append(f"SELECT * FROM ({_LISTINGS[facet].replace(':name', f':name{number}')})")
        sql = f"SELECT * FROM ({' UNION '.join(parts)}) {_ORDER}"
        rows = await self._reader.read(lambda db: db.execute(sql, values).fetchall())
        return [run_record(row, lineage_of) for row in rows]

    async def tagged(self, tenant: str, run_ids: Sequence[str], tags: Set[str]) -> Set[str]:
        sql = f"""SELECT 1 FROM run_links
            WHERE tenant = ? AND run_id = ? AND kind = ? AND +name IN ({", ".join("?" * len(tags))})"""
        return await self._reader.read(
            lambda db: {id for id in run_ids if db.execute(sql, (tenant, id, TAG, *tags)).fetchall()}
        )

    async def first_from(self, tenant: str, place: tuple[float, str]) -> str | None:
        sql = """SELECT id FROM runs INDEXED BY runs_by_age
            WHERE tenant = ? AND (created_at, id) >= (?, ?) ORDER BY created_at, id LIMIT 1"""
        rows = await self._reader.rows(sql, tenant, *place)
        return rows[0][0] if rows else None

    async def set_codes(self, tenant: str, codes: Mapping[str, tuple[int, str]]) -> None:
        def update(db: sqlite3.Connection) -> None:
            sql = f"UPDATE runs SET code = ? WHERE tenant = ? AND id = ? AND epoch = ? AND +{_TROUBLED}"
            db.executemany(sql, [(code, tenant, id, epoch) for id, (epoch, code) in codes.items()])

        await self._writer.write(update)

    async def unread(self, tenant: str, prefix: str, after: tuple[str, int], limit: int) -> Sequence[Message]:
        sql = """SELECT id, run_id, subject, data, at, number FROM inbox INDEXED BY inbox_unread
            WHERE tenant = ? AND (run_id, number) > (?, ?) AND data IS NOT NULL AND instr(subject, ?) = 1
            ORDER BY run_id, number LIMIT ?"""
        return [Message(*row) for row in await self._reader.rows(sql, tenant, *after, prefix, limit)]


@dataclass
class SqliteFailureCounts:
    _reader: Connection

    async def count(self, tenant: str, agent: str | None, since: float) -> Mapping[str, int]:
        sql = """SELECT code, count(*) FROM runs INDEXED BY runs_by_status
            WHERE tenant = ? AND status = 'failed' AND created_at >= ? AND agent = coalesce(?, agent)
            GROUP BY code"""
        return {row[0]: row[1] for row in await self._reader.rows(sql, tenant, since, agent)}
