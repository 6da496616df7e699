"""`POST /v1/agui/{agent}`."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from perdure.kernel.core.errors import ConfigError
from perdure.serving.http import sse, wire
from perdure.serving.http.login import session_for
from perdure.serving.http.routes import PREFIX

router = APIRouter(prefix=PREFIX, tags=["agui"])

_DESCRIPTION = {
    "requestBody": {
        "required": True,
        "description": "AG-UI's RunAgentInput.",
        "content": {"application/json": {"schema": {"type": "object"}}},
    }
}


@router.post(
    "/agui/{agent}",
    summary="Run an agent for an AG-UI client",
    response_class=Response,
    responses={200: {"description": "AG-UI's events.", "content": {"text/event-stream": {}}}},
    openapi_extra=_DESCRIPTION,
)
async def run_agent(agent: str, request: Request) -> Response:
    session = await session_for(request)
    if not find_spec("ag_ui"):
        raise ConfigError("AG-UI needs ag-ui-protocol. Install Perdure with its [agui] extra.")
    from perdure.serving.agui.exchange import Exchange

    try:
        body = wire.parsed(await request.body())
    except ClientDisconnect:
        return Response(status_code=400)
    confirm = partial(request.app.state.login.confirm, request, session.identity)
    return _Frames(Exchange(session, agent, body, confirm).events())


class _Frames(Response):
    """None is a heartbeat."""

    def __init__(self, events: AsyncGenerator[dict[str, Any] | None, None]) -> None:
        headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
        super().__init__(headers=headers, media_type="text/event-stream")
        del self.headers["content-length"]
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            async with asyncio.timeout(sse.SEND_WITHIN):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def forward() -> None:
            async with aclosing(self._events) as events:
                async for event in events:
                    await write(f"data: {wire.written(event)}\n\n" if event else ":\n\n")
            await write("", more=False)

        async def listen() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        with suppress(OSError):  # the reader has gone, or stalled
            await sse.first_of(forward(), listen())
