"""What the driver does next. This is a pure function, so a test can try every combination."""

from enum import StrEnum
from typing import NamedTuple


class RunView(NamedTuple):
    """All that the choice depends on."""

    lease_lost: bool
    body_over: bool
    """The body has returned or raised, or the run is ended without it: by force, or by a fatal error."""
    cancel_pending: bool
    has_uninterruptible_call: bool
    wait_is_due: bool
    draining: bool
    steering_blocked_by_approval: bool
    has_running_effects: bool


class Step(StrEnum):
    SEND_LATE_RESULTS = "send late results"
    GIVE_UP_CALLS = "give up calls"
    FINISH = "finish"
    ASK_CALLS_TO_STOP = "ask calls to stop"
    DELIVER_CANCEL = "deliver the cancel"
    END_WAIT = "end a wait"
    WITHDRAW_APPROVALS = "withdraw approvals"
    SLEEP = "sleep"
    PARK = "park"


def next_step(run: RunView) -> Step:
    """The first rule that applies wins."""
    if run.lease_lost:
        return Step.SEND_LATE_RESULTS
    # Neither an ending nor a cancel overtakes a `once` call, whose outcome would then be unknown.
    if run.body_over:
        return Step.GIVE_UP_CALLS if run.has_uninterruptible_call else Step.FINISH
    if run.cancel_pending:
        return Step.ASK_CALLS_TO_STOP if run.has_uninterruptible_call else Step.DELIVER_CANCEL
    if run.wait_is_due and not run.draining:
        return Step.END_WAIT
    if run.steering_blocked_by_approval:
        return Step.WITHDRAW_APPROVALS
    return Step.SLEEP if run.has_running_effects else Step.PARK
