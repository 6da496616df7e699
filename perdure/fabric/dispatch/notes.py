"""What a model is told between its steps: more input, or that its budget is nearly spent."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from perdure.fabric.dispatch.control import ALL
from perdure.fabric.log import history
from perdure.fabric.log.runlog import RunLog
from perdure.fabric.log.store import Data, Store
from perdure.fabric.log.subjects import STEER
from perdure.kernel.core.content import ChatMessage
from perdure.kernel.messaging.events import EventKind as Kind


def steer(log: RunLog, step: int) -> None:
    while mail := log.take(STEER):
        _note(log, Kind.RUN_STEERED, step, **mail)


async def steerings(store: Store, tenant: str, run_id: str) -> AsyncGenerator[Data, None]:
    """All the steering that the run has had. It moves from the inbox to the log, never back."""
    for message in await store.ask(lambda: store.backend.inbox.unread(tenant, run_id, 0, ALL)):
        if message.subject == STEER:
            yield store.codec.decode(message.data)
    async for entry in store.entries(tenant, run_id):
        if entry.kind == Kind.RUN_STEERED:
            yield await store.data(tenant, run_id, entry)


async def steering(store: Store, tenant: str, run_id: str, id: str) -> Data | None:
    """The steering with this id that the run has had."""
    async with aclosing(steerings(store, tenant, run_id)) as had:
        async for data in had:
            if data["id"] == id:
                return data
    return None


def warn(log: RunLog, step: int, spent: str) -> None:
    if not log.ledger.warned:
        message = f"[The {spent} budget for this request is nearly spent. Wrap up, and give your answer now.]"
        _note(log, Kind.BUDGET_WARNED, step, budget=spent, message=message)


def _note(log: RunLog, kind: Kind, step: int, **data: Any) -> None:
    log.record(kind, step=step, label=f"note:{step}.{len(log.ledger.notes.get(step, ()))}", **data)


def heard(log: RunLog, step: int) -> list[ChatMessage]:
    if not (notes := log.ledger.notes.get(step)):
        return []
    return [history.message(log.run.id, each.kind, each.data, log.store.codec) for each in notes]
