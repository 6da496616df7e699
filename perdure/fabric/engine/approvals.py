"""Which of the approvals that a call needs is still missing. Nothing here does I/O.

Rules only add up: each addressee gives an approval of its own, and no two come from one person, unless that
is an owner. `given` are the events that closed the call's requests since its arguments last changed.
"""

from collections.abc import Sequence

from perdure.fabric.log.events import RequestClosed
from perdure.fabric.storage.store import Data
from perdure.kernel.core.identity import ROLE, Trust
from perdure.kernel.tools.tool import Approval


def missing(needed: Sequence[Approval], given: Sequence[RequestClosed]) -> Approval | None:
    for approval in needed:
        if sum(_satisfies(each, approval) for each in given) < approval.count:
            return approval
    return None


def _satisfies(given: RequestClosed, approval: Approval) -> bool:
    # An edit or a deploy can bring in a rule that does not allow what the first one did.
    return given["to"] == approval.to and (approval.allow_self or not given.get("own_run"))


def other_approvers(asked: Approval, needed: Sequence[Approval], given: Sequence[RequestClosed]) -> list[str]:
    """Who cannot give this approval: those who have given another, or are named to give one."""
    to = asked.to
    gave = [each["by"] for each in given if each["to"] != to or asked.count > 1]
    named = [each.to for each in needed if each.to and each.to != to and not each.to.startswith(ROLE)]
    return sorted({*gave, *named})


def is_override(decision: Data, given: Sequence[RequestClosed]) -> bool:
    """Whether an owner is giving a second approval of one call."""
    return decision.get("trust") == Trust.OWNER and any(each["by"] == decision["by"] for each in given)


def edit_note(given: Sequence[RequestClosed]) -> str:
    """What to tell an approver, who may have agreed to other arguments a moment ago."""
    return f"{given[0]['by']} changed the arguments." if given and "arguments" in given[0] else ""
