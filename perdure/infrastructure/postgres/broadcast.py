"""Hints over NOTIFY."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from perdure.infrastructure.postgres.database import CONNECT_TIMEOUT, Pool

CHANNEL = "perdure"
PING = 5


@dataclass
class NotifyBroadcast:
    _pool: Pool

    async def publish(self, messages: Sequence[str]) -> None:
        # NOTIFY holds a cluster-wide lock until commit, so it must stay out of the commits' transactions.
        await self._pool.rows(
            "SELECT pg_notify($1, message) FROM unnest($2::text[]) message", CHANNEL, messages
        )

    async def subscribe(self, hear: Callable[[str], None]) -> None:
        if self._pool.database.pooled:  # a pooler would give the listening connection to others
            await asyncio.Event().wait()
        connection = await self._pool.database.connect()
        try:
            await connection.add_listener(CHANNEL, lambda _connection, _pid, _channel, message: hear(message))
            while True:
                await asyncio.sleep(PING)
                await connection.execute("SELECT", timeout=CONNECT_TIMEOUT)
        finally:
            connection.terminate()
