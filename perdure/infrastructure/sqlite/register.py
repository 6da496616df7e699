"""Followers, small versioned records and counters, in the SQLite file."""

import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from perdure.infrastructure.sqlite.database import Connection
from perdure.infrastructure.sqlite.tables import INTO_SLIPS
from perdure.infrastructure.storage.counters import MAX_SWEPT_COUNTERS, Counter, charged
from perdure.kernel.core.identity import AgentId, TopicId
from perdure.kernel.runtime.meter import Backlog, Charge, Excess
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
        where = "tenant = ? AND agent = ? AND thread = ?"
        values = (follower.tenant, follower.name, follower.key)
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

    async def now(self) -> float:
        return time.time()  # all who share the file are on this machine

    async def upcoming(self, after: tuple[float, str, str, str], limit: int) -> Sequence[Slip]:
        sql = f"""{_SLIPS} WHERE due IS NOT NULL AND (due, tenant, shelf, key) > (?, ?, ?, ?)
            ORDER BY due, tenant, shelf, key LIMIT ?"""
        return [Slip(*row) for row in await self._reader.rows(sql, *after, limit)]

    async def put(self, slip: Slip, replacing: str | None) -> bool:
        def swap(db: sqlite3.Connection) -> bool:
            place = slip.tenant, slip.shelf, slip.key
            rows = db.execute(f"SELECT stamp FROM slips WHERE {_KEY}", place).fetchall()
            stamp: str | None = rows[0][0] if rows else None
            if stamp != replacing:
                return stamp == slip.stamp
            db.execute(f"REPLACE {INTO_SLIPS}", (*place, slip.stamp, slip.data, slip.due))
            return True

        return await self._writer.write(swap)

    async def remove(self, tenant: str, shelf: str, key: str, stamp: str | None) -> bool:
        sql = f"DELETE FROM slips WHERE {_KEY} AND stamp = coalesce(?, stamp)"
        return await self._writer.write(lambda db: db.execute(sql, (tenant, shelf, key, stamp)).rowcount > 0)


_UNFINISHED = """runs INDEXED BY runs_unfinished
    WHERE status IN ('queued', 'running', 'waiting', 'blocked') AND tenant = ?"""
_UNREAD = "inbox INDEXED BY inbox_unread WHERE data IS NOT NULL AND tenant = ? AND run_id = ?"
_SWEEP = """DELETE FROM counters
    WHERE (tenant, key) IN (SELECT tenant, key FROM counters WHERE expires <= ? LIMIT ?)"""


@dataclass
class SqliteMeter:
    _reader: Connection
    _writer: Connection

    async def add(self, tenant: str, charges: Sequence[Charge], now: float) -> Excess | None:
        def apply(db: sqlite3.Connection) -> Excess | None:
            after = charged(charges, partial(_live, db, now, tenant), partial(_length, db, tenant))
            if isinstance(after, Excess):
                return after
            for key, counter in after.items():
                if counter.total > 0:
                    db.execute("REPLACE INTO counters VALUES (?, ?, ?, ?)", (tenant, key, *counter))
                else:
                    db.execute("DELETE FROM counters WHERE tenant = ? AND key = ?", (tenant, key))
            db.execute(_SWEEP, (now, MAX_SWEPT_COUNTERS))
            return None

        return await self._writer.write(apply)

    async def read(self, tenant: str, keys: Sequence[str], now: float) -> Sequence[float]:
        return await self._reader.read(
            lambda db: [counter.total if (counter := _live(db, now, tenant, key)) else 0 for key in keys]
        )

    async def length(self, tenant: str, backlog: Backlog, limit: int) -> int:
        return await self._reader.read(lambda db: _length(db, tenant, backlog, limit))


def _live(db: sqlite3.Connection, now: float, tenant: str, key: str) -> Counter | None:
    sql = "SELECT total, expires FROM counters WHERE tenant = ? AND key = ? AND expires > ?"
    rows = db.execute(sql, (tenant, key, now)).fetchall()
    return Counter(*rows[0]) if rows else None


def _length(db: sqlite3.Connection, tenant: str, backlog: Backlog, limit: int) -> int:
    rows = _UNFINISHED
    values = list[str | None]()
    if backlog.run_id is not None:
        subjects = " OR ".join(["0", *("instr(subject, ?) = 1" for _ in backlog.prefixes)])
        rows = f"{_UNREAD} AND ({subjects})"
        values = [backlog.run_id, *backlog.prefixes]
    elif backlog.thread is not None:
        rows = f"{rows} AND agent = ? AND thread = ?"
        values = [backlog.agent, backlog.thread]
    sql = f"SELECT count(*) FROM (SELECT 1 FROM {rows} LIMIT ?)"
    return int(db.execute(sql, (tenant, *values, limit)).fetchall()[0][0])
