"""A route for each method of the table."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from perdure.kernel.core.errors import InvalidInput
from perdure.serving.gateway import METHODS, Session
from perdure.serving.gateway.session import subscribe
from perdure.serving.gateway.table import STREAM, Method
from perdure.serving.http import wire
from perdure.serving.http.login import session_for
from perdure.serving.http.sse import EventStream

PREFIX = "/v1"
WITH_BODY = ("POST", "PUT")

Respond = Callable[[Request, Session, dict[str, Any]], Awaitable[Response]]


class _Route(Route):
    """A route that matches the path before it is decoded, as a name may hold an encoded slash."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        raw = (scope.get("raw_path") or b"").decode("latin-1")
        if unquote(raw) != scope["path"]:  # something on the way has rewritten it
            return super().matches(scope)
        match, found = super().matches({**scope, "path": raw})
        for name in self.param_convertors if found else ():
            found["path_params"][name] = unquote(found["path_params"][name])
        return match, found


def routes() -> list[Route]:
    return [*(_route(each, partial(_call, each.name)) for each in METHODS.values()), _route(STREAM, _stream)]


def _route(method: Method, respond: Respond) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            session = await session_for(request)
            given = await _body(request) if method.verb in WITH_BODY else dict(request.query_params)
            named = {name: request.path_params[name] for name in route.param_convertors}
            return await respond(request, session, given | named)
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            return wire.failure(error)

    route = _Route(PREFIX + method.path, endpoint, methods=[method.verb], name=method.name)
    return route


async def _body(request: Request) -> dict[str, Any]:
    if request.query_params:
        raise InvalidInput(f"A {request.method} takes its parameters as JSON in the body, not in the URL.")
    body = wire.parsed(await request.body() or b"{}")
    if not isinstance(body, dict):
        raise InvalidInput("The body is no JSON object. Send the parameters by name.")
    return body


async def _call(name: str, _: Request, session: Session, given: dict[str, Any]) -> Response:
    return wire.answer(await session.call(name, given))


async def _stream(request: Request, session: Session, given: dict[str, Any]) -> Response:
    if cursor := request.headers.get("last-event-id"):
        given["after"] = cursor
    return EventStream(await subscribe(session, given), session.identity)
