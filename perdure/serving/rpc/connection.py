"""One WebSocket: its calls and its subscriptions."""

import asyncio
import itertools
import math
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing, suppress
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from perdure.kernel.core.errors import InvalidInput
from perdure.serving.gateway import METHODS, Session, Unauthenticated, params
from perdure.serving.gateway.errors import NotFound, TooLarge, described
from perdure.serving.gateway.session import subscribe
from perdure.serving.gateway.streams import Streams
from perdure.serving.gateway.table import STREAM, checked
from perdure.serving.gateway.tokens import Verifier
from perdure.serving.gateway.views import Json
from perdure.serving.http import keepalive, wire
from perdure.serving.http.login import Login

SIGN_IN_WITHIN = 10
"""The seconds that a socket may stay open with no token. A client sends its token first thing."""
MAX_SIGN_IN = 8192
"""The largest message before signing in: room for any token, and little for a stranger to make us parse."""
MAX_IN_FLIGHT = 32
"""With this many calls unanswered the socket is not read, so one client cannot pile up tasks."""

SIGN_IN = "authenticate"
UNSUBSCRIBE = "runs.unsubscribe"
EVENT = "runs.event"
ENDED = "runs.ended"
PARSE_ERROR = -32700
INVALID_REQUEST = -32600
NO_METHOD = -32601
_CODES = {422: -32602, 500: -32603}
"""JSON-RPC's own codes for invalid params and an internal error. Other errors use their HTTP status."""


class SignIn(params.Params):
    token: str


class Unsubscribe(params.Params):
    subscription: int


async def serve_socket(verifier: Verifier, streams: Streams, socket: WebSocket) -> None:
    """Serve one WebSocket. An error closes it with the code 4000 plus the error's HTTP status."""
    await socket.accept()
    code = 1000  # a normal closure
    try:
        await _Connection(socket, socket.app.state.login, verifier).serve(streams)
    except (WebSocketDisconnect, OSError):  # it has gone, or stalled
        code = 1008  # a policy violation
    except Exception as error:
        code = 4000 + described(error)[0]
    with suppress(WebSocketDisconnect, OSError, RuntimeError):
        await asyncio.wait_for(socket.close(code), 1)


def _error(error: Exception, code: int | None = None) -> Json:
    status, problem = described(error)
    return {
        "error": {"code": code or _CODES.get(status, status), "message": problem["message"], "data": problem}
    }


def _is_request(request: Any) -> bool:
    if not isinstance(request, dict) or request.get("jsonrpc") != "2.0":
        return False
    id = request.get("id")
    return (
        isinstance(request.get("method"), str)
        and isinstance(request.get("params", {}), dict | list)
        and (id is None or type(id) in (str, int) or (type(id) is float and math.isfinite(id)))
    )


class _Connection:
    """Reads calls from a socket, and answers each from a task of its own."""

    def __init__(self, socket: WebSocket, login: Login, verifier: Verifier) -> None:
        self._socket = socket
        self._login = login
        self._verifier = verifier
        self._free_slots = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._numbers = itertools.count(1)
        self._tasks: set[asyncio.Task[None]] = set()
        self._subscriptions: dict[int, asyncio.Task[None]] = {}
        self._broken = asyncio.Event()

    async def serve(self, streams: Streams) -> None:
        gateway = self._login.gateway
        by_handshake = True
        try:
            session = gateway.session(await self._login.identify(self._socket), "rpc")
        except Unauthenticated:
            if "authorization" in self._socket.headers:
                raise
            session = await self._sign_in()
            by_handshake = False
        try:
            await keepalive.first_of(
                self._listen(session),
                streams.watch(session.identity),
                self._watch_connection(session, by_handshake),
            )
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _sign_in(self) -> Session:
        """Take the token from the first message.

        A browser cannot set a header on a WebSocket, and a token in the URL would be logged.
        """
        request: Json = {}
        try:
            with suppress(TimeoutError):
                request = await asyncio.wait_for(self._request(MAX_SIGN_IN), SIGN_IN_WITHIN)
            if request.get("method") != SIGN_IN:
                raise Unauthenticated(f'Sign in first: call "{SIGN_IN}" with your token.')
            identity = await self._login.gateway.authenticate(
                checked(SignIn, request.get("params", {})).token
            )
        except (Unauthenticated, InvalidInput) as error:
            await self._reply(request, _error(error))
            raise
        session = self._login.gateway.session(identity, "rpc")
        await self._reply(request, {"result": await session.call("me.get")})
        return session

    async def _watch_connection(self, session: Session, by_handshake: bool) -> None:
        """Return when a send has failed, or raise when the application's login has ended."""
        while not self._broken.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._broken.wait(), keepalive.HEARTBEAT)
            if by_handshake:
                await self._login.confirm(self._socket, session.identity)

    async def _request(self, most: int = wire.MAX_BODY) -> Json:
        """Read the next well-formed request. Malformed ones are answered with an error here."""
        while True:
            message = await self._socket.receive()
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            if len(text := message.get("text") or message.get("bytes") or "") > most:
                raise TooLarge(f"A message is over {most:,} bytes.")
            try:
                request = wire.parsed(text)
            except InvalidInput as error:
                await self._send({"id": None, **_error(error, PARSE_ERROR)})
                continue
            if not _is_request(request):
                advice = InvalidInput('Send one object with "jsonrpc": "2.0", a method, and params by name.')
                await self._send({"id": None, **_error(advice, INVALID_REQUEST)})
            elif isinstance(request.get("params"), list):
                await self._reply(request, _error(InvalidInput("Give params by name, in an object.")))
            else:
                return dict(request)

    async def _listen(self, session: Session) -> None:
        while True:
            await self._free_slots.acquire()
            self._spawn(self._handle(session, await self._request())).add_done_callback(
                lambda _: self._free_slots.release()
            )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                self._broken.set()

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(finished)
        return task

    async def _handle(self, session: Session, request: Json) -> None:
        method = request["method"]
        given = request.get("params", {})
        events = None
        try:
            await self._verifier.confirm(session.identity)
            if method == STREAM.name:
                events = await subscribe(session, given)
                reply: Json = {"result": {"subscription": next(self._numbers)}}
            elif method == UNSUBSCRIBE:
                task = self._subscriptions.get(checked(Unsubscribe, given).subscription)
                reply = {"result": {"count": int(bool(task and task.cancel()))}}
            else:
                reply = {"result": await session.call(method, given)}
        except Exception as error:
            unknown = isinstance(error, NotFound) and method not in METHODS
            reply = _error(error, NO_METHOD if unknown else None)
        await self._reply(request, reply)
        if events:
            number = reply["result"]["subscription"]
            self._subscriptions[number] = task = self._spawn(self._forward(number, events))
            task.add_done_callback(lambda _: self._subscriptions.pop(number))

    async def _forward(self, number: int, events: AsyncGenerator[Json, None]) -> None:
        problem = None
        try:
            async with aclosing(events):
                async for event in events:
                    await self._send({"method": EVENT, "params": {"subscription": number, "event": event}})
        except (WebSocketDisconnect, OSError):
            raise
        except Exception as error:
            problem = described(error)[1]
        await self._send({"method": ENDED, "params": {"subscription": number, "error": problem}})

    async def _reply(self, request: Json, reply: Json) -> None:
        if "id" in request:
            await self._send({"id": request["id"], **reply})

    async def _send(self, message: Json) -> None:
        async with asyncio.timeout(keepalive.SEND_WITHIN):
            try:
                await self._socket.send_text(wire.written({"jsonrpc": "2.0", **message}))
            except RuntimeError:  # how a send after the close is refused
                raise WebSocketDisconnect from None
