"""Finding out what a child had done, when the run that stopped it ended without hearing its outcome.

That run leaves only a note of the child (`outcomes.stopped_child`). A later call that would try the child
again waits here until it has ended, and reads its `once` calls from its log.
"""

import math
from datetime import UTC, datetime
from uuid import UUID

from perdure.fabric.dispatch.outcomes import for_parent
from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.log.ledger import Ledger
from perdure.fabric.log.runlog import RunLog
from perdure.fabric.log.store import Data
from perdure.kernel.runtime.records import Status


async def calls_of_stopped_child(effect: Effect, child: str) -> Data:
    """What the child would tell its parent of its calls. Nothing, if it has been erased."""
    store, tenant = effect.log.store, effect.log.run.tenant
    while run := await store.ask(lambda: store.backend.runs.get(tenant, child), math.inf):
        if not run.status.ended:
            # Its outcome goes to another run, so this one polls: soon at first, then once a minute.
            pause = min(max(1, (effect.now() - effect.log.ledger.started_at) / 4), 60)
            await effect.wait(f"an earlier child, {child}, to stop", until=effect.now() + pause)
            continue
        log = RunLog(store, run)
        try:
            await log.load()
            _recall_generated(log.ledger)
            return for_parent(log, Status.CANCELLED)  # even if it completed, nobody got its result
        finally:
            log.close()
    return {}


def _recall_generated(ledger: Ledger) -> None:
    """Its body is not replayed here, so the values that fingerprints leave out are taken from the log."""
    for name, value in ledger.marks.items():
        if not name.startswith("value:"):
            continue
        if isinstance(value, str):
            ledger.generated.add(UUID(value))
        elif isinstance(value, int | float):  # `ctx.random()` is below 1, and `ctx.now()` is not
            ledger.generated.add(value if value < 1 else datetime.fromtimestamp(value, UTC))
