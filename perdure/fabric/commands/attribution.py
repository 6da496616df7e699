"""Reading from logs whose words a run holds: for a fork, and for the runs of format 1, which did not say."""

from collections.abc import Sequence
from contextlib import suppress

from perdure.fabric.commands import steering
from perdure.fabric.log import history
from perdure.fabric.log.first_event import start_of
from perdure.fabric.log.history import HistoryItem
from perdure.fabric.storage.store import Store, logger
from perdure.fabric.storage.tags import tags_of
from perdure.kernel.core.errors import Conflict, RunNotFound
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.erasure import Attribution
from perdure.kernel.runtime.records import RunRecord

PAGE = 500
"""The runs whose attribution is stored in one transaction, which keeps that transaction short."""


async def fill_in(
    store: Store, tenant: str, *, unfinished_only: bool = False, past_damage: bool = False
) -> None:
    """Work out the callers and tags of the runs that have no caller recorded. The backend keeps them, so each
    run is read once.
    """
    erasure = store.erasure
    after = ""
    if erasure is None:
        return
    # A run may just have been erased. A damaged one stops `forget`, and `delete` is the way out.
    passed_over = (RunNotFound, Conflict) if unfinished_only or past_damage else (RunNotFound,)
    while ids := await erasure.unattributed(tenant, unfinished_only, after, PAGE):
        if len(ids) == PAGE and not after:
            logger.warning(
                "Indexing the runs that an earlier release stored for %s. This is done once.", tenant
            )
        found: dict[str, Attribution] = {}
        for run_id in ids:
            with suppress(*passed_over):
                found[run_id] = await _read(store, await store.run(tenant, run_id))
        await erasure.attribute(tenant, found)
        after = ids[-1]


async def _read(store: Store, run: RunRecord) -> Attribution:
    start = await start_of(store, run)
    others: set[str] = set()
    if run.mail:
        others |= {each["caller"]["id"] async for each in steering.steerings(store, run.tenant, run.id)}
    if "fork" in start:
        copies = [each async for each in history.backwards(store, run.address, run.turn + 1)]
        others |= await callers_in(store, run.address, copies[::-1])
    tags = tags_of(start["metadata"], store.codec)
    return Attribution(start["caller"]["id"], tuple(sorted(others)), tuple(start.get("limits", ())), tags)


async def callers_in(store: Store, thread: AgentId, items: Sequence[HistoryItem]) -> set[str]:
    """The callers who wrote these first messages of the thread."""
    callers: set[str] = set()
    seen = {thread.key}
    while True:
        callers |= {each.data["caller"]["id"] for each in items if "caller" in each.data}
        if not items or "copy_of" not in items[0].data or "caller" in items[0].data:
            return callers
        # Format 1 copied messages without their callers, so those are read where they were copied from.
        fork = await store.run(thread.tenant, items[0].message.id.rpartition("/")[0])
        origin = (await start_of(store, fork))["fork"]
        if origin["thread"] in seen:
            return callers
        seen.add(origin["thread"])
        source = AgentId(thread.tenant, thread.name, origin["thread"])
        earlier = [each async for each in history.backwards(store, source, None)][::-1]
        ids = [each.message.id for each in earlier]
        items = earlier[: ids.index(origin["at"]) + 1] if origin["at"] in ids else []
