"""The counts that monitoring reads. What they cost does not grow with the runs that have ended or wait."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from perdure.kernel.runtime.records import Status


@dataclass(frozen=True, slots=True)
class Headcount:
    """How many runs of an agent have one status and code."""

    agent: str
    status: Status
    code: str
    runs: int
    since: float | None = None
    """For queued runs, the earliest time from which one of them has waited for a worker."""


@dataclass(frozen=True, slots=True)
class Total:
    """A count over all processes and tenants, which only grows."""

    name: str
    agent: str
    label: str
    value: float


class Census(Protocol):
    """The optional member `census` of a backend."""

    async def count(self, tenant: str | None, limit: int) -> Sequence[Headcount]:
        """The runs that can be claimed, are running or are blocked, of one tenant or of all, in no order.

        Counting may stop at `limit` queued runs of each agent, and at `limit` blocked runs in all.
        """

    async def oldest_request(self) -> float | None:
        """When the oldest open request of any tenant was opened."""

    async def add(self, totals: Sequence[Total]) -> None:
        """Add each value to the stored one, or to 0. No two have the same name, agent and label."""

    async def totals(self, name: str, limit: int) -> Sequence[Total]:
        """Up to `limit` totals with this name, by agent and label."""
