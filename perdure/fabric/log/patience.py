"""Outwaiting a database that is unavailable."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from perdure.kernel.core.errors import KeyRequired, StorageFull, Unavailable

T = TypeVar("T")

PATIENCE = 15
"""The seconds for which a client's call outwaits an unavailable database. Workers wait for ever."""


class Backoff:
    def __init__(self, patience: float, since: float) -> None:
        self._patience, self._since, self._pause = patience, since, 0.025

    def pause(self, error: Exception) -> float:
        """How long to wait before the next try. It raises the error if there is to be none."""
        hopeless = isinstance(error, StorageFull | KeyRequired) and self._patience < math.inf
        if hopeless or not isinstance(error, Unavailable) or time.monotonic() - self._since > self._patience:
            raise error
        self._pause = min(self._pause * 2, 1)
        if self._pause == 0.8:
            logging.getLogger("perdure").warning("%s Trying again.", error)
        return self._pause


async def retrying(call: Callable[[], Awaitable[T]], patience: float = math.inf) -> T:
    since, backoff = time.monotonic(), None
    while True:
        try:
            return await call()
        except Unavailable as error:
            backoff = backoff or Backoff(patience, since)
            await asyncio.sleep(backoff.pause(error))
