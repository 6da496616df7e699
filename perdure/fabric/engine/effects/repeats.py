"""Finds the earlier call that a `once` call would repeat, and has it settled first.

That is an unconfirmed call (see `log/unconfirmed.py`), or one that the body has given up and whose tool is
still running. Either can turn up at any `await`, so `tool.py` looks while it prepares, and again as it
records the intent.
"""

from typing import Any

from perdure.agents.delegation import AgentTool
from perdure.fabric.engine.effects.call import Call
from perdure.fabric.engine.effects.doubt import DoubtRules
from perdure.fabric.engine.effects.earlier_attempt import EarlierAttempt
from perdure.fabric.engine.effects.stopped_child import child_being_given_up, read_stopped_children
from perdure.fabric.engine.in_flight import GIVEN_UP
from perdure.fabric.log.outcomes import Outcome
from perdure.fabric.log.unconfirmed import UnconfirmedCall, refusal_mark


async def load_unconfirmed(call: Call[Any], is_from_model: bool) -> int:
    """Read the calls that other runs have left. Gives how many notes of stopped children that covers."""
    unconfirmed = call.log.progress.unconfirmed
    if is_from_model:
        await call.scope.prompt.earlier()  # the thread's earlier runs may have left calls
    notes = unconfirmed.notes_added
    if unconfirmed.unread_notes:
        await read_stopped_children(call, call.fingerprints())
    return notes


def call_in_the_way(call: Call[Any]) -> str | None:
    """The key of a call that the body has stopped waiting for, and whose outcome may hold this one up."""
    given_up = call.scope.in_flight.in_phase[GIVEN_UP]
    if not given_up:
        return None
    for other in given_up.values():
        if not isinstance(other, Call) or isinstance(other.tool, AgentTool):
            continue
        is_same_tool = other.name == call.name and not _is_bound_otherwise(call, other.key)
        if is_same_tool and not set(call.fingerprints()).isdisjoint(other.fingerprints()):
            return other.key
    return child_being_given_up(call.scope)


def repeated(call: Call[Any]) -> UnconfirmedCall | None:
    """The unconfirmed call that this one would try again."""
    unconfirmed = call.log.progress.unconfirmed
    if not unconfirmed:
        return None
    run_id = call.log.run.id

    def is_other(earlier: UnconfirmedCall) -> bool:
        return earlier["run"] == run_id and _is_bound_otherwise(call, earlier["key"])

    mark = refusal_mark(run_id, call.key)
    return unconfirmed.repeated_by(call.name, [*call.fingerprints(), mark], is_other)


def _is_bound_otherwise(call: Call[Any], key: str) -> bool:
    """Whether this run's call with that key went to another object, such as another account's client."""
    bindings = call.log.progress.unconfirmed.bindings
    ours = bindings.get(call.key)
    theirs = bindings.get(key)
    return bool(ours and theirs and ours.differs(theirs))


async def settle(call: Call[Any], rules: DoubtRules, earlier: UnconfirmedCall) -> Outcome | None:
    """What becomes of the call once `earlier` is settled. None if another call saw to that: look again."""
    askers = call.log.progress.unconfirmed.askers
    asker = askers.get(earlier["id"], call.key)
    if asker != call.key and asker in call.scope.in_flight.effects:  # one question for a person is enough
        await call.wait_for(asker, f"an earlier call of {call.name} to be settled")
        return None
    askers[earlier["id"]] = call.key
    equal = not set(earlier["fingerprints"]).isdisjoint(call.fingerprints())
    if refusal_mark(call.log.run.id, call.key) in earlier["fingerprints"]:
        # It may be the same in other words. So the earlier result will do only if a person says so.
        equal = True
        earlier = {**earlier, "superseded": True}
    return await EarlierAttempt(call, rules, earlier, equal).outcome()
