"""`Outbox` and `Census` in PostgreSQL."""

from collections.abc import Sequence, Set
from dataclasses import astuple, dataclass

from perdure.infrastructure.postgres.database import Pool
from perdure.infrastructure.storage.rows import last_with
from perdure.kernel.runtime.census import Headcount, Total
from perdure.kernel.runtime.outbox import Notice
from perdure.kernel.runtime.records import Status


@dataclass
class PostgresOutbox:
    _pool: Pool

    async def due(
        self, audience: str, now: float, agents: Set[str], others_by: float, limit: int
    ) -> Sequence[Notice]:
        sql = """SELECT * FROM perdure.notices WHERE audience = $1 AND due > '-Infinity' AND due <= $2
            AND (agent = ANY ($3::text[]) OR due <= $4) ORDER BY due, tenant, run_id, id LIMIT $5"""
        rows = await self._pool.rows(sql, audience, now, list(agents), others_by, limit)
        return [Notice(*row) for row in rows]

    async def update(self, notice: Notice, attempts: int) -> bool:
        sql = """UPDATE perdure.notices SET due = $1, attempts = $2
            WHERE tenant = $3 AND run_id = $4 AND id = $5 AND audience = $6 AND attempts = $7
            AND due IS NOT NULL RETURNING true"""
        key = notice.tenant, notice.run_id, notice.id, notice.audience
        return bool(await self._pool.rows(sql, notice.due, notice.attempts, *key, attempts))

    async def expire(self, before: float, limit: int) -> int:
        sql = """DELETE FROM perdure.notices WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM perdure.notices WHERE at < $1 ORDER BY at LIMIT $2 FOR UPDATE SKIP LOCKED
        )) RETURNING true"""
        return len(await self._pool.rows(sql, before, limit))


@dataclass
class PostgresCensus:
    _pool: Pool

    async def count(self, tenant: str | None, limit: int) -> Sequence[Headcount]:
        tenants = ("", last_with("")) if tenant is None else (tenant, tenant)
        rows = await self._pool.rows("SELECT * FROM perdure.headcounts($1, $2, $3)", *tenants, limit)
        return [Headcount(agent, Status(status), *rest) for agent, status, *rest in rows]

    async def oldest_request(self) -> float | None:
        opened_at: float | None = (await self._pool.rows("SELECT perdure.oldest_request()"))[0][0]
        return opened_at

    async def add(self, totals: Sequence[Total]) -> None:
        # In one order, so that two workers do not deadlock.
        sql = """INSERT INTO perdure.totals AS stored
            SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::float8[]) ORDER BY 1, 2, 3
            ON CONFLICT (name, agent, label) DO UPDATE SET value = stored.value + excluded.value"""
        if totals:
            await self._pool.rows(sql, *zip(*map(astuple, totals), strict=True))

    async def totals(self, name: str, limit: int) -> Sequence[Total]:
        sql = "SELECT * FROM perdure.totals WHERE name = $1 ORDER BY agent, label LIMIT $2"
        return [Total(*row) for row in await self._pool.rows(sql, name, limit)]
