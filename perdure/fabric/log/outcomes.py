"""What can come of one attempt of a tool.

The same three outcomes come from the tool itself, from its `reconcile`, and from a person who settles a
doubt. The last two, and a worker that has lost its lease, send theirs to the run as a message.
"""

from dataclasses import dataclass, field
from typing import Any, cast

from perdure.fabric.log.events import Error, OnceCalls, Risk, SameAsBefore, SettledBy
from perdure.fabric.storage.store import Data

LATE_RESULT = "late result"
"""Who has settled a doubt, if it was the worker that made the attempt."""

NO_RESULT = "The call took effect, as a person has confirmed. What it returned is not known."
"""What a model is shown then. It could take `null` for a failure, and make the call again."""


class Remarks(SettledBy, OnceCalls, total=False):
    """What an outcome adds to the event that records it."""

    note: str


@dataclass(slots=True)
class Done:
    result: Any
    remarks: Remarks = field(default_factory=Remarks)
    masked: Error | None = None
    """The tool's own error, if middleware gave the result in its place."""


@dataclass(slots=True)
class Failed:
    error: Error
    remarks: Remarks = field(default_factory=Remarks)


@dataclass(slots=True)
class TryAgain:
    """The attempt had no effect, or is safe to repeat. With `backoff`, it counts as one of the retries."""

    error: Error
    remarks: Remarks = field(default_factory=Remarks)
    backoff: bool = False
    same_as_before: SameAsBefore = field(default_factory=SameAsBefore)


@dataclass(slots=True)
class Unknown:
    """The attempt may or may not have happened. `ended_at` is None while it may still be running."""

    cause: str
    ended_at: float | None = None


Outcome = Done | Failed | TryAgain


def not_executed(message: str) -> Error:
    return {"type": "NotExecuted", "message": message}


def may_have_happened(failure: Data) -> bool:
    """`failure` is an event or a message that says that an attempt of a `once` tool failed."""
    if "risk" in failure:
        return bool(failure["risk"] != Risk.NONE)
    # It is a person's or `reconcile`'s word that the call failed, or else an error that format 1 stored.
    return bool(failure["type"] != "NotExecuted" and failure.get("by", LATE_RESULT) == LATE_RESULT)


def to_message(outcome: Outcome) -> Data:
    match outcome:
        case Done(result, remarks, masked):
            return {"outcome": "done", "result": result, **(masked or {}), **remarks}
        case Failed(error, remarks):
            return {"outcome": "failed", **error, **remarks}
        case TryAgain(error, remarks, backoff):
            return {"outcome": "retry", **error, **remarks, **({"backoff": True} if backoff else {})}


def from_message(message: Data) -> Outcome:
    error = cast(Error, {name: message[name] for name in Error.__annotations__ if name in message})
    remarks = cast(Remarks, {name: message[name] for name in Remarks.__annotations__ if name in message})
    match message["outcome"]:
        case "done":
            # The log's own record of a settled doubt leaves the result out.
            return Done(message.get("result"), remarks, error or None)
        case "retry":
            return TryAgain(error, remarks, message.get("backoff", False))
        case "failed":
            return Failed(error, remarks)
    why = f"Its doubt was {message['outcome']}."
    return Failed({"type": "OutcomeUnknown", "message": why, "risk": Risk.POSSIBLE}, remarks)
