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

RECHECK = 2.0
"""The seconds between two looks at the token of an open stream."""
MAX_STREAMS = 10_000
MAX_STREAMS_PER_USER = 100
READ_AHEAD = 16


class Streams:
    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self._closing = asyncio.Event()
        self._open: Counter[Identity] = Counter()
        self._vouched: dict[str, float] = {}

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
        """The reading is a task of its own, so that a revocation ends even a stream that is silent."""
        queue: asyncio.Queue[Json | None] = asyncio.Queue(READ_AHEAD)

        async def read() -> None:
            async for event in events:
                await queue.put(event)

        with self._counted(identity):
            reading, watching = asyncio.create_task(read()), asyncio.create_task(self.watch(identity))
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
                async with asyncio.timeout(RECHECK):
                    await self._closing.wait()
            except TimeoutError:
                await self._recheck(identity)
        raise Unavailable("The gateway is closing.")

    async def _recheck(self, identity: Identity) -> None:
        """The streams of one token share a look."""
        now = time.monotonic()
        while self._vouched and next(iter(self._vouched.values())) < now - RECHECK / 2:
            del self._vouched[next(iter(self._vouched))]
        if identity.token_id and identity.token_id not in self._vouched:
            await self._verifier.confirm(identity)
            self._vouched.setdefault(identity.token_id, now)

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
