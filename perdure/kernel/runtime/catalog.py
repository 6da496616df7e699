"""What a backend needs to find runs by more than `Supervisor.find` knows.

A backend only reads one index at a time. The fabric combines them, so that rule is written once.
"""

from collections.abc import Mapping, Sequence, Set
from enum import StrEnum
from typing import Protocol

from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.records import RunRecord


class Facet(StrEnum):
    """What runs can be listed by."""

    TAG = "tag"
    """One of the `tags` of the run's `Attribution`."""
    CALLER = "caller"
    CODE = "code"
    """Only failed and blocked runs have one. It is empty where format 1 gave them that status."""
    PARENT = "parent"
    """The id of the run's parent, which is empty for a root."""


class Catalog(Protocol):
    """The optional member `catalog` of a backend that has `Erasure`. One that has it also promises:

    - Each `Transition` sets `RunRecord.code`, and waking the run empties it.
    - It keeps the `tags` of each `Attribution`, and erases them with their run.

    A run's *place* is its `created_at` and then its id. A listing reads about as many rows as it gives.
    """

    async def listed(
        self, tenant: str, facet: Facet, names: Set[str], before: tuple[float, str], since: float, limit: int
    ) -> Sequence[RunRecord]:
        """Newest first, the runs that have any of these names, from the time `since` to below a place."""

    async def tagged(self, tenant: str, run_ids: Sequence[str], tags: Set[str]) -> Set[str]:
        """Those of the runs that have any of these tags."""

    async def first_from(self, tenant: str, place: tuple[float, str]) -> str | None:
        """The id of the oldest run that is at this place or later."""

    async def set_codes(self, tenant: str, codes: Mapping[str, tuple[int, str]]) -> None:
        """Each id leads to an epoch and a code. Set that, if the run is failed or blocked at the epoch."""

    async def unread(self, tenant: str, prefix: str, after: tuple[str, int], limit: int) -> Sequence[Message]:
        """As `Inbox.dead` with one prefix, but whether or not the runs have ended."""


class FailureCounts(Protocol):
    """The optional member `failures` of a backend that has `Catalog`."""

    async def count(self, tenant: str, agent: str | None, since: float) -> Mapping[str, int]:
        """By code, how many of the runs created from the time `since` are failed. It reads no other runs."""
