"""What a model is told between its steps: more input, or that its budget is nearly spent."""

from typing import Any

from perdure.fabric import history
from perdure.fabric.mailbox import STEER
from perdure.fabric.runlog import RunLog
from perdure.kernel.core.content import ChatMessage
from perdure.kernel.messaging.events import EventKind as Kind


def steer(log: RunLog, step: int) -> None:
    while mail := log.take(STEER):
        _note(log, Kind.RUN_STEERED, step, input=mail["input"], caller=mail["caller"])


def warn(log: RunLog, step: int, spent: str) -> None:
    if not log.ledger.warned:
        message = f"[The {spent} budget for this request is nearly spent. Wrap up, and give your answer now.]"
        _note(log, Kind.BUDGET_WARNED, step, budget=spent, message=message)


def _note(log: RunLog, kind: Kind, step: int, **data: Any) -> None:
    log.record(kind, step=step, label=f"note:{step}.{len(log.ledger.notes.get(step, ()))}", **data)


def heard(log: RunLog, step: int) -> list[ChatMessage]:
    notes = log.ledger.notes.get(step, ())
    return [history.message(log.run.id, each.kind, each.data, log.store.codec) for each in notes]
