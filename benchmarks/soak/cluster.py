"""A PostgreSQL primary and its synchronous standby. The methods block."""

import asyncio
import time
from contextlib import ExitStack
from typing import Any

import asyncpg

from tests.support.servers import Postgres, Standby

SETTINGS = {
    "synchronous_standby_names": "*",  # so no commit returns while there is no standby
    "wal_keep_size": "256MB",
    "wal_retrieve_retry_interval": "100ms",
}
CATCH_UP = 60
"""The seconds that a standby gets to become synchronous."""


def _ask(server: Postgres, sql: str) -> Any:
    async def ask() -> Any:
        connection = await asyncpg.connect(server.url)
        try:
            return await connection.fetchval(sql)
        finally:
            await connection.close()

    return asyncio.run(ask())


class Cluster:
    def __enter__(self) -> "Cluster":
        with ExitStack() as stack:
            self._primary = stack.enter_context(Postgres(**SETTINGS))
            self._standby = stack.enter_context(Standby(self._primary, **SETTINGS))
            self._stack = stack.pop_all()
        self.url = (
            f"postgresql://postgres@127.0.0.1:{self._primary.port},127.0.0.1:{self._standby.port}/postgres"
        )
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def crash(self) -> bool:
        """Returns whether the primary had to recover."""
        self._primary.restart()
        return "automatic recovery in progress" in self._primary.log()

    def promote(self) -> bool:
        """Crash the primary for good, and make a new standby on its port.

        Returns whether a synchronous standby has become the primary.
        """
        was_synchronous = self._await_standby()
        lost = self._primary
        lost.stop()
        self._primary = self._standby
        _ask(self._primary, "SELECT pg_promote()")
        self._standby = self._stack.enter_context(Standby(self._primary, lost.port, **SETTINGS))
        is_promoted = not _ask(self._primary, "SELECT pg_is_in_recovery()")
        return was_synchronous and is_promoted and self._await_standby()

    def _await_standby(self) -> bool:
        deadline = time.monotonic() + CATCH_UP
        while time.monotonic() < deadline:
            if _ask(self._primary, "SELECT true FROM pg_stat_replication WHERE sync_state = 'sync'"):
                return True
            time.sleep(0.1)
        return False
