"""The setting `retention`: workers take turns to prune every tenant."""

import asyncio
from functools import partial

from perdure.fabric.commands import erasing
from perdure.fabric.services import Services
from perdure.fabric.storage.register import EVERY_TENANT, RecordSet
from perdure.fabric.storage.store import logger
from perdure.kernel.core.errors import Unavailable

PAGE = 1000

PASSES = 10
LONGEST_PAUSE = 3600
"""A pass reads every run's row. So a thread may outstay its time by a tenth, and by an hour at most."""

_LAST_PASS = "last pass"


class Retention:
    def __init__(self, services: Services, seconds: float) -> None:
        self._services, self._store, self._seconds = services, services.store, seconds
        self._erasure = self._store.need_erasure("The setting retention")
        self._records = RecordSet(self._store, EVERY_TENANT, "retention")
        self._pause = min(seconds / PASSES, LONGEST_PAUSE)
        self._next_pass = 0.0
        self._turn = asyncio.Lock()

    async def every(self, seconds: float) -> None:
        while True:
            try:
                await self.prune_if_due()
            except Unavailable:
                pass  # the worker's claims report that
            except Exception as error:
                logger.error("Old threads cannot be pruned: %s", self._services.error_text(error))
            await asyncio.sleep(seconds)

    async def prune_if_due(self) -> None:
        async with self._turn:
            now = self._store.clock.now()
            if now >= self._next_pass and await self._take_turn(now):
                await self._prune(now - self._seconds)

    async def _take_turn(self, now: float) -> bool:
        """Gives whether this worker is the one to make a pass now."""
        slip = await self._records.get(_LAST_PASS)
        # A time that a worker with a wrong clock has left must not put the passes off.
        if slip and abs(now - (last := self._store.codec.decode(slip.data)["at"])) < self._pause:
            self._next_pass = last + self._pause
            return False
        self._next_pass = now + self._pause
        return await self._records.put(_LAST_PASS, {"at": now}, slip) is not None

    async def _prune(self, before: float) -> None:
        after = ""
        while tenants := await self._store.retrying(partial(self._erasure.tenants, after, PAGE)):
            for tenant in tenants:
                try:
                    await erasing.prune(self._services, tenant, before)
                except Exception as error:  # one tenant's trouble must not keep the data of the others
                    logger.error("Tenant %s cannot be pruned: %s", tenant, self._services.error_text(error))
            after = tenants[-1]
