"""Whose a thread or an id is, for callers from a network, who choose those names themselves.

A run's id is its caller's. A thread is that of the caller who began it, unless it was begun as a shared one.
A name with a caller's prefix is that caller's even before it is used. Owners reach everything.

The log says all this, so erasing a thread frees its name. Only while a thread's first run is being stored
is there also a reservation, so that of two callers who come at once, one is refused.
"""

import hashlib
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from enum import StrEnum
from typing import Any, Final, NotRequired, TypedDict
from urllib.parse import quote

from perdure.fabric.commands.control import ALL
from perdure.fabric.log.events import RunStarted, Steering
from perdure.fabric.log.first_event import start_of
from perdure.fabric.storage.register import RecordSet
from perdure.fabric.storage.store import Store
from perdure.kernel.core.errors import InvalidInput, NotAllowed
from perdure.kernel.core.identity import OWNER, AgentId, Caller, Trust
from perdure.kernel.runtime.records import BENEATH

RESERVATIONS = "reservation"
RESERVED_FOR = 3600
"""The seconds until a worker removes the reservation of a start that failed. No start takes so long."""

LONGEST_LABEL = 64
"""A longer id is hashed in a prefix, to leave room for the name."""
_PREFIX = re.compile(r"@[^~]+~")

PRIVACY: Final = "privacy"
"""The field of a first event that holds a `Privacy`. Only a start that was checked here has it."""


class Privacy(StrEnum):
    PRIVATE = "private"
    SHARED = "shared"


class OwnerFields(TypedDict):
    """The part of a first event that says whose its thread is."""

    caller: Any
    privacy: NotRequired[str]


def prefix_of(caller: Caller) -> str:
    """How the names of a caller's threads and runs begin at a gateway. No prefix begins with another."""
    if caller.trust is Trust.OWNER:
        return ""
    label = quote(caller.id, safe=":@+").replace("~", "%7E")
    if len(label) > LONGEST_LABEL:
        label = "=" + hashlib.sha256(caller.id.encode()).hexdigest()[:40]
    return f"@{label}~"


def is_callers(start: RunStarted | Steering, caller: Caller) -> bool:
    """Whether a user made this start. A user who has an owner's id is not that owner."""
    return bool(start["caller"]["id"] == caller.id and start["caller"]["trust"] != Trust.OWNER)


def check_prefix(name: str, caller: Caller) -> None:
    if _PREFIX.match(name) and not name.startswith(prefix_of(caller)):
        raise NotAllowed(f"The name {name} is another caller's. Choose one that does not begin with @.")


def check_is_no_childs(thread: str) -> None:
    """Refuse the name of a child's thread, which holds the arguments and the result of a call."""
    if BENEATH in thread:
        raise InvalidInput(f"A thread's name cannot hold {BENEATH!r}, which marks a child's. Leave it out.")


async def for_copy(store: Store, thread: AgentId) -> OwnerFields:
    """The fields of a first event that make a copy of the thread the same caller's, or as shared."""
    start = await _deciding_start(store, thread)
    if start is None or "topic" in start:
        return {"caller": OWNER}
    fields: OwnerFields = {"caller": start["caller"]}
    if PRIVACY in start:
        fields[PRIVACY] = start[PRIVACY]
    return fields


async def check_thread(store: Store, thread: AgentId, caller: Caller, privacy: Privacy) -> bool:
    """Raise unless the user may use the thread. Returns whether nobody has it yet."""
    check_is_no_childs(thread.key)
    check_prefix(thread.key, caller)
    if thread.key.startswith(prefix_of(caller)):
        return False
    if (start := await _deciding_start(store, thread)) is None:
        return True
    if privacy is Privacy.SHARED:
        allowed = start.get(PRIVACY) != Privacy.PRIVATE
    else:
        allowed = _is_claim(start) and is_callers(start, caller)
    if not allowed:
        raise _refusal(thread, caller)
    return False


@asynccontextmanager
async def writing(store: Store, thread: AgentId, caller: Caller, privacy: Privacy) -> AsyncIterator[None]:
    """Raise unless the user may write to the thread, and keep it for them until the block has done so."""
    if not await check_thread(store, thread, caller, privacy):
        yield
        return
    records = RecordSet(store, thread.tenant, RESERVATIONS)
    key = store.codec.digest([thread.name, thread.key])
    mine = {"by": store.codec.digest([caller.id] if privacy is Privacy.PRIVATE else [])}
    while not await records.put(key, mine, None, await store.database_time() + RESERVED_FOR):
        if held := await records.get(key):
            if store.codec.decode(held.data) != mine:
                raise _refusal(thread, caller)
            break
    try:
        # Another caller may have reserved it, begun it and let go since the first check.
        await check_thread(store, thread, caller, privacy)
    except NotAllowed:
        await records.remove(key)
        raise
    yield
    # After an error it stays, as the same caller's other start may be relying on it.
    await records.remove(key)


async def _deciding_start(store: Store, thread: AgentId) -> RunStarted | None:
    """The first event of the thread's first run, or of its last if that was checked, which says the same."""

    async def start_of_oldest(limit: int) -> RunStarted | None:
        runs = await store.runs.find(thread.tenant, agent=thread.name, thread=thread.key, limit=limit)
        # A delayed run has no turn yet, and the clocks of two processes may disagree.
        oldest = min(runs, key=lambda run: (not run.turn, run.turn, run.created_at), default=None)
        return await start_of(store, oldest) if oldest else None

    last = await start_of_oldest(1)
    return last if last is None or PRIVACY in last else await start_of_oldest(ALL)


def _is_claim(start: RunStarted) -> bool:
    """Whether this start makes its thread its caller's. A publisher does not choose its followers' threads,
    and so does not come to own them.
    """
    return "topic" not in start and start.get(PRIVACY) != Privacy.SHARED


def _refusal(thread: AgentId, caller: Caller) -> NotAllowed:
    return NotAllowed(
        f"Thread {thread.key} of {thread.name} is not open to {caller.id}. Give each caller threads of their "
        "own. For one that several are to share, begin and continue it with via(..., shared_threads=True)."
    )
