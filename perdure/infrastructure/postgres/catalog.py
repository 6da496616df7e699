"""`Catalog` and `FailureCounts` in PostgreSQL. Its functions are in `migrations/0002_11_catalog.sql`."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from perdure.infrastructure.postgres.database import Pool
from perdure.infrastructure.postgres.readers import select_runs
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.catalog import Facet
from perdure.kernel.runtime.records import RunRecord


@dataclass
class PostgresCatalog:
    _pool: Pool

    async def listed(
        self, tenant: str, facet: Facet, names: Set[str], before: tuple[float, str], since: float, limit: int
    ) -> Sequence[RunRecord]:
        found = """(SELECT DISTINCT ON (r.id) r.* FROM unnest($3::text[]) name,
            perdure.listed($1, $2, name, $4, $5, $6, $7) r) found
            ORDER BY created_at DESC, id COLLATE "C" DESC LIMIT $7"""
        return await select_runs(self._pool, found, tenant, facet, list(names), *before, since, limit)

    async def tagged(self, tenant: str, run_ids: Sequence[str], tags: Set[str]) -> Set[str]:
        sql = "SELECT * FROM perdure.tagged($1, $2, $3)"
        return {id for (id,) in await self._pool.rows(sql, tenant, list(run_ids), list(tags))}

    async def first_from(self, tenant: str, place: tuple[float, str]) -> str | None:
        [(id,)] = await self._pool.rows("SELECT perdure.first_from($1, $2, $3)", tenant, *place)
        return str(id) if id else None

    async def set_codes(self, tenant: str, codes: Mapping[str, tuple[int, str]]) -> None:
        ids = sorted(codes)  # the order in which commits lock runs
        epochs = [codes[id][0] for id in ids]
        texts = [codes[id][1] for id in ids]
        await self._pool.rows("SELECT perdure.set_codes($1, $2, $3, $4)", tenant, ids, epochs, texts)

    async def unread(self, tenant: str, prefix: str, after: tuple[str, int], limit: int) -> Sequence[Message]:
        sql = """SELECT id, run_id, subject, data, at, number FROM perdure.inbox
            WHERE tenant = $1 AND (run_id, number) > ($3, $4) AND data IS NOT NULL AND subject ^@ $2
            ORDER BY run_id, number LIMIT $5"""
        return [Message(*row) for row in await self._pool.rows(sql, tenant, prefix, *after, limit)]


@dataclass
class PostgresFailureCounts:
    _pool: Pool

    async def count(self, tenant: str, agent: str | None, since: float) -> Mapping[str, int]:
        # The condition on the length is that of the index runs_by_status.
        sql = """SELECT code, count(*) FROM perdure.runs
            WHERE tenant = $1 AND status = 'failed' AND length(status) >= 0 AND created_at >= $2
              AND agent = coalesce($3, agent)
            GROUP BY code"""
        return {row[0]: row[1] for row in await self._pool.rows(sql, tenant, since, agent)}
