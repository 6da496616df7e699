"""Followers and slips in the SQLite file."""

import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass

from perdure.infrastructure.sqlite.database import Connection
from perdure.kernel.core.identity import AgentId, TopicId
from perdure.kernel.runtime.register import Slip

_SLIPS = "SELECT tenant, shelf, key, stamp, data, due FROM slips"
_KEY = "tenant = ? AND shelf = ? AND key = ?"


@dataclass
class SqliteFollowGraph:
    _reader: Connection
    _writer: Connection

    async def follow(self, follower: AgentId, topic: str) -> None:
        sql = "INSERT INTO follows VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
        await self._writer.rows(sql, follower.tenant, topic, follower.name, follower.key)

    async def unfollow(self, follower: AgentId, topic: str | None) -> None:
        where, values = (
            "tenant = ? AND agent = ? AND thread = ?",
            (follower.tenant, follower.name, follower.key),
        )
        if topic is None:
            await self._writer.rows(
                f"DELETE FROM follows INDEXED BY follows_by_follower WHERE {where}", *values
            )
        else:
            await self._writer.rows(f"DELETE FROM follows WHERE {where} AND topic = ?", *values, topic)

    async def followers(self, topic: TopicId, after: AgentId | None, limit: int) -> Sequence[AgentId]:
        sign, name, key = (">", after.name, after.key) if after else (">=", "", "")
        sql = f"""SELECT tenant, agent, thread FROM follows
            WHERE tenant = ? AND topic = ? AND (agent, thread) {sign} (?, ?) ORDER BY agent, thread LIMIT ?"""
        return [
            AgentId(*row) for row in await self._reader.rows(sql, topic.tenant, topic.name, name, key, limit)
        ]


@dataclass
class SqliteRegister:
    _reader: Connection
    _writer: Connection

    async def get(self, tenant: str, shelf: str, key: str) -> Slip | None:
        rows = await self._reader.rows(f"{_SLIPS} WHERE {_KEY}", tenant, shelf, key)
        return Slip(*rows[0]) if rows else None

    async def find(self, tenant: str, shelf: str, after: str, limit: int) -> Sequence[Slip]:
        sql = f"{_SLIPS} WHERE tenant = ? AND shelf = ? AND key > ? ORDER BY key LIMIT ?"
        return [Slip(*row) for row in await self._reader.rows(sql, tenant, shelf, after, limit)]

    async def due(self, now: float, limit: int) -> Sequence[Slip]:
        sql = f"{_SLIPS} WHERE due <= ? ORDER BY due, tenant, shelf, key LIMIT ?"
        return [Slip(*row) for row in await self._reader.rows(sql, now, limit)]

    async def put(self, slip: Slip, replacing: str | None) -> bool:
        def swap(db: sqlite3.Connection) -> bool:
            place = slip.tenant, slip.shelf, slip.key
            rows = db.execute(f"SELECT stamp FROM slips WHERE {_KEY}", place).fetchall()
            stamp: str | None = rows[0][0] if rows else None
            if stamp != replacing:
                return stamp == slip.stamp
            db.execute(
                "REPLACE INTO slips VALUES (?, ?, ?, ?, ?, ?)", (*place, slip.stamp, slip.data, slip.due)
            )
            return True

        return await self._writer.write(swap)

    async def remove(self, tenant: str, shelf: str, key: str, stamp: str | None) -> bool:
        sql = f"DELETE FROM slips WHERE {_KEY} AND stamp = coalesce(?, stamp)"
        return await self._writer.write(lambda db: db.execute(sql, (tenant, shelf, key, stamp)).rowcount > 0)
