"""Who may settle a request. These rules hold in process, on the command line and over a network.

A client applies them, so that a refusal reaches whoever is deciding. The worker applies them to an approval
again, because only it surely has today's code.
"""

from perdure.fabric.storage.store import Data
from perdure.kernel.core.identity import OWNER, ROLE, Caller, Trust
from perdure.kernel.runtime.records import RequestKind


def is_addressee(caller: Caller, to: str | None) -> bool:
    """A request without `to` is addressed to the owners, who may also settle any other."""
    return caller.trust is Trust.OWNER or to in caller.addresses


def approver(decision: Data) -> Caller:
    """Who made a decision. Format 1 did not record their trust."""
    return Caller(decision["by"], decision.get("trust", "owner" if decision["by"] == OWNER.id else "user"))


def is_self_approval(request: Data, approver: str) -> bool:
    """Whether only a role entitles somebody for whom the run asks. One who is named is meant to confirm."""
    by_role = (request["to"] or "").startswith(ROLE)
    return by_role and approver in (request["caller"], *request.get("requesters", ()))


def excluded(request: Data) -> tuple[str, ...]:
    """The ids of those who may not give this approval even as its addressees, unless they are owners."""
    if request["kind"] != RequestKind.APPROVAL:
        return ()
    askers = [] if request.get("allow_self") else [request["caller"], *request.get("requesters", ())]
    own = [each for each in askers if is_self_approval(request, each)]
    return tuple(sorted({*own, *request.get("other_approvers", ())}))


def objection(request: Data, by: Caller, edits: bool, needed: Trust | None) -> str | None:
    """Why this addressee may not approve. `needed` is the tool's trust in today's code, if known."""
    if by.trust is Trust.OWNER:
        return None
    # Format 1 recorded only whether the tool needed an owner.
    when_asked = Trust(request.get("trust") or ("owner" if request.get("owner_only") else "public"))
    if needed is Trust.OWNER and when_asked is not Trust.OWNER:
        return f"{request['tool']} has come to need owner trust since this was asked."
    needed = needed or when_asked
    if edits and not by.trust.reaches(needed):
        return f"An edit is as good as a call, and {request['tool']} needs {needed} trust."
    if request["to"] is None:
        return "It is for an owner to give."
    if by.id in request.get("other_approvers", ()):
        return "Another of this call's approvals is theirs, and each needs a different person."
    if is_self_approval(request, by.id) and not request.get("allow_self"):
        return "The run is their own. Approval(allow_self=True) would allow that."
    return None
