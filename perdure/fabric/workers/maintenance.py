"""What any worker does for all tenants when its time comes: schedules, and work left half done."""

import asyncio

from perdure.fabric.commands import erasing, ownership, schedules, topics
from perdure.fabric.services import Services
from perdure.fabric.storage.register import GRACE, RecordSet
from perdure.fabric.storage.store import logger
from perdure.kernel.core.errors import Unavailable
from perdure.kernel.runtime.register import Slip

PAGE = 100


class Maintenance:
    def __init__(self, services: Services) -> None:
        self._services, self._store = services, services.store
        self._turn = asyncio.Lock()

    async def every(self, seconds: float) -> None:
        while True:
            try:
                while await self.do_due() == PAGE:
                    pass
            except Unavailable:
                pass  # the worker's claims report that
            except Exception as error:
                logger.error("Schedules and topics cannot be read: %s", self._services.error_text(error))
            await asyncio.sleep(seconds)

    async def do_due(self) -> int:
        async with self._turn:
            due = await self._store.backend.register.due(self._store.clock.now(), PAGE)
            await asyncio.gather(*map(self._do, due))
            return len(due)

    async def _do(self, slip: Slip) -> None:
        try:
            if slip.shelf == schedules.SHELF:
                return await schedules.fire(self._services, slip)
            if slip.shelf == topics.SHELF:
                return await topics.take_over(self._store, slip)
            if slip.shelf == erasing.SHELF:
                return await erasing.finish_deletion(self._services, slip)
            if slip.shelf == ownership.RESERVATIONS:
                await self._store.backend.register.remove(slip.tenant, slip.shelf, slip.key, slip.stamp)
                return None
        except Unavailable:
            return None
        except Exception as error:
            logger.error("The %s %s failed: %s", slip.shelf, slip.key, self._services.error_text(error))
        # It must not keep the others waiting, and another worker may be able to do it.
        data = self._store.codec.decode(slip.data)
        await RecordSet(self._store, slip.tenant, slip.shelf).put(
            slip.key, data, slip, self._store.clock.now() + GRACE
        )
        return None
