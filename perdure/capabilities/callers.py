"""Keeping one caller's data from another's."""

import hashlib

from perdure.kernel.core.errors import NotAllowed
from perdure.kernel.core.identity import DEFAULT_TENANT, OWNER, Caller, RunMeta, Trust

# The kinds of scope. `forget` clears a person's scope of each.
MEMORIES = "memories"
FACTS = "caller"

CREDENTIALS_SHELF = "credentials"
"""The records that hold callers' tokens for other systems. `forget` removes those with a person's prefix."""


def scope_of(caller: Caller, kind: str) -> str:
    """The name under which a caller's data is kept. A user whose id is "owner" is not the owner."""
    return kind if (caller.id, caller.trust) == (OWNER.id, OWNER.trust) else f"{kind}/{caller.id}"


def credentials_prefix(caller: Caller) -> str:
    """A digest, so that no caller's prefix begins with another's."""
    return hashlib.sha256(scope_of(caller, CREDENTIALS_SHELF).encode()).hexdigest() + "/"


def is_operator(meta: RunMeta) -> bool:
    """Whether the caller runs the service. The owner of another tenant may be a customer."""
    return meta.caller.trust is Trust.OWNER and meta.tenant == DEFAULT_TENANT


def check_is_private(meta: RunMeta, in_groups: bool) -> None:
    """Raise where others would read what a caller said in private, unless the augment allows that."""
    if meta.in_group and not in_groups:
        raise NotAllowed("What you know of this person is closed in a group. Ask them to write in private.")
