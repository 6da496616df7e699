"""Reading runs, logs, mail and requests from the SQLite file, and its blobs."""

import sqlite3
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

from perdure.infrastructure.sqlite.database import Connection
from perdure.infrastructure.sqlite.tables import SqliteTables, lineage_of, path_of, span_of
from perdure.infrastructure.storage.rows import entry, last_with, run_record
from perdure.kernel.core.identity import AgentId
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.records import RequestKind, RequestRecord, RunRecord, Status
from perdure.kernel.storage.history import Entry, HistoryEntry


def _where(conditions: dict[str, Any]) -> tuple[str, list[Any]]:
    """A WHERE clause of the conditions whose value is not None, and its parameters.

    A tuple fills several `?`.
    """
    given = {sql: value for sql, value in conditions.items() if value is not None}
    values = [each for value in given.values() for each in (value if isinstance(value, tuple) else [value])]
    return "WHERE " + " AND ".join(given), values


@dataclass
class SqliteEventLog:
    _db: Connection
    _SELECT = "SELECT seq, kind, at, data, spoken, link FROM events WHERE tenant = ? AND run_id = ?"

    async def read(self, tenant: str, run_id: str, after: int, limit: int) -> Sequence[Entry]:
        sql = f"{self._SELECT} AND seq > ? ORDER BY seq LIMIT ?"
        return [entry(row) for row in await self._db.rows(sql, tenant, run_id, after, limit)]

    async def last(self, tenant: str, run_id: str) -> Entry | None:
        rows = await self._db.rows(f"{self._SELECT} ORDER BY seq DESC LIMIT 1", tenant, run_id)
        return entry(rows[0]) if rows else None


@dataclass
class SqliteInbox:
    _db: Connection

    async def unread(self, tenant: str, run_id: str, after: int, limit: int) -> Sequence[Message]:
        sql = """SELECT id, run_id, subject, data, at, number FROM inbox
            WHERE tenant = ? AND run_id = ? AND number > ? AND data IS NOT NULL ORDER BY number LIMIT ?"""
        return [Message(*row) for row in await self._db.rows(sql, tenant, run_id, after, limit)]

    async def recipient(self, thread: AgentId, message_id: str) -> str | None:
        sql = "SELECT run_id FROM inbox WHERE tenant = ? AND agent = ? AND thread = ? AND id = ?"
        rows = await self._db.rows(sql, thread.tenant, thread.name, thread.key, message_id)
        return rows[0][0] if rows else None

    async def dead(
        self, tenant: str, prefixes: Sequence[str], after: tuple[str, int], limit: int
    ) -> Sequence[Message]:
        if not prefixes:
            return []
        sql = f"""SELECT m.id, run_id, subject, data, at, number
            FROM inbox m INDEXED BY inbox_unread CROSS JOIN runs r ON r.tenant = m.tenant AND r.id = m.run_id
            WHERE m.tenant = ? AND (run_id, number) > (?, ?) AND data IS NOT NULL
              AND 1 IN ({", ".join(["instr(subject, ?)"] * len(prefixes))})
              AND status IN ('completed', 'failed', 'cancelled')
            ORDER BY run_id, number LIMIT ?"""
        return [Message(*row) for row in await self._db.rows(sql, tenant, *after, *prefixes, limit)]


@dataclass
class SqliteHistoryProvider:
    _db: Connection

    async def read(
        self, thread: AgentId, before: tuple[int, int] | None, limit: int
    ) -> Sequence[HistoryEntry]:
        turn, seq = before or (2**62, 0)  # later than any turn, and within a 64-bit column
        sql = """SELECT e.seq, e.kind, e.at, e.data, e.spoken, e.link, r.id, r.turn
            FROM runs r INDEXED BY runs_by_turn CROSS JOIN events e ON e.tenant = r.tenant AND e.run_id = r.id
            WHERE r.tenant = ? AND r.agent = ? AND r.thread = ? AND r.turn <= ? AND r.admitted
              AND e.spoken AND e.seq <= CASE r.turn WHEN ? THEN ? - 1 ELSE r.seq END
            ORDER BY r.turn DESC, e.seq DESC LIMIT ?"""
        rows = await self._db.rows(sql, thread.tenant, thread.name, thread.key, turn, turn, seq, limit)
        return [HistoryEntry(row[6], row[7], entry(row)) for row in rows]


_ROOT = "lineage = id || char(10)"
_CHILD = "lineage != id || char(10)"
_UNFINISHED = "status IN ('queued', 'running', 'waiting', 'blocked')"


def _index_ranges(
    statuses: Sequence[Status], agent: str | None, thread: str | None, prefix: str | None
) -> list[tuple[str, dict[str, Any]]]:
    """Where the runs that pass these filters lie: indexes, each with a condition for `_where`."""
    if thread is not None and agent is not None and not any(Status(each).ended for each in statuses):
        return [("runs_unfinished", {_UNFINISHED: ()})]
    if thread is not None and prefix is None:
        return [("runs_by_thread", {_ROOT: ()}), ("runs_by_child_thread", {_CHILD: ()})]
    if thread is not None or prefix:
        return [("runs_by_thread", {})]
    if agent is None and len(statuses) == len(Status):
        return [("runs_by_age", {})]
    index = "runs_by_status" if agent is None else "runs_by_agent"
    return [(index, {"status = ?": each}) for each in statuses]


@dataclass
class SqliteSupervisor:
    _db: Connection

    async def get(self, tenant: str, run_id: str) -> RunRecord | None:
        return await self._db.read(lambda db: SqliteTables(db).run(tenant, run_id))

    async def find(
        self,
        tenant: str,
        *,
        statuses: Set[Status] | None = None,
        agent: str | None = None,
        thread: str | None = None,
        prefix: str | None = None,
        latest: bool = False,
        after: str | None = None,
        limit: int,
    ) -> Sequence[RunRecord]:
        follows = "(created_at, id) < (SELECT created_at, id FROM runs WHERE tenant = ? AND id = ?)"
        newest = """NOT EXISTS (SELECT 1 FROM runs AS later INDEXED BY runs_by_thread
            WHERE (later.tenant, later.thread, later.agent) = (runs.tenant, runs.thread, runs.agent)
              AND (later.created_at, later.id) > (runs.created_at, runs.id)
              AND later.lineage = later.id || char(10))"""
        names = (*(Status if statuses is None else statuses),)
        if not names:  # SQLite refuses to search a named index for a condition that is always false
            return []
        filters = {
            "tenant = ?": tenant,
            _ROOT: None if prefix is None else (),
            "thread BETWEEN ? AND ?": (prefix, last_with(prefix)) if prefix else None,
            newest: () if latest else None,
            # The plus keeps this condition from being the one by which an index is searched.
            f"+status IN ({', '.join('?' * len(names))})": names,
            "agent = ?": agent,
            "thread = ?": thread,
            follows: None if after is None else (tenant, after),
        }
        order = "ORDER BY created_at DESC, id DESC LIMIT ?"
        parts = []
        values = []
        for index, condition in _index_ranges(names, agent, thread, prefix):
            where, given = _where({**filters, **condition})
            parts.append(f"SELECT * FROM (SELECT * FROM runs INDEXED BY {index} {where} {order})")
            values += [*given, limit]
        rows = await self._db.rows(f"{' UNION ALL '.join(parts)} {order}", *values, limit)
        return [run_record(row, lineage_of) for row in rows]

    async def beneath(self, tenant: str, lineage: tuple[str, ...], limit: int) -> Sequence[RunRecord]:
        depth = "length(lineage) - length(replace(lineage, char(10), ''))"
        index = "runs_unfinished"
        below = ""
        values: tuple[Any, ...] = ()
        if lineage:
            index = "runs_beneath"
            below = f"""AND substr(lineage, 1, instr(lineage, char(10))) = ? AND {depth} > ?
                AND lineage > ? AND lineage < ? AND lineage != id || char(10)"""
            values = path_of(lineage[:1]), len(lineage), *span_of(lineage)
        sql = f"""INDEXED BY {index} WHERE tenant = ? {below}
            AND status IN ('queued', 'running', 'waiting', 'blocked') ORDER BY {depth}, id LIMIT ?"""
        return await self._db.read(lambda db: SqliteTables(db).runs(sql, tenant, *values, limit))

    async def threads(self, after: AgentId, before: float, limit: int) -> Sequence[AgentId]:
        sql = """SELECT DISTINCT tenant, agent, thread FROM runs INDEXED BY runs_by_turn
            WHERE tenant = ? AND (agent, thread) > (?, ?) AND updated_at < ? AND lineage = id || char(10)
              AND status IN ('completed', 'failed', 'cancelled')
            ORDER BY agent, thread LIMIT ?"""
        rows = await self._db.rows(sql, after.tenant, after.name, after.key, before, limit)
        return [AgentId(*row) for row in rows]


@dataclass
class SqliteRequestBook:
    _db: Connection

    async def _select(self, where: str, *values: Any) -> list[RequestRecord]:
        sql = f"SELECT id, lineage, kind, addressee, opened_at, data, outcome FROM requests {where}"
        rows = await self._db.rows(sql, *values)
        return [RequestRecord(row[0], lineage_of(row[1]), RequestKind(row[2]), *row[3:]) for row in rows]

    async def get(self, tenant: str, request_id: str) -> RequestRecord | None:
        return next(iter(await self._select("WHERE tenant = ? AND id = ?", tenant, request_id)), None)

    async def find(
        self,
        tenant: str,
        *,
        kind: RequestKind | None = None,
        to: str | None = None,
        under: tuple[str, ...] = (),
        after: str | None = None,
        limit: int,
    ) -> Sequence[RequestRecord]:
        follows = "(opened_at, id) > (SELECT opened_at, id FROM requests WHERE tenant = ? AND id = ?)"
        where, values = _where(
            {
                "tenant = ? AND outcome IS NULL": tenant,
                "kind = ?": kind,
                "addressee = ?": to,
                "lineage >= ? AND lineage < ?": span_of(under) if under else None,
                follows: None if after is None else (tenant, after),
            }
        )
        index = "requests_by_tree" if under else "requests_open"
        return await self._select(
            f"INDEXED BY {index} {where} ORDER BY opened_at, id LIMIT ?", *values, limit
        )


@dataclass
class SqliteBlobStore:
    _reader: Connection
    _writer: Connection
    _KEY = "tenant = ? AND run_id = ? AND key = ?"

    async def put(self, tenant: str, run_id: str, key: str, data: bytes) -> None:
        def insert(db: sqlite3.Connection) -> None:
            rows = SqliteTables(db)
            if rows.run(tenant, run_id) or not rows.has_tombstone(tenant, run_id):
                db.execute("INSERT OR IGNORE INTO blobs VALUES (?, ?, ?, ?)", (tenant, run_id, key, data))

        await self._writer.write(insert)

    async def get(self, tenant: str, run_id: str, key: str) -> bytes | None:
        rows = await self._reader.rows(f"SELECT data FROM blobs WHERE {self._KEY}", tenant, run_id, key)
        return bytes(rows[0][0]) if rows else None

    async def delete(self, tenant: str, run_id: str, key: str) -> None:
        await self._writer.rows(f"DELETE FROM blobs WHERE {self._KEY}", tenant, run_id, key)
