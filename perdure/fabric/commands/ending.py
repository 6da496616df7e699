"""Ends a run, and tells the application of its requests."""

import asyncio

from perdure.agents.values import resolved
from perdure.fabric.commands.settle import request_from
from perdure.fabric.log import closing
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.events import RequestOpened
from perdure.fabric.log.writer import RunLog
from perdure.fabric.services import Services
from perdure.fabric.storage.store import logger
from perdure.fabric.telemetry.counting import count_ending
from perdure.kernel.runtime.records import Status

ANNOUNCE_TIMEOUT = 30
"""The seconds that `on_request` gets. The run holds its slot on the worker meanwhile."""


async def end_run(services: Services, log: RunLog, last: PendingEvent) -> Status | None:
    """End the run as `closing.end` does, and tell `on_request` of the doubts that this leaves open."""
    last = closing.decided_ending(log) or last
    status = await closing.end(log, last)
    if status:
        count_ending(log.store, log.run, status, last.decoded)
    if status and services.on_request:
        for effect in log.progress.effects.values():
            if effect.request and not effect.announced:
                await announce(services, log, effect.request)
    return status


async def announce(services: Services, log: RunLog, opened: RequestOpened) -> bool:
    """Call `on_request`, and give whether that worked."""
    assert services.on_request is not None
    request = request_from(log.run.tenant, log.run.lineage, opened, log.progress.start["metadata"])
    try:
        async with asyncio.timeout(ANNOUNCE_TIMEOUT):
            await resolved(services.on_request(request))
    except Exception as error:
        problem = services.error_text(error)
        logger.error("on_request failed for %s: %s: %s", request.id, type(error).__name__, problem)
        return False
    return True
