"""The Protocols that are one statement each.

Conditions that are always true, such as `turn >= 0` and `created_at > '-Infinity'`, select an index. Each of
those indexes is partial on its condition, so that the planner uses it only for the queries that ask for it.
A look-up that has more than one index to choose from is a function, in `migrations/0002_07_lookups.sql`.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

from perdure.infrastructure.postgres.database import Pool
from perdure.infrastructure.storage.rows import entry, last_with, run_record
from perdure.kernel.core.identity import AgentId
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.records import RequestKind, RequestRecord, RunRecord, Status
from perdure.kernel.storage.history import Entry, HistoryEntry

# Named, so that a statement prepared before a migration adds a column still works after it.
RUN = """tenant, id, agent, thread, lineage, format, priority, created_at, updated_at, status, reason, seq,
    base, epoch, mail, turn, admitted, rank, wake_at, wake_on_start, worker, last_commit,
    input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost, seconds, children, caller,
    passed_by, code"""

HISTORY = "SELECT * FROM perdure.history($1, $2, $3, $4, $5, $6)"

_CURSOR = "WHERE tenant = $1 AND id = $ "


async def select_runs(pool: Pool, rest: str, *arguments: Any) -> list[RunRecord]:
    rows = await pool.rows(f"SELECT {RUN} FROM {rest}", *arguments)
    return [run_record(row, tuple) for row in rows]


def _where(tenant: str, conditions: dict[str, Any]) -> tuple[str, list[Any]]:
    """Join the conditions that have a value. `$1` is the tenant, and `$` a condition's own value."""
    given = {sql: value for sql, value in conditions.items() if value is not None}
    numbered = [sql.replace("$ ", f"${number} ") for number, sql in enumerate(given, 2)]
    return " AND ".join(["tenant = $1", *numbered]), [tenant, *given.values()]


@dataclass
class PostgresEventLog:
    _pool: Pool
    _SELECT = "SELECT seq, kind, at, data, spoken, link FROM perdure.events WHERE tenant = $1 AND run_id = $2"

    async def read(self, tenant: str, run_id: str, after: int, limit: int) -> Sequence[Entry]:
        sql = f"{self._SELECT} AND seq > $3 ORDER BY seq LIMIT $4"
        return [entry(row) for row in await self._pool.rows(sql, tenant, run_id, after, limit)]

    async def last(self, tenant: str, run_id: str) -> Entry | None:
        rows = await self._pool.rows(f"{self._SELECT} ORDER BY seq DESC LIMIT 1", tenant, run_id)
        return entry(rows[0]) if rows else None


@dataclass
class PostgresInbox:
    _pool: Pool

    async def unread(self, tenant: str, run_id: str, after: int, limit: int) -> Sequence[Message]:
        sql = "SELECT id, run_id, subject, data, at, number FROM perdure.unread($1, $2, $3, $4)"
        return [Message(*row) for row in await self._pool.rows(sql, tenant, run_id, after, limit)]

    async def recipient(self, thread: AgentId, message_id: str) -> str | None:
        sql = "SELECT run_id FROM perdure.inbox WHERE tenant = $1 AND agent = $2 AND thread = $3 AND id = $4"
        rows = await self._pool.rows(sql, thread.tenant, thread.name, thread.key, message_id)
        return rows[0][0] if rows else None

    async def dead(
        self, tenant: str, prefixes: Sequence[str], after: tuple[str, int], limit: int
    ) -> Sequence[Message]:
        # A subquery cannot become a join that starts from all of the tenant's runs.
        sql = """SELECT id, run_id, subject, data, at, number FROM perdure.inbox m
            WHERE tenant = $1 AND (run_id, number) > ($3, $4) AND data IS NOT NULL
              AND subject ^@ ANY ($2::text[])
              AND (SELECT status FROM perdure.runs r WHERE r.tenant = $1 AND r.id = m.run_id)
                  IN ('completed', 'failed', 'cancelled')
            ORDER BY run_id, number LIMIT $5"""
        return [Message(*row) for row in await self._pool.rows(sql, tenant, list(prefixes), *after, limit)]


@dataclass
class PostgresHistoryProvider:
    _pool: Pool

    async def read(
        self, thread: AgentId, before: tuple[int, int] | None, limit: int
    ) -> Sequence[HistoryEntry]:
        turn, seq = before or (2**62, 0)  # later than any turn, and within a 64-bit column
        rows = await self._pool.rows(HISTORY, thread.tenant, thread.name, thread.key, turn, seq, limit)
        return [HistoryEntry(row[6], row[7], entry(row)) for row in rows]


@dataclass
class PostgresSupervisor:
    _pool: Pool

    async def get(self, tenant: str, run_id: str) -> RunRecord | None:
        runs = await select_runs(self._pool, "perdure.runs WHERE tenant = $1 AND id = $2", tenant, run_id)
        return runs[0] if runs else None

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
        found = """perdure.find_runs($1, $2, $3, $4, $5, $6, $7, $8, $9)
            ORDER BY created_at DESC, id COLLATE "C" DESC LIMIT $9"""
        wanted = list(Status if statuses is None else statuses)
        last = last_with(prefix) if prefix else None
        values = tenant, wanted, agent, thread, prefix, last, latest, after, limit
        return await select_runs(self._pool, found, *values)

    async def beneath(self, tenant: str, lineage: tuple[str, ...], limit: int) -> Sequence[RunRecord]:
        if lineage:
            return await select_runs(
                self._pool, "perdure.unfinished_beneath($1, $2, $3)", tenant, lineage, limit
            )
        runs = """perdure.runs WHERE tenant = $1 AND status IN ('queued', 'running', 'waiting', 'blocked')
            ORDER BY cardinality(lineage), id LIMIT $2"""
        return await select_runs(self._pool, runs, tenant, limit)

    async def threads(self, after: AgentId, before: float, limit: int) -> Sequence[AgentId]:
        sql = """SELECT DISTINCT tenant, agent, thread FROM perdure.runs
            WHERE tenant = $1 AND (agent, thread) > ($2, $3) AND turn >= 0 AND updated_at < $4
              AND cardinality(lineage) = 1 AND status IN ('completed', 'failed', 'cancelled')
            ORDER BY agent, thread LIMIT $5"""
        return [
            AgentId(*row)
            for row in await self._pool.rows(sql, after.tenant, after.name, after.key, before, limit)
        ]


@dataclass
class PostgresRequestBook:
    _pool: Pool

    async def _select(self, where: str, *values: Any) -> list[RequestRecord]:
        columns = "id, lineage, kind, addressee, opened_at, data, outcome"
        rows = await self._pool.rows(f"SELECT {columns} FROM perdure.requests WHERE {where}", *values)
        return [RequestRecord(row[0], tuple(row[1]), RequestKind(row[2]), *row[3:]) for row in rows]

    async def get(self, tenant: str, request_id: str) -> RequestRecord | None:
        return next(iter(await self._select("tenant = $1 AND id = $2", tenant, request_id)), None)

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
        where, values = _where(
            tenant,
            {
                "kind = $ ": kind,
                "addressee = $ ": to,
                "lineage[1] = $ ": under[0] if under else None,
                "lineage[:cardinality($ ::text[])] = $ ": under or None,
                f"(opened_at, id) > (SELECT opened_at, id FROM perdure.requests {_CURSOR})": after,
            },
        )
        by_age = "" if under else "AND opened_at > '-Infinity'"
        order = f"ORDER BY opened_at, id LIMIT ${len(values) + 1}"
        return await self._select(f"{where} AND outcome IS NULL {by_age} {order}", *values, limit)


@dataclass
class PostgresBlobStore:
    _pool: Pool
    _KEY = "tenant = $1 AND run_id = $2 AND key = $3"

    async def put(self, tenant: str, run_id: str, key: str, data: bytes) -> None:
        sql = "INSERT INTO perdure.blobs SELECT $1, $2, $3, $4 FROM perdure.sync() ON CONFLICT DO NOTHING"
        await self._pool.rows(sql, tenant, run_id, key, data)

    async def get(self, tenant: str, run_id: str, key: str) -> bytes | None:
        rows = await self._pool.rows(f"SELECT data FROM perdure.blobs WHERE {self._KEY}", tenant, run_id, key)
        return bytes(rows[0][0]) if rows else None

    async def delete(self, tenant: str, run_id: str, key: str) -> None:
        await self._pool.rows(f"DELETE FROM perdure.blobs WHERE {self._KEY}", tenant, run_id, key)
