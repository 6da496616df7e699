"""The setting `retention`: workers take turns to prune every tenant."""

import asyncio

from perdure.fabric.commands import erasing
from perdure.fabric.services import Services
from perdure.fabric.storage.register import EVERY_TENANT, RecordSet
from perdure.fabric.storage.store import logger
from perdure.fabric.workers.periodic import logging_errors

PASSES = 10
LONGEST_PAUSE = 3600
"""A pass reads every run's row, so there are only `PASSES` in each span of retention, or one an hour if
that is more. A thread may outstay its time by the pause between two.
"""

_LAST_PASS = "last pass"


class Retention:
    """One record holds the time of the last pass, and whoever replaces it makes the next."""

    def __init__(self, services: Services, seconds: float) -> None:
        self._services = services
        self._store = services.store
        self._seconds = seconds
        self._store.need_erasure("The setting retention")
        self._records = RecordSet(self._store, EVERY_TENANT, "retention")
        self._pause = min(seconds / PASSES, LONGEST_PAUSE)
        self._next_pass = 0.0
        self._lock = asyncio.Lock()

    async def every(self, seconds: float) -> None:
        while True:
            with logging_errors(self._services, "Old threads cannot be pruned"):
                await self.prune_if_due()
            await asyncio.sleep(seconds)

    async def prune_if_due(self) -> None:
        async with self._lock:
            now = await self._store.retrying(self._store.clock.read_earliest)
            if now >= self._next_pass and await self._claim_pass(now):
                await self._prune(now - self._seconds)

    async def _claim_pass(self, now: float) -> bool:
        """Returns whether this worker is the one to make a pass now."""
        slip = await self._records.get(_LAST_PASS)
        # A time that a wrong clock has left must not put the passes off.
        if slip and abs(now - (last := self._store.codec.decode(slip.data)["at"])) < self._pause:
            self._next_pass = last + self._pause
            return False
        self._next_pass = now + self._pause
        return await self._records.put(_LAST_PASS, {"at": now}, slip) is not None

    async def _prune(self, before: float) -> None:
        async for tenant in self._store.tenants():
            try:
                await erasing.prune(self._services, tenant, before)
            except Exception as error:  # one tenant's trouble must not keep the data of the others
                logger.error("Tenant %s cannot be pruned: %s", tenant, self._services.error_text(error))
