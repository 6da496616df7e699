"""A gateway's open streams: how many there may be, and what ends them."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager

from perdure.kernel.core.errors import Refused, Unavailable
from perdure.kernel.core.identity import Trust
from perdure.serving.gateway.tokens import Identity, Verifier
from perdure.serving.gateway.views import Json

RECHECK_SECONDS = 2.0
"""How often an open stream's token is checked, and so about how long a revoked one goes on."""
MAX_STREAMS = 10_000
"""The most streams of one gateway. Each takes a socket, so `guard.MAX_CONNECTIONS` is above this."""
MAX_STREAMS_PER_USER = 100
"""The most streams of a caller who is no owner: many tabs, but a hundredth of the whole."""
READ_AHEAD = 16
"""The events that wait for a slow reader. The rest stay in the log, so memory does not grow."""


class Streams:
    """Counts a gateway's open streams, and ends them when their token ends or the gateway closes."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self._closing = asyncio.Event()
        self._open: Counter[Identity] = Counter()
        self._confirmed_at: dict[str, float] = {}

    @property
    def closing(self) -> bool:
        return self._closing.is_set()

    def close(self) -> None:
        self._closing.set()

    def check_room(self, identity: Identity) -> None:
        """Raises `Refused` if the caller cannot have another stream."""
        most = MAX_STREAMS if identity.caller.trust is Trust.OWNER else MAX_STREAMS_PER_USER
        if self._open[identity] >= most or self._open.total() >= MAX_STREAMS:
            raise Refused("Too many streams are open. Close one, and try again.", "streams", 5)

    async def watched(self, identity: Identity, events: AsyncIterator[Json]) -> AsyncGenerator[Json, None]:
        """Pass the events on, until they end or `watch` raises.

        They are read by a task of their own, so that a revocation ends even a stream that is silent.
        """
        queue: asyncio.Queue[Json | None] = asyncio.Queue(READ_AHEAD)

        async def read() -> None:
            async for event in events:
                await queue.put(event)

        with self._counted(identity):
            reading = asyncio.create_task(read())
            watching = asyncio.create_task(self.watch(identity))
            for task in (reading, watching):
                task.add_done_callback(lambda _: None if queue.full() else queue.put_nowait(None))
            try:
                while not (watching.done() or (reading.done() and queue.empty())):
                    if event := await queue.get():
                        yield event
                (watching if watching.done() else reading).result()
            finally:
                for task in (reading, watching):
                    if not task.cancel() and not task.cancelled():
                        task.exception()

    async def watch(self, identity: Identity) -> None:
        """Wait until the identity's token is no longer good, or the gateway closes, and then raise."""
        while not self.closing:
            try:
                async with asyncio.timeout(RECHECK_SECONDS):
                    await self._closing.wait()
            except TimeoutError:
                await self._recheck(identity)
        raise Unavailable("The gateway is closing.")

    async def _recheck(self, identity: Identity) -> None:
        """Confirm the token, unless another of its streams has just done so."""
        now = time.monotonic()
        while self._confirmed_at and next(iter(self._confirmed_at.values())) < now - RECHECK_SECONDS / 2:
            del self._confirmed_at[next(iter(self._confirmed_at))]
        if identity.token_id and identity.token_id not in self._confirmed_at:
            await self._verifier.confirm(identity)
            self._confirmed_at.setdefault(identity.token_id, now)

    @contextmanager
    def _counted(self, identity: Identity) -> Iterator[None]:
        self.check_room(identity)
        self._open[identity] += 1
        try:
            yield
        finally:
            self._open[identity] -= 1
            if not self._open[identity]:
                del self._open[identity]
