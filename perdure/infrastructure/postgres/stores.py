"""Passages in PostgreSQL."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perdure.infrastructure.postgres.database import Pool
from perdure.kernel.storage.search import Match, Namespace, Passage

_SPACE = "tenant = $1 AND space = $2"
_PASSAGES = f"SELECT id, text, metadata, source, version FROM perdure.passages WHERE {_SPACE}"
# Summing numerics gives the same total in any order, so equal passages tie.
_SEARCH = f"""WITH found AS MATERIALIZED (
        SELECT id, weight, count(*) OVER (PARTITION BY term) AS holders
        FROM perdure.postings WHERE {_SPACE} AND term = ANY($3)),
    total AS MATERIALIZED (SELECT count(*)::float8 AS passages FROM perdure.passages WHERE {_SPACE})
    SELECT id, (sum((weight * ln(1 + passages / holders))::numeric) * count(*))::float8 AS score
    FROM found, total GROUP BY id
    HAVING $4::jsonb = '{{}}'
        OR (SELECT metadata @> $4 FROM perdure.passages p WHERE {_SPACE} AND p.id = found.id)
    ORDER BY score DESC, id LIMIT $5"""


def _passages(rows: Sequence[Any]) -> list[Passage]:
    return [Passage(id, text, json.loads(metadata), *rest) for id, text, metadata, *rest in rows]


@dataclass
class PostgresMemory:
    _pool: Pool

    async def _write(
        self, space: Namespace, source: str | None, ids: Sequence[str], passages: Sequence[Passage]
    ) -> None:
        added = [
            {
                "id": p.id,
                "text": p.text,
                "source": p.source,
                "version": p.version,
                "metadata": dict(p.metadata),
                "terms": dict(p.terms),
            }
            for p in passages
        ]
        sql = "SELECT perdure.write_passages($1, $2, $3, $4, $5)"
        gone = [*ids, *(p.id for p in passages)]
        await self._pool.rows(sql, *space, source, gone, json.dumps(added, ensure_ascii=False))

    async def put(self, space: Namespace, passages: Sequence[Passage]) -> None:
        await self._write(space, None, (), passages)

    async def replace(self, space: Namespace, source: str, passages: Sequence[Passage]) -> None:
        await self._write(space, source, (), passages)

    async def delete(self, space: Namespace, ids: Sequence[str]) -> None:
        await self._write(space, None, ids, ())

    async def get(self, space: Namespace, ids: Sequence[str]) -> Sequence[Passage]:
        return _passages(await self._pool.rows(f"{_PASSAGES} AND id = ANY($3)", *space, ids))

    async def ids(self, space: Namespace, source: str) -> Sequence[str]:
        sql = f"SELECT id FROM perdure.passages WHERE {_SPACE} AND source = $3"
        return [id for (id,) in await self._pool.rows(sql, *space, source)]

    async def sources(self, space: Namespace) -> Mapping[str, str]:
        sql = f"SELECT source, max(version) FROM perdure.passages WHERE {_SPACE} GROUP BY source"
        return dict(await self._pool.rows(sql, *space))

    async def search(
        self, space: Namespace, terms: Sequence[str], limit: int, where: Mapping[str, str]
    ) -> Sequence[Match]:
        return [
            Match(*row)
            for row in await self._pool.rows(_SEARCH, *space, terms, json.dumps(dict(where)), limit)
        ]

    async def unembedded(self, space: Namespace, model: str, limit: int) -> Sequence[Passage]:
        # `<>` would read the whole index, and without the order a plan may read the whole table.
        sql = f"""({_PASSAGES} AND model < $3 ORDER BY model LIMIT $4)
            UNION ALL ({_PASSAGES} AND model > $3 ORDER BY model LIMIT $4) LIMIT $4"""
        return _passages(await self._pool.rows(sql, *space, model, limit))

    async def mark(self, space: Namespace, passages: Sequence[Passage], model: str) -> None:
        sql = f"""UPDATE perdure.passages SET model = $3
            WHERE {_SPACE} AND id = ANY($4) AND text = ($5::text[])[array_position($4, id)]"""
        await self._pool.rows(sql, *space, model, [p.id for p in passages], [p.text for p in passages])
