"""Follows a run's stream for a call that waits: sends its progress, and says when to look at the run."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress

from perdure.kernel.messaging.events import EventKind as Kind
from perdure.serving.gateway import Session
from perdure.serving.gateway.views import Json
from perdure.serving.http import keepalive
from perdure.serving.mcp.results import sendable

Report = Callable[[float, float | None, str], Awaitable[None]]

BURST = 20
PAUSE = 0.1
"""After `BURST` notifications, the least seconds between two. A run's stream begins with all of its past."""

_CHANGES = (Kind.REQUEST_OPENED, Kind.REQUEST_CLOSED, Kind.RUN_BLOCKED)


class Watch:
    def __init__(self, session: Session, run_id: str, report: Report) -> None:
        self._session = session
        self._run_id = run_id
        self._report = report
        self._changed = asyncio.Event()
        self._message = f"Run {run_id} has started."
        self._sent = 0
        self._sent_at = 0.0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._reading = asyncio.create_task(self._read_and_beat())
        self._reading.add_done_callback(lambda _: self._changed.set())
        try:
            yield
        finally:
            self._reading.cancel()
            await asyncio.gather(self._reading, return_exceptions=True)

    @property
    def is_over(self) -> bool:
        """Whether the stream has ended, with the run or by an error."""
        return self._reading.done()

    async def change(self) -> None:
        """Return once the run may have ended, or its requests changed. Raises what broke the stream."""
        if not self.is_over:
            await self._changed.wait()
        self._changed.clear()
        if self.is_over:
            self._reading.result()

    async def finish(self) -> None:
        """Send the rest of an ended run's progress, which must come before its result."""
        with suppress(Exception):  # the result is known, and matters more
            await self._reading

    async def _read_and_beat(self) -> None:
        await keepalive.first_of(self._read(), self._beat())

    async def _read(self) -> None:
        await self._send()
        async with aclosing(self._session.stream(self._run_id)) as events:
            async for event in events:
                if event["kind"] in _CHANGES:
                    self._changed.set()
                if message := _message(event):
                    self._message = message
                    if self._sent < BURST or time.monotonic() >= self._sent_at + PAUSE:
                        await self._send()

    async def _beat(self) -> None:
        """Many clients put off their timeout whenever progress comes."""
        while True:
            await asyncio.sleep(keepalive.HEARTBEAT)
            await self._send()

    async def _send(self) -> None:
        # Nobody knows how many steps a run will take, so the number only counts.
        self._sent += 1
        self._sent_at = time.monotonic()
        await self._report(self._sent, None, sendable(self._message))


def _message(event: Json) -> str | None:
    data = event["data"]
    match event["kind"]:
        case Kind.TOOL_STARTED:
            return f"Calling {data['tool']}"
        case Kind.TOOL_PROGRESS:
            words = data.get("text") or f"Calling {data['tool']}"
            return words if data.get("fraction") is None else f"{words} ({data['fraction']:.0%})"
        case Kind.REQUEST_OPENED:
            return "Waiting for a person's decision"
        case Kind.MODEL_COMPLETED:
            return f"{event['agent']} has taken step {data['step']}"
    return None
