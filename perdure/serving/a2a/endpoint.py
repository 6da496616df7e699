"""One JSON-RPC request, through the SDK's dispatcher and with the gateway's rules for connections."""

import json
from collections.abc import AsyncGenerator
from typing import Any

from a2a.server.context import ServerCallContext
from a2a.server.jsonrpc_models import InternalError, JSONParseError
from a2a.server.request_handlers.response_helpers import build_error_response
from a2a.server.routes import DefaultServerCallContextBuilder, create_jsonrpc_routes
from starlette.requests import Request
from starlette.responses import Response

from perdure.agents.redaction import redact_library_logs
from perdure.kernel.core.decimals import has_rounded
from perdure.kernel.core.errors import InvalidInput
from perdure.serving import long_numbers
from perdure.serving.a2a.handler import Handler, HTTPFailure
from perdure.serving.gateway import Identity, Session
from perdure.serving.gateway.views import Json
from perdure.serving.http import keepalive, sse, wire

redact_library_logs("a2a.server.routes.jsonrpc_dispatcher")  # it quotes a request that it cannot read


async def respond(request: Request, session: Session, agent: Json) -> Response:
    try:
        body = _parsed(await request.body())
    except InvalidInput as error:
        return wire.answer(build_error_response(None, JSONParseError(message=str(error))))
    [route] = create_jsonrpc_routes(Handler(session, agent), "/", _Tenant(session.identity.tenant))
    response = Response(status_code=400)  # what a client gets that has gone

    async def dispatch() -> None:
        nonlocal response
        response = await route.endpoint(_for_the_sdk(request, body))

    async def listen() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    try:
        await keepalive.first_of(dispatch(), listen())  # `SendMessage` may wait for days
    except HTTPFailure as failure:
        return wire.problem_response(failure.status_code, failure.problem)
    if frames := getattr(response, "body_iterator", None):
        return _Frames(frames, session.identity, body.get("id"))
    response.headers.update(wire.SAFE_HEADERS)
    return response


def _for_the_sdk(request: Request, body: Any) -> Request:
    if not has_rounded(body):
        return request

    async def receive() -> Json:
        return {"type": "http.request", "body": wire.written(long_numbers.marked(body)).encode()}

    return Request(request.scope, receive)


def _parsed(raw: bytes) -> Any:
    body = wire.parsed(raw)
    try:
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise InvalidInput("A2A cannot carry half of a surrogate pair, or a number over 1e308.") from None
    return body


class _Tenant(DefaultServerCallContextBuilder):
    """The tenant is the token's. Told that, the SDK refuses a request that names another."""

    def __init__(self, tenant: str) -> None:
        self._tenant = tenant

    def build(self, request: Request) -> ServerCallContext:
        return super().build(request).model_copy(update={"tenant": self._tenant})


class _Frames(sse.EventStream):
    """The SDK's frames as a stream of the gateway's, which drops a stalled or signed-out reader."""

    def __init__(self, frames: AsyncGenerator[Json, None], identity: Identity, request_id: Any) -> None:
        super().__init__(frames, identity)
        self._request_id = request_id

    def frame(self, event: Json) -> str:
        name = f"event: {event['event']}\n" if "event" in event else ""
        return f"{name}data: {event['data']}\n\n"

    def last_frame(self, problem: Json) -> str:
        error = build_error_response(self._request_id, InternalError(message=problem["message"]))
        return self.frame({"event": "error", "data": wire.written(error)})
