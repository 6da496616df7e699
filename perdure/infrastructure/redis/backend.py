"""Another backend, with its journal and its hints passed through Redis."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import RedisError

from perdure.infrastructure.hints import Relay
from perdure.infrastructure.redis.erasure import RedisErasure
from perdure.infrastructure.redis.journal import RedisJournal
from perdure.infrastructure.storage import server_url
from perdure.kernel.core.errors import ConfigError, Unavailable
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.tools.sandbox import RuntimeFiles

TIMEOUT = 1
"""The seconds to wait for Redis. It only saves time, so a slow answer is worth less than none."""
PING_SECONDS = 5
"""A connection that has been idle for this long is checked before use, in case it was dropped."""
CONNECTIONS = 100
"""One for each run of a worker at the default concurrency, since all may replay at once."""

_NO_SENTINEL = (
    "Redis Sentinel is not supported. Give the URL of the primary, or of a proxy that follows it. "
    "Redis holds only copies and hints, so runs go on while it is away."
)


class RedisBackend:
    """An async context manager round an open backend. `identity` names that backend's database."""

    def __init__(self, cold: Backend, url: str, identity: str) -> None:
        self.identity = identity
        self._url = server_url.parse(url, "Redis")
        if "sentinel" in self._url.parts.scheme:
            raise ConfigError(_NO_SENTINEL)
        try:
            # The usual pool raises when it is full, and a burst of replays would pass for an outage.
            pool = BlockingConnectionPool.from_url(
                url.strip(),
                max_connections=CONNECTIONS,
                timeout=TIMEOUT,
                socket_timeout=TIMEOUT,
                socket_connect_timeout=TIMEOUT,
                health_check_interval=PING_SECONDS,
            )
        except (ValueError, TypeError):
            raise ConfigError(
                "The Redis URL is wrong. Use redis://host:port, rediss://... or unix:///path."
            ) from None
        self._redis = Redis.from_pool(pool)
        prefix = f"perdure:{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        self._cold = cold
        self.events = cold.events
        self.inbox = cold.inbox
        self.history = cold.history
        self.blobs = cold.blobs
        self.runs = cold.runs
        self.requests = cold.requests
        self.scheduler = cold.scheduler
        self.commit = cold.commit
        self.follows = cold.follows
        self.register = cold.register
        self.meter = cold.meter
        self.stores = getattr(cold, "stores", {})
        self.files = getattr(cold, "files", RuntimeFiles())
        self.transaction = getattr(cold, "transaction", None)
        self.sealing = getattr(cold, "sealing", None)
        self.catalog = getattr(cold, "catalog", None)
        self.outbox = getattr(cold, "outbox", None)
        self.failures = getattr(cold, "failures", None)
        self.census = getattr(cold, "census", None)
        self.journal = RedisJournal(self._redis, prefix, cold.events)
        erasure = getattr(cold, "erasure", None)
        self.erasure = erasure and RedisErasure(erasure, self.journal, self._url)
        self.notifier = Relay(_PubSub(self._redis, f"{prefix}:hints"), self._url.label)

    async def __aenter__(self) -> Self:
        if await self._is_sentinel():
            await self._redis.aclose()
            raise ConfigError(f"{self._url.label} is a Sentinel. {_NO_SENTINEL}")
        self.notifier.start()
        return self

    async def _is_sentinel(self) -> bool:
        """A Sentinel answers pings and takes subscribers, so it would pass for a working Redis."""
        with suppress(Exception):  # a Redis that is down, or forbids INFO, stops nothing
            async with asyncio.timeout(TIMEOUT):
                return bool((await self._redis.info("sentinel")).get("sentinel_masters") is not None)
        return False

    async def __aexit__(self, *error: object) -> None:
        await self.notifier.stop()
        with suppress(RedisError, OSError):
            await self._redis.aclose()

    async def ping(self) -> str:
        """Return the server's name, or raise `Unavailable`.

        Runs never see that error: they do without Redis.
        """
        try:
            await self._redis.ping()
        except (RedisError, OSError, TypeError) as error:
            raise Unavailable(f"{self._url.label} cannot be reached: {self._url.scrub(error)}.") from None
        return self._url.label

    async def clear_cache(self) -> None:
        """Drop every page of this database. Raises `Unavailable`."""
        try:
            await self.journal.clear()
        except (RedisError, OSError) as error:
            raise Unavailable(
                f"{self._url.label} may keep old pages for an hour, as it cannot be reached: "
                f"{self._url.scrub(error)}. Run this again when it is back."
            ) from None

    async def erase(self, thread: AgentId, before: float | None, limit: int) -> Sequence[str] | None:
        erased = await self._cold.erase(thread, before, limit)
        if erased:
            await self.journal.forget(thread.tenant, erased)
        return erased


@dataclass
class _PubSub:
    _redis: Redis
    _channel: str

    async def publish(self, messages: Sequence[str]) -> None:
        for message in messages:
            await self._redis.publish(self._channel, message)

    async def subscribe(self, hear: Callable[[str], None]) -> None:
        pubsub: Any = self._redis.pubsub(ignore_subscribe_messages=True)
        async with pubsub:
            await pubsub.subscribe(self._channel)
            while True:
                if message := await pubsub.get_message(timeout=TIMEOUT / 2):
                    hear(message["data"].decode(errors="replace"))
