"""Recording what came of an attempt: in the run's log, or by a message to a run that holds it in doubt."""

import math

from perdure.fabric.dispatch.requests import decide
from perdure.fabric.log.changes import Draft
from perdure.fabric.log.ledger import Trail
from perdure.fabric.log.runlog import RunLog
from perdure.fabric.log.store import Data, Store
from perdure.kernel.core.errors import Unstorable
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord


def result_event(log: RunLog, trail: Trail, outcome: Data, more: Data) -> Draft:
    """The event for an outcome that is done or failed."""
    data = {"key": trail.key, "tool": trail.tool, "attempt": trail.attempt, **more, **outcome}
    kind = Kind.TOOL_COMPLETED if data.pop("outcome") == "done" else Kind.TOOL_FAILED
    try:
        return log.draft(kind, data, f"The result of {data['tool']}")
    except Unstorable as error:
        return result_event(log, trail, _unstorable(error), more)


def _unstorable(error: Unstorable) -> Data:
    """The outcome of a call that ran. `final` keeps even a resume from running it again."""
    message = f"The call ran and took effect, so do not repeat it. {error}"
    return {"outcome": "failed", "type": "Unstorable", "message": message, "final": True}


async def settle_doubt(
    store: Store, run: RunRecord, doubt: str, outcome: Data, required: bool = False
) -> None:
    """Tell a run the outcome of an attempt that it holds, or will hold, in doubt."""
    try:
        store.codec.encode(outcome, "Its result")
    except Unstorable as error:
        outcome = _unstorable(error)
    decision = {"by": "late result", **outcome}
    await decide(store, run.tenant, run.lineage, doubt, decision, required=required, patience=math.inf)
