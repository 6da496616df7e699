"""What a backend keeps apart from the runs: who follows which topic, and small named records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from perdure.kernel.core.identity import AgentId, TopicId


class FollowGraph(Protocol):
    """A follower whose `key` is empty gets a new thread for each message."""

    async def follow(self, follower: AgentId, topic: str) -> None:
        """Following twice is following once."""

    async def unfollow(self, follower: AgentId, topic: str | None) -> None:
        """With None, every topic."""

    async def followers(self, topic: TopicId, after: AgentId | None, limit: int) -> Sequence[AgentId]:
        """In order, from the one that follows `after`."""


@dataclass(frozen=True, slots=True)
class Slip:
    """A small record, such as a schedule. `shelf` is its kind, and `stamp` is new with each write."""

    tenant: str
    shelf: str
    key: str
    stamp: str
    data: bytes
    due: float | None = None
    """When a worker is to look at it."""


class Register(Protocol):
    """Writes are synced."""

    async def get(self, tenant: str, shelf: str, key: str) -> Slip | None: ...

    async def find(self, tenant: str, shelf: str, after: str, limit: int) -> Sequence[Slip]:
        """In the order of their keys, from the one that follows `after`."""

    async def due(self, now: float, limit: int) -> Sequence[Slip]:
        """Those of any tenant that are due, by time, tenant, shelf and key."""

    async def put(self, slip: Slip, replacing: str | None) -> bool:
        """Store it if the stored stamp is `replacing`, or with None if nothing is stored.

        Gives whether its stamp is then the stored one, so a resend is harmless.
        """

    async def remove(self, tenant: str, shelf: str, key: str, stamp: str | None) -> bool:
        """Remove it if it has that stamp, or any with None. Gives whether something was removed."""
