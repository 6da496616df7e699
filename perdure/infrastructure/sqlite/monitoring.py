"""`Outbox` and `Census` in the SQLite file."""

import json
import sqlite3
from collections.abc import Iterator, Sequence, Set
from dataclasses import astuple, dataclass

from perdure.infrastructure.sqlite.database import Connection
from perdure.kernel.runtime.census import Headcount, Total
from perdure.kernel.runtime.outbox import Notice
from perdure.kernel.runtime.records import SECONDS_PER_PRIORITY, Status

_OLDEST_REQUEST = """WITH RECURSIVE found(tenant) AS (
        SELECT ''
        UNION ALL
        SELECT (SELECT min(tenant) FROM requests INDEXED BY requests_open
                WHERE outcome IS NULL AND tenant > found.tenant) FROM found WHERE tenant NOTNULL
    ) SELECT min((SELECT min(opened_at) FROM requests INDEXED BY requests_open
                  WHERE outcome IS NULL AND tenant = found.tenant)) FROM found"""


@dataclass
class SqliteOutbox:
    _reader: Connection
    _writer: Connection

    async def due(
        self, audience: str, now: float, agents: Set[str], others_by: float, limit: int
    ) -> Sequence[Notice]:
        sql = """SELECT * FROM notices INDEXED BY notices_due WHERE audience = ? AND due <= ?
            AND (agent IN (SELECT value FROM json_each(?)) OR due <= ?)
            ORDER BY due, tenant, run_id, id LIMIT ?"""
        rows = await self._reader.rows(sql, audience, now, json.dumps(list(agents)), others_by, limit)
        return [Notice(*row) for row in rows]

    async def update(self, notice: Notice, attempts: int) -> bool:
        sql = """UPDATE notices SET due = ?, attempts = ?
            WHERE tenant = ? AND run_id = ? AND id = ? AND audience = ? AND attempts = ? AND due NOTNULL"""
        key = notice.tenant, notice.run_id, notice.id, notice.audience
        values = notice.due, notice.attempts, *key, attempts
        return await self._writer.write(lambda db: db.execute(sql, values).rowcount > 0)

    async def expire(self, before: float, limit: int) -> int:
        old = "SELECT rowid FROM notices WHERE at < ? LIMIT ?"
        if not await self._reader.rows(old, before, 1):  # as a rule, which needs no write lock
            return 0
        sql = f"DELETE FROM notices WHERE rowid IN ({old})"
        return await self._writer.write(lambda db: db.execute(sql, (before, limit)).rowcount)


@dataclass
class SqliteCensus:
    _reader: Connection
    _writer: Connection

    async def count(self, tenant: str | None, limit: int) -> Sequence[Headcount]:
        return await self._reader.read(lambda db: list(_headcounts(db, tenant, limit)))

    async def oldest_request(self) -> float | None:
        opened_at: float | None = (await self._reader.rows(_OLDEST_REQUEST))[0][0]
        return opened_at

    async def add(self, totals: Sequence[Total]) -> None:
        sql = """INSERT INTO totals VALUES (?, ?, ?, ?)
            ON CONFLICT (name, agent, label) DO UPDATE SET value = value + excluded.value"""
        await self._writer.write(lambda db: db.executemany(sql, map(astuple, totals)).close())

    async def totals(self, name: str, limit: int) -> Sequence[Total]:
        sql = "SELECT * FROM totals WHERE name = ? ORDER BY agent, label LIMIT ?"
        return [Total(*row) for row in await self._reader.rows(sql, name, limit)]


def _headcounts(db: sqlite3.Connection, tenant: str | None, limit: int) -> Iterator[Headcount]:
    of_tenant = "" if tenant is None else "AND tenant = :tenant"
    values = {"tenant": tenant, "limit": limit, "agent": ""}
    ready = "FROM runs INDEXED BY runs_ready WHERE rank IS NOT NULL"
    next_agent = f"SELECT min(agent) {ready} AND agent > :agent"
    queued = f"""SELECT count(*), min(rank + priority * {SECONDS_PER_PRIORITY})
        FROM (SELECT rank, priority {ready} AND agent = :agent {of_tenant} LIMIT :limit)"""
    while agent := db.execute(next_agent, values).fetchall()[0][0]:
        values["agent"] = agent
        [(runs, since)] = db.execute(queued, values).fetchall()
        if runs:
            yield Headcount(agent, Status.QUEUED, "", runs, since)
    others = f"""SELECT agent, 'running', '', count(*) FROM runs INDEXED BY runs_leased
        WHERE status = 'running' {of_tenant} GROUP BY agent
        UNION ALL SELECT agent, 'blocked', code, count(*) FROM (
            SELECT agent, code FROM runs INDEXED BY runs_blocked
            WHERE status = 'blocked' {of_tenant} LIMIT :limit
        ) GROUP BY agent, code"""
    for agent, status, code, runs in db.execute(others, values).fetchall():
        yield Headcount(agent, Status(status), code, runs)
