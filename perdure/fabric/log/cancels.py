"""The two kinds of cancel, and which of them counts.

A cancel from a client, or from a handle's `cancel()`, is final. All of those have one message id, so a run
gets at most one. But a parent also cancels the children that it stops waiting for, as when a sibling has
failed. If the parent is resumed it wants them back, so such a cancel can be taken back.

That cancel carries `given_up_at`, its place in the parent's log. A parent takes back only the cancels up to
where its own log stands. So a worker that has lost the parent's lease cannot undo its successor's cancel.
"""

from typing import cast

from perdure.fabric.log.events import Cancel
from perdure.fabric.log.writer import RunLog
from perdure.fabric.storage.subjects import CANCEL, CHILD, FORCE

_GIVEN_UP = "Its parent no longer waits for it."


def the_cancel(log: RunLog) -> Cancel | None:
    """Of those that the run has had or has fetched: a final one, or else the latest."""
    cancels = [cast(Cancel, each.data) for subject in (FORCE, CANCEL) for each in log.mailbox.all(subject)]
    if log.progress.cancel:
        cancels.append(log.progress.cancel)
    final = next((each for each in cancels if "given_up_at" not in each), None)
    return final or max(cancels, key=lambda each: each["given_up_at"], default=None)


def cancel_child(log: RunLog, child: str) -> None:
    running = log.progress.children.running
    if child in running and not log.mailbox.peek(CHILD + child):
        own = the_cancel(log)
        if own and "given_up_at" not in own:  # this run will never be resumed
            log.send(child, CANCEL, {"reason": _GIVEN_UP}, CANCEL)
        else:
            place = log.end + 1
            log.send(child, CANCEL, {"reason": _GIVEN_UP, "given_up_at": place}, f"{CANCEL}/{place}")
    running.discard(child)
