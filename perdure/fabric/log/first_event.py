"""Reads a run's first event, which says who asked for what, without loading the rest of its log."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from perdure.fabric.log.events import RunStarted
from perdure.fabric.storage.store import Store
from perdure.kernel.core.errors import Conflict, RunNotFound
from perdure.kernel.runtime.records import RunRecord
from perdure.kernel.storage.codec import visible


class Labels(NamedTuple):
    caller: str
    metadata: Mapping[str, Any]
    rewound_from: str | None = None
    input: Any = None
    """As it is stored, so pass it through `visible` before showing it."""


async def start_of(store: Store, run: RunRecord) -> RunStarted:
    return await _read(store, run.tenant, run.id)


async def labels_of(store: Store, tenant: str, run_id: str) -> Labels:
    """They are empty if the event is damaged or has just been erased, which must not break a listing."""
    try:
        start = await _read(store, tenant, run_id)
        original = start["rewind"]["of"] if "rewind" in start else None
        return Labels(start["caller"]["id"], visible(start["metadata"]), original, start["input"])
    except (Conflict, RunNotFound, KeyError):
        return Labels("", {})


async def _read(store: Store, tenant: str, run_id: str) -> RunStarted:
    entries = await store.events.read(tenant, run_id, 0, 1)
    if not entries:
        raise RunNotFound(f"Run {run_id} has been erased.")
    return cast(RunStarted, await store.data(tenant, run_id, entries[0]))
