"""Takes the redirect that ends a sign-in, if the person's browser is on the worker's machine.

This only spares them copying an address. If the port is taken, the worker stops or the browser is elsewhere,
the question is still open, and they answer it with the address.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import parse_qs, urlsplit

LISTEN_SECONDS = 600
"""An unfinished sign-in expires at about this age."""
READ_SECONDS = 10
"""A browser may open a connection that it never uses."""

_SIGNED_IN = "You are signed in. You can close this page."
_BY_HAND = "To go on, give this page's whole address as the answer to the question. To stop, answer no."


async def listen(redirect_uri: str, state: str, finish: Callable[[str], Awaitable[bool]]) -> None:
    """Call `finish` with the address of the redirect that has this `state`. It gives whether that worked."""
    place = urlsplit(redirect_uri)
    has_finished = asyncio.Event()

    async def respond(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        is_signed_in = False
        try:
            with suppress(OSError, ValueError, EOFError, asyncio.LimitOverrunError):  # it is no browser
                head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), READ_SECONDS)
                _, target, _ = head.decode().split(" ", 2)
                if parse_qs(urlsplit(target).query).get("state") == [state]:
                    is_signed_in = await finish(f"http://{place.netloc}{target}")
                page = _SIGNED_IN if is_signed_in else _BY_HAND
                writer.write(f"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\n\r\n{page}".encode())
        finally:
            writer.close()
            if is_signed_in:
                has_finished.set()

    with suppress(OSError):  # the port is taken, or the time is up
        server = await asyncio.start_server(respond, place.hostname, place.port)
        try:
            await asyncio.wait_for(has_finished.wait(), LISTEN_SECONDS)
        finally:
            server.close()
