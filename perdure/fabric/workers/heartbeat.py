"""Renews a worker's leases from a thread of its own, so that a long or blocking tool keeps them."""

import asyncio
import math
import time
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread

from perdure.agents.redaction import redacted
from perdure.agents.threads import OnceThreads
from perdure.fabric.storage.hints import WakeFlag
from perdure.fabric.storage.retry import CLIENT_RETRY_SECONDS, retrying
from perdure.fabric.storage.store import logger
from perdure.kernel.runtime.backend import Scheduler
from perdure.kernel.runtime.records import WorkerRecord

BEATS_PER_LEASE = 4
RETRIES_PER_LEASE = 16
"""After a beat that timed out, a whole pause more would let the lease run out."""


class Heartbeat:
    def __init__(
        self, scheduler: Scheduler, worker: WorkerRecord, stuck_after: float, once_threads: OnceThreads
    ) -> None:
        self._once_threads = once_threads
        self._scheduler, self._worker, self._stuck_after = scheduler, worker, stuck_after
        self._main = asyncio.get_running_loop()
        self._own = asyncio.new_event_loop()
        self._wake, self._stopping = WakeFlag(), False
        self._started: Future[None] = Future()
        self._stopped: Future[None] = Future()
        self._answered = self._renewed = time.monotonic()
        self._steady_since, self._failing = -math.inf, False

    @property
    def steady(self) -> bool:
        """After an outage every lease looks expired, so a worker waits one lease before it takes any."""
        now, lease = time.monotonic(), self._worker.lease
        return not self._failing and now - self._renewed < lease and now - self._steady_since > lease

    def unbroken_since(self, then: float) -> bool:
        """Whether no lease can have run out between that monotonic time and now."""
        return time.monotonic() - self._renewed < self._worker.lease * 0.75 and self._steady_since < then

    async def start(self) -> None:
        Thread(target=self._thread, name="perdure-heartbeat", daemon=True).start()
        await asyncio.shield(asyncio.wrap_future(self._started))

    async def stop(self) -> None:
        outlived = self._once_threads.close()
        self._stopping = True
        with suppress(RuntimeError):  # it has already ended
            self._own.call_soon_threadsafe(self._wake.set)
        if not outlived:
            await asyncio.wait([asyncio.wrap_future(self._stopped)], timeout=self._worker.lease)

    def _thread(self) -> None:
        try:
            self._own.run_until_complete(self._live())
        except Exception as error:
            if not self._started.done():
                self._started.set_exception(error)
        finally:
            self._own.run_until_complete(self._own.shutdown_asyncgens())
            self._own.close()
            self._stopped.set_result(None)

    def _answer(self) -> None:
        self._answered = time.monotonic()

    async def _live(self) -> None:
        lease = self._worker.lease
        async with self._scheduler.heartbeat(self._worker) as beat:
            await retrying(beat, CLIENT_RETRY_SECONDS)
            self._renewed = time.monotonic()
            self._started.set_result(None)
            while not self._stopping:
                await self._wake.wait(lease / (RETRIES_PER_LEASE if self._failing else BEATS_PER_LEASE))
                self._main.call_soon_threadsafe(self._answer)
                if (
                    self._stopping
                    or time.monotonic() - self._answered > self._stuck_after + lease / BEATS_PER_LEASE
                ):
                    continue
                sent = time.monotonic()
                try:
                    await asyncio.wait_for(beat(), max(lease / 2, 1))
                except Exception as error:
                    if not self._failing:
                        logger.warning(
                            "The worker cannot renew its leases: %s", redacted(error) or "no answer"
                        )
                    self._failing = True
                    continue
                if self._failing or time.monotonic() - self._renewed > lease:
                    self._steady_since = time.monotonic()
                self._renewed, self._failing = sent, False
            # The leases now run out, but the worker stays present while a `once` tool can still take effect.
            self._once_threads.join()
