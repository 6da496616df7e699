"""Delivers the outbox's notices, at least once, beside the runs and holding none of them up.

A worker takes a notice by putting it off, which only one can do, and marks it once it has been delivered. If
the worker dies between the two, the notice comes due again. So nothing here is more than a copy.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

from perdure.fabric.services import Services
from perdure.fabric.storage.hints import WakeFlag
from perdure.fabric.storage.store import logger
from perdure.fabric.telemetry.counting import UNDELIVERED
from perdure.fabric.workers.periodic import logging_errors
from perdure.kernel.core.commands import in_tenant
from perdure.kernel.core.errors import ConfigError, Unavailable
from perdure.kernel.runtime.outbox import Notice, Outbox

Listener = Callable[[Notice], Awaitable[None]]

AT_ONCE = 16
"""The deliveries that one worker has under way to each audience."""

TIMEOUT = 15
"""The seconds that one attempt gets."""

HELD = TIMEOUT + 5
"""The seconds after which an attempt is taken to have died with its worker."""

PAUSES = (1, 5, 30, 120, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600)
"""The seconds between attempts. They add up to nearly a day, after which a notice is given up."""
ATTEMPTS = len(PAUSES) + 1

OWN_FIRST = 5
"""The seconds for which a notice is left to the workers that have its agent, as Apps can share a database."""

KEPT = 3 * 86_400
"""The seconds for which a notice is stored, also if no worker listens for it."""

EXPIRE_EVERY = 3600
EXPIRE_PAGE = 1000
"""The old notices that one transaction deletes."""

LAST_ROUND = 5
"""The seconds that a stopping worker gives to what is due, so that a short script tells of its failure."""


class Courier:
    def __init__(self, services: Services, listeners: Mapping[str, Listener], own_only: bool) -> None:
        """With `own_only`, as for a script, it delivers only the notices that this process makes."""
        self._services = services
        self._store = services.store
        self._listeners = dict(listeners)
        self._outbox = cast(Outbox, getattr(self._store.backend, "outbox", None))
        if listeners and self._outbox is None:
            raise ConfigError(
                f"{next(iter(listeners))} needs a backend with the member `outbox`, and this one has none. "
                "Implement perdure.kernel.Outbox, or use a built-in backend."
            )
        self._own_only = own_only
        self._own: dict[str, list[Notice]] = {audience: [] for audience in listeners}
        self._under_way: dict[str, dict[Notice, asyncio.Task[None]]] = {each: {} for each in listeners}
        self._wake = WakeFlag()
        self._lock = asyncio.Lock()
        self._expired_at = -math.inf

    def on_notices(self, notices: Sequence[Notice]) -> None:
        for notice in notices:
            if notice.audience in self._listeners:
                if self._own_only:
                    self._own[notice.audience].append(notice)
                self._wake.set()

    async def every(self, seconds: float) -> None:
        while True:
            with logging_errors(self._services, "Notices cannot be read"):
                await self.begin_due()
            await self._wake.wait(seconds if self._listeners else EXPIRE_EVERY)

    async def begin_due(self) -> bool:
        """Begin as many deliveries as there is room for. Gives whether any is under way."""
        async with self._lock:
            await self._expire()
            for audience, under_way in self._under_way.items():
                for notice in await self._due(audience, AT_ONCE - len(under_way)):
                    if notice not in under_way:
                        under_way[notice] = asyncio.create_task(self._deliver(notice))
        return bool(self._tasks())

    async def finish(self, seconds: float) -> None:
        """Deliver what is due, for a short time. Other workers, or the next, see to the rest."""
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(min(seconds, LAST_ROUND)):
                while self._under_way and await self.begin_due():
                    await asyncio.wait(self._tasks(), return_when=asyncio.FIRST_COMPLETED)

    def stop(self) -> None:
        for task in self._tasks():
            task.cancel()
            self._services.adopt(task)
        self._under_way = {}

    def _tasks(self) -> list[asyncio.Task[None]]:
        return [task for under_way in self._under_way.values() for task in under_way.values()]

    async def _due(self, audience: str, room: int) -> Sequence[Notice]:
        if room <= 0:
            return ()
        now = self._store.clock.now()
        if not self._own_only:
            return await self._outbox.due(audience, now, self._services.agents.keys(), now - OWN_FIRST, room)
        due = [each for each in self._own[audience] if each.due is not None and each.due <= now][:room]
        self._own[audience] = [each for each in self._own[audience] if each not in due]
        return due

    async def _expire(self) -> None:
        if self._outbox is None or self._own_only or time.monotonic() < self._expired_at + EXPIRE_EVERY:
            return
        now = await self._store.clock.read_earliest()
        while await self._outbox.expire(now - KEPT, EXPIRE_PAGE) == EXPIRE_PAGE:
            pass
        self._expired_at = time.monotonic()

    async def _deliver(self, notice: Notice) -> None:
        try:
            await self._attempt(notice)
            self._wake.set()
        except Exception as error:  # the notice stays due, or comes due again
            run = in_tenant(notice.run_id, notice.tenant)
            logger.error("A notice of run %s is put off: %s", run, self._services.error_text(error))
            await asyncio.sleep(1)  # or one that stays due would be tried without a pause
        finally:
            self._under_way.get(notice.audience, {}).pop(notice, None)

    async def _attempt(self, notice: Notice) -> None:
        if notice.attempts >= ATTEMPTS:  # the last attempt died with its worker
            if await self._update(replace(notice, due=None), notice.attempts):
                self._report(notice, "Its worker died.", None)
            return
        taken = replace(notice, attempts=notice.attempts + 1, due=self._store.clock.now() + HELD)
        if not await self._update(taken, notice.attempts):
            return
        due = None
        try:
            async with asyncio.timeout(TIMEOUT):
                await self._listeners[notice.audience](notice)
        except (Exception, SystemExit) as error:
            pause = PAUSES[notice.attempts] if taken.attempts < ATTEMPTS else None
            self._report(notice, f"{type(error).__name__}: {self._services.error_text(error)}", pause)
            due = None if pause is None else self._store.clock.now() + pause
        after = replace(taken, due=due)
        if await self._update(after, taken.attempts) and due is not None and self._own_only:
            self._own[notice.audience].append(after)

    async def _update(self, notice: Notice, attempts: int) -> bool:
        return await self._store.forever.retrying(partial(self._outbox.update, notice, attempts))

    def _report(self, notice: Notice, problem: str, pause: float | None) -> None:
        self._store.totals.count(UNDELIVERED, notice.tenant, notice.agent, notice.audience)
        run = in_tenant(notice.run_id, notice.tenant)
        what = f"{notice.audience} was not told of {notice.kind} in run {run}"
        if pause is None:
            logger.error("%s, and that was the last of %s attempts. %s", what, ATTEMPTS, problem)
        else:
            logger.warning("%s. The next attempt is in %s s. %s", what, pause, problem)
