"""Vectors in PostgreSQL: under an HNSW index where there is pgvector, and searched exactly where not."""

import asyncio
import json
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import asyncpg

from perdure.infrastructure.postgres.database import STATEMENT_TIMEOUT, Pool
from perdure.kernel.storage.search import Match, Namespace, Vector

log = logging.getLogger("perdure.search")

_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('perdure vectors', 5))"
# 0.8 brought the scan that goes on until enough rows have passed the filters.
_EXTENSION = """SELECT extnamespace::regnamespace::text FROM pg_extension
    WHERE extname = 'vector' AND string_to_array(extversion, '.')::int[] >= '{0,8}'
    AND has_schema_privilege(extnamespace, 'USAGE')"""
# In strict order the scan drops each row that it finds late, which costs a small tenant its best matches.
_TUNING = """SELECT set_config('hnsw.iterative_scan', 'relaxed_order', true),
    set_config('hnsw.ef_search', '100', true), set_config('plan_cache_mode', 'force_custom_plan', true),
    set_config('jit', 'off', true)"""
_MOST_FLOATS = 2000
"""The most dimensions that pgvector's HNSW index takes as `vector`."""
_MOST_HALVES = 4000
"""The most that it takes as `halfvec`. Longer vectors are searched exactly."""


def _unit(values: Sequence[float]) -> list[float]:
    length = math.hypot(*values) or 1
    return [round(value / length, 9) for value in values]  # PostgreSQL refuses a `real` that underflows


def _type(length: int) -> str:
    return "vector" if length <= _MOST_FLOATS else "halfvec"


def _nearest(distance: str, length: int) -> str:
    return f"""SELECT id, {distance} AS distance FROM perdure.vectors
        WHERE tenant = $1 AND space = $2 AND model = $3 AND metadata @> $4
        AND cardinality(embedding) = {length}
        ORDER BY distance LIMIT $6"""


class PgVectorStore:
    def __init__(self, pool: Pool, schema: str | None) -> None:
        """`schema` is where pgvector is, as SQL writes it."""
        self._pool = pool
        self._schema = schema
        self._indexed: set[int] = set()

    @classmethod
    async def open(cls, pool: Pool) -> "PgVectorStore":
        if not await pool.rows(_EXTENSION):
            await _try(pool, "CREATE EXTENSION IF NOT EXISTS vector")
        found = await pool.rows(_EXTENSION)
        if not found:
            log.warning(
                "%s has no pgvector 0.8 or later, so vector search reads every vector of a namespace. "
                "For an index, install it and run as a superuser: CREATE EXTENSION vector;",
                pool.database.url.label,
            )
        return cls(pool, found[0][0] if found else None)

    async def put(self, space: Namespace, model: str, vectors: Sequence[Vector]) -> None:
        if not vectors:
            return
        length = len(vectors[0].values)
        await self.index(length)
        sql = f"""INSERT INTO perdure.vectors
            SELECT $1, $2, id, $3, metadata, ($6::real[])[(n - 1) * {length} + 1 : n * {length}]
            FROM unnest($4::text[], $5::jsonb[]) WITH ORDINALITY AS v(id, metadata, n), perdure.sync()
            ON CONFLICT (tenant, space, id) DO UPDATE
            SET model = excluded.model, metadata = excluded.metadata, embedding = excluded.embedding"""
        ids = [v.id for v in vectors]
        metadata = [json.dumps(dict(v.metadata)) for v in vectors]
        await self._pool.rows(
            sql, *space, model, ids, metadata, [x for v in vectors for x in _unit(v.values)]
        )

    async def delete(self, space: Namespace, ids: Sequence[str]) -> None:
        sql = """DELETE FROM perdure.vectors USING perdure.sync()
            WHERE tenant = $1 AND space = $2 AND id = ANY($3)"""
        await self._pool.rows(sql, *space, ids)

    async def search(
        self, space: Namespace, model: str, values: Sequence[float], limit: int, where: Mapping[str, str]
    ) -> Sequence[Match]:
        length = len(values)
        arguments = *space, model, json.dumps(dict(where)), _unit(values), limit
        if not self._schema or length > _MOST_HALVES:
            exact = (
                "(SELECT -sum(a::float8 * b) FROM (SELECT unnest(embedding) a, unnest($5::real[]) b) pairs)"
            )
            rows = await self._pool.rows(_nearest(exact, length), *arguments)
        else:
            cast = f"::{self._schema}.{_type(length)}({length})"
            distance = f"(embedding{cast} OPERATOR({self._schema}.<#>) $5::real[]{cast})"
            with self._pool.database.translated():
                async with (
                    self._pool.connection() as db,
                    asyncio.timeout(STATEMENT_TIMEOUT),
                    db.transaction(),
                ):
                    await db.execute(_TUNING)
                    rows = await db.fetch(_nearest(distance, length), *arguments)
                    if len(rows) < limit:
                        # The scan gives up if other tenants' vectors crowd these out. `+ 0` avoids the index.
                        rows = await db.fetch(_nearest(f"{distance} + 0", length), *arguments)
        # The index gives them only roughly in order.
        return [Match(id, -distance) for id, distance in sorted(rows, key=lambda row: row[1])]

    async def index(self, length: int) -> None:
        """Make the HNSW index for vectors of this length, if there can be one and there is none."""
        if not self._schema or length > _MOST_HALVES or length in self._indexed:
            return
        name = f"vectors_hnsw_{length}"
        kind = f"{self._schema}.{_type(length)}"
        sql = (
            f"CREATE INDEX IF NOT EXISTS {name} ON perdure.vectors "
            f"USING hnsw ((embedding::{kind}({length})) {kind}_ip_ops) "
            f"WHERE cardinality(embedding) = {length}"
        )
        [(exists,)] = await self._pool.rows("SELECT to_regclass($1) IS NOT NULL", f"perdure.{name}")
        if not (exists or await _try(self._pool, sql)):
            log.warning("This role may not index the vectors. As the schema's owner, run: %s;", sql)
        self._indexed.add(length)


async def _try(pool: Pool, sql: str) -> bool:
    """Run DDL under a lock. Returns False if the server lacks the extension, or the role the privilege."""
    refusals = (
        asyncpg.InsufficientPrivilegeError,
        asyncpg.FeatureNotSupportedError,
        asyncpg.UndefinedFileError,
    )
    with pool.database.translated(), suppress(*refusals, asyncpg.InvalidSchemaNameError):
        async with pool.connection() as connection, connection.transaction():
            await connection.execute(_LOCK)
            await connection.execute(sql)
        return True
    return False
