"""The part of a request that an agent's code fixes, which is stored once for each tenant.

Nothing in it depends on a run, so it holds nobody's data and outlives every thread. Events name it by its
digest, which brings it into their chain. A slip's key is readable under encryption, and there the digest
would let a guess at the instructions be tested. So the key is made with a salt, which is sealed.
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
from perdure.kernel.tools.tool import ToolSpec

SHELF = "prefix"
_SALT = "salt"

KEPT = 1024
"""The prefixes that a worker remembers, each of one agent in one tenant."""

RECHECK = 60
"""The seconds after which a worker looks whether a prefix is still there, as a restore may have lost it."""


@dataclass(frozen=True, slots=True)
class SharedPrefix:
    """`digest` is None if nothing is stored. `tools` are all of the agent's, the hidden ones too."""

    digest: str | None
    system: str = ""
    tools: tuple[ToolSpec, ...] = ()
    output_schema: Mapping[str, Any] | None = None


class SharedPrefixes:
    """Stores one worker's prefixes. `redact` takes the secrets out of a text."""

    def __init__(self, store: Store, redact: Callable[[str], str]) -> None:
        self._store = store
        self._redact = lru_cache(KEPT)(redact)
        self._known: dict[tuple[str, Agent[Any], int], tuple[float, SharedPrefix]] = {}
        self._storing = asyncio.Lock()

    def known(self, tenant: str, agent: Agent[Any]) -> SharedPrefix | None:
        found = self._known.get((tenant, agent, agent.tools_version))
        return found[1] if found and time.monotonic() - found[0] < RECHECK else None

    async def store(self, tenant: str, agent: Agent[Any]) -> SharedPrefix:
        async with self._storing:  # or each of a burst of runs would
            if prefix := self.known(tenant, agent):
                return prefix
            tools = tuple(each.spec for each in agent.tools.values())
            key = (tenant, agent, agent.tools_version)
            system = "\n\n".join(filter(None, [*agent.prompt.constant_texts, agent.format.instructions]))
            try:
                tool_data = [self.tool_as_data(each) for each in tools]
                data = {"system": system, "tools": tool_data, "output_schema": agent.format.schema}
                prefix = SharedPrefix(await self._put(tenant, data), system, tools, agent.format.schema)
            except Unstorable:
                prefix = SharedPrefix(None)
            self._known.pop(key, None)
            self._known[key] = time.monotonic(), prefix
            if len(self._known) > KEPT:
                del self._known[next(iter(self._known))]
            return prefix

    async def _put(self, tenant: str, data: Data) -> str:
        store = self._store.forever
        digest = hashlib.sha256(store.codec.encode(data)).hexdigest()
        records = RecordSet(store, tenant, SHELF)
        while not (key := await _key(store, tenant, digest)):
            await records.put(_SALT, {"salt": new_id() + new_id()}, None)
        if not await records.get(key):
            await records.put(key, data, None)  # if another worker comes first, it has stored the same
        return digest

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
    return hmac.new(salt.data, digest.encode(), "sha256").hexdigest() if salt else None
