"""An app that can be mounted before a runtime is open, and finds the current one at each request."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import lru_cache

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import ConfigError, Unavailable
from perdure.serving.gateway import Gateway
from perdure.serving.http import wire


def late_bound_app(
    current: Callable[[], Runtime | Gateway | None], build: Callable[[Runtime | Gateway], FastAPI]
) -> FastAPI:
    """Forward each request to the app of `current()`, or answer 503 while that gives None.

    Each runtime gets an app of its own from `build`, as its augments add routes.
    """
    app_of = lru_cache(maxsize=1)(build)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        if (given := current()) is None:
            raise ConfigError(
                "The function given to create_app gives None. Open the runtime before the app's lifespan."
            )
        app = app_of(given)
        async with app.router.lifespan_context(app):
            yield

    async def forward(scope: Scope, receive: Receive, send: Send) -> None:
        if (given := current()) is not None:
            return await app_of(given)(scope, receive, send)
        refusal = wire.failure(Unavailable("No runtime is open."))
        if scope["type"] == "http":
            return await refusal(scope, receive, send)
        socket = WebSocket(scope, receive, send)
        await socket.accept()  # or else the client would see 403
        return await socket.close(4000 + refusal.status_code)

    outer = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=lifespan)
    outer.router.default = forward
    return outer
