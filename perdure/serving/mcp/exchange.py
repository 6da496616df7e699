"""One HTTP request to `/mcp`, served by an SDK server that lasts only as long as it does.

Before MCP 2026-07-28, a client says once whether it can show forms, and posts the reply to a form as a
request of its own. The SDK keeps both in a session in memory, which would tie the client to one replica.
So here the client carries them: its session's id says whether it has forms, and a form's id names its
run and request. Neither id grants anything, as each request signs in for itself.
"""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mcp import types
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from pydantic import ValidationError
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Send

from perdure.kernel.core.decimals import has_rounded
from perdure.kernel.core.errors import InvalidInput, PerdureError, Unavailable
from perdure.serving import long_numbers
from perdure.serving.gateway import Identity, Session
from perdure.serving.gateway.views import Json
from perdure.serving.http import keepalive, wire
from perdure.serving.http.login import Login
from perdure.serving.mcp.outbox import Outbox
from perdure.serving.mcp.runs import CallerRuns
from perdure.serving.mcp.server import has_forms, server_for

TRUST_FORMS = "trust_forms"
"""The parameter of the address by which whoever sets a client up vouches that a person fills in its forms.

It needs no check, as the holder of the token could settle the same requests through the gateway's own routes.
"""

_SESSION = "mcp-session-id"
_WITH_FORMS = "forms-"
_RESULT = b'"result":'
"""Tells a reply from the progress and the forms that come before it. Within text, the quotes are escaped."""
_LOOPBACK = [f"http://{host}{port}" for host in ("localhost", "127.0.0.1", "[::1]") for port in ("", ":*")]

Awaited = dict[tuple[Identity, str], asyncio.Future[types.ElicitResult]]
"""The forms for which this process's calls wait, by their caller and id."""


class Exchange:
    def __init__(self, request: Request, session: Session, awaited: Awaited, send: Send) -> None:
        self._request = request
        self._session = session
        self._runs = CallerRuns(session, request.query_params.get(TRUST_FORMS) == "true")
        self._outbox = Outbox(session)
        self._awaited = awaited
        self._raw_send = send
        self._has_session = _SESSION in request.headers
        self._new_session = ""
        self._started = asyncio.Event()
        self._has_finished = False
        self._has_sent_result = False

    async def serve(self, origins: Sequence[str]) -> None:
        body = await self._request.body()
        try:
            message = wire.parsed(body)
        except InvalidInput as error:
            problem = {"code": types.PARSE_ERROR, "message": str(error)}
            return await self._respond(wire.answer({"jsonrpc": "2.0", "id": None, "error": problem}, 400))
        if has_rounded(message):
            message = long_numbers.marked(message)
            body = wire.written(message).encode()
        match message:
            case {"method": "initialize", "params": {"capabilities": capabilities}}:
                self._new_session = _session_id(capabilities)
            case {"method": "notifications/cancelled", "params": {"requestId": request_id}}:
                if self._has_session:
                    await self._outbox.handover.give_up(self._named(request_id))
            case {"id": str(form_id)} if "method" not in message:
                await self._take_reply(form_id, message.get("result"))
                return await self._respond(Response(status_code=202))
        try:
            await keepalive.first_of(self._serve_with_sdk(body, origins), self._confirm_login())
        except PerdureError:  # the caller has been signed out
            if not self._started.is_set():
                raise
        finally:
            if self._outbox:
                await self._settle(message["id"])
        if self._started.is_set():
            await self._send({"type": "http.response.body", "body": b""})
        return None

    def _named(self, request_id: Any) -> list[Any]:
        return [self._request.headers.get(_SESSION), request_id]

    async def _settle(self, request_id: types.RequestId) -> None:
        """An older client that times out may leave the request open, and say so in another."""
        is_delivered = self._has_sent_result
        with suppress(Unavailable):
            if is_delivered and self._has_session:
                is_delivered = not await self._outbox.handover.is_given_up(self._named(request_id))
            await self._outbox.settle(request_id, is_delivered=is_delivered)

    async def _serve_with_sdk(self, body: bytes, origins: Sequence[str]) -> None:
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            message = unread.pop() if unread else await self._request.receive()
            if message["type"] == "http.disconnect":
                self._has_finished = True  # a server takes what is sent after this, and drops it
            return message

        shows_forms = self._request.headers.get(_SESSION, "").startswith(_WITH_FORMS)
        manager = StreamableHTTPSessionManager(
            server_for(self._runs, self._outbox, self._ask if shows_forms else None),
            stateless=True,
            max_request_body_size=wire.MAX_BODY,
            # The guard lets a page of the server's own name through, but DNS rebinding can give it any name.
            security_settings=TransportSecuritySettings(
                validate_host=False, allowed_origins=[*origins, *_LOOPBACK]
            ),
        )
        async with manager.run():
            await manager.handle_request(self._request.scope, receive, self._send)

    async def _confirm_login(self) -> None:
        login: Login = self._request.app.state.login
        while True:
            await asyncio.sleep(keepalive.HEARTBEAT)
            await login.confirm(self._request, self._session.identity)

    async def _respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._raw_send)

    async def _send(self, message: Message) -> None:
        if self._has_finished:
            return
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            headers.update(wire.SAFE_HEADERS)
            if self._new_session:
                headers[_SESSION] = self._new_session
                headers["access-control-expose-headers"] = _SESSION
        else:
            self._has_finished = not message.get("more_body")
        try:
            async with asyncio.timeout(keepalive.SEND_WITHIN):
                await self._raw_send(message)
            if self._outbox and _RESULT in message.get("body", b""):
                self._has_sent_result = True
        except OSError:  # the reader has gone, or stalled
            self._has_finished = True
        self._started.set()

    async def _send_event(self, message: Json) -> None:
        """Put a message of our own among the events with which the SDK answers a call."""
        await self._started.wait()
        frame = f"event: message\r\ndata: {wire.written({'jsonrpc': '2.0', **message})}\r\n\r\n"
        await self._send({"type": "http.response.body", "body": frame.encode(), "more_body": True})

    async def _ask(self, run_id: str, request_id: str, shown: Json) -> types.ElicitResult:
        # One request can be asked many times, and JSON-RPC wants a new id each time.
        form_id = f"{run_id}:{request_id}:{secrets.token_hex(8)}"
        key = self._session.identity, form_id
        self._awaited[key] = asyncio.get_running_loop().create_future()
        try:
            await self._send_event({"id": form_id, **shown})
            return await self._awaited[key]
        except asyncio.CancelledError:
            if self._started.is_set():  # so that the client takes the form away
                await self._send_event(
                    {"method": "notifications/cancelled", "params": {"requestId": form_id}}
                )
            raise
        finally:
            del self._awaited[key]

    async def _take_reply(self, form_id: str, result: Any) -> None:
        """Hand a reply to the call that waits for it. If that is elsewhere or gone, act on it here."""
        reply = types.ElicitResult(action="cancel")  # which is what a client's error amounts to
        with suppress(ValidationError):
            reply = types.ElicitResult.model_validate(result)
        waiting = self._awaited.get((self._session.identity, form_id))
        if waiting and not waiting.done():
            waiting.set_result(reply)
            return
        run_id, _, rest = form_id.partition(":")
        await self._runs.settle_all(run_id, {rest.partition(":")[0]: reply})


def _session_id(capabilities: Any) -> str:
    with suppress(ValidationError):  # the SDK refuses the request
        if has_forms(types.ClientCapabilities.model_validate(capabilities)):
            return _WITH_FORMS + secrets.token_hex(16)
    return secrets.token_hex(16)
