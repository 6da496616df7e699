"""A stream as server-sent events."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from perdure.serving.gateway import Identity
from perdure.serving.gateway.errors import described
from perdure.serving.gateway.views import Json
from perdure.serving.http import keepalive, wire
from perdure.serving.http.login import Login

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class EventStream(Response):
    """A response that sends events as they come. At each heartbeat, the login must still give `identity`."""

    def __init__(self, events: AsyncGenerator[Json, None], identity: Identity) -> None:
        super().__init__()
        self._events = events
        self._identity = identity

    def frame(self, event: Json) -> str:
        return f"id: {event['cursor']}\nevent: {event['kind']}\ndata: {wire.written(event)}\n\n"

    def last_frame(self, problem: Json) -> str:
        return f"event: error\ndata: {wire.written({'error': problem})}\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            async with asyncio.timeout(keepalive.SEND_WITHIN):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def forward() -> None:
            async with aclosing(self._events) as events:
                async for event in events:
                    await write(self.frame(event))

        async def beat() -> None:
            connection = HTTPConnection(scope)
            login: Login = connection.app.state.login
            while True:
                await asyncio.sleep(keepalive.HEARTBEAT)
                await login.confirm(connection, self._identity)
                await write(":\n\n")

        async def listen() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        last = ""
        try:
            await keepalive.first_of(forward(), beat(), listen())
        except OSError:  # the reader has gone, or stalled
            return
        except Exception as error:
            last = self.last_frame(described(error)[1])
        with suppress(OSError):
            await write(last, more=False)
