"""The keys of a database at one moment, and the secret that they are stored under.

The setting `encryption_key` seals only the keyring. That holds a random root key for each time that the
database was sealed or rotated, and a tenant's data key is derived from a root. Old roots are never dropped,
so a value that `rekey` could not reach, such as one in a store of the application's, still opens.
"""

import json
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from perdure.infrastructure.encryption.cipher import (
    KEY_BYTES,
    NO_CIPHER,
    NONCE_BYTES,
    Cipher,
    Damaged,
    Place,
    TenantCipher,
    derived,
    encoded,
    tenant_cipher,
)
from perdure.infrastructure.storage.sealing import looks_sealed, mark_of
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.runtime.sealing import Keyring

SHORTEST_KEY = 32
"""Keys are not stretched as passwords are, so they must be too long to guess: 128 bits even in hex."""
KEY_ID = "~key:"
"""How the id of a secret begins."""

CLEAR = ""
"""Stands for a mark, on the values that are not sealed."""


class UnknownMark(Exception):
    """A value may be sealed with a root that is newer than these keys."""


@dataclass(frozen=True, slots=True)
class Keys:
    serial: int
    """Raised with each change of the keyring."""
    roots: Mapping[str, bytes] = field(repr=False)
    """By mark, oldest first."""
    in_use: tuple[str, ...]
    """The marks that rows may still have, oldest first. `rekey` leaves only the last, which is written."""
    latest: bool = False
    """True if these keys were read after the values that they open, so that no value has a newer mark."""

    @classmethod
    def first(cls) -> "Keys":
        return cls(0, {}, (CLEAR,)).rotated()

    def rotated(self) -> Self:
        # Random, so that no value that was written before can begin with it.
        mark = "~k" + secrets.token_urlsafe(6)
        roots = {**self.roots, mark: os.urandom(KEY_BYTES)}
        return replace(self, serial=self.serial + 1, roots=roots, in_use=(*self.in_use, mark))

    def settled(self) -> Self:
        """These keys with only the newest mark in use, once every row has it.

        A clear value is then a forgery.
        """
        return replace(self, serial=self.serial + 1, in_use=(self.mark,))

    def with_every_mark(self) -> Self:
        """These keys with all marks in use, for a store that `rekey` may not have reached."""
        return replace(self, in_use=(CLEAR, *self.roots))

    @property
    def mark(self) -> str:
        return self.in_use[-1]

    def writer(self, tenant: str) -> TenantCipher:
        mark = self.in_use[-1]
        return tenant_cipher(mark, self.roots[mark], tenant)

    def ciphers(self, tenant: str) -> list[Cipher]:
        """A cipher for each mark in use. Each gives one spelling under which a name may be stored.

        Oldest first, which is the way that `rekey` moves rows. So a look at each in turn misses none.
        """
        return [tenant_cipher(mark, self.roots[mark], tenant) if mark else NO_CIPHER for mark in self.in_use]

    def reader(self, tenant: str, stored: bytes | str, place: Place) -> Cipher:
        """The cipher that opens a stored value. Raises `UnknownMark` or `Damaged`."""
        if not isinstance(stored, bytes | str):  # SQLite lets an edit put any type in any column
            raise Damaged(place)
        mark = mark_of(stored)
        if root := self.roots.get(mark):
            return tenant_cipher(mark, root, tenant)
        if not self.latest and looks_sealed(stored):
            raise UnknownMark
        if CLEAR not in self.in_use:
            raise Damaged(place)
        return NO_CIPHER

    def open(self, tenant: str, stored: bytes, place: Place) -> bytes:
        return self.reader(tenant, stored, place).open(stored, place)

    def open_text(self, tenant: str, stored: str, place: Place) -> str:
        return self.reader(tenant, stored, place).open_text(stored, place)


class Secrets:
    """The setting `encryption_key`: the secret to end up with, and after commas those to leave behind."""

    def __init__(self, setting: str) -> None:
        given = [each.strip() for each in setting.split(",")]
        if any(len(each) < SHORTEST_KEY for each in given):
            raise ConfigError(
                f"The setting encryption_key has a key of under {SHORTEST_KEY} characters "
                "(commas part keys). Make one with: openssl rand -hex 32"
            )
        self._ciphers = {
            KEY_ID + derived(secret, b"key id", 8).hex(): AESGCM(derived(secret, b"keyring"))
            for secret in map(encoded, given)
        }
        self.ids = tuple(self._ciphers)

    def lock(self, keys: Keys, key_id: str) -> Keyring:
        roots = {mark: root.hex() for mark, root in keys.roots.items()}
        plain = json.dumps({"serial": keys.serial, "roots": roots, "in_use": keys.in_use}).encode()
        nonce = os.urandom(NONCE_BYTES)
        return Keyring(keys.mark, key_id, nonce + self._ciphers[key_id].encrypt(nonce, plain, None))

    def unlock(self, keyring: Keyring) -> Keys:
        if keyring.key_id not in self._ciphers:
            raise ConfigError(
                "The setting encryption_key is not the key that the database is sealed with. Set that key. "
                "To change keys, set NEW,OLD and keep both until `perdure rekey` has finished."
            )
        nonce = keyring.data[:NONCE_BYTES]
        body = keyring.data[NONCE_BYTES:]
        try:
            stored = json.loads(self._ciphers[keyring.key_id].decrypt(nonce, body, None))
        except (InvalidTag, ValueError):
            raise ConfigError("The database's keyring is damaged. Restore it from a backup.") from None
        roots = {mark: bytes.fromhex(root) for mark, root in stored["roots"].items()}
        return Keys(stored["serial"], roots, tuple(stored["in_use"]))
