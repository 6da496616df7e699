"""What every request passes first: its origin, its size, and the number of connections."""

import asyncio
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.kernel.core.errors import NotAllowed, PerdureError, Refused
from perdure.serving.gateway.errors import TooLarge, TooSlow
from perdure.serving.http import wire

MAX_CONNECTIONS = 12_000
"""The most open requests: `streams.MAX_STREAMS`, and room for ordinary calls beside them."""
BODY_WITHIN = 60
"""The seconds in which a body must arrive, so that a trickle cannot keep a connection."""


class Guard:
    """ASGI middleware that refuses foreign origins, large or slow bodies, and too many connections."""

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        self._app = app
        self._origins = origins
        self._open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if error := self._refusal(Headers(scope=scope)):
            if scope["type"] == "websocket":
                return await send({"type": "websocket.close", "code": 1008})  # a policy violation
            return await wire.failure(error)(scope, receive, send)
        self._open += 1
        try:
            return await self._app(scope, _bounded(receive) if scope["type"] == "http" else receive, send)
        finally:
            self._open -= 1

    def _refusal(self, headers: Headers) -> PerdureError | None:
        origin = headers.get("origin")
        length = headers.get("content-length", "")
        own = [f"{scheme}://{headers.get('host')}" for scheme in ("http", "https")]
        if origin is not None and origin not in (*own, *self._origins):
            return NotAllowed("Pages of that origin may not call this server. Allow it with --origin.")
        if length.isdecimal() and int(length[:20]) > wire.MAX_BODY:
            return _too_large()
        if self._open >= MAX_CONNECTIONS:
            return Refused("The server has too many connections. Try again.", "connections", 5)
        return None


def _too_large() -> TooLarge:
    return TooLarge(f"The body is over {wire.MAX_BODY:,} bytes. Send less.")


def _bounded(receive: Receive) -> Receive:
    """Wrap `receive` to enforce the body's size and deadline, which a declared length does not prove."""
    size = 0
    deadline = asyncio.get_running_loop().time() + BODY_WITHIN
    complete = False

    async def bounded() -> Message:
        nonlocal size, complete
        try:
            async with asyncio.timeout_at(None if complete else deadline):
                message = await receive()
        except TimeoutError:
            raise TooSlow(f"The body took over {BODY_WITHIN} s to arrive. Send it again.") from None
        size = size + len(message.get("body", b""))
        complete = not message.get("more_body")
        if size > wire.MAX_BODY:
            raise _too_large()
        return message

    return bounded
