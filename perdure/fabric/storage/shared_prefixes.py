"""The part of a request that an agent's code fixes, which is stored once for each tenant.

An agent may have been made for one person, so a prefix is erased with the last run that used it. Each run
brings it along in a commit, as `Commit.shared`, so it is never stored without a run nor missing for one.

Events name it by its digest, which brings it into their chain. A slip's key is readable under encryption, and
there the digest would let a guess at the instructions be tested. So the key is made with a sealed salt.
"""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from perdure.agents.agent import Agent
from perdure.fabric.storage.register import RecordSet
from perdure.fabric.storage.store import Data, Store, new_id
from perdure.kernel.core.errors import Unstorable
from perdure.kernel.core.secrets import MASK, is_secret_name
from perdure.kernel.runtime.register import Slip
from perdure.kernel.tools.tool import ToolSpec

SHELF = "prefix"
_SALT = "salt"
_KEY_LENGTH = 32
"""In hex digits. Each run stores the key, and at 128 bits two prefixes never share one by chance."""

KEPT = 1024
"""The prefixes that a worker remembers, each of one agent in one tenant."""

RECHECK = 60
"""The seconds after which a worker looks whether the salt is still there, as a restore may have lost it."""


@dataclass(frozen=True, slots=True)
class SharedPrefix:
    """`tools` are all of the agent's, the hidden ones too. With no `slip`, each thread stores its own."""

    digest: str | None = None
    slip: Slip | None = None
    system: str = ""
    tools: tuple[ToolSpec, ...] = ()
    output_schema: Mapping[str, Any] | None = None


class SharedPrefixes:
    """Makes one worker's prefixes. `redact` takes the secrets out of a text."""

    def __init__(self, store: Store, redact: Callable[[str], str]) -> None:
        self._store = store
        self._redact = lru_cache(KEPT)(redact)
        self._known: dict[tuple[str, Agent[Any], int], tuple[float, SharedPrefix]] = {}
        self._making = asyncio.Lock()

    def known(self, tenant: str, agent: Agent[Any]) -> SharedPrefix | None:
        found = self._known.get((tenant, agent, agent.tools_version))
        return found[1] if found and time.monotonic() - found[0] < RECHECK else None

    async def make(self, tenant: str, agent: Agent[Any]) -> SharedPrefix:
        async with self._making:  # or each of a burst of runs would
            if prefix := self.known(tenant, agent):
                return prefix
            key = (tenant, agent, agent.tools_version)
            try:
                prefix = await self._prefix_of(tenant, agent) if self._store.erasure else SharedPrefix()
            except Unstorable:
                prefix = SharedPrefix()
            self._known.pop(key, None)
            self._known[key] = time.monotonic(), prefix
            if len(self._known) > KEPT:
                del self._known[next(iter(self._known))]
            return prefix

    async def _prefix_of(self, tenant: str, agent: Agent[Any]) -> SharedPrefix:
        store = self._store.forever
        tools = tuple(each.spec for each in agent.tools.values())
        system = "\n\n".join(filter(None, [*agent.prompt.constant_texts, agent.format.instructions]))
        schema = agent.format.schema
        tool_data = [self.tool_as_data(each) for each in tools]
        data = store.codec.encode({"system": system, "tools": tool_data, "output_schema": schema})
        digest = hashlib.sha256(data).hexdigest()
        while not (key := await _key(store, tenant, digest)):
            await RecordSet(store, tenant, SHELF).put(_SALT, {"salt": new_id() + new_id()}, None)
        return SharedPrefix(digest, Slip(tenant, SHELF, key, new_id(), data), system, tools, schema)

    def tool_as_data(self, spec: ToolSpec) -> Data:
        """A provider's own tool may be defined with a token, as for an MCP server."""
        native = spec.native and [spec.native.provider, self.without_secrets(spec.native.data)]
        return {
            "name": spec.name,
            "description": spec.description,
            "schema": spec.schema,
            "native": native,
            "hosted": spec.hosted,
        }

    def without_secrets(self, settings: Mapping[str, Any]) -> Any:
        """Settings for a provider, as JSON data."""
        return self._masked(self._store.codec.plain(settings), False)

    def _masked(self, value: Any, is_secret: bool) -> Any:
        if isinstance(value, dict):
            return {
                name: self._masked(
                    item, is_secret or is_secret_name(name) or name.lower().endswith("headers")
                )
                for name, item in value.items()
            }
        if isinstance(value, list):
            return [self._masked(item, is_secret) for item in value]
        if isinstance(value, str):
            return MASK if is_secret else self._redact(value)
        return value  # such as `budget_tokens`, whose name only looks like a secret's


async def read(store: Store, tenant: str, digest: str) -> Data | None:
    """None if the prefix is missing, or has been changed."""
    key = await _key(store, tenant, digest)
    slip = await RecordSet(store, tenant, SHELF).get(key) if key else None
    return store.codec.decode(slip.data) if slip and hashlib.sha256(slip.data).hexdigest() == digest else None


async def _key(store: Store, tenant: str, digest: str) -> str | None:
    salt = await RecordSet(store, tenant, SHELF).get(_SALT)
    return hmac.new(salt.data, digest.encode(), "sha256").hexdigest()[:_KEY_LENGTH] if salt else None
