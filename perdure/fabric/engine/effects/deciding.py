"""Waiting for a person's decision."""

import math

from perdure.fabric.dispatch import asking
from perdure.fabric.dispatch.requests import EXPIRED, decide
from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.log.store import Data
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RequestKind

ANNOUNCE_AGAIN = 30
"""The seconds after which a failed `on_request` is called again."""


async def decided(effect: Effect) -> Data:
    """Wait for the effect's open request to be settled. The caller must then close it."""
    log, request = effect.log, effect.trail.request
    assert request is not None
    expires_at = request["expires_at"]
    while True:
        until = expires_at
        if effect.execution.services.on_request and not effect.trail.announced:
            await log.commit()
            if await asking.announce(effect.execution.services, log, request):
                log.record(Kind.REQUEST_ANNOUNCED, key=effect.key, id=request["id"])
            else:
                until = min(expires_at or math.inf, effect.now() + ANNOUNCE_AGAIN)
        blocks = request["kind"] == RequestKind.DOUBT
        if made := await effect.wait(
            asking.reason(log, request), subject=request["id"], until=until, blocks=blocks
        ):
            return made
        if expires_at is not None and expires_at <= effect.now():
            # Expiry competes with people on the request's row. Whoever wins sends the message.
            await log.commit()
            run = log.run
            await decide(
                log.store, run.tenant, run.lineage, request["id"], EXPIRED, required=True, patience=math.inf
            )
            expires_at = None
