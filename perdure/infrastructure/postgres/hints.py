"""Hints over NOTIFY, encrypted because any role that can connect to a database may LISTEN and NOTIFY in it.

The key is in `perdure.meta`, so every process that can read the runs has it, with no setting. A role without
it learns when hints are sent and roughly how large they are, and cannot make one.
"""

import asyncio
import hmac
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from perdure.infrastructure.postgres.database import CONNECT_TIMEOUT, Pool

_SENDER_BYTES = 16
_NONCE_BYTES = 12

PADDING = 128
"""Messages are padded to a multiple of this, as the lengths of a model's tokens say much of its text."""

MAX_SENDERS = 10_000
"""The processes whose last message is remembered. Beyond it, the one that has been silent longest goes."""


class HintCipher:
    """A message is its sender's random id, its number, and AES-GCM under a key derived from that id.

    So a number serves as a nonce that never repeats, and a message that is sent again is recognised.
    """

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._sender = secrets.token_bytes(_SENDER_BYTES)
        self._sent = 0
        self._last_heard: dict[bytes, bytes] = {}

    def _cipher_of(self, sender: bytes) -> AESGCM:
        return AESGCM(hmac.digest(self._key, sender, "sha256"))

    def encrypt(self, message: bytes) -> bytes:
        """Pad and encrypt a message. It must be JSON, which trailing spaces do not change."""
        self._sent += 1
        number = self._sent.to_bytes(_NONCE_BYTES, "big")
        padded = message + b" " * (-len(message) % PADDING)
        return self._sender + number + self._cipher_of(self._sender).encrypt(number, padded, None)

    def decrypt(self, message: bytes) -> bytes:
        """Raises `ValueError` for a message that is forged or has been heard before."""
        sender = message[:_SENDER_BYTES]
        rest = message[_SENDER_BYTES:]
        number = rest[:_NONCE_BYTES]
        encrypted = rest[_NONCE_BYTES:]
        if number <= self._last_heard.get(sender, b""):
            raise ValueError("The hint has been heard before.")
        try:
            plain = self._cipher_of(sender).decrypt(number, encrypted, None)
        except InvalidTag:
            raise ValueError("The hint was not made with this database's key.") from None
        self._last_heard.pop(sender, None)
        self._last_heard[sender] = number
        if len(self._last_heard) > MAX_SENDERS:
            del self._last_heard[next(iter(self._last_heard))]
        return plain


CHANNEL = "perdure"
PING_SECONDS = 5
"""A connection that only listens would never notice that it is dead, so it is tried this often."""


@dataclass
class NotifyBroadcast:
    _pool: Pool

    async def publish(self, messages: Sequence[str]) -> None:
        # NOTIFY holds a cluster-wide lock until commit, so it must stay out of the commits' transactions.
        await self._pool.rows(
            "SELECT pg_notify($1, message) FROM unnest($2::text[]) message", CHANNEL, messages
        )

    async def subscribe(self, hear: Callable[[str], None]) -> None:
        if self._pool.database.pooled:  # a pooler would give the listening connection to others
            await asyncio.Event().wait()
        generation = self._pool.database.generation
        connection = await self._pool.database.connect()
        try:
            await connection.add_listener(CHANNEL, lambda _connection, _pid, _channel, message: hear(message))
            while generation == self._pool.database.generation:
                await asyncio.sleep(PING_SECONDS)
                await connection.execute("SELECT", timeout=CONNECT_TIMEOUT)
        finally:
            connection.terminate()
