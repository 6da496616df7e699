"""Stand-ins for the keys of effects, by which a caller who is no owner can pair a run's events."""

import hmac
import json
import secrets

from perdure.fabric.internals import RuntimeInternals, is_call_key
from perdure.fabric.runtime import Runtime


class Aliases:
    """Gives each effect's key a stable alias that says nothing about it.

    A workflow's key holds a step's name, or a digest against which arguments could be guessed.
    """

    def __init__(self, rt: Runtime) -> None:
        self._internals = RuntimeInternals(rt)
        self._secret: bytes | None = None

    async def load(self) -> None:
        """Read the secret, or make it. It is stored, so that every replica gives the same aliases."""
        records = self._internals.common_records("gateway")
        while self._secret is None:
            if slip := await records.get("aliases"):
                self._secret = bytes.fromhex(self._internals.codec.decode(slip.data)["secret"])
            else:
                await records.put("aliases", {"secret": secrets.token_hex(32)}, None)

    def of(self, tenant: str, run_id: str, key: str) -> str:
        if is_call_key(key):
            return key
        assert self._secret, "load() comes first"
        return hmac.new(self._secret, json.dumps([tenant, run_id, key]).encode(), "sha256").hexdigest()[:20]
