"""One replica at a time serves a channel. No clocks are compared: a lease lapses by staying unchanged."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from perdure.fabric.internals import RecordSet, Store
from perdure.kernel.core.errors import PerdureError
from perdure.kernel.runtime.register import Slip

LEASE = 8.0
"""The seconds after which a silent holder is replaced: the default of a worker's lease.

The holder renews four times in that span and gives up at nine tenths of it. The others look 16 times, so a
released lease is taken within half a second.
"""


class Lease:
    """The right to serve one channel, kept as a versioned record that the holder keeps rewriting."""

    def __init__(self, store: Store, tenant: str, key: str) -> None:
        self._records = RecordSet(store, tenant, "channel")
        self._codec = store.codec
        self._key = key
        self._mine: Slip | None = None

    async def hold(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Wait for the lease, and work until it is lost, which raises."""
        since = await self._take()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(work())
                await self._keep(since)
        finally:
            if self._mine:
                with suppress(TimeoutError, PerdureError):
                    async with asyncio.timeout(1):
                        await self._records.put(self._key, {}, self._mine)

    async def _take(self) -> float:
        """Wait until the record is empty, or unchanged for `LEASE`, and write it.

        Gives a time before that write.
        """
        seen = None
        since = time.monotonic()
        while True:
            slip = await self._records.get(self._key)
            now = time.monotonic()
            if slip != seen:
                seen = slip
                since = now
            free = slip is None or not self._codec.decode(slip.data) or now - since > LEASE
            if free and await self._write(slip):
                return now
            await asyncio.sleep(LEASE / 16)

    async def _keep(self, since: float) -> None:
        while True:
            # It stops before any other replica may begin.
            async with asyncio.timeout(since + LEASE * 0.9 - time.monotonic()):
                await asyncio.sleep(LEASE / 4)
                since = time.monotonic()
                if not await self._write(self._mine):
                    raise PerdureError("Another replica has taken it over.")

    async def _write(self, replacing: Slip | None) -> bool:
        self._mine = await self._records.put(self._key, {"held": True}, replacing)
        return self._mine is not None
