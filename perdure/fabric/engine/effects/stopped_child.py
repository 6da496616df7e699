"""Finding out what a child had done, when the run that stopped it has not heard its outcome.

That run leaves only a note of the child (`outcomes.stopped_child`), and its `once` calls are read from its
log when a later call might repeat one. A call of that child again waits until it has ended. A call of a
tool waits only while the child is running an equal one, so that a fallback is not held up.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from perdure.fabric.dispatch.outcomes import for_parent, unconfirmed
from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.log.runlog import RunLog
from perdure.fabric.log.store import Data
from perdure.kernel.runtime.records import Status


async def wait_for_children_given_up(effect: Effect) -> None:
    """A child that was given up while its start was being committed leaves its note only after that."""
    while key := next((key for key, each in effect.execution.given_up.items() if each.starts_child), None):
        await effect.wait_for(key, "an earlier child to be stopped")


async def calls_of_stopped_child(effect: Effect, child: str) -> Data:
    """What the child would tell its parent of its calls. Nothing, if it has been erased."""
    while (found := await _read(effect, child)) and not found.ended:
        await _pause(effect, child)
    return found.report if found else {}


async def read_stopped_children(effect: Effect, fingerprints: Sequence[str]) -> None:
    """Add their calls to the run's unconfirmed ones, before a call with these fingerprints begins."""
    calls, read = effect.log.ledger.unconfirmed, set[str]()
    await effect.log.commit()  # from its cancel on, a child begins nothing but its clean-up
    while notes := [note for id, note in calls.unread_notes.items() if id not in read]:
        for note in notes:
            while (found := await _read(effect, note["run"])) and not found.running.isdisjoint(fingerprints):
                await _pause(effect, note["run"])
            read.add(note["id"])
            calls.read_note(
                note, found.report.get("unconfirmed", ()) if found else (), not found or found.ended
            )


class _Found(NamedTuple):
    report: Data
    ended: bool
    running: set[str]
    """The fingerprints of the `once` calls that it has begun, and that have no outcome yet."""


async def _read(effect: Effect, child: str) -> _Found | None:
    store, tenant = effect.log.store, effect.log.run.tenant
    run = await store.ask(lambda: store.backend.runs.get(tenant, child), math.inf)
    if run is None:
        return None
    log = RunLog(store, run)
    try:
        await log.load()
        begun = [each for each in log.ledger.trails.values() if each.running == "once" and not each.closed]
        running = {each for trail in begun for each in unconfirmed(log, trail, "")["fingerprints"]}
        # It counts as cancelled even if it completed, as nobody got its result.
        return _Found(for_parent(log, Status.CANCELLED), run.status.ended, running)
    finally:
        log.close()


async def _pause(effect: Effect, child: str) -> None:
    """The child's outcome may go to another run, so this one polls: soon at first, then once a minute."""
    pause = min(max(1, (effect.now() - effect.log.ledger.started_at) / 4), 60)
    await effect.wait(f"an earlier child, {child}, to stop", until=effect.now() + pause)
