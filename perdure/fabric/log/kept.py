"""What a rewind keeps of a log: copies of the effects that had finished before an event.

A replay hands the copies to the body like any other results. But they are only a record. The children and
the requests that they name are the original's, so nothing in them may make the rewind wait for one of those,
cancel it or try it again.
"""

from collections.abc import Sequence
from typing import Any

from perdure.agents.values import unvalidated
from perdure.fabric.log import events
from perdure.fabric.log.events import RESULTS, DecodedEvent, LeftBehind
from perdure.fabric.log.progress import undone_by_resumes
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord

_BEGINNINGS = (Kind.TOOL_STARTED, Kind.CHILD_STARTED)
_OF_THE_RUN = (Kind.RUN_RESTARTED, Kind.RUN_STEERED, Kind.CONTEXT_INJECTED, Kind.VALUE_RECORDED)
"""A summary is not among them, as it may cover messages that the thread no longer shows. It is made anew."""

_LEFT_OUT = frozenset({"unconfirmed", "settles", "confirms", "completed", "sent"})
"""`precedents.py` answers for the original's calls, and the original's log for its prompts."""


def copies(run: RunRecord, before: Sequence[DecodedEvent]) -> list[DecodedEvent]:
    """`before` are the run's events from its first, up to the one from which the rewind goes on."""
    restarts = [index for index, event in enumerate(before) if event.kind == Kind.RUN_RESTARTED]
    kept: list[int] = []
    for start, end in zip([0, *restarts], [*restarts, len(before)], strict=True):  # keys begin again in each
        kept += [start + index for index in _finished(before[start:end])]
    _check_no_clean_up(run, before, kept)
    return [_copy(run, index + 1, before[index]) for index in kept]


def _finished(stored: Sequence[DecodedEvent]) -> list[int]:
    """The positions of the results that the body was handed, and of what goes with them."""
    undone = undone_by_resumes(stored)
    begun: dict[str, int] = {}
    kept = []
    for index, event in enumerate(stored):
        if event.kind in _OF_THE_RUN:
            kept.append(index)
        elif event.kind in _BEGINNINGS:
            begun[event.data["key"]] = index
        elif event.kind in RESULTS and index not in undone and not event.data.get("closed"):
            kept.append(index)
            if event.data["key"] in begun:
                kept.append(begun.pop(event.data["key"]))
    return sorted(kept)


def _check_no_clean_up(run: RunRecord, before: Sequence[DecodedEvent], kept: Sequence[int]) -> None:
    """The rewind is not cancelled, so its body would never ask for the effects of a clean-up."""
    cancels = [index for index, event in enumerate(before) if event.kind == Kind.RUN_CANCELLING]
    if cancels and any(index > cancels[0] and before[index].kind in RESULTS for index in kept):
        raise InvalidInput(
            f"Run {run.id} was cancelled at event {cancels[0] + 1}, and then cleaned up. "
            "Rewind it to that event, or to an earlier one."
        )


def _copy(run: RunRecord, seq: int, event: DecodedEvent) -> DecodedEvent:
    data: dict[str, Any] = {name: value for name, value in event.data.items() if name not in _LEFT_OUT}
    data.setdefault("copied_from", events.place(run.id, seq))
    if "usage" in data:
        data["usage"] = {}  # it is paid for, and counted, in the original
    if event.kind in (Kind.TOOL_FAILED, Kind.CHILD_FAILED):
        data["final"] = True
    if event.kind in (Kind.SIGNAL_RECEIVED, Kind.QUESTION_ANSWERED) and run.format == 1:
        data["value"] = unvalidated(data["value"])
    return DecodedEvent(event.kind, event.at, data)


def left_behind(kept: Sequence[DecodedEvent]) -> dict[str, LeftBehind]:
    """The children of which the body has a handle, and no outcome yet."""
    children: dict[str, LeftBehind] = {}
    for event in kept:
        child = event.data.get("child", "")
        if event.kind == Kind.RUN_RESTARTED:
            children.clear()
        elif event.kind == Kind.CHILD_ACKNOWLEDGED and event.data["key"].startswith("start:"):
            children[child] = {"messages": 0, "cancelled": False}
        elif event.kind in events.CHILD_ENDINGS:
            children.pop(child, None)
        elif event.kind in (Kind.CHILD_SIGNALLED, Kind.CHILD_CANCELLING) and child in children:
            children[child]["messages"] += 1
            children[child]["cancelled"] |= event.kind == Kind.CHILD_CANCELLING
    return children
