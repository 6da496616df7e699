"""The bodies that a worker keeps for a few seconds after their runs have parked."""

import asyncio

from perdure.fabric.engine.driver import Driver
from perdure.fabric.workers.leased_run import RunKey

MAX_KEPT = 1000
"""Each holds its conversation in memory. Dropping one costs only a replay."""


class ParkedBodies:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._kept: dict[RunKey, tuple[Driver, asyncio.TimerHandle]] = {}

    def keep(self, key: RunKey, driver: Driver) -> None:
        self._kept[key] = (driver, asyncio.get_running_loop().call_later(self._seconds, self._drop, key))
        if not self._seconds or len(self._kept) > MAX_KEPT:
            self._drop(next(iter(self._kept)))

    def take(self, key: RunKey) -> Driver | None:
        if key not in self._kept:
            return None
        driver, timer = self._kept.pop(key)
        timer.cancel()
        return driver

    def drop_all(self) -> None:
        for key in list(self._kept):
            self._drop(key)

    def _drop(self, key: RunKey) -> None:
        if driver := self.take(key):
            driver.drop()
