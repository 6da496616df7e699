"""One caller's OAuth tokens and unfinished sign-ins, as records in the database.

Records lie outside every log, are encrypted with the rest, and are erased by `forget`. The SDK locks a token
with the same compare-and-set while it renews it, so two workers never spend one refresh token.
"""

import json
import math
import time
import uuid
from typing import Any

from perdure.capabilities.callers import CREDENTIALS_SHELF, credentials_prefix
from perdure.kernel.core.identity import Caller
from perdure.kernel.runtime.register import Register, Slip

SWEPT = 100
"""The most of a caller's records that are looked at for expired ones, as each sign-in begins."""


class TokenStore:
    """The SDK's `OAuthStore`."""

    def __init__(self, register: Register, tenant: str, caller: Caller) -> None:
        self._register = register
        self._place = tenant, CREDENTIALS_SHELF
        self._prefix = credentials_prefix(caller)

    async def get(self, key: Any, /) -> str | None:
        return _value(await self._register.get(*self._place, self._prefix + str(key)))

    async def compare_and_set(
        self, key: Any, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        name = self._prefix + str(key)
        stored = await self._register.get(*self._place, name)
        if _value(stored) != expected:
            return False
        stamp = stored.stamp if stored else None
        if value is None:
            return await self._register.remove(*self._place, name, stamp)
        if ttl is not None and stored is None:
            await self._remove_expired()
        data = json.dumps({"value": value, "expires_at": ttl and time.time() + ttl}).encode()
        return await self._register.put(Slip(*self._place, name, uuid.uuid4().hex, data), stamp)

    async def _remove_expired(self) -> None:
        for slip in await self._register.find(*self._place, self._prefix, SWEPT):
            if slip.key.startswith(self._prefix) and _value(slip) is None:
                await self._register.remove(*self._place, slip.key, slip.stamp)


def _value(slip: Slip | None) -> str | None:
    if slip is None:
        return None
    record = json.loads(slip.data)
    return str(record["value"]) if time.time() < (record["expires_at"] or math.inf) else None
