"""Edges in Apache AGE. Every name travels as a bound parameter, so none is ever part of a query's text."""

import asyncio
import hashlib
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

from perdure.infrastructure.extras import need
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.storage.graph import Edge

need("postgres", "AGEGraphStore")

import asyncpg  # noqa: E402

from perdure.infrastructure.postgres.database import STATEMENT_TIMEOUT, Connection, Database, Pool  # noqa: E402

__all__ = ["AGEGraphStore"]

# Reading an agtype loads AGE, which LOAD would do only for a superuser.
_BEGIN = "SET LOCAL search_path = ag_catalog; SELECT '1'::agtype"
# AGE has no unique constraints, so two MERGEs at once would both create.
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended($1, 4))"
_CREATE = """SELECT create_graph('{0}');
    SELECT create_vlabel('{0}', 'Name'), create_elabel('{0}', 'Fact');
    CREATE INDEX ON "{0}"."Name" USING gin (properties);
    CREATE INDEX ON "{0}"."Name" (id);
    CREATE INDEX ON "{0}"."Fact" (start_id);
    CREATE INDEX ON "{0}"."Fact" (end_id)"""

_NAME = "MERGE (:Name {key: $key, tenant: $tenant, scope: $scope, name: $name})"
_ADD = "MATCH (s:Name {key: $s}), (o:Name {key: $o}) MERGE (s)-[:Fact {relation: $relation}]->(o)"
_REMOVE = "MATCH (:Name {key: $s})-[f:Fact {relation: $relation}]->(:Name {key: $o}) DELETE f"
_DROP = "MATCH (n:Name {key: $key}) DELETE n"
_CLEAR = "MATCH (n:Name {tenant: $tenant, scope: $scope}) DETACH DELETE n"
_RETURN = "RETURN [s.name, f.relation, o.name] LIMIT $limit"
_SCOPES = "MATCH (n:Name) RETURN DISTINCT [n.tenant, n.scope]"
_UNDONE = f"""MATCH (s:Name {{tenant: $tenant, scope: $scope}})-[f:Fact]->(o:Name)
    WHERE NOT f.relation STARTS WITH $done {_RETURN}"""
_REWRITTEN_AT_ONCE = 50
"""Each edge takes several statements, and the whole transaction must fit in `STATEMENT_TIMEOUT`."""
_TOUCHING = [
    f"MATCH (s:Name {{key: $key}})-[f:Fact]->(o:Name) {_RETURN}",
    f"MATCH (s:Name)-[f:Fact]->(o:Name {{key: $key}}) {_RETURN}",
]


def _key(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _ends(edges: Sequence[Edge]) -> set[str]:
    return {name for edge in edges for name in (edge.subject, edge.object)}


class AGEGraphStore:
    """An async context manager. Entering it makes the extension and the graph, if they are not there."""

    def __init__(self, url: str, *, graph: str = "perdure_graph", pool_size: int = 5) -> None:
        if not isinstance(graph, str) or not re.fullmatch(r"[a-z][a-z0-9_]{2,62}", graph):
            raise ConfigError(f"graph= is {graph!r}. Give 3 to 63 of a-z, 0-9 and _, with a letter first.")
        self._database = Database(url)
        self._graph = graph
        self._pool_size = pool_size
        self._pool: Pool | None = None

    async def __aenter__(self) -> Self:
        self._pool = await self._database.pool(self._pool_size)
        try:
            async with self._transaction() as connection:
                await self._create(connection)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        pool = self._pool
        self._pool = None
        if pool:
            await pool.close()

    async def _create(self, connection: Connection) -> None:
        await connection.execute(_LOCK, "perdure age")
        try:
            await connection.execute("CREATE EXTENSION IF NOT EXISTS age")
        except (
            asyncpg.FeatureNotSupportedError,
            asyncpg.UndefinedFileError,
            asyncpg.InsufficientPrivilegeError,
        ) as error:
            advice = "Install Apache AGE and run CREATE EXTENSION age, or use Graph() without store=."
            raise self._database.denied(error, advice) from None
        await connection.execute(_BEGIN)
        if not await connection.fetchval("SELECT count(*) FROM ag_graph WHERE name = $1", self._graph):
            await connection.execute(_CREATE.format(self._graph))

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[Connection]:
        if self._pool is None:
            raise ConfigError(
                "This AGEGraphStore is not open. Use it inside `async with AGEGraphStore(url)`."
            )
        with self._database.translated():
            async with (
                self._pool.connection() as connection,
                asyncio.timeout(STATEMENT_TIMEOUT),
                connection.transaction(),
            ):
                yield connection

    async def _cypher(self, connection: Connection, query: str, **values: Any) -> list[Any]:
        sql = f"SELECT * FROM cypher('{self._graph}', $$ {query} $$, $1) AS (found agtype)"
        rows = await connection.fetch(sql, json.dumps(values, ensure_ascii=False))
        return [json.loads(row[0]) for row in rows]

    @asynccontextmanager
    async def _writing(self, tenant: str, scope: str) -> AsyncIterator[Connection]:
        async with self._transaction() as connection:
            await connection.execute(_BEGIN)
            await connection.execute(_LOCK, _key(tenant, scope))
            yield connection

    async def _each(
        self, connection: Connection, query: str, tenant: str, scope: str, edges: Sequence[Edge]
    ) -> None:
        for edge in edges:
            s = _key(tenant, scope, edge.subject)
            o = _key(tenant, scope, edge.object)
            await self._cypher(connection, query, s=s, o=o, relation=edge.relation)

    async def add(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        async with self._writing(tenant, scope) as connection:
            await self._add(connection, tenant, scope, edges)

    async def _add(self, connection: Connection, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        for name in _ends(edges):
            key = _key(tenant, scope, name)
            await self._cypher(connection, _NAME, key=key, tenant=tenant, scope=scope, name=name)
        await self._each(connection, _ADD, tenant, scope, edges)

    async def remove(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        async with self._writing(tenant, scope) as connection:
            await self._remove(connection, tenant, scope, edges)

    async def _remove(self, connection: Connection, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        await self._each(connection, _REMOVE, tenant, scope, edges)
        for name in _ends(edges):
            if not await self._at(connection, key := _key(tenant, scope, name), 1):
                await self._cypher(connection, _DROP, key=key)

    async def rewrite(
        self, done: str, change: Callable[[str, str, Sequence[Edge]], Awaitable[Sequence[Edge]]]
    ) -> int:
        """For `perdure rekey`: replace and count the edges whose relation does not begin with `done`."""
        async with self._transaction() as connection:
            await connection.execute(_BEGIN)
            scopes = await self._cypher(connection, _SCOPES)
        count = 0
        for tenant, scope in scopes:
            values = {"tenant": tenant, "scope": scope, "done": done, "limit": _REWRITTEN_AT_ONCE}
            while True:
                async with self._writing(tenant, scope) as connection:
                    edges = [Edge(*row) for row in await self._cypher(connection, _UNDONE, **values)]
                    await self._add(connection, tenant, scope, await change(tenant, scope, edges))
                    await self._remove(connection, tenant, scope, edges)
                count += len(edges)
                if len(edges) < _REWRITTEN_AT_ONCE:
                    break
        return count

    async def clear(self, tenant: str, scope: str) -> None:
        async with self._writing(tenant, scope) as connection:
            await self._cypher(connection, _CLEAR, tenant=tenant, scope=scope)

    async def _at(self, connection: Connection, key: str, limit: int) -> list[Edge]:
        found = [await self._cypher(connection, query, key=key, limit=limit) for query in _TOUCHING]
        return [Edge(*row) for rows in found for row in rows]

    async def touching(self, tenant: str, scope: str, names: Sequence[str], limit: int) -> Sequence[Edge]:
        found: set[Edge] = set()
        async with self._transaction() as connection:
            await connection.execute(_BEGIN)
            for name in names:
                if len(found) < limit:
                    found.update(await self._at(connection, _key(tenant, scope, name), limit))
        return sorted(found)[:limit]
