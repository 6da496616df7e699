"""Waiting for a person's decision."""

import math

from perdure.fabric.commands.ending import announce
from perdure.fabric.engine.effects import recorded
from perdure.fabric.engine.effects.base import BaseEffect
from perdure.fabric.engine.wait_queue import Wait
from perdure.fabric.log import requests
from perdure.fabric.log.decisions import EXPIRED, decide
from perdure.fabric.log.events import REQUEST_ANNOUNCED
from perdure.fabric.storage.store import Data
from perdure.kernel.runtime.records import RequestKind

ANNOUNCE_AGAIN = 30
"""The seconds after which a failed `on_request` is called again. Each try wakes the run."""


async def wait_for_decision(effect: BaseEffect) -> Data:
    """Wait for the effect's open request to be settled. The caller must then close it."""
    log = effect.log
    services = effect.scope.services
    request = effect.progress.request
    assert request is not None
    if services.recorded:
        return await recorded.decision(effect, services.recorded, request)
    expires_at = request["expires_at"]
    while True:
        until = expires_at
        if services.on_request and not effect.progress.announced:
            await log.commit()  # whoever is told must find the request
            if await announce(services, log, request):
                log.record(REQUEST_ANNOUNCED({"key": effect.key, "id": request["id"]}))
            else:
                until = min(expires_at or math.inf, effect.now() + ANNOUNCE_AGAIN)
        blocks = request["kind"] == RequestKind.DOUBT
        if decision := await effect.wait(
            Wait(requests.reason(log, request), request["id"], until, blocks=blocks)
        ):
            return decision
        if expires_at is not None and expires_at <= await log.store.database_time():
            # Expiry competes with people on the request's row. Whoever wins sends the message.
            await log.commit()
            await decide(log.store, log.run.tenant, log.run.lineage, request["id"], EXPIRED, required=True)
            expires_at = None
