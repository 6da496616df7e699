"""Counters in PostgreSQL."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from perdure.infrastructure.counters import SWEEP
from perdure.infrastructure.postgres.database import Pool
from perdure.kernel.runtime.meter import Backlog, Charge, Excess


@dataclass
class PostgresMeter:
    _pool: Pool

    async def add(self, tenant: str, charges: Sequence[Charge], now: float) -> Excess | None:
        sent = [{**asdict(each), "limit": None if math.isinf(each.limit) else each.limit} for each in charges]
        sql = "SELECT * FROM perdure.charge($1, $2::text::jsonb, $3, $4)"
        rows = await self._pool.rows(sql, tenant, json.dumps(sent), now, SWEEP)
        return Excess(*rows[0]) if rows else None

    async def read(self, tenant: str, keys: Sequence[str], now: float) -> Sequence[float]:
        sql = "SELECT key, total, expires FROM perdure.counters WHERE tenant = $1 AND key = ANY ($2::text[])"
        rows = await self._pool.rows(sql, tenant, list(keys))
        totals = {key: total for key, total, expires in rows if expires > now}
        return [totals.get(key, 0) for key in keys]

    async def length(self, tenant: str, backlog: Backlog, limit: int) -> int:
        sql = "SELECT perdure.backlog($1, $2::text::jsonb, $3)"
        return int((await self._pool.rows(sql, tenant, json.dumps(asdict(backlog)), limit))[0][0])
