"""What is done to the workers and to their servers. Each fault returns whether it really happened."""

import asyncio
import itertools
import random
import signal
from collections import Counter
from collections.abc import Awaitable, Callable

import redis

from benchmarks.soak.cluster import Cluster
from benchmarks.soak.provider import Provider
from benchmarks.soak.shop import LEASE
from benchmarks.soak.workers import PLACES, Workers
from tests.support.servers import Redis

CALM = 2
"""The seconds between the end of one fault and the next."""
DEPLOY = "worker deployed"
DEPLOYED_AT = {1: 1 / 3, 2: 2 / 3, 0: 1}
"""By place, the share of the runs that is started first. It is slow, so that the other faults land in it."""


class Faults:
    """The first worker is not ended until the last run has been started, so that a leak would show in it."""

    def __init__(
        self, workers: Workers, cluster: Cluster, redis: Redis, provider: Provider, seed: int
    ) -> None:
        self.workers, self.provider, self._redis = workers, provider, redis
        self._rng = random.Random(seed)
        victims = itertools.cycle(PLACES[1:])
        self._kinds: dict[str, Callable[[], Awaitable[bool]]] = {
            "SIGKILL": lambda: workers.replace(next(victims), signal.SIGKILL),
            "SIGTERM": lambda: workers.replace(next(victims), signal.SIGTERM),
            "SIGSTOP": self._pause,
            "PostgreSQL crashed": lambda: self._break_database(cluster.crash),
            "standby promoted": lambda: self._break_database(cluster.promote),
            "Redis flushed": lambda: self._empty_redis(lambda: asyncio.to_thread(redis.flush)),
            "Redis stopped": lambda: self._empty_redis(self._stop_redis),
            "provider down": provider.go_down,
        }
        self.done = Counter(dict.fromkeys([*self._kinds, DEPLOY], 0))
        self.missed: list[str] = []
        self.pausing = False

    async def inject(self, started: Callable[[], float]) -> None:
        """Every kind once in each round, in a shuffled order, until the share `started` is 1."""
        undeployed = dict(DEPLOYED_AT)
        while True:
            for name in self._rng.sample(list(self._kinds), len(self._kinds)):
                await asyncio.sleep(CALM)
                self.workers.check_alive()
                for place in [place for place, due in undeployed.items() if started() >= due]:
                    del undeployed[place]
                    self._count(DEPLOY, await self.workers.deploy(place))
                if not undeployed:
                    return
                self._count(name, await self._kinds[name]())

    def _count(self, name: str, has_happened: bool) -> None:
        if has_happened:
            self.done[name] += 1
        else:
            self.missed.append(name)

    async def _pause(self) -> bool:
        self.pausing = True
        was_stopped = await self.workers.pause(self._rng.choice(PLACES))
        self.pausing = False
        return was_stopped

    async def _break_database(self, how: Callable[[], bool]) -> bool:
        await asyncio.to_thread(
            self.workers.await_ready
        )  # one that finds no database when it starts gives up
        return await asyncio.to_thread(how)

    async def _empty_redis(self, how: Callable[[], Awaitable[None]]) -> bool:
        with redis.Redis.from_url(self._redis.url) as before:
            before.set("soak", "not yet emptied")
        await how()
        with redis.Redis.from_url(self._redis.url) as after:
            return not after.exists("soak")

    async def _stop_redis(self) -> None:
        await asyncio.to_thread(self._redis.stop)
        await asyncio.sleep(LEASE)
        await asyncio.to_thread(self._redis.start)
