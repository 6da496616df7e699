"""Planting a marker in every kind of content, and looking for it wherever data rests or travels."""

import asyncio
import base64
import hashlib
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import asyncpg
from redis.asyncio import Redis

from perdure import Agent, Context, ToolContext, tool, workflow
from perdure.capabilities import Cron, Graph, Memories, Tasks
from perdure.kernel import BlobStore
from perdure.testing import FunctionModel, call
from tests.support.waiting import eventually, reaches

SETTINGS = {"poll": 0.05, "keep_parked": 0}
"""Every wait then ends in a replay, which is what copies a run's log to Redis."""

LARGE = 70_000
"""An event with so many characters goes to the blob store."""


class Embedder:
    model = "letters"

    async def embed(self, texts):
        return [[1 + text.count(letter) for letter in "aeiou"] for text in texts]


@tool(effect="idempotent")
async def keep(ctx: ToolContext, text: str) -> str:
    """Keep an artifact, with the text as its key too."""
    blobs = await ctx.host.store(BlobStore)
    await blobs.put(ctx.tenant, ctx.run_id, text, text.encode())
    return text + "." * LARGE


@tool(effect="read")
async def fetch(ctx: ToolContext, run_id: str, key: str) -> str:
    """Read an artifact."""
    blobs = await ctx.host.store(BlobStore)
    return (await blobs.get(ctx.tenant, run_id, key)).decode()


@tool(effect="read", approval=True)
def sensitive(text: str) -> str:
    """Needs approval."""
    return text


@workflow
async def marker_echo(ctx: Context, text: str) -> str:
    return text


@workflow
async def marker_errand(ctx: Context, text: str) -> list:
    return [
        await ctx.call(marker_echo, text),
        await ctx.call(sensitive, text),
        await ctx.ask(f"Is it {text}?"),
        await ctx.receive("go"),
    ]


@workflow
async def marker_failure(ctx: Context, text: str) -> None:
    raise RuntimeError(text)


def _keeping(messages):
    marker = messages[0].text.split()[-1]
    if any(message.role == "tool" for message in messages):
        return f"I have noted {marker}"
    return [
        call("memory_store", text=f"The word is {marker}"),
        call("graph_add", facts=[{"subject": marker, "relation": marker, "object": f"other {marker}"}]),
        call("tasks_add", title=marker),
        call("schedule_add", name=marker, prompt=marker, cron="0 0 1 1 *"),
        call("keep", text=marker),
    ]


def _recalling(messages):
    marker, run_id = messages[0].text.split()[-2:]
    if results := [message.text for message in messages if message.role == "tool"]:
        return "\n".join(results)
    return [
        call("memory_recall", query=marker),
        call("graph_neighbours", name=marker),
        call("fetch", run_id=run_id, key=marker),
    ]


def agents(*, graph=None):
    """`graph` is a store in place of the database's own."""
    stores = [Memories(embedder=Embedder(), offer=0), Graph(store=graph)]
    return [
        Agent(
            "marker_keeper", model=FunctionModel(_keeping), tools=[keep], augments=[*stores, Tasks(), Cron()]
        ),
        Agent("marker_recaller", model=FunctionModel(_recalling), tools=[fetch], augments=stores),
        marker_echo,
        marker_errand,
        marker_failure,
    ]


async def plant(rt, marker, caller):
    """Put the marker, a lower-case word, in all that `caller` can leave behind. No id or thread holds it.

    The runs are named `{caller.id}-kept`, `-errand`, `-failed`, `-cancelled` and `-waiting`. The last is
    left with an open approval and an unread signal.
    """

    def start(agent, name):
        id = f"{caller.id}-{name}"
        return rt.start(agent, marker, id=id, thread=id, caller=caller, metadata={marker: marker})

    async def request(run, kind):
        async def opened():
            return [each for each in await rt.requests(run_id=run.id) if each.kind == kind]

        return (await eventually(opened))[0]

    kept = await start("marker_keeper", "kept")
    assert await kept.result() == f"I have noted {marker}"

    errand = await start("marker_errand", "errand")
    await rt.approve((await request(errand, "approval")).id)
    await rt.answer((await request(errand, "question")).id, marker)
    await errand.signal("never read", marker)
    await errand.signal("go", marker)
    assert await errand.result() == [marker] * 4

    await reaches(await start("marker_failure", "failed"), "failed")

    cancelled = await start("marker_errand", "cancelled")
    await request(cancelled, "approval")
    await cancelled.cancel(marker)
    await reaches(cancelled, "cancelled")

    waiting = await start("marker_errand", "waiting")
    await request(waiting, "approval")
    await waiting.signal("go", marker)
    await reaches(waiting, "waiting")

    await rt.schedule(f"{caller.id}-yearly", "marker_echo", marker, cron="0 0 1 1 *", caller=caller)


async def check_readable(rt, marker, caller):
    """All that `plant` left is still there."""
    name = caller.id
    assert await (await rt.get(f"{name}-errand")).result() == [marker] * 4
    assert marker in (await (await rt.get(f"{name}-failed")).state()).reason
    assert marker in repr(await (await rt.get(f"{name}-errand")).unread())
    assert [each.arguments for each in await rt.requests(run_id=f"{name}-waiting")] == [{"text": marker}]
    assert marker + "." * LARGE in [each.text for each in await rt.history("marker_keeper", f"{name}-kept")]
    assert [each.title for each in await rt.tasks("marker_keeper", f"{name}-kept")] == [marker]
    assert sum(marker in each.input for each in await rt.schedules()) == 2
    recalled = await rt.run("marker_recaller", f"{marker} {name}-kept", caller=caller)
    assert recalled.count(f"The word is {marker}") == recalled.count(f"other {marker}") == 1
    assert recalled.endswith(f"\n{marker}")


async def stored(database, folder):
    """The bytes at rest, by place: the files under `folder`, PostgreSQL's tables and Redis's keys."""
    places = await asyncio.to_thread(_files, folder)
    if database["url"].startswith("postgres"):
        places |= await tables(database["url"])
    if database.get("redis"):
        async with Redis.from_url(database["redis"]) as redis:
            async for key in redis.scan_iter("perdure:*", count=1000, _type="hash"):
                places[f"redis {key.decode()}"] = key + b"".join(await redis.hvals(key))
    return places


def _files(folder):
    # In another process: closing a file here would drop the locks that SQLite holds on it.
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {
        f"file {path.relative_to(folder)}": bytes(path.relative_to(folder))
        + subprocess.run(["cat", path], capture_output=True).stdout
        for path in paths
    }


async def tables(url):
    """Every table's rows as a dump has them."""
    connection = await asyncpg.connect(url, statement_cache_size=0)
    try:
        names = await connection.fetch(
            """SELECT format('%I.%I', schemaname, tablename) FROM pg_tables
            WHERE schemaname NOT IN ('pg_catalog', 'information_schema')"""
        )
        dump = "SELECT coalesce(string_agg(t::text, ' '), '') FROM {} t"
        return {f"table {name}": (await connection.fetchval(dump.format(name))).encode() for (name,) in names}
    finally:
        connection.terminate()


@asynccontextmanager
async def overheard(database):
    """A list that fills with the notifications that a bystander on PostgreSQL or Redis hears."""
    heard = []
    if database.get("redis"):
        async with Redis.from_url(database["redis"]) as redis, redis.pubsub() as pubsub:
            await pubsub.psubscribe(**{"perdure:*": lambda message: heard.append(message["data"])})
            listening = asyncio.create_task(pubsub.run(poll_timeout=0.05))
            try:
                yield heard
            finally:
                while listening.cancel():
                    await asyncio.wait([listening], timeout=0.1)
    elif database["url"].startswith("postgres"):
        connection = await asyncpg.connect(database["url"])
        try:
            await connection.add_listener("perdure", lambda *message: heard.append(message[-1].encode()))
            yield heard
        finally:
            connection.terminate()
    else:
        yield heard


def holding(places, marker):
    """The places that show the marker: as it is, in hex or base64, or as a hash that confirms a guess."""
    word = marker.encode()
    hashes = [hashlib.sha256(each).hexdigest()[:12].encode() for each in (word, b"the word is " + word)]
    # Base64 spells it in one of three ways, by where it starts. The ends depend on its neighbours.
    encoded = [base64.b64encode(bytes(shift) + word)[4:-4] for shift in range(3)]
    forms = [word, word.hex().encode(), *hashes, *encoded]
    return sorted(place for place, data in places.items() if any(form in data for form in forms))
