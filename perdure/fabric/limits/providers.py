"""What the workers of one database know together about models and their servers.

Three kinds of record hold it: that a server has answered, until when a key is to leave a model alone after a
429, and the queue for a model that has limits. They hold digests, and no address, key or tenant's name.
"""

import difflib
import hashlib
import math
import time
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from typing import TypeVar

from perdure.fabric.limits.model_queue import MAX_SKEW, ModelQueue
from perdure.fabric.limits.shared_record import Fields, SharedRecord
from perdure.fabric.storage.store import Store, logger, rebuilt

T = TypeVar("T")

SERVER_SHELF = "model-server"
PAUSE_SHELF = "model-pause"
QUEUE_SHELF = "model-queue"

MAX_PAUSE = 3600
"""The most seconds for which one run's 429 holds the others back. Its cause may be mended sooner."""

WARN_EVERY = 60
"""In seconds. An outage that holds thousands of runs must not fill the process's log."""

NEAR = 0.8
"""How alike two models' names must be for one to be a likely slip. Most siblings' names differ more."""


def digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _without_provider(model: str) -> str:
    return model.partition(":")[2].lower()


class Providers:
    """`limits` are those of `limits.models` that are on, by model. `named` are the agents' models."""

    def __init__(
        self, store: Store, limits: Mapping[str, Mapping[str, float]], named: Collection[str]
    ) -> None:
        self.limits = limits
        self._unused = set(limits) - set(named)
        self.note_called = lru_cache(maxsize=1024)(self._note_called)  # so once for each model
        self._clock = store.clock
        self._record = lru_cache(maxsize=1024)(partial(SharedRecord, store))  # each tenant may have a key
        self._reached: set[str] = set()
        self._warned_at = -math.inf

    def _note_called(self, model: str) -> None:
        """Warn if the model's limits seem to stand under a mistyped name.

        It is no error, since all processes share the limits, and another may have a model of that name.
        """
        self._unused.discard(model)
        if model in self.limits:
            return
        by_name = {_without_provider(each): each for each in self._unused}
        if near := difflib.get_close_matches(_without_provider(model), by_name, 1, NEAR):
            logger.warning(
                'The model %s is called with no limit. If limits.models."%s" is meant for it, correct it.',
                model,
                by_name[near[0]],
            )

    async def note_reached(self, server: str) -> None:
        if server not in self._reached:
            await self._record(SERVER_SHELF, digest(server)).change(lambda known: known.update(reached=True))
            self._reached.add(server)

    async def was_reached(self, server: str) -> bool:
        """Whether that server has ever answered a worker of this database."""
        return server in self._reached or bool(await self._record(SERVER_SHELF, digest(server)).read())

    async def pause(self, account: str, seconds: float) -> None:
        """Have every worker hold back the calls of that account, which is a `digest`."""

        def extend(pause: Fields) -> None:
            now = self._clock.now()
            until = now + min(seconds, MAX_PAUSE)
            if until > self._end_of(pause):
                pause.update(at=now, until=until)

        await self._record(PAUSE_SHELF, account).change(extend)

    async def paused_until(self, account: str) -> float:
        return self._end_of(await self._record(PAUSE_SHELF, account).read())

    def _end_of(self, pause: Fields) -> float:
        """A pause that has yet to begin was written by a wrong clock, and counts for nothing."""
        return pause["until"] if pause and pause["at"] <= self._clock.now() + MAX_SKEW else 0.0

    async def in_queue(self, model: str, act: Callable[[ModelQueue], T]) -> tuple[T, float]:
        """Do something to the model's queue. Gives the result, and the time from which its delays count."""

        def apply(fields: Fields) -> tuple[T, float]:
            now = self._clock.now()
            queue = rebuilt(ModelQueue, fields)
            queue.advance(now, self.limits[model])
            result = act(queue)
            fields.update(vars(queue))
            return result, now

        return await self._record(QUEUE_SHELF, digest(model)).change(apply)

    def warn_of_outage(self, message: str) -> None:
        """Without this, a script that awaits a result would seem to hang."""
        if time.monotonic() >= self._warned_at + WARN_EVERY:
            self._warned_at = time.monotonic()
            logger.warning("Runs are waiting for a model, and will call it again: %s", message)
