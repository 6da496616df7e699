"""What a backend keeps apart from the runs: who follows which topic, and small named records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from perdure.kernel.core.identity import AgentId, TopicId


class FollowGraph(Protocol):
    """Which threads follow which topics.

    A follower whose `key` is empty gets a new thread for each message.
    """

    async def follow(self, follower: AgentId, topic: str) -> None:
        """Make `follower` follow the topic. Following twice is following once."""

    async def unfollow(self, follower: AgentId, topic: str | None) -> None:
        """Stop following one topic or, with None, every topic."""

    async def followers(self, topic: TopicId, after: AgentId | None, limit: int) -> Sequence[AgentId]:
        """Up to `limit` of the topic's followers, in order, from the one that follows `after`."""


@dataclass(frozen=True, slots=True)
class Slip:
    """A small record, such as a schedule. `shelf` is its kind, and `stamp` is new with each write."""

    tenant: str
    shelf: str
    key: str
    stamp: str
    data: bytes
    due: float | None = None
    """The time at which a worker must act on this record, or None."""


class Register(Protocol):
    """Small records that change by compare-and-set on their stamp. Writes are synced before they return."""

    async def get(self, tenant: str, shelf: str, key: str) -> Slip | None:
        """The tenant's record with this key on this shelf, or None."""

    async def find(self, tenant: str, shelf: str, after: str, limit: int) -> Sequence[Slip]:
        """Up to `limit` records of one kind, in the order of keys, from the one that follows `after`."""

    async def due(self, now: float, limit: int) -> Sequence[Slip]:
        """Up to `limit` records of any tenant that are due, by time, tenant, shelf and key."""

    async def put(self, slip: Slip, replacing: str | None) -> bool:
        """Store the record if the stored stamp is `replacing`, or with None if nothing is stored.

        Returns whether the record's stamp is then the stored one, so a resend is harmless.
        """

    async def remove(self, tenant: str, shelf: str, key: str, stamp: str | None) -> bool:
        """Remove the record if it has that stamp, or any stamp with None. Returns whether one was removed."""


class Timekeeping(Protocol):
    """A `Register` that also tells the time, so that all processes agree on what is due.

    Without it each goes by its own clock, and one that is ahead ends waits early and puts schedules off.
    """

    async def now(self) -> float:
        """Seconds since 1970, by the database's clock."""

    async def upcoming(self, after: tuple[float, str, str, str], limit: int) -> Sequence[Slip]:
        """Up to `limit` records in the order of `due`, after this time, tenant, shelf and key."""
