"""An SDK's client, kept for as long as the event loop that it runs on."""

import asyncio
import importlib
import sys
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.request import getproxies

from perdure.infrastructure.providers.endpoint import without_credentials
from perdure.infrastructure.providers.errors import rejected, unavailable
from perdure.infrastructure.providers.pricing import load_prices
from perdure.kernel.core.errors import ModelError

GATHER_SECONDS = 0.04
"""A stream is read at multiples of this time, as waking its task costs more than parsing a token.

All streams so wake together, and their readers get their text in one broadcast.
"""
PROMPT_CHUNKS = 10
"""So many are read as they come, which shows the first words at once and delays no short reply."""
BACKLOG_BYTES = 8192
"""After a chunk of this size more is likely to be waiting, so the next is read at once."""
DRAIN_SECONDS = 0.25
"""The longest wait, after a stream's last event, for the end of the body that frees its connection."""
STALE_SECONDS = 2
"""A kept connection that is dead shows that within a round trip. A later close is the server's failure."""

# The SDKs share modules, and two threads that import those at once can each see the other's half done.
_IMPORTING = threading.Lock()


@dataclass(slots=True)
class _Request:
    sdk: Any
    client: Any
    deadline: asyncio.Timeout
    answered: bool = False
    """Whether a response has begun."""


@dataclass(slots=True)
class _Slot:
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    holder: AsyncGenerator[Any, None] | None = None
    client: Any = None


class Connection:
    """An SDK client for each event loop, since sockets belong to one loop and a model may outlive it.

    `package` names the SDK, and `make` gets it and returns its client. A `borrowed` one is never closed.
    A request fails when the server has been silent for `silence` seconds. That is timed here, as the client
    would set a new timer for every packet.
    """

    def __init__(self, package: str, make: Callable[[Any], Any], silence: float, *, borrowed: bool) -> None:
        self._borrowed = borrowed
        self._package = package
        self._make = make
        self._silence = silence
        self._slots: dict[asyncio.AbstractEventLoop, _Slot] = {}

    async def stream(
        self, path: str, body: bytes, options: Callable[[Any], Mapping[str, Any]], is_done: Callable[[], bool]
    ) -> AsyncGenerator[bytes, None]:
        """Post `body`, and yield the response as it comes. `options` gets the SDK. Raises `ModelError`.

        `is_done` says that the last event has come, after which the connection's fate does not matter.
        The caller must await nothing between chunks, or the timeout would cancel that.
        """
        async with self._request() as request:
            response = await _begin(request, path, body, options(request.sdk))
            request.answered = True
            try:
                loop = asyncio.get_running_loop()
                chunks = 0
                incoming = response.aiter_bytes()
                async for chunk in incoming:
                    request.deadline.reschedule(loop.time() + self._silence + GATHER_SECONDS)
                    yield chunk
                    if is_done():
                        request.deadline.reschedule(None)
                        await _drain(incoming)
                        break
                    chunks += 1
                    if chunks > PROMPT_CHUNKS and len(chunk) < BACKLOG_BYTES:
                        await asyncio.sleep(GATHER_SECONDS - loop.time() % GATHER_SECONDS)
            finally:
                await response.aclose()

    async def post(self, path: str, body: bytes, options: Callable[[Any], Mapping[str, Any]]) -> Any:
        """As `stream`, for a reply that comes whole."""
        async with self._request() as request:
            return await request.client.post(path, content=body, options=options(request.sdk), cast_to=object)

    @asynccontextmanager
    async def _request(self) -> AsyncIterator[_Request]:
        """Yield the SDK and this loop's client, and turn whatever a request raises into a `ModelError`."""
        try:
            client = await self._client()
        except Exception as error:
            raise ModelError(
                f"could not be set up: {_describe(error)}. Check the proxy and certificate settings, "
                f"and install Perdure's [{self._package}] extra again."
            ) from None
        sdk = importlib.import_module(self._package)
        request = _Request(sdk, client, asyncio.timeout(self._silence))
        try:
            async with request.deadline:
                yield request
        except TimeoutError:
            raise unavailable(f"gave no whole reply: it was silent for {self._silence:g} s") from None
        except sdk.APIStatusError as error:
            refusal = rejected(error.body, error.status_code, error.response.headers)
            raise without_credentials(refusal, error.request.headers) from None
        except ImportError as error:
            # A user's own client may import what it signs with only now. No wait would mend that.
            raise ModelError(
                f"has a client that lacks a package: {_describe(error)}. Install it, then resume the run."
            ) from None
        except Exception as error:
            reached = request.answered or not isinstance(error, sdk.APIConnectionError)
            raise unavailable(f"gave no whole reply: {_describe(error)}", reached=reached) from None

    async def aclose(self) -> None:
        slot = self._slots.pop(asyncio.get_running_loop(), None)
        if slot and slot.holder:
            await slot.holder.aclose()

    async def prepare(self) -> None:
        """Do the slow parts of a first request. Calls that were spaced out would else leave together."""
        with suppress(Exception):  # the request meets the error again, and explains it
            await self._client()

    def _slot(self) -> _Slot:
        loop = asyncio.get_running_loop()
        if loop not in self._slots:
            for ended in [other for other in list(self._slots) if other.is_closed()]:
                self._slots.pop(ended, None)
        return self._slots.setdefault(loop, _Slot())

    async def _client(self) -> Any:
        slot = self._slot()
        if slot.holder:
            return slot.client
        async with slot.opening:
            if slot.holder is None:
                # Importing an SDK takes seconds, in which the loop has other runs to serve.
                slot.client = await asyncio.to_thread(self._open)
                slot.holder = _hold(slot.client, close=not self._borrowed)
                await anext(slot.holder)
        return slot.client

    def _open(self) -> Any:
        return self._make(load(self._package))


def load(package: str) -> Any:
    """Import an SDK and the price list. That is too slow for an event loop, so use a thread."""
    with _IMPORTING:
        load_prices()
        return importlib.import_module(package)


async def _begin(request: _Request, path: str, body: bytes, options: Mapping[str, Any]) -> Any:
    """The response, whose body is yet to be read."""
    import httpx2

    # The typed methods would fill in and drop fields, and provider parts must stay as they came.
    post = partial(
        request.client.post, path, content=body, options=options, cast_to=httpx2.Response, stream=True
    )
    began = time.monotonic()
    try:
        return await post()
    except request.sdk.APIConnectionError as error:
        if not _was_closed(error) or time.monotonic() > began + STALE_SECONDS:
            raise
    # A server may close a kept connection just as it is used again. llama.cpp does so after every reply.
    return await post()


async def _drain(incoming: AsyncIterator[bytes]) -> None:
    with suppress(Exception):
        async with asyncio.timeout(DRAIN_SECONDS):
            async for _ in incoming:
                pass


def _was_closed(error: BaseException | None) -> bool:
    """Whether the server closed the connection before it answered. Failing to connect is something else."""
    try:
        import aiohttp
    except ImportError:  # a user's own client needs none
        return False

    while error and not isinstance(error, aiohttp.ClientError):
        error = error.__cause__
    closed = aiohttp.ServerDisconnectedError | aiohttp.ClientOSError | aiohttp.ClientConnectionResetError
    return isinstance(error, closed) and not isinstance(error, aiohttp.ClientConnectorError)


def http_client(sdk: Any) -> Any:
    """The SDK's client on aiohttp, which reads a stream with a third of the CPU time of its default one.

    Both take proxies and certificates from the environment, but aiohttp cannot speak to a SOCKS proxy.
    """
    import httpx2

    # The worker's concurrency is the bound. A lower one here would hold calls back with nothing to say why.
    # None would not do, as it leaves aiohttp at its default of 100.
    limits = httpx2.Limits(max_connections=sys.maxsize)
    if any(url.startswith("socks") for url in getproxies().values()):
        return sdk.DefaultAsyncHttpxClient(limits=limits)
    return sdk.DefaultAioHttpClient(limits=limits)


async def _hold(client: Any, *, close: bool) -> AsyncGenerator[None, None]:
    """Close the client when its loop shuts down, which is when a loop closes its paused generators."""
    try:
        yield
    finally:
        if close:
            await client.close()


def _describe(error: BaseException) -> str:
    """The error's cause, in words. The SDKs' own errors say only "Connection error"."""
    cause = error.__cause__ or error
    return f"{type(cause).__name__}: {cause}".rstrip(":. ")
