"""For a run that is stored with many events in its first commit: a fork or a rewind."""

from collections.abc import Callable, Iterable, Sequence

from perdure.fabric.log.events import DecodedEvent
from perdure.fabric.storage.store import Data, Store
from perdure.kernel.storage.history import Entry


async def chained(
    store: Store,
    tenant: str,
    run_id: str,
    events: Iterable[DecodedEvent],
    is_spoken: Callable[[str, Data], bool],
) -> list[Entry]:
    """The events as the log's entries from number 1. The blobs of large ones are stored now."""
    entries: list[Entry] = []
    entry_after = store.chain.hasher(tenant, run_id).entry_after
    for seq, event in enumerate(events, 1):
        inline = await store.offload_large(tenant, run_id, store.codec.encode(event.data))
        link = entries[-1].link if entries else b""
        entries.append(
            entry_after(link, seq, event.kind, event.at, inline, is_spoken(event.kind, event.data))
        )
    return entries


async def discard_unused(store: Store, tenant: str, run_id: str, entries: Sequence[Entry]) -> None:
    """Remove the blobs of a commit that was refused."""
    # After a lost reply the stored run is this very one, and needs its blobs.
    stored = await store.events.read(tenant, run_id, 0, len(entries))
    for unused in {each.data for each in entries} - {each.data for each in stored}:
        await store.discard(tenant, run_id, unused)
