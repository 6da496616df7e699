"""How a run's caller came in, and whether they still could.

A run's origin is in its first event, and passes to its children, publications and schedules. Work that was
put off until later starts only if the token or the channel's list that let its caller in still would.
"""

import hashlib
from collections.abc import Mapping, Set
from dataclasses import asdict, dataclass
from typing import TypedDict

from perdure.fabric.log.events import RunStarted
from perdure.fabric.storage.register import EVERY_TENANT, TOKEN_SHELF, RecordSet
from perdure.fabric.storage.store import Data, Store, rebuilt
from perdure.kernel.core.identity import Caller, Trust, stored_caller

MEMBERS = "members"
"""The name of the record set that holds the users and groups that each channel lists."""


class OriginField(TypedDict, total=False):
    """The part of a first event, or of a stored publication, that holds its origin."""

    origin: Data


@dataclass(frozen=True, slots=True)
class Origin:
    """What let a caller in. With no `token` and no `channel`, the application itself vouches for them."""

    token: str = ""
    """The token's id."""
    channel: str = ""
    member: str = ""
    """The `member_key` of the channel's user. A child may run as another caller."""
    group: str = ""
    """The group chat or shared thread in which others read the answers."""

    @classmethod
    def of(cls, start: OriginField) -> "Origin":
        return rebuilt(cls, start.get("origin", {}))

    @property
    def is_revocable(self) -> bool:
        return bool(self.token or self.channel)

    def fields(self) -> OriginField:
        """The origin as a first event holds it."""
        given = {name: value for name, value in asdict(self).items() if value}
        return {"origin": given} if given else {}


def member_key(user: str) -> str:
    """A digest, so that a channel's stored list names nobody."""
    return hashlib.sha256(user.encode(errors="surrogatepass")).hexdigest()[:32]


def is_live(token: Data, now: float) -> bool:
    return token["expires_at"] is None or token["expires_at"] > now


async def store_members(
    store: Store, tenant: str, channel: str, users: Mapping[str, Trust], groups: Set[str]
) -> None:
    """Tell the workers whom a channel lists."""
    records = RecordSet(store, tenant, MEMBERS)
    data = {"users": {member_key(user): trust for user, trust in users.items()}, "groups": sorted(groups)}
    while not await records.put(channel, data, await records.get(channel)):
        pass  # another gateway wrote in between


async def renewed(store: Store, tenant: str, start: RunStarted) -> Origin | None:
    """What lets this stored start's caller in now, with all their trust and roles. None if nothing does."""
    origin = Origin.of(start)
    caller = stored_caller(start["caller"])
    if origin.channel:
        return origin if await _is_listed(store, tenant, origin, caller) else None
    if origin.token:
        return await _by_token(store, tenant, origin, caller)
    return origin


async def _is_listed(store: Store, tenant: str, origin: Origin, caller: Caller) -> bool:
    if not (slip := await RecordSet(store, tenant, MEMBERS).get(origin.channel)):
        return False
    listed = store.codec.decode(slip.data)
    if origin.group and origin.group not in listed["groups"]:
        return False
    return origin.member in listed["users"] and Trust(listed["users"][origin.member]).reaches(caller.trust)


async def _by_token(store: Store, tenant: str, origin: Origin, caller: Caller) -> Origin | None:
    records = RecordSet(store, EVERY_TENANT, TOKEN_SHELF)
    now = store.clock.now()
    if (slip := await records.get(origin.token)) and is_live(store.codec.decode(slip.data), now):
        return origin
    # The token may only have been replaced.
    async for slip in records.all():
        token = store.codec.decode(slip.data)
        if (
            token["caller"] == caller.id
            and (token["tenant"] == tenant or token.get("all_tenants"))
            and is_live(token, now)
            and Trust(token["trust"]).reaches(caller.trust)
            and set(token["roles"]) >= set(caller.roles)
        ):
            return Origin(token=slip.key, group=origin.group)
    return None
