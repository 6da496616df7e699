"""Finds out what a child had done, when the run that stopped it has not heard its outcome.

That run leaves only a note of the child (`results.stopped_child`), and its `once` calls are read from its
log when a later call might repeat one. A call of that child again waits until it has ended. A call of a
tool waits only while the child is running an equal one, so that a fallback is not held up.
"""

from collections.abc import Sequence
from typing import NamedTuple

from perdure.agents.delegation import AgentTool
from perdure.fabric.engine.effects.base import BaseEffect
from perdure.fabric.engine.effects.call import Call
from perdure.fabric.engine.effects.doubt import polling_pause
from perdure.fabric.engine.in_flight import GIVEN_UP
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.engine.wait_queue import Wait
from perdure.fabric.log.results import for_parent, unconfirmed
from perdure.fabric.log.unconfirmed import UnconfirmedCall
from perdure.fabric.log.writer import RunLog
from perdure.kernel.runtime.records import Status
from perdure.kernel.tools.tool import Effect


def child_being_given_up(scope: RunScope) -> str | None:
    """The key of a call that was given up while its child was being started. Its note is yet to come."""
    for key, effect in scope.in_flight.in_phase[GIVEN_UP].items():
        if isinstance(effect, Call) and isinstance(effect.tool, AgentTool):
            return key
    return None


async def calls_of_stopped_child(effect: BaseEffect, child: str) -> Sequence[UnconfirmedCall]:
    """What the child would tell its parent of its calls. Nothing, if it has been erased."""
    while (found := await _read(effect, child)) and not found.ended:
        await _pause(effect, child)
    return found.calls if found else ()


async def read_stopped_children(effect: BaseEffect, fingerprints: Sequence[str]) -> None:
    """Add their calls to the run's unconfirmed ones, before a call with these fingerprints begins."""
    calls = effect.log.progress.unconfirmed
    read: set[str] = set()
    await effect.log.commit()  # from its cancel on, a child begins nothing but its clean-up
    while notes := [note for id, note in calls.unread_notes.items() if id not in read]:
        for note in notes:
            while (found := await _read(effect, note["run"])) and not found.running.isdisjoint(fingerprints):
                await _pause(effect, note["run"])
            read.add(note["id"])
            calls.read_note(note, found.calls if found else (), ended=not found or found.ended)


class _Found(NamedTuple):
    calls: Sequence[UnconfirmedCall]
    ended: bool
    running: set[str]
    """The fingerprints of the `once` calls that the child has begun, and that have no outcome yet."""


async def _read(effect: BaseEffect, child: str) -> _Found | None:
    store = effect.log.store
    run = await store.runs.get(effect.log.run.tenant, child)
    if run is None:
        return None
    log = await RunLog.load(store, run)
    begun = [
        each for each in log.progress.effects.values() if each.running == Effect.ONCE and not each.closed
    ]
    running = {each for call in begun for each in unconfirmed(log, call, "")["fingerprints"]}
    # The child counts as cancelled even if it completed, as nobody got its result.
    return _Found(for_parent(log, Status.CANCELLED).get("unconfirmed", ()), run.status.ended, running)


async def _pause(effect: BaseEffect, child: str) -> None:
    """The child's outcome may go to another run, so this one polls."""
    until = effect.now() + polling_pause(effect.now() - effect.log.progress.started_at)
    await effect.wait(Wait(f"an earlier child, {child}, to stop", until=until))
