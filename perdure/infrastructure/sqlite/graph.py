"""Edges in the SQLite file."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from perdure.infrastructure.sqlite.database import Connection
from perdure.kernel.storage.graph import Edge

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
