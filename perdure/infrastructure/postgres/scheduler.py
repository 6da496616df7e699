"""Claims and leases. Leases expire by the database's clock, so workers' clocks need not agree."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence, Set
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from perdure.infrastructure.postgres.database import CLOSE_SECONDS, Pool
from perdure.infrastructure.postgres.readers import RUN, select_runs
from perdure.infrastructure.postgres.takeover import PRESENCE_KEY, HeartbeatConnection
from perdure.infrastructure.storage.rows import entry, run_record
from perdure.kernel.core.errors import Unavailable
from perdure.kernel.runtime.backend import Claim, Lease
from perdure.kernel.runtime.records import RunRecord, WorkerRecord

_BEAT = """INSERT INTO perdure.workers (id, agents, lease, format, expires_at, lock_key, server_started_at)
    VALUES ($1, $2, $3, $4, clock_timestamp() + make_interval(secs => $3), $5, pg_postmaster_start_time())
    ON CONFLICT (id) DO UPDATE
    SET expires_at = excluded.expires_at, server_started_at = excluded.server_started_at"""

_CLAIM = f"""SELECT {RUN}, recovered, e.*
    FROM perdure.claim($1, $2, $3, $4, $5, $6, $7, $8) WITH ORDINALITY, LATERAL (SELECT (run).*) r
    LEFT JOIN LATERAL perdure.only_event(tenant, id, base, seq)
        e(number, kind, at, data, spoken, link) ON true
    ORDER BY ordinality"""


def _lease(row: Sequence[Any]) -> Lease:
    """A lease, from a row of `_CLAIM`: the run, `recovered`, and six columns of its only event or nulls."""
    return Lease(run_record(row, tuple), row[-7], None if row[-1] is None else entry(row[-6:]))


@dataclass
class PostgresScheduler:
    _pool: Pool
    _heartbeats: dict[str, HeartbeatConnection] = field(default_factory=dict)

    async def claim(self, claim: Claim) -> Sequence[Lease]:
        agents = sorted(claim.agents)
        rows = await self._pool.rows(
            _CLAIM,
            *(claim.worker, agents, [claim.agents[agent] for agent in agents]),
            *(claim.limit, claim.now, claim.after_tenant, claim.format),
            None if claim.families is None else list(claim.families),
        )
        return [_lease(row) for row in rows]

    @asynccontextmanager
    async def heartbeat(self, worker: WorkerRecord) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        database = self._pool.database
        own = HeartbeatConnection(database, worker)

        async def beat() -> None:
            lock_key = database.lock_key if self.shows_presence else None
            await own.pool.rows(_BEAT, worker.id, worker.agents, worker.lease, worker.format, lock_key)

        async with own.opened():
            self._heartbeats[worker.id] = own
            try:
                yield beat
            finally:
                self._heartbeats.pop(worker.id, None)
                with suppress(Unavailable, TimeoutError):
                    await asyncio.wait_for(
                        own.pool.rows("DELETE FROM perdure.workers WHERE id = $1", worker.id), CLOSE_SECONDS
                    )

    @property
    def shows_presence(self) -> bool:
        # A pooler would lend the connection, with its lock, to other clients.
        return not self._pool.database.pooled

    async def is_present(self, worker: str) -> bool:
        return not (await self._pool.rows(f"SELECT pg_try_advisory_xact_lock({PRESENCE_KEY})", worker))[0][0]

    async def reap(self, worker: str, now: float) -> int:
        if own := self._heartbeats.get(worker):
            await own.remove_dead_workers(self._pool)
        return int((await self._pool.rows("SELECT perdure.reap($1, $2)", worker, now))[0][0])

    async def held(self, worker: str) -> Sequence[RunRecord]:
        return await select_runs(self._pool, "perdure.runs WHERE status = 'running' AND worker = $1", worker)

    async def started(self, agents: Set[str], now: float) -> None:
        sql = """SELECT perdure.wake(tenant, id, $2) FROM (
            SELECT tenant, id FROM perdure.runs WHERE wake_on_start AND agent = ANY ($1)
            ORDER BY tenant, id FOR UPDATE
        ) waiting"""
        await self._pool.rows(sql, list(agents), now)

    async def readmit(self, worker: str, agent: str, others: Set[str]) -> None:
        await self._pool.rows("SELECT perdure.readmit($1, $2, $3)", worker, agent, list(others))

    async def workers(self) -> Sequence[WorkerRecord]:
        sql = """SELECT id, agents, lease, format FROM perdure.workers
            WHERE expires_at >= clock_timestamp() ORDER BY id"""
        return [WorkerRecord(row[0], tuple(row[1]), row[2], row[3]) for row in await self._pool.rows(sql)]

    async def stranded(self, formats: Mapping[str, int], limit: int) -> Sequence[RunRecord]:
        rest = """perdure.runs WHERE status IN ('queued', 'running', 'waiting', 'blocked')
            AND format > coalesce(($1::text::jsonb -> agent)::int, 0) ORDER BY tenant, id LIMIT $2"""
        return await select_runs(self._pool, rest, json.dumps(dict(formats)), limit)
