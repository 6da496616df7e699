"""What a model is told between its steps: more input, or that its budget is nearly spent."""

from typing import cast

from perdure.fabric.log import history
from perdure.fabric.log.events import BUDGET_WARNED, RUN_STEERED, Note, Steering
from perdure.fabric.log.writer import RunLog
from perdure.fabric.storage.subjects import STEER
from perdure.kernel.core.content import ChatMessage


def take_steering(log: RunLog, step: int) -> None:
    """Move the steering in the mailbox to the log, for the model call `step` to hear."""
    while steering := log.take(STEER):
        log.record(RUN_STEERED({**_next_note(log, step), **cast(Steering, steering)}))


def warn_of_budget(log: RunLog, step: int, spent: str) -> None:
    if not log.progress.warned:
        message = f"[The {spent} budget for this request is nearly spent. Wrap up, and give your answer now.]"
        log.record(BUDGET_WARNED({**_next_note(log, step), "budget": spent, "message": message}))


def _next_note(log: RunLog, step: int) -> Note:
    return {"step": step, "label": f"note:{step}.{len(log.progress.notes.get(step, ()))}"}


def injected_messages(log: RunLog, step: int) -> list[ChatMessage]:
    if not (notes := log.progress.notes.get(step)):
        return []
    return [history.message(log.run.id, kind, data, log.store.codec) for kind, data in notes]
