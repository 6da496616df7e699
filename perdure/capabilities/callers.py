"""Keeping one caller's data from another's."""

from perdure.kernel.core.identity import OWNER, Caller

# The kinds of scope. `forget` clears a person's scope of each.
MEMORIES = "memories"
FACTS = "caller"


def scope_of(caller: Caller, kind: str) -> str:
    """A user whose id happens to be "owner" is not the owner."""
    return kind if (caller.id, caller.trust) == (OWNER.id, OWNER.trust) else f"{kind}/{caller.id}"
