"""Memories, vectors, graph and tasks, in the SQLite file."""

import json
import math
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from perdure.infrastructure.sqlite.database import Connection
from perdure.kernel.core.identity import AgentId
from perdure.kernel.storage.graph import Edge
from perdure.kernel.storage.search import Match, Namespace, Passage, Vector
from perdure.kernel.storage.tasks import Task, TaskStatus

_SPACE = "tenant = ? AND space = ?"
_PASSAGES = f"SELECT id, text, metadata, source, version FROM passages WHERE {_SPACE}"
_FITS = """NOT EXISTS (
    SELECT key, value FROM json_each(?) EXCEPT SELECT key, value FROM json_each(metadata))"""
_VECTORS_AT_ONCE = 2048
"""A search scores this many at a time, which keeps its memory to megabytes however many there are."""


def _passages(rows: Sequence[Any]) -> list[Passage]:
    return [Passage(id, text, json.loads(metadata), *rest) for id, text, metadata, *rest in rows]


def _delete(db: sqlite3.Connection, space: Namespace, ids: Sequence[str]) -> None:
    for table in ("postings INDEXED BY postings_by_passage", "passages"):
        db.executemany(f"DELETE FROM {table} WHERE {_SPACE} AND id = ?", [(*space, id) for id in ids])


def _put(db: sqlite3.Connection, space: Namespace, passages: Sequence[Passage]) -> None:
    _delete(db, space, [passage.id for passage in passages])
    db.executemany(
        "INSERT INTO passages VALUES (?, ?, ?, ?, ?, '', ?, ?)",
        ((*space, p.id, p.source, p.version, json.dumps(dict(p.metadata)), p.text) for p in passages),
    )
    db.executemany(
        "INSERT INTO postings VALUES (?, ?, ?, ?, ?)",
        ((*space, term, p.id, weight) for p in passages for term, weight in p.terms.items()),
    )


def _ids(db: sqlite3.Connection, space: Namespace, source: str) -> list[str]:
    rows = db.execute(f"SELECT id FROM passages WHERE {_SPACE} AND source = ?", (*space, source))
    return [id for (id,) in rows]


def _rarities(db: sqlite3.Connection, space: Namespace, terms: Sequence[str]) -> dict[str, float]:
    """The inverse document frequency of each term that some passage has."""
    [(total,)] = db.execute(f"SELECT count(*) FROM passages WHERE {_SPACE}", (*space,))
    sql = f"SELECT count(*) FROM postings WHERE {_SPACE} AND term = ?"
    counts = {term: db.execute(sql, (*space, term)).fetchall()[0][0] for term in terms}
    return {term: math.log(1 + total / count) for term, count in counts.items() if count}


@dataclass
class SqliteMemory:
    _reader: Connection
    _writer: Connection

    async def put(self, space: Namespace, passages: Sequence[Passage]) -> None:
        await self._writer.write(lambda db: _put(db, space, passages))

    async def replace(self, space: Namespace, source: str, passages: Sequence[Passage]) -> None:
        def swap(db: sqlite3.Connection) -> None:
            _delete(db, space, _ids(db, space, source))
            _put(db, space, passages)

        await self._writer.write(swap)

    async def delete(self, space: Namespace, ids: Sequence[str]) -> None:
        await self._writer.write(lambda db: _delete(db, space, ids))

    async def get(self, space: Namespace, ids: Sequence[str]) -> Sequence[Passage]:
        sql = f"{_PASSAGES} AND id = ?"
        return await self._reader.read(
            lambda db: _passages([row for id in set(ids) for row in db.execute(sql, (*space, id))])
        )

    async def ids(self, space: Namespace, source: str) -> Sequence[str]:
        return await self._reader.read(lambda db: _ids(db, space, source))

    async def sources(self, space: Namespace) -> Mapping[str, str]:
        sql = f"SELECT source, max(version) FROM passages WHERE {_SPACE} GROUP BY source"
        return dict(await self._reader.rows(sql, *space))

    async def search(
        self, space: Namespace, terms: Sequence[str], limit: int, where: Mapping[str, str]
    ) -> Sequence[Match]:
        fitting = f"""HAVING EXISTS (SELECT 1 FROM passages
            WHERE (tenant, space, id) = (p.tenant, p.space, p.id) AND {_FITS})"""
        sql = f"""SELECT p.id, sum(weight * rarity.value) * count(*) AS score
            FROM json_each(?) rarity CROSS JOIN postings p WHERE {_SPACE} AND term = rarity.key
            GROUP BY +p.id {fitting if where else ""} ORDER BY score DESC, p.id LIMIT ?"""
        wanted = [json.dumps(dict(where))] if where else []

        def find(db: sqlite3.Connection) -> list[Match]:
            rarities = json.dumps(_rarities(db, space, terms))
            return [Match(*row) for row in db.execute(sql, (rarities, *space, *wanted, limit))]

        return await self._reader.read(find)

    async def unembedded(self, space: Namespace, model: str, limit: int) -> Sequence[Passage]:
        # `<>` would read the whole index.
        sql = f"{_PASSAGES} AND model < ? UNION ALL {_PASSAGES} AND model > ? LIMIT ?"
        return _passages(await self._reader.rows(sql, *space, model, *space, model, limit))

    async def mark(self, space: Namespace, passages: Sequence[Passage], model: str) -> None:
        sql = f"UPDATE passages SET model = ? WHERE {_SPACE} AND id = ? AND text = ?"
        await self._writer.write(
            lambda db: db.executemany(sql, [(model, *space, p.id, p.text) for p in passages]).close()
        )


class SqliteVectorStore:
    def __init__(self, reader: Connection, writer: Connection) -> None:
        from perdure.infrastructure.storage import exact_search

        self._reader = reader
        self._writer = writer
        self._exact = exact_search

    async def put(self, space: Namespace, model: str, vectors: Sequence[Vector]) -> None:
        rows = (
            (*space, v.id, model, json.dumps(dict(v.metadata)), self._exact.packed(v.values)) for v in vectors
        )
        await self._writer.write(
            lambda db: db.executemany("REPLACE INTO vectors VALUES (?, ?, ?, ?, ?, ?)", rows).close()
        )

    async def delete(self, space: Namespace, ids: Sequence[str]) -> None:
        sql = f"DELETE FROM vectors WHERE {_SPACE} AND id = ?"
        await self._writer.write(lambda db: db.executemany(sql, [(*space, id) for id in ids]).close())

    async def search(
        self, space: Namespace, model: str, values: Sequence[float], limit: int, where: Mapping[str, str]
    ) -> Sequence[Match]:
        query = self._exact.packed(values)
        sql = f"""SELECT id, embedding FROM vectors
            WHERE {_SPACE} AND model = ? AND length(embedding) = ? AND {_FITS if where else "?"}"""

        def find(db: sqlite3.Connection) -> list[Match]:
            cursor = db.execute(sql, (*space, model, len(query), json.dumps(dict(where)) if where else True))
            best: list[Match] = []
            while rows := cursor.fetchmany(_VECTORS_AT_ONCE):
                best += self._exact.nearest(query, rows, limit)
            return sorted(best, key=lambda match: -match.score)[:limit]

        return await self._reader.read(find)


_AT = """SELECT subject, relation, object FROM edges
    WHERE tenant = :tenant AND scope = :scope AND {} IN (SELECT value FROM json_each(:names))"""
_TOUCHING = f"""{_AT.format("subject")} UNION ALL {_AT.format("object")}
    AND subject NOT IN (SELECT value FROM json_each(:names)) LIMIT :limit"""


@dataclass
class SqliteGraphStore:
    _reader: Connection
    _writer: Connection

    async def add(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        await self._each("INSERT OR IGNORE INTO edges VALUES (?, ?, ?, ?, ?)", tenant, scope, edges)

    async def remove(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        sql = "DELETE FROM edges WHERE (tenant, scope, subject, relation, object) = (?, ?, ?, ?, ?)"
        await self._each(sql, tenant, scope, edges)

    async def _each(self, sql: str, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        rows = [(tenant, scope, *astuple(edge)) for edge in edges]
        await self._writer.write(lambda db: db.executemany(sql, rows).close())

    async def touching(self, tenant: str, scope: str, names: Sequence[str], limit: int) -> Sequence[Edge]:
        values = {"tenant": tenant, "scope": scope, "names": json.dumps(list(names)), "limit": limit}
        rows = await self._reader.read(lambda db: db.execute(_TOUCHING, values).fetchall())
        return [Edge(*row) for row in rows]


_BOARD = "tenant = ? AND agent = ? AND thread = ?"
_TALLY = f"""SELECT max(id) FILTER (WHERE key = ?), count(*) FILTER (WHERE status IN ('todo', 'doing')),
    coalesce(max(id), 0) + 1 FROM tasks WHERE {_BOARD}"""


@dataclass
class SqliteTaskStore:
    _reader: Connection
    _writer: Connection

    async def add(self, thread: AgentId, run_id: str, key: str, title: str, limit: int) -> int | None:
        def add(db: sqlite3.Connection) -> int | None:
            [(same, open, id)] = db.execute(_TALLY, (key, *astuple(thread))).fetchall()
            if same or open >= limit:
                return int(same) if same else None
            row = (*astuple(thread), id, run_id, key, title)
            db.execute("INSERT INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?, 'todo')", row)
            return int(id)

        return await self._writer.write(add)

    async def update(self, thread: AgentId, id: int, status: TaskStatus) -> bool:
        sql = f"UPDATE tasks SET status = ? WHERE {_BOARD} AND id = ?"
        values = (status, *astuple(thread), id)
        return await self._writer.write(lambda db: db.execute(sql, values).rowcount > 0)

    async def board(self, thread: AgentId) -> Sequence[Task]:
        sql = f"SELECT id, title, status FROM tasks WHERE {_BOARD} ORDER BY id"
        rows = await self._reader.rows(sql, *astuple(thread))
        return [Task(id, title, TaskStatus(status)) for id, title, status in rows]
