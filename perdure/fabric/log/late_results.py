"""The outcomes of `once` calls that cannot go into the log, and go to their run as messages.

A worker can lose its lease while a tool runs. The next worker finds an intent with no outcome, and puts the
call in doubt. But the first worker does learn the outcome, so it sends that to the run, which settles the
doubt without a person. The same serves a thread that finishes after its timeout.
"""

from collections import deque
from dataclasses import replace

from perdure.fabric.log.decisions import decide
from perdure.fabric.log.effect_progress import AttemptId
from perdure.fabric.log.outcomes import LATE_RESULT, Done, Outcome, Unknown, to_message
from perdure.fabric.log.recording import recording
from perdure.fabric.log.requests import outcome_subject
from perdure.fabric.log.results import unstorable
from perdure.fabric.log.writer import RunLog
from perdure.fabric.storage.store import Data, Store
from perdure.fabric.storage.subjects import ENDED
from perdure.kernel.core.errors import Unstorable
from perdure.kernel.runtime.records import RunRecord


class LateResults:
    """Holds each outcome from the tool's return until the commit of the event that records it."""

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._outcomes: deque[tuple[int, AttemptId, Outcome]] = deque()
        """Each with the place that its event has among those that the log has recorded."""
        self._unknown: list[tuple[AttemptId, Unknown]] = []

    def keep(self, attempt: AttemptId, outcome: Outcome | Unknown) -> None:
        """Call this just before the outcome is recorded."""
        if isinstance(outcome, Unknown):
            self._unknown.append((attempt, outcome))
            return
        while self._outcomes and self._outcomes[0][0] <= self._log.committed:
            self._outcomes.popleft()
        self._outcomes.append((self._log.recorded + 1, attempt, outcome))

    async def send(self) -> None:
        """Send those that were never committed. The lease is lost."""
        log = self._log
        while self._outcomes or self._unknown:
            outcome: Outcome | Unknown
            if self._outcomes:
                place, attempt, outcome = self._outcomes.popleft()
                if place <= log.committed:
                    continue
            else:
                attempt, outcome = self._unknown.pop(0)
            await send_outcome(log.store, log.run, outcome_subject(log, attempt), outcome)


def as_message(store: Store, run: RunRecord, outcome: Outcome) -> Data:
    """The outcome with its result in the run's format. Raises `Unstorable`."""
    if isinstance(outcome, Done):
        stored = recording(run.format, store.codec).stored(outcome.result, "Its result")
        outcome = replace(outcome, result=stored)
    return to_message(outcome)


async def send_outcome(
    store: Store, run: RunRecord, doubt: str, outcome: Outcome | Unknown, required: bool = False
) -> None:
    """Tell a run what came of an attempt that it holds, or will hold, in doubt."""
    if isinstance(outcome, Unknown):
        # That the attempt is over is worth knowing too, as `quiet` counts from then.
        ended = store.message(run.id, ENDED + doubt, {"outcome": "unknown"}, ENDED + doubt)
        await store.send(run.tenant, run.id, run.lineage[0], deliver=(ended,))
        return
    try:
        message = as_message(store, run, outcome)
        store.codec.encode(message, "Its result")
    except Unstorable as problem:
        message = to_message(unstorable(problem))
    await decide(store, run.tenant, run.lineage, doubt, {"by": LATE_RESULT, **message}, required=required)
