"""Sealing one tenant's values under one data key.

A sealed value opens only for the tenant and the place that it was sealed for, and only if it is unchanged.
It begins with the mark of its data key, by which a reader picks the key and the database refuses others.

- Bytes are sealed with AES-256-GCM, and look different each time.
- Text is sealed with AES-256-SIV. Equal text in one place looks equal, so a database can look it up.
"""

import base64
import hmac
import os
import time
from functools import lru_cache
from typing import Protocol

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from perdure.infrastructure.storage.sealing import MARK_LENGTH
from perdure.kernel.core.errors import Conflict

Place = tuple[str, ...]
"""What a value is, and then the ids of where it is kept."""

KEY_BYTES = 32
NONCE_BYTES = 12

_HOUR = 3600
_HOUR_BYTES = 4
_NONCE_AT = MARK_LENGTH + _HOUR_BYTES
_BODY_AT = _NONCE_AT + NONCE_BYTES
_BLOCK = 16
"""Text is padded to a multiple of this, or the length of a search term would half give it away."""

_KEPT_KEYS = 4096
"""How many derived keys a process remembers. Deriving one again takes some microseconds."""


class Damaged(Conflict):
    def __init__(self, place: Place) -> None:
        super().__init__(
            f"A stored {place[0]} is damaged: it was changed, or moved from another place, since it was "
            "sealed. Restore it from a backup."
        )


class Cipher(Protocol):
    def seal(self, data: bytes, place: Place) -> bytes: ...
    def open(self, sealed: bytes, place: Place) -> bytes: ...
    def seal_text(self, text: str, place: Place) -> str: ...
    def open_text(self, sealed: str, place: Place) -> str: ...


class NoCipher:
    """Leaves values as they are, for the rows from before the database was sealed."""

    def seal(self, data: bytes, place: Place) -> bytes:
        return data

    def open(self, sealed: bytes, place: Place) -> bytes:
        return sealed

    def seal_text(self, text: str, place: Place) -> str:
        return text

    def open_text(self, sealed: str, place: Place) -> str:
        return sealed


NO_CIPHER = NoCipher()


def derived(key: bytes, purpose: bytes, length: int = KEY_BYTES) -> bytes:
    return HKDF(SHA256(), length, salt=None, info=b"perdure " + purpose).derive(key)


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _bound(place: Place) -> bytes:
    return "\0".join(place).encode("utf-8", "surrogatepass")


@lru_cache(_KEPT_KEYS)
def _cipher_of_hour(data_key: bytes, hour: bytes) -> AESGCM:
    """The cipher for one hour's values.

    Random nonces are safe for 2**32 values under one key. A tenant can write that many, but not in an hour.
    """
    return AESGCM(derived(data_key, b"bytes " + hour))


class TenantCipher:
    def __init__(self, mark: str, root: bytes, tenant: str) -> None:
        self._mark = mark
        self._data_key = derived(root, b"tenant " + encoded(tenant))
        self._text = AESSIV(derived(self._data_key, b"text", 2 * KEY_BYTES))
        self._digest_key = derived(self._data_key, b"digest")
        self._hour = self._this_hour()

    def _this_hour(self) -> tuple[float, bytes, AESGCM]:
        """When the present hour ends, the header of its values, and its cipher."""
        number = int(time.time() // _HOUR)
        hour = number.to_bytes(_HOUR_BYTES)
        return (number + 1) * _HOUR, self._mark.encode() + hour, _cipher_of_hour(self._data_key, hour)

    def seal(self, data: bytes, place: Place) -> bytes:
        until, header, cipher = self._hour
        if time.time() > until:
            self._hour = self._this_hour()
            until, header, cipher = self._hour
        nonce = os.urandom(NONCE_BYTES)
        return header + nonce + cipher.encrypt(nonce, data, _bound(place))

    def open(self, sealed: bytes, place: Place) -> bytes:
        try:
            cipher = _cipher_of_hour(self._data_key, sealed[MARK_LENGTH:_NONCE_AT])
            return cipher.decrypt(sealed[_NONCE_AT:_BODY_AT], sealed[_BODY_AT:], _bound(place))
        except (InvalidTag, ValueError, TypeError):
            raise Damaged(place) from None

    def seal_text(self, text: str, place: Place) -> str:
        data = encoded(text) + b"\x80"
        body = self._text.encrypt(data + bytes(-len(data) % _BLOCK), [_bound(place)])
        return self._mark + base64.urlsafe_b64encode(body).decode()

    def open_text(self, sealed: str, place: Place) -> str:
        try:
            padded = self._text.decrypt(base64.urlsafe_b64decode(sealed[MARK_LENGTH:]), [_bound(place)])
        except (InvalidTag, ValueError, TypeError):
            raise Damaged(place) from None
        return padded.rstrip(b"\0")[:-1].decode("utf-8", "surrogatepass")

    def digest(self, data: bytes, place: Place) -> str:
        """A short name for matching by equality, of which no guess can be checked without the key.

        A digest cannot be opened, so `rekey` must make it again from the sealed value that it stands for.
        """
        key = hmac.digest(self._digest_key, _bound(place), "sha256")
        return self._mark + hmac.digest(key, data, "sha256")[:16].hex()


tenant_cipher = lru_cache(_KEPT_KEYS)(TenantCipher)
