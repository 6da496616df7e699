"""What a backend needs, beyond `Backend.erase`, to erase a person and to leave nothing behind.

All of it goes by names and digests, so a backend never has to read content.
"""

import hashlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Protocol

STEER = "steer"
"""The subject of a message that steers a run. Its id is this, a slash, and the id that its sender chose."""

TOMBSTONE_BYTES = 16
"""At 128 bits, two ids never share a digest by chance."""


def tombstone(tenant: str, id: str) -> bytes:
    """What is kept of an erased id, which may have held a name or an address."""
    return hashlib.sha256(f"{tenant}\n{id}".encode()).digest()[:TOMBSTONE_BYTES]


@dataclass(frozen=True, slots=True)
class Attribution:
    """Whose run it is, and what else ties it to people and to other runs."""

    caller: str | None
    others: tuple[str, ...] = ()
    """The other callers whose words it holds, because they steered it or it is a fork."""
    budgets: tuple[str, ...] = ()
    """The runs whose budgets bind it."""
    tags: tuple[str, ...] = ()
    """A digest of each entry of its metadata, for a backend that has `Catalog`."""


class Erasure(Protocol):
    """The optional member `erasure` of a backend. One that has it also promises these things:

    - It keeps each `NewRun.attribution`, and gives its caller as `RunRecord.caller`.
    - `Backend.erase` spares a thread while its budget binds a run that is unfinished, or not old enough.
    - `Backend.erase` leaves a tombstone for each run and for each id that steered one, and nothing else.
    - A blob that is put for an erased run is dropped.
    - A commit that applies stores each of its `shared` slips, unless one with that key is stored.
      `Backend.erase` deletes such a slip with the last run that has shared it.
    """

    async def runs_of(self, tenant: str, caller: str) -> Sequence[str]:
        """In order, the ids of the runs that have this caller, or have it among their `others`."""

    async def unattributed(self, tenant: str, unfinished_only: bool, after: str, limit: int) -> Sequence[str]:
        """In order, the ids that follow `after` of the runs with no caller, as format 1 stored them."""

    async def attribute(self, tenant: str, attributions: Mapping[str, Attribution]) -> None:
        """Add these to the runs with those ids, if they exist. A run that has a caller keeps it."""

    async def tombstoned(self, tenant: str, digests: Sequence[bytes]) -> Set[bytes]:
        """The digests, of those given, that are tombstones."""

    async def tenants(self, after: str, limit: int) -> Sequence[str]:
        """In order, the tenants that follow `after` and have a run."""

    async def clear(self, tenant: str, space: str, scope: str) -> None:
        """Delete the passages and vectors of one namespace, and the edges of one scope, from `stores`."""

    async def scrub(self) -> None:
        """Drop the copies of erased data that a write-ahead log holds. Called after every erasure."""

    async def sweep(self, tenant: str) -> None:
        """As `scrub`, and also from caches and unused space. Its cost may grow with all that is stored."""
