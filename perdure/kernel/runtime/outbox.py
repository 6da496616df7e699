"""The news that people must be told, kept by the same commit as its cause, so that a crash loses none."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Notice:
    """One piece of news of a run, for one audience. It holds no content, which is read when it is sent."""

    tenant: str
    run_id: str
    id: str
    """Unique among the notices of its run and audience."""
    audience: str
    agent: str
    kind: str
    code: str
    seq: int
    """The run's last event at the time."""
    at: float
    due: float | None
    """When to try next. None once it has been delivered or given up."""
    attempts: int = 0


class Outbox(Protocol):
    """The optional member `outbox` of a backend. One that has it also promises these things:

    - A commit that applies stores its `notices`, except for those that are stored already.
    - `Backend.erase` deletes a run's notices.
    """

    async def due(
        self, audience: str, now: float, agents: Set[str], others_by: float, limit: int
    ) -> Sequence[Notice]:
        """Up to `limit` notices of any tenant that are due, by time, tenant, run and id.

        One whose agent is not among `agents` must have been due at the time `others_by`.
        """

    async def update(self, notice: Notice, attempts: int) -> bool:
        """Store the notice's `due` and `attempts`, if the stored one has a `due` and this many attempts."""

    async def expire(self, before: float, limit: int) -> int:
        """Delete up to `limit` notices that were made before then, and give their number."""
