"""The FastAPI app, to serve or to mount."""

from collections.abc import Callable, Iterable
from functools import cache, partial

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import WebSocketRoute

from perdure.fabric.internals import RuntimeInternals
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import ConfigError, PerdureError
from perdure.serving.a2a import route as a2a
from perdure.serving.agui import route as agui
from perdure.serving.channels.protocol import Channel
from perdure.serving.console import console_routes
from perdure.serving.gateway import Gateway
from perdure.serving.gateway.delivery import check_channels, delivering
from perdure.serving.http import metrics, openapi, wire
from perdure.serving.http.guard import Guard
from perdure.serving.http.late_binding import late_bound_app
from perdure.serving.http.login import Authenticate, Login, session_for
from perdure.serving.http.probes import probes
from perdure.serving.http.routes import PREFIX, routes
from perdure.serving.mcp.route import mcp_routes
from perdure.serving.rpc.connection import serve_socket


def create_app(
    rt: Runtime | Gateway | Callable[[], Runtime | Gateway | None],
    /,
    *,
    authenticate: Authenticate | None = None,
    origins: Iterable[str] = (),
    channels: Iterable[Channel] = (),
) -> FastAPI:
    """Make the app that serves the HTTP API, JSON-RPC, MCP, A2A, AG-UI and the console.

    Args:
        rt: An open runtime, or a `Gateway` on one. Or a function that gives the one in use, so that the app
            can be mounted before any is open. While it gives None, the app answers 503.
        authenticate: The application's own login: a function, sync or async, from a request or a WebSocket
            to an `Identity`. Where it gives None, the bearer token decides.
        origins: Other origins whose pages may call it, such as "https://app.example.com".
        channels: Chat platforms, which are served for the app's lifespan.
    """
    build = partial(_app, authenticate, _checked(origins), list(channels))
    return late_bound_app(rt, build) if callable(rt) else build(rt)


def _app(
    authenticate: Authenticate | None, origins: list[str], channels: list[Channel], given: Runtime | Gateway
) -> FastAPI:
    """The app for one open runtime."""
    if not isinstance(given, Runtime | Gateway):
        raise ConfigError(
            f"create_app got a {type(given).__name__}. Give it an open runtime, a Gateway, "
            "or a sync function that gives one of them."
        )
    gateway = given if isinstance(given, Gateway) else Gateway(given)
    rt = gateway._rt
    verifier = gateway._verifier
    streams = gateway._streams
    check_channels(rt, channels)
    app = FastAPI(
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        lifespan=lambda _: delivering(rt, gateway, channels),
    )
    app.state.gateway = gateway
    app.state.login = Login(gateway, authenticate)
    app.openapi = cache(lambda: openapi.document(app))  # type: ignore[method-assign]
    app.add_exception_handler(PerdureError, error_response)
    app.add_exception_handler(HTTPException, error_response)
    app.add_middleware(Guard, origins=origins)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=True,
        )
    app.router.routes += [
        *routes(),
        *mcp_routes(origins),
        WebSocketRoute(f"{PREFIX}/rpc", partial(serve_socket, verifier, streams)),
    ]
    app.include_router(a2a.router)
    app.include_router(agui.router)
    app.router.routes += console_routes()
    app.include_router(metrics.router)
    app.include_router(probes(rt, streams))
    app.include_router(_hooks(rt))
    return app


def _checked(origins: Iterable[str]) -> list[str]:
    """The origins as browsers send them, with no slash at the end. A wildcard is refused."""
    listed = [each.rstrip("/") for each in ([origins] if isinstance(origins, str) else origins)]
    for each in listed:
        if each.count("/") != 2 or "://" not in each or "*" in each:
            raise ConfigError(
                f"{each!r} is no origin. Give a scheme and a host, as in https://app.example.com."
            )
    return listed


async def error_response(request: Request, error: Exception) -> Response:
    """An exception handler for FastAPI, which answers with the gateway's own status and body."""
    if not isinstance(error, HTTPException):
        return wire.failure(error)
    message = str(error.detail)
    if (error.status_code, message) == (404, "Not Found"):
        message = f"There is no such route. {request.scope.get('root_path', '')}/openapi.json lists them."
    problem = {"code": "not_found" if error.status_code == 404 else "http_error", "message": message}
    return wire.answer({"error": problem}, error.status_code, error.headers)


def _hooks(rt: Runtime) -> APIRouter:
    """The routes that augments add. Each needs a login, and finds its session in `request.state.session`."""

    async def sign_in(request: Request) -> None:
        request.state.session = await session_for(request)

    router = APIRouter(prefix=f"{PREFIX}/hooks", dependencies=[Depends(sign_in)], tags=["hooks"])
    for augment in RuntimeInternals(rt).augments:
        if add := getattr(augment, "routes", None):
            add(router)
    return router
