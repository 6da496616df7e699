"""What encryption at rest needs of a backend. The encrypting itself is done before a backend is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Keyring:
    """A database's data keys. `data` holds them, sealed with the setting `encryption_key`."""

    mark: str
    """What every value that is sealed with the newest data key begins with."""
    key_id: str
    """Names the `encryption_key` that opens `data`. A worker that has it lists it among its agents."""
    data: bytes


class Sealing(Protocol):
    """The optional member `sealing` of a backend, with which it refuses the processes that lack its key."""

    async def keyring(self) -> Keyring | None:
        """The stored keyring, or None if the database is not encrypted."""

    async def seal(self, keyring: Keyring, replacing: Keyring | None) -> bool:
        """Store the keyring, if the stored one is `replacing`. Gives whether it is then the stored one.

        No write that was under way lands after this returns. From then on these raise `KeyRequired`:

        - a write of content that does not begin with `mark`: the data of an event, message, request, blob or
          slip, an outcome, a reason, a task's title, a passage's text, a vector's id or an edge's relation;
        - the heartbeats and claims of a worker whose agents do not include `key_id`.
        """

    async def holds_unsealed(self, mark: str) -> bool:
        """Whether any content is left from before the first keyring, which has this mark."""


class StoreSealer(Protocol):
    """Extends a runtime's encryption to a store that an augment was given."""

    def sealed(self, kind: Callable[..., T], store: T) -> T:
        """`kind` is `Memory`, `VectorStore` or `GraphStore`. With no key, this gives the store itself."""
