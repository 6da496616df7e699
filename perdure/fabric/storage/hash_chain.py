"""The link that ties each event of a run to the one before.

An event's digest covers its run, its fields and the link before it. So an event that is edited, removed or
moved no longer fits, and `views/audit.py` finds it. Anybody who can write to the database could hash a
whole chain anew, unless the setting `audit_key` makes each digest an HMAC.
"""

import hashlib
import hmac
import struct
from dataclasses import dataclass
from typing import NamedTuple

from perdure.kernel.core.errors import ConfigError
from perdure.kernel.storage.history import Entry

SHORTEST_KEY = 16
"""In characters. A shorter key could be found by trying guesses against a stored digest."""
UNKEYED = bytes(4)
"""The key id in a link that was made without a key."""

_LINK = struct.Struct("<4s4sQ32s")
"""The fields of `Link`, as they are stored."""
_FIELDS = struct.Struct("<Qd?II")
"""An event's number, time and `spoken`, and the lengths that keep its other parts from running together."""


class Link(NamedTuple):
    """An entry's link, unpacked. Only `digest` proves anything. The rest lets a check say what is wrong."""

    key_id: bytes
    origin: bytes
    seq: int
    digest: bytes

    @classmethod
    def of(cls, entry: Entry) -> "Link | None":
        whole = isinstance(entry.link, bytes) and len(entry.link) == _LINK.size
        return cls(*_LINK.unpack(entry.link)) if whole else None


@dataclass(frozen=True, slots=True, repr=False)
class EventHasher:
    """Makes the entries of one run."""

    run: bytes
    """The digest of its tenant and id."""
    key_id: bytes
    key: bytes | None
    origin: bytes

    def entry_after(
        self, before: bytes, seq: int, kind: str, at: float, data: bytes, spoken: bool = False
    ) -> Entry:
        """The entry that follows the link `before`, which is empty for a run's first."""
        name = kind.encode()
        text = b"".join((self.run, _FIELDS.pack(seq, at, spoken, len(before), len(name)), before, name, data))
        digest = hmac.digest(self.key, text, "sha256") if self.key else hashlib.sha256(text).digest()
        return Entry(seq, kind, at, data, spoken, _LINK.pack(self.key_id, self.origin, seq, digest))


class HashChain:
    """The audit keys, from which each run's hasher is made."""

    def __init__(self, secrets: str | None) -> None:
        """`secrets` are parted by commas. The first one writes, and all of them check."""
        keys = [] if secrets is None else [each.strip() for each in secrets.split(",")]
        if any(len(key) < SHORTEST_KEY for key in keys):
            raise ConfigError(
                f"The setting audit_key has a key of under {SHORTEST_KEY} characters (commas part keys). "
                "Make one with: openssl rand -hex 32"
            )
        encoded = [key.encode("utf-8", "surrogatepass") for key in keys]
        self.keys = {hmac.digest(key, b"key id", "sha256")[:4]: key for key in encoded}
        self._current = next(iter(self.keys), UNKEYED)

    def hasher(self, tenant: str, run_id: str, key_id: bytes | None = None) -> EventHasher:
        run = hashlib.sha256(f"{tenant}\0{run_id}".encode("utf-8", "surrogatepass")).digest()
        key_id = key_id or self._current
        return EventHasher(run, key_id, self.keys.get(key_id), run[:4])


def blob_reference(key: str, content: bytes) -> dict[str, str]:
    """What the log holds in place of a large event. The digest brings the content into the chain."""
    return {"blob": key, "sha256": hashlib.sha256(content).hexdigest()}
