"""Reading from logs whose words a run holds: for a fork, and for the runs of format 1, which did not say."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from perdure.fabric.commands import steering
from perdure.fabric.log import history
from perdure.fabric.log.history import HistoryItem
from perdure.fabric.storage.store import Store
from perdure.kernel.core.errors import Conflict, RunNotFound
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.erasure import Attribution
from perdure.kernel.runtime.records import RunRecord

PAGE = 500


async def fill_in(store: Store, tenant: str, *, unfinished_only: bool = False) -> None:
    """Each run is read once, as the backend keeps what is found."""
    erasure, after = store.erasure, ""
    if erasure is None:
        return
    # A run may just have been erased. A damaged one stops `forget`, and `delete` is the way out.
    passed_over = (RunNotFound, Conflict) if unfinished_only else (RunNotFound,)
    while ids := await store.retrying(partial(erasure.unattributed, tenant, unfinished_only, after, PAGE)):
        found: dict[str, Attribution] = {}
        for run_id in ids:
            with suppress(*passed_over):
                found[run_id] = await _read(store, await store.run(tenant, run_id))
        await store.retrying(partial(erasure.attribute, tenant, found))
        after = ids[-1]


async def _read(store: Store, run: RunRecord) -> Attribution:
    start, others = await store.start_of(run), set[str]()
    if run.mail:
        others |= {each["caller"]["id"] async for each in steering.steerings(store, run.tenant, run.id)}
    if "fork" in start:
        copies = [each async for each in history.backwards(store, run.address, run.turn + 1)]
        others |= await callers_in(store, run.address, copies[::-1])
    return Attribution(start["caller"]["id"], tuple(sorted(others)), tuple(start.get("limits", ())))


async def callers_in(store: Store, thread: AgentId, said: Sequence[HistoryItem]) -> set[str]:
    """The callers who wrote these first messages of the thread."""
    callers, seen = set[str](), {thread.key}
    while True:
        callers |= {each.data["caller"]["id"] for each in said if "caller" in each.data}
        if not said or "copy_of" not in said[0].data or "caller" in said[0].data:
            return callers
        # Format 1 copied messages without their callers, so those are read where they were copied from.
        fork = await store.run(thread.tenant, said[0].message.id.rpartition("/")[0])
        origin = (await store.start_of(fork))["fork"]
        if origin["thread"] in seen:
            return callers
        seen.add(origin["thread"])
        source = AgentId(thread.tenant, thread.name, origin["thread"])
        earlier = [each async for each in history.backwards(store, source, None)][::-1]
        ids = [each.message.id for each in earlier]
        said = earlier[: ids.index(origin["at"]) + 1] if origin["at"] in ids else []
