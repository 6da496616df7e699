"""The engine's three tables, over every combination: a run's moves, an effect's phases, and the next step."""

from itertools import product
from types import SimpleNamespace

import pytest

from perdure import Status
from perdure.fabric.engine.in_flight import LEGAL_MOVES, InFlight, Phase
from perdure.fabric.engine.next_step import RunView, Step, next_step
from perdure.fabric.states import MOVES, IllegalMove, Move, transition
from perdure.fabric.storage.hints import WakeFlag

VIEWS = [RunView(*flags) for flags in product([False, True], repeat=len(RunView._fields))]


def views_with(*steps):
    return [view for view in VIEWS if next_step(view) in steps]


def test_every_step_is_taken_for_some_run():
    assert {next_step(view) for view in VIEWS} == set(Step)


def test_a_lost_lease_comes_before_all_else():
    assert views_with(Step.SEND_LATE_RESULTS) == [view for view in VIEWS if view.lease_lost]


def test_no_ending_and_no_cancel_overtakes_an_uninterruptible_call():
    assert not any(view.has_uninterruptible_call for view in views_with(Step.FINISH, Step.DELIVER_CANCEL))


def test_a_body_that_is_over_is_only_wound_up():
    over = [view for view in VIEWS if view.body_over and not view.lease_lost]
    assert views_with(Step.FINISH, Step.GIVE_UP_CALLS) == over


def test_a_pending_cancel_is_never_put_off_for_anything_else():
    pending = [view for view in VIEWS if view.cancel_pending and not (view.lease_lost or view.body_over)]
    assert views_with(Step.DELIVER_CANCEL, Step.ASK_CALLS_TO_STOP) == pending


def test_only_a_wait_that_is_due_is_ended_and_none_by_a_draining_worker():
    assert all(view.wait_is_due and not view.draining for view in views_with(Step.END_WAIT))


def test_a_run_sleeps_or_parks_only_with_nothing_to_do():
    for view in views_with(Step.SLEEP, Step.PARK):
        assert view.draining or not view.wait_is_due
        assert not view.steering_blocked_by_approval
        assert (next_step(view) is Step.SLEEP) == view.has_running_effects


@pytest.mark.parametrize("move, status", list(product(Move, Status)))
def test_a_transition_is_given_only_as_the_table_allows(move, status):
    if status in MOVES[move].sources and move is not Move.CLAIM:
        assert transition(move, status).status is MOVES[move].target
    else:
        with pytest.raises(IllegalMove):
            transition(move, status)


def test_an_ended_run_moves_only_when_it_or_its_parent_is_resumed():
    from_ended = [(move, each) for move, rule in MOVES.items() for each in rule.sources if each.ended]
    assert from_ended == [(Move.RESUME, Status.FAILED), (Move.TAKE_BACK, Status.CANCELLED)]


def test_every_phase_can_be_reached_and_leads_to_an_end():
    def reachable(phase):
        found = {phase}
        for _ in Phase:
            found |= {after for each in found for after in LEGAL_MOVES[each]}
        return found

    assert reachable(Phase.ASKED) == set(Phase)
    assert all(reachable(phase) & {Phase.CLOSED, Phase.ANSWERED} for phase in Phase)


def test_an_effect_that_was_stopped_cannot_run_again():
    in_flight = InFlight(SimpleNamespace(wake=WakeFlag()))
    effect = SimpleNamespace(key="timer:1", phase=Phase.ASKED)
    in_flight.add(effect)
    in_flight.move(effect, Phase.STOPPED)
    with pytest.raises(AssertionError, match="from stopped to running"):
        in_flight.move(effect, Phase.RUNNING)
