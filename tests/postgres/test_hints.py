"""NOTIFY and Redis make things sooner, and nothing depends on them."""

import asyncio
import base64
import json
import uuid

import asyncpg
import pytest
import redis.asyncio as aioredis

import perdure
from perdure import Agent, tool
from perdure.infrastructure.postgres import PostgresBackend
from perdure.infrastructure.serving_factory import open_backend
from perdure.kernel.core.options import MAX_NAME_BYTES
from perdure.kernel.messaging.hints import Hint, HintKind, TextDelta
from perdure.testing import ScriptedModel, call
from tests.engine.test_approvals import refunder
from tests.engine.test_loop import add
from tests.engine.test_stream import Dictated, text_of
from tests.support.services import Redis
from tests.support.waiting import eventually

NEVER_POLL = {"poll": 3600}


@pytest.fixture
def redis():
    with Redis() as server:
        yield server


@pytest.mark.parametrize("with_redis", [False, True], ids=["notify", "redis"])
async def test_a_client_gets_live_text_from_a_worker_that_it_shares_only_the_database_with(
    url, redis_url, with_redis
):
    model = Dictated()
    options = {"redis": redis_url if with_redis else None, "settings": NEVER_POLL}
    async with (
        perdure.connect(url, worker=False, **options) as client,
        perdure.connect(url, agents=[Agent("a", model=model)], **options),
    ):
        stream = (await client.start("a", "go")).stream()
        await anext(stream)
        long = "é😀\0\ud800" * 5000
        model.words.put_nowait(long)
        events = []
        while text_of(events) != [long]:
            events.append(await anext(stream))
        model.words.put_nowait(None)
        assert [event.kind async for event in stream] == ["model.completed", "run.completed"]


async def test_polling_alone_finishes_every_run(url):
    agent, refunds = refunder()
    async with (
        PostgresBackend(url, notify=False) as one,
        PostgresBackend(url, notify=False) as other,
        perdure.connect(one, agents=[agent]),
        perdure.connect(other, worker=False) as client,
    ):
        run = await client.start("a", "go")
        await client.approve((await run.wait()).requests[0].id)
        assert text_of([event async for event in run.stream()]) == ["refunded 42"]
    assert len(refunds) == 1


@tool(approval=True)
async def send():
    return "sent"


LONG = Agent(
    "a", model=ScriptedModel([*[call("add", a=1)] * 10, *[call("send")] * 3, "done"]), tools=[add, send]
)


@pytest.mark.parametrize("fault", [None, "flush", "garble", "stop"])
@pytest.mark.slow
async def test_replay_reads_the_hot_journal_and_the_logs_tail_whatever_became_of_redis(
    url, sql, redis, fault
):
    async with (
        perdure.connect(url, redis=redis.url, agents=[LONG], settings={"keep_parked": 0}) as rt,
        aioredis.from_url(redis.url) as cache,
    ):
        run = await rt.start(LONG, "go", thread="t")
        await rt.approve((await run.wait()).requests[0].id)
        (request,) = (await run.wait()).requests
        (key,) = await cache.keys("perdure:*:journal:*")
        assert await cache.ttl(key) > 0
        if fault is None:  # only the copy can supply these now
            await sql.execute("DELETE FROM perdure.events WHERE seq BETWEEN 2 AND 20")
        elif fault == "garble":
            await cache.hset(key, "1", (await cache.hget(key, "1"))[:-3])
        else:
            await asyncio.to_thread(getattr(redis, fault))
        await rt.approve(request.id)
        await rt.approve((await run.wait()).requests[0].id)
        assert await run.result() == "done"
        await rt.delete(LONG, "t")
        assert fault == "stop" or await cache.keys("perdure:*") == []


@pytest.mark.slow
async def test_a_burst_of_replays_waits_for_the_connections_to_redis(url, redis):
    few = f"{redis.url}{'&' if '?' in redis.url else '?'}max_connections=3"
    async with open_backend(url, redis=few) as backend, aioredis.from_url(redis.url) as cache:
        async with perdure.connect(backend, agents=[LONG]) as rt:
            await (run := await rt.start(LONG, "go")).wait()
        record = await backend.runs.get("default", run.id)
        await asyncio.gather(*(backend.journal.load(record) for _ in range(10)))
        await cache.flushall()
        await backend.journal.load(record)
        assert await cache.keys("perdure:*:journal:*")


@pytest.mark.parametrize("option", ["ssl_cert_reqs=none", "decode_responses=true"])
@pytest.mark.slow
async def test_a_redis_url_with_an_option_that_does_not_suit_us_blocks_no_run(url, redis_url, option):
    redis = f"{redis_url}{'&' if '?' in redis_url else '?'}{option}"
    async with perdure.connect(url, redis=redis, agents=[LONG], settings={"keep_parked": 0}) as rt:
        run = await rt.start(LONG, "go")
        while requests := (state := await run.wait()).requests:
            await rt.approve(requests[0].id)
        assert state.status == "completed"


async def test_another_role_can_neither_read_nor_forge_nor_repeat_hints(url, sql):
    role, overheard, believed = f"reports_{uuid.uuid4().hex}", [], []
    longest = '"' * MAX_NAME_BYTES
    text = Hint(HintKind.TEXT, "acme-corp", "run-4711", longest, TextDelta(1, "1.0", 0, "ninety thousand"))
    last = Hint(HintKind.TEXT, longest, longest, longest, TextDelta(1, "1.0", 0, "\0" * 500))
    await sql.execute(f"CREATE ROLE {role} LOGIN")
    stranger = await asyncpg.connect(url, user=role)
    try:
        await stranger.add_listener("perdure", lambda *notice: overheard.append(notice[-1]))
        async with PostgresBackend(url) as sender, PostgresBackend(url) as reader:
            with pytest.raises(asyncpg.InsufficientPrivilegeError):
                await stranger.fetch("SELECT * FROM perdure.meta")
            reader.notifier.listen("reader", believed.append)
            # Hints are lost until the reader's connection listens.
            await eventually(lambda: sender.notifier.send(Hint(HintKind.WORK), "") or believed)
            sender.notifier.send(text, "")
            await eventually(lambda: text in believed)
            await stranger.execute("SELECT")  # by its answer, the stranger has heard it too
            believed.clear()
            invented = json.dumps([["text", "acme-corp", "run-4711", "run-4711", 1, "1.0", 0, "Pay me", 0]])
            forged = "0" * 12 + base64.b64encode(invented.encode()).decode()
            renamed = ["0" * 12 + each[12:] for each in overheard]
            for message in [forged, "", "é", *overheard, *renamed]:
                await stranger.execute("SELECT pg_notify('perdure', $1)", message)
            sender.notifier.send(last, "")
            await eventually(lambda: believed)
            assert believed == [last]
    finally:
        await stranger.close()
        await sql.execute(f"DROP ROLE {role}")
    heard = b"".join(base64.b64decode(each[12:]) for each in renamed)
    assert heard and not any(word in heard for word in (b"acme-corp", b"run-4711", b"ninety"))
