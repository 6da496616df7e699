"""Followers, small versioned records and counters, in PostgreSQL."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from perdure.infrastructure.postgres.database import Pool
from perdure.infrastructure.storage.counters import MAX_SWEPT_COUNTERS
from perdure.kernel.core.identity import AgentId, TopicId
from perdure.kernel.runtime.meter import Backlog, Charge, Excess
from perdure.kernel.runtime.register import Slip

_SLIPS = "SELECT tenant, shelf, key, stamp, data, due FROM perdure.slips"
_KEY = "tenant = $1 AND shelf = $2 AND key = $3"


@dataclass
class PostgresFollowGraph:
    _pool: Pool

    async def follow(self, follower: AgentId, topic: str) -> None:
        sql = "INSERT INTO perdure.follows SELECT $1, $2, $3, $4 FROM perdure.sync() ON CONFLICT DO NOTHING"
        await self._pool.rows(sql, follower.tenant, topic, follower.name, follower.key)

    async def unfollow(self, follower: AgentId, topic: str | None) -> None:
        sql = """DELETE FROM perdure.follows USING perdure.sync()
            WHERE tenant = $1 AND agent = $2 AND thread = $3"""
        values = follower.tenant, follower.name, follower.key
        if topic is None:  # the condition on its length is always true, and selects the index by follower
            await self._pool.rows(f"{sql} AND length(topic) >= 0", *values)
        else:
            await self._pool.rows(f"{sql} AND topic = $4", *values, topic)

    async def followers(self, topic: TopicId, after: AgentId | None, limit: int) -> Sequence[AgentId]:
        sign, name, key = (">", after.name, after.key) if after else (">=", "", "")
        sql = f"""SELECT tenant, agent, thread FROM perdure.follows
            WHERE tenant = $1 AND topic = $2 AND (agent, thread) {sign} ($3, $4)
            ORDER BY agent, thread LIMIT $5"""
        return [
            AgentId(*row) for row in await self._pool.rows(sql, topic.tenant, topic.name, name, key, limit)
        ]


@dataclass
class PostgresRegister:
    _pool: Pool

    async def get(self, tenant: str, shelf: str, key: str) -> Slip | None:
        rows = await self._pool.rows(f"{_SLIPS} WHERE {_KEY}", tenant, shelf, key)
        return Slip(*rows[0]) if rows else None

    async def find(self, tenant: str, shelf: str, after: str, limit: int) -> Sequence[Slip]:
        sql = f"{_SLIPS} WHERE tenant = $1 AND shelf = $2 AND key > $3 ORDER BY key LIMIT $4"
        return [Slip(*row) for row in await self._pool.rows(sql, tenant, shelf, after, limit)]

    async def due(self, now: float, limit: int) -> Sequence[Slip]:
        sql = f"{_SLIPS} WHERE due <= $1 ORDER BY due, tenant, shelf, key LIMIT $2"
        return [Slip(*row) for row in await self._pool.rows(sql, now, limit)]

    async def now(self) -> float:
        return float((await self._pool.rows("SELECT extract(epoch FROM clock_timestamp())::float8"))[0][0])

    async def upcoming(self, after: tuple[float, str, str, str], limit: int) -> Sequence[Slip]:
        sql = f"""{_SLIPS} WHERE due IS NOT NULL AND (due, tenant, shelf, key) > ($1, $2, $3, $4)
            ORDER BY due, tenant, shelf, key LIMIT $5"""
        return [Slip(*row) for row in await self._pool.rows(sql, *after, limit)]

    async def put(self, slip: Slip, replacing: str | None) -> bool:
        sql = "SELECT perdure.write_slip($1, $2, $3, $4, $5, $6, $7)"
        values = slip.tenant, slip.shelf, slip.key, slip.stamp, slip.data, slip.due
        return bool((await self._pool.rows(sql, *values, replacing))[0][0])

    async def remove(self, tenant: str, shelf: str, key: str, stamp: str | None) -> bool:
        sql = f"""DELETE FROM perdure.slips USING perdure.sync()
            WHERE {_KEY} AND stamp = coalesce($4, stamp) RETURNING true"""
        return bool(await self._pool.rows(sql, tenant, shelf, key, stamp))


@dataclass
class PostgresMeter:
    _pool: Pool

    async def add(self, tenant: str, charges: Sequence[Charge], now: float) -> Excess | None:
        sent = [{**asdict(each), "limit": None if math.isinf(each.limit) else each.limit} for each in charges]
        sql = "SELECT * FROM perdure.charge($1, $2::text::jsonb, $3, $4)"
        rows = await self._pool.rows(sql, tenant, json.dumps(sent), now, MAX_SWEPT_COUNTERS)
        return Excess(*rows[0]) if rows else None

    async def read(self, tenant: str, keys: Sequence[str], now: float) -> Sequence[float]:
        sql = "SELECT key, total, expires FROM perdure.counters WHERE tenant = $1 AND key = ANY ($2::text[])"
        rows = await self._pool.rows(sql, tenant, list(keys))
        totals = {key: total for key, total, expires in rows if expires > now}
        return [totals.get(key, 0) for key in keys]

    async def length(self, tenant: str, backlog: Backlog, limit: int) -> int:
        sql = "SELECT perdure.backlog($1, $2::text::jsonb, $3)"
        return int((await self._pool.rows(sql, tenant, json.dumps(asdict(backlog)), limit))[0][0])
