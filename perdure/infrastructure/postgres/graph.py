"""Edges in a PostgreSQL table."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from perdure.infrastructure.postgres.database import Pool
from perdure.kernel.storage.graph import Edge

_GIVEN = "unnest($3::text[], $4::text[], $5::text[]) AS given(s, r, o), perdure.sync()"
_AT = "SELECT subject, relation, object FROM perdure.edges WHERE tenant = $1 AND scope = $2"


@dataclass
class PostgresGraphStore:
    _pool: Pool

    async def add(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        sql = f"INSERT INTO perdure.edges SELECT $1, $2, s, r, o FROM {_GIVEN} ON CONFLICT DO NOTHING"
        await self._write(sql, tenant, scope, edges)

    async def remove(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        sql = f"""DELETE FROM perdure.edges USING {_GIVEN}
            WHERE (tenant, scope, subject, relation, object) = ($1, $2, s, r, o)"""
        await self._write(sql, tenant, scope, edges)

    async def _write(self, sql: str, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        if edges:  # in order, so that two writers do not deadlock
            await self._pool.rows(sql, tenant, scope, *zip(*map(astuple, sorted(edges)), strict=True))

    async def touching(self, tenant: str, scope: str, names: Sequence[str], limit: int) -> Sequence[Edge]:
        sql = f"""{_AT} AND subject = ANY($3)
            UNION ALL {_AT} AND object = ANY($3) AND subject <> ALL($3) LIMIT $4"""
        return [Edge(*row) for row in await self._pool.rows(sql, tenant, scope, names, limit)]
