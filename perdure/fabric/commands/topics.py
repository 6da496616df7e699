"""Publishing: one run for each follower, whoever dies on the way.

The publisher leaves a slip first. If that comes due, a worker goes on from where it says. A follower's run
has an id made from the publication's, so reaching it twice starts it once.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from perdure.fabric.commands import starting
from perdure.fabric.commands.origin import Origin, OriginField
from perdure.fabric.storage.register import GRACE, RecordSet
from perdure.fabric.storage.store import Data, Store, new_id, rebuilt
from perdure.kernel.core.errors import Conflict
from perdure.kernel.core.identity import AgentId, Caller, TopicId, stored_caller
from perdure.kernel.runtime.register import Slip

SHELF = "publication"
PAGE = 200
"""The followers whose runs are started at once. Their commits fit in one of the committer's batches."""


async def publish(store: Store, topic: TopicId, payload: Any, id: str, caller: Caller, origin: Origin) -> int:
    """Start a run for each follower of the topic. Returns the number of followers."""
    payload = store.codec.stored(payload, "The payload")
    data = {"topic": topic.name, "id": id, "payload": payload, "caller": caller, "after": None}
    data.update(origin.fields())
    # A payload that fits the slip and not a run would be tried for ever.
    for each in (data, _start_for(store, AgentId(topic.tenant, "", ""), data, caller).data):
        store.codec.encode(each, "The payload")
    due = await store.database_time() + GRACE
    slip = await RecordSet(store, topic.tenant, SHELF).put(new_id(), data, None, due)
    assert slip is not None
    return await _spread(store, slip)


async def take_over(store: Store, slip: Slip) -> None:
    """Finish a publication whose publisher has gone quiet, unless another worker is first."""
    records = RecordSet(store, slip.tenant, SHELF)
    data = store.codec.decode(slip.data)
    if mine := await records.put(slip.key, data, slip, await store.database_time() + GRACE):
        await _spread(store, mine)


async def _spread(store: Store, slip: Slip) -> int:
    """Reach the remaining followers a page at a time, and note in the slip how far that has got."""
    records = RecordSet(store, slip.tenant, SHELF)
    data = store.codec.decode(slip.data)
    reached = 0
    topic = TopicId(slip.tenant, data["topic"])
    after = data["after"] and rebuilt(AgentId, data["after"])
    while True:
        page = await store.follows.followers(topic, after, PAGE)
        await asyncio.gather(*(_deliver(store, follower, data) for follower in page))
        reached += len(page)
        if len(page) < PAGE:
            await records.remove(slip.key)
            return reached
        after = page[-1]
        due = await store.database_time() + GRACE
        slip = await records.put(slip.key, {**data, "after": after}, slip, due) or slip


async def _deliver(store: Store, follower: AgentId, data: Data) -> None:
    asked = _start_for(store, follower, data, stored_caller(data["caller"]))
    with suppress(Conflict):  # it has had a publication with this id
        await starting.start(store, follower.tenant, asked)


def _start_for(store: Store, follower: AgentId, data: Data, caller: Caller) -> starting.Start:
    asked = starting.checked_start(
        follower.name,
        data["payload"],
        store.clock.now(),
        id=f"run_{store.codec.digest([data['topic'], data['id'], follower.name, follower.key])[:20]}",
        thread=follower.key or None,
        caller=caller,
        metadata={"topic": data["topic"]},
    )
    origin = Origin.of(cast(OriginField, data))
    return replace(asked, data={**asked.data, "topic": data["topic"], **origin.fields()})
