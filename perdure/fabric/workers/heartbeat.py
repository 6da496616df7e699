"""Renews a worker's leases from a thread of its own, so that a long or blocking tool keeps them.

A thread that beat for ever would also keep the runs of a worker whose event loop has hung. So each beat
pings that loop, and the beats stop once it has not answered for `stuck_after` seconds.

The heartbeat also tells the worker whether its leases can have lapsed. See `steady` and `unbroken_since`.
"""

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
"""Two beats in a row can be lost, and the third still comes in time."""
RETRIES_PER_LEASE = 16
"""After a beat that timed out, a whole pause more would let the lease run out."""


TRUSTED_SHARE = 0.75
"""How much of a lease is relied on. The rest is a margin for clocks that run at different speeds."""


class Heartbeat:
    """The thread, with an event loop of its own. The public members are for the worker's loop."""

    def __init__(
        self, scheduler: Scheduler, worker: WorkerRecord, stuck_after: float, once_threads: OnceThreads
    ) -> None:
        self._once_threads = once_threads
        self._scheduler = scheduler
        self._worker = worker
        self._stuck_after = stuck_after
        self._worker_loop = asyncio.get_running_loop()
        self._own_loop = asyncio.new_event_loop()
        self._wake = WakeFlag()
        self._stopping = False
        self._started: Future[None] = Future()
        self._stopped: Future[None] = Future()
        self._answered = time.monotonic()
        """When the worker's loop last answered a ping."""
        self._renewed = self._answered
        """When the last beat that got through was sent."""
        self._steady_since = -math.inf
        self._failing = False

    @property
    def steady(self) -> bool:
        """Whether the beats have got through for a whole lease.

        After an outage every lease looks expired, so a worker takes over no run until this holds.
        """
        now = time.monotonic()
        lease = self._worker.lease
        return not self._failing and now - self._renewed < lease and now - self._steady_since > lease

    @property
    def rejoined_at(self) -> float:
        """The monotonic time at which the beats last got through again after a break."""
        return self._steady_since

    def unbroken_since(self, then: float) -> bool:
        """Whether no lease can have run out between that monotonic time and now."""
        return (
            time.monotonic() - self._renewed < self._worker.lease * TRUSTED_SHARE
            and self._steady_since < then
        )

    async def start(self) -> None:
        """Return once the first beat has registered the worker."""
        Thread(target=self._thread, name="perdure-heartbeat", daemon=True).start()
        await asyncio.shield(asyncio.wrap_future(self._started))

    async def stop(self) -> None:
        outlived = self._once_threads.close()
        self._stopping = True
        with suppress(RuntimeError):  # it has already ended
            self._own_loop.call_soon_threadsafe(self._wake.set)
        if not outlived:
            await asyncio.wait([asyncio.wrap_future(self._stopped)], timeout=self._worker.lease)

    def _thread(self) -> None:
        try:
            self._own_loop.run_until_complete(self._beat_until_stopped())
        except Exception as error:
            if not self._started.done():
                self._started.set_exception(error)
        finally:
            self._own_loop.run_until_complete(self._own_loop.shutdown_asyncgens())
            self._own_loop.close()
            self._stopped.set_result(None)

    def _answer(self) -> None:
        self._answered = time.monotonic()

    async def _beat_until_stopped(self) -> None:
        lease = self._worker.lease
        async with self._scheduler.heartbeat(self._worker) as beat:
            await retrying(beat, CLIENT_RETRY_SECONDS)
            self._renewed = time.monotonic()
            self._started.set_result(None)
            while not self._stopping:
                await self._wake.wait(lease / (RETRIES_PER_LEASE if self._failing else BEATS_PER_LEASE))
                self._worker_loop.call_soon_threadsafe(self._answer)
                # The last ping was sent a pause ago, so that much silence is normal.
                is_stuck = time.monotonic() - self._answered > self._stuck_after + lease / BEATS_PER_LEASE
                if self._stopping or is_stuck:
                    continue
                sent = time.monotonic()
                try:
                    # Half a lease leaves time for another try. Under a second, a busy database would fail it.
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
                self._renewed = sent
                self._failing = False
            # The leases now run out, but the worker stays present while a `once` tool can still take effect.
            self._once_threads.join()
