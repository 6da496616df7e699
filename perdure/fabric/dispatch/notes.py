"""What a model is told between its steps: more input, or that its budget is nearly spent."""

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


async def steering(store: Store, tenant: str, run_id: str, id: str) -> Data | None:
    """The steering with this id that the run has had. It moves from the inbox to the log, never back."""
    inbox, events = store.backend.inbox, store.backend.events
    for message in await store.ask(lambda: inbox.unread(tenant, run_id, 0, ALL)):
        if message.subject == STEER and (data := store.codec.decode(message.data))["id"] == id:
            return dict(data)
    for entry in await store.ask(lambda: events.read(tenant, run_id, 0, ALL)):
        if entry.kind == Kind.RUN_STEERED and (data := await store.data(tenant, run_id, entry))["id"] == id:
            return dict(data)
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
