"""A cursor that names a checkpoint goes on at another replica, over SSE and JSON-RPC."""

import json

import pytest

from tests.engine.test_wide_streams import WIDE, fan, fields_of, leaf, signal
from tests.serving.served import ask, served


def kinds_by_run(events):
    kinds = {}
    for event in events:
        kinds.setdefault(event["run_id"], []).append(event["kind"])
    return kinds


async def subscribed(client, id, after):
    events = []
    async with client.socket() as socket:
        await ask(socket, "runs.subscribe", id=id, after=after)
        while (message := json.loads(await socket.recv()))["method"] == "runs.event":
            events.append(message["params"]["event"])
    assert message["params"]["error"] is None
    return events


@pytest.mark.slow
async def test_a_wide_stream_goes_on_at_another_replica(connect):
    async with (
        connect(fan, leaf) as rt,
        connect(worker=False) as other,
        served(rt) as site,
        served(other) as replica,
    ):
        here, there = await site.client(), await replica.client()
        run = await rt.start(fan, ("leaf", WIDE))
        first = []
        stream = here.stream(run.id)
        while sum(each["kind"] == "run.started" for each in first) <= WIDE:
            first.append(await anext(stream))
        await stream.aclose()
        cursor = first[-1]["cursor"]
        assert "" in fields_of(cursor)
        await signal(rt, run, "first", range(WIDE))
        await signal(rt, run, "second", range(WIDE))
        await run.result()
        whole = kinds_by_run([each async for each in there.stream(run.id)])
        assert kinds_by_run(first + [each async for each in there.stream(run.id, cursor)]) == whole
        assert kinds_by_run(first + await subscribed(there, run.id, cursor)) == whole
