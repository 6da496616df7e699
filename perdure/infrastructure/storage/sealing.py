"""What the built-in backends share for `Sealing`, and what a process with no key knows of encryption."""

import hashlib
import re
from typing import TypeVar

from perdure.kernel.core.errors import ConfigError, KeyRequired
from perdure.kernel.runtime.register import Slip
from perdure.kernel.runtime.sealing import Keyring

T = TypeVar("T")

KEYRING = "", "encryption", "keyring"
"""The tenant, shelf and key of the record that holds the keyring. A new table would need new grants."""
NOT_KEYRING = f"shelf <> '{KEYRING[1]}'"

MARK_LENGTH = 10
"""A sealed value begins with the mark of its key: `~k` and eight random characters."""
_MARK = re.compile(r"~k[\w-]{8}", re.ASCII)

REFUSAL = (
    "The database is sealed with an encryption_key that this process lacks. "
    "Set PERDURE_ENCRYPTION_KEY to that key, and start the process again."
)
SQLSTATE = "57K01"
"""The code with which PostgreSQL refuses a write that is not sealed with the current key.

Class 57 means an operator's intervention. Every release retries on that, so an old worker fails no run.
"""


def missing_key() -> ConfigError:
    return ConfigError(
        "The database is sealed, and the setting encryption_key is missing. "
        "Set PERDURE_ENCRYPTION_KEY to the key that it was sealed with."
    )


def refusal() -> KeyRequired:
    return KeyRequired(REFUSAL)


def mark_of(value: bytes | str) -> str:
    """The start of a stored value, which is its key's mark if the value is sealed."""
    start = value[:MARK_LENGTH]
    return start if isinstance(start, str) else start.decode("latin-1")


def looks_sealed(value: bytes | str) -> bool:
    return _MARK.fullmatch(mark_of(value)) is not None


def slip_of(keyring: Keyring) -> Slip:
    """The keyring as a record of the register. Its stamp changes whenever its data does."""
    stamp = f"{keyring.mark} {keyring.key_id} {hashlib.sha256(keyring.data).hexdigest()[:16]}"
    return Slip(*KEYRING, stamp, keyring.data)


def keyring_of(stamp: str, data: bytes) -> Keyring:
    mark, key_id, _ = stamp.split(" ")
    return Keyring(mark, key_id, bytes(data))


def holds_unsealed_sql(schema: str, mark_as_bytes: str, mark_as_text: str) -> str:
    """A query for whether any row lacks the mark. The last two arguments are SQL parameters, such as `$1`.

    Of a run's content only events are looked at, since every run has one.
    """
    unsealed = {
        "events": f"substr(data, 1, {MARK_LENGTH}) <> {mark_as_bytes}",
        "slips": f"substr(data, 1, {MARK_LENGTH}) <> {mark_as_bytes} AND {NOT_KEYRING}",
        "blobs": f"substr(data, 1, {MARK_LENGTH}) <> {mark_as_bytes}",
        "tasks": f"substr(title, 1, {MARK_LENGTH}) <> {mark_as_text}",
        "edges": f"substr(relation, 1, {MARK_LENGTH}) <> {mark_as_text}",
        "passages": f"substr(text, 1, {MARK_LENGTH}) <> {mark_as_text}",
        "vectors": f"substr(id, 1, {MARK_LENGTH}) <> {mark_as_text}",
    }
    tests = (f"EXISTS (SELECT 1 FROM {schema}.{table} WHERE {test})" for table, test in unsealed.items())
    return f"SELECT {' OR '.join(tests)}"


class NoEncryption:
    """The `StoreSealer` of a runtime that has no key."""

    def sealed(self, kind: object, store: T) -> T:
        return store
