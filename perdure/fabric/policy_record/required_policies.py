"""The policies that workers must have, as the database records them for all tenants.

Workers only add to the record, and only `retire` takes from it. The whole record is one slip, so that a
worker reads it in one query and adds to it atomically.
"""

import difflib
from collections.abc import Collection, Iterable, Mapping

from perdure.fabric.storage.register import EVERY_TENANT, RecordSet
from perdure.fabric.storage.store import Store
from perdure.kernel.core.commands import command
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.messaging.hints import Hint, HintKind
from perdure.kernel.runtime.register import Slip

Required = dict[str, list[str]]
"""By a policy's name, the agents whose workers must have it. Both are sorted."""

_PLACE = (EVERY_TENANT, "policies")
_KEY = "required"


async def fetch(store: Store) -> Slip | None:
    """Read the record, without retries. The slip's stamp changes whenever the record does."""
    return await store.backend.register.get(*_PLACE, _KEY)


def decoded(store: Store, slip: Slip | None) -> Required:
    return store.codec.decode(slip.data)["required"] if slip else {}


async def read(store: Store) -> Required:
    return decoded(store, await RecordSet(store, *_PLACE).get(_KEY))


async def record(store: Store, applied: Mapping[str, Collection[str]]) -> set[str]:
    """Add the policies that a worker applies, given by agent. Returns the agents that gained one."""
    while any(applied.values()):
        slip = await RecordSet(store, *_PLACE).get(_KEY)
        pairs = _pairs(decoded(store, slip))
        new = {(policy, agent) for agent, policies in applied.items() for policy in policies} - pairs
        if not new or await _replace(store, slip, pairs | new):
            return {agent for _, agent in new}
    return set()


async def retire(store: Store, policy: str, agent: str | None) -> list[str]:
    """Stop requiring a policy, for one agent or for all. Returns the agents that no longer need it."""
    released: list[str] = []
    while True:
        slip = await RecordSet(store, *_PLACE).get(_KEY)
        required = decoded(store, slip)
        found = [each for each in required.get(policy, ()) if agent in (None, each)]
        if not found:
            break
        released = found
        if await _replace(store, slip, _pairs(required) - {(policy, each) for each in found}):
            break
    if not released:
        whose = "" if agent is None else f" for the agent {agent}"
        # If the policy is known, the slip is in the agent's name.
        near = _near(agent, required[policy]) if agent and policy in required else _near(policy, required)
        listing = command("policies", tenant=None)
        raise InvalidInput(f"No policy {policy} is recorded{whose}.{near} `{listing}` lists those that are.")
    workers = await store.scheduler.workers()
    await wake_blocked(store, {name for worker in workers for name in worker.agents})
    return released


def _near(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or "" if none is close."""
    by_lower_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, 1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


async def wake_blocked(store: Store, agents: set[str]) -> None:
    """Have these agents' blocked runs tried again, as when a worker starts."""
    await store.scheduler.started(agents, store.clock.now())
    store.hints.emit(Hint(HintKind.WORK))


def _pairs(required: Required) -> set[tuple[str, str]]:
    return {(policy, agent) for policy, agents in required.items() for agent in agents}


async def _replace(store: Store, slip: Slip | None, pairs: set[tuple[str, str]]) -> bool:
    """Write the record. Returns False if somebody else has written since `slip` was read."""
    required: Required = {}
    for policy, agent in sorted(pairs):
        required.setdefault(policy, []).append(agent)
    return await RecordSet(store, *_PLACE).put(_KEY, {"required": required}, slip) is not None
