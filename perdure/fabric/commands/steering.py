"""Finds the steering that a run has been sent."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import cast

from perdure.fabric.commands.control import ALL
from perdure.fabric.log.events import RUN_ENDINGS, Steering
from perdure.fabric.storage.store import Store
from perdure.fabric.storage.subjects import STEER
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord

_SETBACKS = (Kind.RUN_RECOVERED, Kind.RUN_ISOLATED, Kind.RUN_BLOCKED, Kind.RUN_RESUMED)
"""What can be logged between a run's decision to end and its ending, if its worker dies in between."""


def message_id(id: str) -> str:
    """That of the message which brings the steering with this id."""
    return f"{STEER}/{id}"


async def steerings(store: Store, tenant: str, run_id: str) -> AsyncGenerator[Steering, None]:
    """All the steering that the run has had.

    Steering moves from the inbox to the log and never back, so reading them in that order misses none.
    """
    for message in await store.inbox.unread(tenant, run_id, 0, ALL):
        if message.subject == STEER:
            yield store.codec.decode(message.data)
    async for entry in store.entries(tenant, run_id):
        if entry.kind == Kind.RUN_STEERED:
            yield cast(Steering, await store.data(tenant, run_id, entry))


async def steering(store: Store, tenant: str, run_id: str, id: str) -> Steering | None:
    """The steering with this id that the run has had."""
    async with aclosing(steerings(store, tenant, run_id)) as had:
        async for data in had:
            if data["id"] == id:
                return data
    return None


async def came_too_late(store: Store, tenant: str, run_id: str, id: str) -> bool:
    """Whether the run had decided how it ends before this steering came, and so will never hear it."""
    last = await store.events.last(tenant, run_id)
    # An ending that is not the last event has been undone by a resume, and the decision with it.
    skipped: tuple[str, ...] = (*RUN_ENDINGS, *_SETBACKS)
    while last and last.kind in skipped and last.seq > 2:
        [last] = await store.events.read(tenant, run_id, last.seq - 2, 1)
        skipped = _SETBACKS
    if last is None or last.kind != Kind.RUN_ENDING:
        return False
    unread = await store.inbox.unread(tenant, run_id, 0, ALL)
    return any(each.subject == STEER and store.codec.decode(each.data)["id"] == id for each in unread)


async def heard_by(store: Store, run: RunRecord) -> str | None:
    """The run that has been steered with this run's id, and so has had its input already.

    A start that times out is sent again. If the thread is busy by then, its input steers instead, and the
    first try can still reach the database afterwards.
    """
    other = await store.inbox.recipient(run.address, message_id(run.id))
    return None if other is None or await came_too_late(store, run.tenant, other, run.id) else other
