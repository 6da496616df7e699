"""What any worker does for all tenants when its time comes: schedules, and work left half done."""

import asyncio
import math
from typing import cast

from perdure.fabric.commands import erasing, ownership, pausing, replies, schedules, topics, undelivered
from perdure.fabric.services import Services
from perdure.fabric.storage import pauses
from perdure.fabric.storage.register import GRACE, RecordSet
from perdure.fabric.storage.store import logger
from perdure.fabric.workers.periodic import logging_errors
from perdure.kernel.core.errors import Unavailable
from perdure.kernel.runtime.register import Slip, Timekeeping

PAGE = 100
"""The due records that are worked on at once, which bounds the load that a backlog puts on the database."""

REVIEW_EVERY = 600
"""The seconds between a worker's looks for schedules that a wrong clock has put off. Each reads them all."""


class Maintenance:
    """Acts on the records that have come due. Every worker does, so each action is safe to repeat."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._store = services.store
        self._lock = asyncio.Lock()
        self._last_time = -math.inf
        self._reviewed_at = -math.inf
        self._review_after: tuple[float, str, str, str] | None = None
        """How far the review that is under way has come."""

    async def every(self, seconds: float) -> None:
        while True:
            with logging_errors(self._services, "Schedules and topics cannot be read"):
                while await self.do_due() == PAGE:
                    pass
                await self._review_next_page()
            await asyncio.sleep(seconds)

    async def do_due(self) -> int:
        """Act on one page of due records. Returns how many there were."""
        async with self._lock:
            now = await self._store.clock.read()
            due = await self._store.backend.register.due(now, PAGE)
            await asyncio.gather(*map(self._do, due))
            return len(due)

    async def _review_next_page(self) -> None:
        """Bring back the schedules that a wrong clock has put off: an older release's, or the database's own.

        They are not due, so nothing else would look at them. One page at a time keeps due work from waiting.
        """
        store = self._store
        if not store.clock.is_shared:
            return
        now = await store.clock.read()
        has_gone_back = now < self._last_time - schedules.CLOCK_SLACK
        self._last_time = now
        if has_gone_back or (not self._review_after and now > self._reviewed_at + REVIEW_EVERY):
            self._reviewed_at = now
            self._review_after = (now + schedules.CLOCK_SLACK, "", "", "")
        if not self._review_after:
            return
        page = await cast(Timekeeping, store.backend.register).upcoming(self._review_after, PAGE)
        for slip in page:
            # First, so that a record which cannot be read is passed over next time.
            self._review_after = (slip.due or 0, slip.tenant, slip.shelf, slip.key)
            if slip.shelf == schedules.SHELF:
                await schedules.bring_back(store, slip)
        if not page:
            self._review_after = None

    async def _do(self, slip: Slip) -> None:
        store = self._store
        try:
            if slip.shelf == schedules.SHELF:
                await schedules.fire(self._services, slip)
            elif slip.shelf == topics.SHELF:
                await topics.take_over(store, slip)
            elif slip.shelf == erasing.SHELF:
                await erasing.finish_deletion(self._services, slip)
            elif slip.shelf == pauses.SHELF:
                await pausing.take_over(store, slip)
            elif slip.shelf == undelivered.SHELF:
                await undelivered.check(store, slip)
            elif slip.shelf in (ownership.RESERVATIONS, replies.SHELF):
                await store.backend.register.remove(slip.tenant, slip.shelf, slip.key, slip.stamp)
            else:  # a kind that a newer version has added
                await self._put_off(slip)
        except Unavailable:
            pass  # the record stays due
        except Exception as error:
            logger.error("The %s %s failed: %s", slip.shelf, slip.key, self._services.error_text(error))
            await self._put_off(slip)

    async def _put_off(self, slip: Slip) -> None:
        """Make the record due later. It must not keep the others waiting, and another worker may succeed."""
        store = self._store
        records = RecordSet(store, slip.tenant, slip.shelf)
        await records.put(slip.key, store.codec.decode(slip.data), slip, await store.database_time() + GRACE)
