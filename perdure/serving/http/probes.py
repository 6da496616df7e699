"""`/healthz` and `/readyz`, which need no token."""

import asyncio

from fastapi import APIRouter, Response

from perdure.fabric.internals import RuntimeInternals
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import Unavailable
from perdure.serving.gateway.streams import Streams
from perdure.serving.http import wire

READY_WITHIN = 3
"""The seconds that the database gets to answer, so that an outage gives a prompt 503 and no hung probe."""


def probes(rt: Runtime, streams: Streams) -> APIRouter:
    router = APIRouter(tags=["health"])

    @router.get("/healthz", summary="Say that the process is alive")
    async def health() -> Response:
        return wire.answer({"ok": True})

    @router.get("/readyz", summary="Say whether it can serve", responses={503: {"description": "It cannot."}})
    async def readiness() -> Response:
        ready = await _database_answers(rt) and not streams.closing
        return wire.answer({"ok": ready}, 200 if ready else 503)

    return router


async def _database_answers(rt: Runtime) -> bool:
    try:
        await asyncio.wait_for(RuntimeInternals(rt).workers(), READY_WITHIN)
    except (Unavailable, TimeoutError):
        return False
    return True
