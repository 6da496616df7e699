"""`Erasure` in PostgreSQL."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from perdure.infrastructure.postgres import commit_encoding
from perdure.infrastructure.postgres.database import Pool
from perdure.infrastructure.storage.links import PERSON, links_of
from perdure.kernel.runtime.erasure import Attribution

ERASE_TIMEOUT = 3600
"""A thread goes in one statement, however long it is, so that statement gets more time than others."""


@dataclass
class PostgresErasure:
    _pool: Pool

    async def runs_of(self, tenant: str, caller: str) -> Sequence[str]:
        sql = """SELECT id FROM perdure.runs WHERE tenant = $1 AND caller = $2
            UNION SELECT run_id FROM perdure.run_links WHERE tenant = $1 AND kind = $3 AND name = $2
            ORDER BY 1"""
        return [id for (id,) in await self._pool.rows(sql, tenant, caller, PERSON)]

    async def unattributed(self, tenant: str, unfinished_only: bool, after: str, limit: int) -> Sequence[str]:
        sql = "SELECT id FROM perdure.runs WHERE caller IS NULL AND tenant = $1 AND id > $2"
        if unfinished_only:
            sql += " AND status IN ('queued', 'running', 'waiting', 'blocked')"
        return [id for (id,) in await self._pool.rows(f"{sql} ORDER BY id LIMIT $3", tenant, after, limit)]

    async def attribute(self, tenant: str, attributions: Mapping[str, Attribution]) -> None:
        # In the order in which commits lock runs.
        given = [
            {"id": id, "caller": each.caller, "links": links_of(each)}
            for id, each in sorted(attributions.items())
        ]
        await self._pool.rows(
            "SELECT perdure.attribute($1, $2::text::jsonb)", tenant, commit_encoding.dumps(given)
        )

    async def tombstoned(self, tenant: str, digests: Sequence[bytes]) -> Set[bytes]:
        sql = "SELECT digest FROM perdure.tombstones WHERE tenant = $1 AND digest = ANY ($2::bytea[])"
        return {digest for (digest,) in await self._pool.rows(sql, tenant, list(digests))}

    async def tenants(self, after: str, limit: int) -> Sequence[str]:
        return [
            tenant
            for (tenant,) in await self._pool.rows("SELECT * FROM perdure.tenants($1, $2)", after, limit)
        ]

    async def clear(self, tenant: str, space: str, scope: str) -> None:
        sql = "SELECT perdure.clear_stores($1, $2, $3)"
        await self._pool.rows(sql, tenant, space, scope, timeout=ERASE_TIMEOUT)

    async def scrub(self) -> None:
        """Nothing to do: the server recycles its write-ahead log itself, and no client can make it."""

    async def sweep(self, tenant: str) -> None:
        """Nothing to do: the server's vacuum frees the space of deleted rows."""
