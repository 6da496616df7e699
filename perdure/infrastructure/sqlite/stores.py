"""Passages and vectors in the SQLite file."""

import json
import math
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perdure.infrastructure.sqlite.database import Connection
from perdure.kernel.storage.search import Match, Namespace, Passage, Vector

_SPACE = "tenant = ? AND space = ?"
_PASSAGES = f"SELECT id, text, metadata, source, version FROM passages WHERE {_SPACE}"
_FITS = """NOT EXISTS (
    SELECT key, value FROM json_each(?) EXCEPT SELECT key, value FROM json_each(metadata))"""
_VECTORS_AT_ONCE = 2048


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

        self._reader, self._writer, self._exact = reader, writer, exact_search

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
