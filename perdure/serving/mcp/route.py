"""`/mcp`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from perdure.infrastructure.serving_factory import need
from perdure.serving.http.login import Login

if TYPE_CHECKING:
    from perdure.serving.mcp.exchange import Awaited


def mcp_routes(origins: Sequence[str]) -> list[Route]:
    """Other addresses end in a slash, so people write one. A client would only say "Not Found"."""
    endpoint = _Endpoint(origins)
    return [Route(path, endpoint, methods=["POST"], name="mcp") for path in ("/mcp", "/mcp/")]


class _Endpoint:
    """An ASGI app, as the SDK writes its own responses. An error before that goes to the app's handler."""

    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = origins
        self._awaited: Awaited = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        login: Login = request.app.state.login
        identity = await login.identify(request)
        need("mcp", "Serving over MCP")
        from perdure.serving.mcp.exchange import Exchange
        from perdure.serving.mcp.server import TRANSPORT

        exchange = Exchange(request, login.gateway.session(identity, TRANSPORT), self._awaited, send)
        try:
            await exchange.serve(self._origins)
        except ClientDisconnect:
            await Response(status_code=400)(scope, receive, send)
