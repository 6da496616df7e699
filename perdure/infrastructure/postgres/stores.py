"""Memories, graph and tasks, in PostgreSQL. Vectors are in `vectors.py`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from perdure.infrastructure.postgres.database import Pool
from perdure.kernel.core.identity import AgentId
from perdure.kernel.storage.graph import Edge
from perdure.kernel.storage.search import Match, Namespace, Passage
from perdure.kernel.storage.tasks import Task, TaskStatus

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


_BOARD = "tenant = $1 AND agent = $2 AND thread = $3"


@dataclass
class PostgresTaskStore:
    _pool: Pool

    async def add(self, thread: AgentId, run_id: str, key: str, title: str, limit: int) -> int | None:
        sql = "SELECT perdure.add_task($1, $2, $3, $4, $5, $6, $7)"
        id: int | None = (await self._pool.rows(sql, *astuple(thread), run_id, key, title, limit))[0][0]
        return id

    async def update(self, thread: AgentId, id: int, status: TaskStatus) -> bool:
        sql = f"""UPDATE perdure.tasks SET status = $5 FROM perdure.sync()
            WHERE {_BOARD} AND id = $4 RETURNING id"""
        return bool(await self._pool.rows(sql, *astuple(thread), id, status))

    async def board(self, thread: AgentId) -> Sequence[Task]:
        sql = f"SELECT id, title, status FROM perdure.tasks WHERE {_BOARD} ORDER BY id"
        rows = await self._pool.rows(sql, *astuple(thread))
        return [Task(id, title, TaskStatus(status)) for id, title, status in rows]
