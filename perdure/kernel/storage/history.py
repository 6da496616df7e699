"""Events as backends hold them, and a thread's conversation as a view of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from perdure.kernel.core.identity import AgentId


@dataclass(frozen=True, slots=True)
class Entry:
    """An encoded event. `spoken` says that it is part of the thread's conversation."""

    seq: int
    kind: str
    at: float
    data: bytes
    spoken: bool = False
    link: bytes = b""
    """The hash that chains this event to the one before. A backend keeps it as it is."""


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """An event of a thread's conversation, with its run and that run's turn on the thread."""

    run_id: str
    turn: int
    entry: Entry


class HistoryProvider(Protocol):
    """Reads a thread's conversation from the logs of its runs."""

    async def read(
        self, thread: AgentId, before: tuple[int, int] | None, limit: int
    ) -> Sequence[HistoryEntry]:
        """Up to `limit` spoken entries that come before the position (turn, seq), newest first.

        A run that has never held the thread adds none.
        """
