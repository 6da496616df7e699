"""Trying again while the database is unavailable.

Only `Unavailable` is retried. A client gives up after a while, as somebody is waiting for its answer. A
worker never does, as it would gain nothing: its runs cannot go on anywhere without the database.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from perdure.kernel.core.errors import KeyRequired, StorageFull, Unavailable

T = TypeVar("T")

CLIENT_RETRY_SECONDS = 15
"""Long enough for a database's restart, and shorter than the usual timeout of an HTTP request."""

FOREVER = math.inf

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 1.0
"""In seconds. Pauses double from the first, so a blip costs little and a recovery is seen within a second."""

WARN_AT_FAILURE = 5
"""By then the outage has lasted most of a second. Shorter ones are not worth a line in the log."""


class Backoff:
    """The pauses between the tries of one call, which began at the monotonic time `since`."""

    def __init__(self, retry_for: float, since: float) -> None:
        self._retry_for = retry_for
        self._since = since
        self._failures = 0
        self._pause = FIRST_PAUSE

    def pause(self, error: Exception) -> float:
        """How long to wait before the next try. Raises the error if there is to be none."""
        # Only an operator can mend these two, which a client should not wait for.
        hopeless = isinstance(error, StorageFull | KeyRequired) and self._retry_for < FOREVER
        if hopeless or not isinstance(error, Unavailable) or time.monotonic() - self._since > self._retry_for:
            raise error
        self._failures += 1
        if self._failures == WARN_AT_FAILURE:
            logging.getLogger("perdure").warning("%s Trying again.", error)
        pause = self._pause
        self._pause = min(pause * 2, LONGEST_PAUSE)
        return pause


async def retrying(call: Callable[[], Awaitable[T]], retry_for: float = FOREVER) -> T:
    since = time.monotonic()
    backoff = None
    while True:
        try:
            return await call()
        except Unavailable as error:
            backoff = backoff or Backoff(retry_for, since)
            await asyncio.sleep(backoff.pause(error))
