"""A stream as server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from perdure.serving.gateway.errors import described
from perdure.serving.gateway.views import Json
from perdure.serving.http import wire

HEARTBEAT = 15
"""Proxies drop a connection that is silent for long."""
SEND_WITHIN = 60
"""A reader that takes nothing for this long is dropped. It can come back with its cursor."""

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


async def first_of(*work: Coroutine[Any, Any, None]) -> None:
    """End as the first of these does, and stop the others."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()


class EventStream(Response):
    """`confirm` is called with each heartbeat, and ends the stream by raising."""

    def __init__(self, events: AsyncGenerator[Json, None], confirm: Callable[[], Awaitable[None]]) -> None:
        super().__init__()
        self._events, self._confirm = events, confirm

    def frame(self, event: Json) -> str:
        return f"id: {event['cursor']}\nevent: {event['kind']}\ndata: {wire.written(event)}\n\n"

    def last_frame(self, problem: Json) -> str:
        return f"event: error\ndata: {wire.written({'error': problem})}\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            async with asyncio.timeout(SEND_WITHIN):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def forward() -> None:
            async with aclosing(self._events) as events:
                async for event in events:
                    await write(self.frame(event))

        async def beat() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT)
                await self._confirm()
                await write(":\n\n")

        async def listen() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        last = ""
        try:
            await first_of(forward(), beat(), listen())
        except OSError:  # the reader has gone, or stalled
            return
        except Exception as error:
            last = self.last_frame(described(error)[1])
        with suppress(OSError):
            await write(last, more=False)
