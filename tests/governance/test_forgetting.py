"""`forget` erases all that a person has left, and nothing of anybody else's."""

import asyncio
import itertools
import json
import os
import signal
import sqlite3
import sys
from contextlib import closing

import pytest

import perdure
from perdure import (
    Agent,
    Augment,
    Caller,
    ConfigError,
    Context,
    InvalidInput,
    ThreadBusy,
    ToolContext,
    tool,
    workflow,
)
from perdure.capabilities import Cron, Graph, Memories
from perdure.fabric.commands import forgetting
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.kernel import BlobStore, GraphStore, Memory, Namespace, VectorStore
from perdure.serving import Gateway, Identity, Unauthenticated
from perdure.testing import FunctionModel, call, settle
from tests.capabilities.obedient import obedient, order
from tests.engine.test_threads import parrot
from tests.support import markers
from tests.support.fleet import ROOT
from tests.support.waiting import reaches

# Her id is a marker too: the ids and threads of her runs hold it.
# They differ between processes, which share a Redis.
ALICE, HERS = Caller(f"alice{os.getpid()}x"), f"zyxwvut{os.getpid()}x"
BOB, HIS = Caller("bob"), f"bobsword{os.getpid()}x"


@workflow
async def sender(ctx: Context, text: str) -> None:
    await ctx.start(markers.marker_errand, text, detach=True)
    await ctx.start(markers.marker_echo, text, detach=True, delay=3600)
    await ctx.publish("news", text)


def _steerable(messages):
    return "Done." if messages[-1].role == "tool" else call("sensitive", text="nothing private")


clerk = Agent("clerk", model=FunctionModel(_steerable), tools=[markers.sensitive])


def agents():
    return [*markers.agents(), sender, parrot, clerk]


async def threads(rt):
    return {run.thread for run in await rt.runs()}


async def plant_all(rt):
    """Gives Alice's token."""
    await markers.plant(rt, HIS, BOB)
    await markers.plant(rt, HERS, ALICE)
    await rt.follow(markers.marker_echo, "news")
    await rt.run(sender, HERS, caller=ALICE)
    await rt.follow(parrot, "weather", thread=f"{ALICE.id}-chat")
    await rt.via("http").run(parrot, HERS, thread=f"{ALICE.id}-chat", caller=ALICE)
    [_, answer] = await rt.history(parrot, f"{ALICE.id}-chat")
    await rt.fork(parrot, f"{ALICE.id}-chat", at=answer.id, to="fork")
    await rt.fork(parrot, "fork", at=(await rt.history(parrot, "fork"))[-1].id, to="fork of a fork")
    await settle(rt)
    return (await Gateway(rt).tokens.issue(Identity("default", ALICE)))[0]


def traces(places):
    return markers.holding(places, HERS) + markers.holding(places, ALICE.id)


@pytest.mark.parametrize(
    ("durable_kind", "artifacts"), [("sqlite", "artifacts"), ("redis", None)], indirect=["durable_kind"]
)
@pytest.mark.slow
async def test_a_forgotten_persons_marker_is_in_no_dump_file_or_redis_key(database, tmp_path, artifacts):
    settings = {**markers.SETTINGS, "artifacts": artifacts and tmp_path / artifacts}
    async with perdure.connect(**database, agents=agents(), settings=settings) as rt:
        token = await plant_all(rt)
        before = await markers.stored(database, tmp_path)
        kinds = {place.split()[0] for place in markers.holding(before, HERS)}
        assert kinds >= ({"table", "redis"} if database.get("redis") else {"file"})

        assert await rt.forget(ALICE.id) == 12

        after = await markers.stored(database, tmp_path)
        assert traces(after) == []
        # SQLite's log has been folded into its file.
        his = {place.removesuffix("-wal") for place in markers.holding(before, HIS)}
        assert {place for place in his if not place.startswith("redis")} <= set(markers.holding(after, HIS))
        assert any(place.startswith("redis") for place in markers.holding(after, HIS)) == ("redis" in kinds)
        await markers.check_readable(rt, HIS, BOB)
        assert (await rt.verify()).ok
        with pytest.raises(Unauthenticated):
            await Gateway(rt).authenticate(token)
        assert await rt.forget(ALICE.id) == 0


@pytest.mark.parametrize(
    ("durable_kind", "artifacts"), [("sqlite", "artifacts"), ("redis", None)], indirect=["durable_kind"]
)
@pytest.mark.slow
async def test_a_person_is_forgotten_in_a_sealed_database_too(database, tmp_path, artifacts):
    settings = {
        **markers.SETTINGS,
        "encryption_key": "k" * 32,
        "artifacts": artifacts and tmp_path / artifacts,
    }
    async with perdure.connect(**database, agents=agents(), settings=settings) as rt:
        token = await plant_all(rt)
        assert await rt.forget(ALICE.id) == 12
        assert traces(await markers.stored(database, tmp_path)) == []
        await markers.check_readable(rt, HIS, BOB)
        # What is sealed shows no marker even if it has stayed, so it is asked for too.
        assert {each.caller for each in await rt.schedules()} == {BOB.id}
        with pytest.raises(Unauthenticated):
            await Gateway(rt).authenticate(token)
        recalled = await rt.run("marker_recaller", f"{HERS} {ALICE.id}-kept", caller=ALICE)
        assert f"The word is {HERS}" not in recalled
        assert f"other {HERS}" not in recalled
        assert not recalled.endswith(f"\n{HERS}")


KILLED = """
import asyncio, json, os, signal, sys
import perdure
from perdure.infrastructure.postgres import PostgresBackend
from perdure.infrastructure.sqlite import SqliteBackend

def dying(erase):
    async def erase_and_die(self, thread, *rest):
        erased = await erase(self, thread, *rest)
        if thread.key.endswith("-errand" if isinstance(self, PostgresBackend) else "-kept"):
            os.kill(os.getpid(), signal.SIGKILL)
        return erased
    return erase_and_die

async def main():
    async with perdure.connect(**json.loads(sys.argv[1]), worker=False) as rt:
        await rt.forget(sys.argv[2])

for backend in (PostgresBackend, SqliteBackend):
    backend.erase = dying(backend.erase)
asyncio.run(main())
"""


@pytest.mark.parametrize("durable_kind", ["sqlite", "redis"], indirect=True)
@pytest.mark.slow
async def test_a_forget_that_is_killed_is_finished_by_the_next(database, tmp_path):
    """It dies just after a transaction, before that thread's cached pages or artifacts have gone."""
    options = {**database, "settings": {**markers.SETTINGS, "artifacts": str(tmp_path / "artifacts")}}
    async with perdure.connect(**options, agents=agents()) as rt:
        await markers.plant(rt, HERS, ALICE)
    arguments = json.dumps(options), ALICE.id
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", KILLED, *arguments, cwd=ROOT)
    assert await process.wait() == -signal.SIGKILL
    async with perdure.connect(**database, worker=False) as unaware:
        with pytest.raises(ConfigError, match="setting artifacts"):
            await unaware.forget(ALICE.id)
    async with perdure.connect(**options, worker=False) as rt:
        assert traces(await markers.stored(database, tmp_path))
        await rt.forget(ALICE.id)
        assert traces(await markers.stored(database, tmp_path)) == []


class Died(BaseException): ...


@pytest.mark.slow
async def test_wherever_forget_stops_the_next_one_finishes():
    agent = obedient(Memories())
    for survived in itertools.count():
        backend = InMemoryBackend()
        async with perdure.connect(backend, agents=[agent, clerk]) as rt:
            await rt.follow(agent, "news", thread="t")
            await rt.run(agent, order("memory_store", text=HERS), thread="t", caller=ALICE)
            await (await rt.start(clerk, HERS, caller=ALICE)).wait()
            await rt.schedule("hers", agent, HERS, cron="0 0 1 1 *", caller=ALICE)
        async with perdure.connect(backend, worker=False) as rt:
            calls, retrying = itertools.count(), rt._store.retrying

            def mortal(*arguments, retrying=retrying, calls=calls, survived=survived):
                if next(calls) >= survived:
                    raise Died
                return retrying(*arguments)

            rt._store.retrying = mortal
            try:
                await rt.forget(ALICE.id)
                break
            except Died:
                pass
        async with perdure.connect(backend, agents=[agent]) as rt:
            await rt.forget(ALICE.id)
            assert (await rt.runs(), await rt.schedules(), await rt.publish("news", "hi")) == ([], [], 0)
            assert HERS not in await rt.run(agent, order("memory_recall", query=HERS), caller=ALICE)
    assert survived > 20


async def test_every_thread_that_holds_a_persons_words_goes_whole(connect):
    @workflow
    async def on_behalf(ctx: Context) -> str:
        return await ctx.call(parrot, HERS, caller=ALICE)

    async with connect(parrot, clerk, on_behalf, markers.marker_echo) as rt:
        await rt.follow(parrot, "news", thread="shared")
        await rt.follow(markers.marker_echo, "hers", thread="subscriber")
        await rt.run(parrot, "before her", thread="shared", caller=BOB)
        await rt.run(parrot, HERS, thread="shared", caller=ALICE)
        assert HERS in await rt.run(parrot, "after her", thread="shared", caller=BOB)
        await rt.fork(parrot, "shared", at=(await rt.history(parrot, "shared"))[1].id, to="early fork")
        await rt.run(on_behalf, thread="parent")
        await rt.run(parrot, "Welcome, from the owner", thread=f"@{ALICE.id}~chat")
        await rt.publish("hers", HERS, caller=ALICE)

        steered, approved = [
            await rt.start(clerk, "go", thread=name, caller=BOB) for name in ("steered", "approved")
        ]
        await steered.wait()
        await rt.start(clerk, HERS, thread="steered", busy="steer", caller=ALICE)
        await steered.cancel()
        await rt.approve((await approved.wait()).requests[0].id, by=Caller(ALICE.id, "owner"))
        await rt.tenant("other").run(parrot, HERS, thread="elsewhere", caller=ALICE)
        await settle(rt)

        assert await rt.forget(ALICE.id) == 5
        assert (await threads(rt), await threads(rt.tenant("other"))) == (
            {"early fork", "approved"},
            {"elsewhere"},
        )
        assert [await rt.publish(topic, "they still follow") for topic in ("news", "hers")] == [1, 1]


async def test_another_callers_unfinished_run_is_not_cancelled_and_keeps_its_thread():
    async with perdure.connect("memory://", agents=[clerk, parrot], settings={"poll": 0.01}) as rt:
        await rt.run(parrot, HERS, thread="hers", caller=ALICE)
        his = await rt.start(clerk, "go", thread="shared", caller=BOB)
        hers = await rt.start(clerk, HERS, thread="shared", caller=ALICE)
        [request] = (await his.wait()).requests
        with pytest.raises(ThreadBusy, match="shared of clerk"):
            await rt.forget(ALICE.id)
        assert (await threads(rt), (await hers.state()).status) == ({"shared"}, "cancelled")
        await rt.approve(request.id)
        assert await his.result() == "Done."
        assert await rt.forget(ALICE.id) == 1


async def test_a_persons_runs_clean_up_and_their_doubts_are_named_in_the_log(connect, caplog):
    undone = []

    async def wire(text: str) -> None:
        raise perdure.OutcomeUnknown("The line dropped.")

    async def undo() -> None:
        undone.append(True)

    @workflow
    async def booking(ctx: Context) -> None:
        try:
            await ctx.receive("never")
        finally:
            await ctx.call(undo)
            await ctx.sleep(3600)

    @workflow
    async def wiring(ctx: Context) -> None:
        await ctx.call(wire, HERS)

    async with connect(booking, wiring) as rt:
        await reaches(await rt.start(booking, caller=ALICE), "waiting")
        hers, his = [await (await rt.start(wiring, caller=each)).wait() for each in (ALICE, BOB)]
        caplog.clear()
        assert await rt.forget(ALICE.id) == 2
        assert (undone, await rt.requests()) == ([True], [*his.requests])
    assert f"Doubt {hers.requests[0].id} is erased unsettled" in caplog.text
    assert HERS not in caplog.text


@pytest.mark.parametrize("artifacts", [None, "artifacts"])
async def test_a_tool_that_outlives_its_forgotten_run_leaves_no_artifact(tmp_path, monkeypatch, artifacts):
    monkeypatch.setattr(forgetting, "CLEAN_UP_SECONDS", 0)
    database, called = {"url": f"sqlite:///{tmp_path}/p.db"}, asyncio.Future()

    @tool
    async def slow(ctx: ToolContext) -> None:
        called.set_result(ctx)
        await asyncio.Event().wait()

    agent = Agent("a", model=FunctionModel(lambda messages: call("slow")), tools=[slow])
    settings = {"artifacts": artifacts and tmp_path / artifacts, "drain": 0}
    async with perdure.connect(**database, agents=[agent], settings=settings) as rt:
        await rt.start(agent, HERS, caller=ALICE)
        ctx = await called
        assert await rt.forget(ALICE.id) == 1
        await (await ctx.host.store(BlobStore)).put(ctx.tenant, ctx.run_id, "late", HERS.encode())
        assert traces(await markers.stored(database, tmp_path)) == []


async def test_copies_that_sqlite_left_in_unused_space_go_too(tmp_path):
    database = {"url": f"sqlite:///{tmp_path}/p.db"}
    async with perdure.connect(**database, worker=False) as rt:
        # SQLite leaves such copies by chance, as it moves rows between pages. This leaves one for certain.
        with closing(sqlite3.connect(tmp_path / "p.db", isolation_level=None)) as db:
            db.execute("PRAGMA secure_delete = OFF")
            db.execute("INSERT INTO blobs VALUES ('default', 'run', 'key', ?)", [HERS.encode() * 2000])
            db.execute("DELETE FROM blobs")
        await rt.prune(older_than=0)
        assert traces(await markers.stored(database, tmp_path))
        await rt.forget(ALICE.id)
        assert traces(await markers.stored(database, tmp_path)) == []


async def test_stores_that_were_given_to_augments_are_cleared():
    told = []

    class Crm(Augment):
        async def erase_caller(self, host, tenant, caller):
            told.append((tenant, caller.id))

    elsewhere = InMemoryBackend().stores
    memory, vectors, graph = (elsewhere[kind]() for kind in (Memory, VectorStore, GraphStore))
    agent = obedient(
        Memories(store=memory, vectors=vectors, embedder=markers.Embedder()), Graph(store=graph), Crm()
    )
    async with perdure.connect("memory://", agents=[agent]) as rt:
        for caller in (ALICE, BOB):
            await rt.run(agent, order("memory_store", text="Tea"), caller=caller)
            fact = {"subject": "me", "relation": "likes", "object": "tea"}
            await rt.run(agent, order("graph_add", facts=[fact]), caller=caller)
        await rt.forget(ALICE.id)
        for caller, left in [(ALICE, 0), (BOB, 1)]:
            space = Namespace("default", f"memories/{caller.id}")
            assert len(await memory.sources(space)) == left
            assert len(await vectors.search(space, "letters/5", [1] * 5, 5, {})) == left
            assert len(await graph.touching("default", f"caller/{caller.id}", ["me"], 5)) == left
    assert told == [("default", ALICE.id)]


async def test_what_cannot_be_forgotten_is_refused_by_name():
    class Facts:
        async def touching(self, *arguments): ...

    async with perdure.connect("memory://", agents=[obedient(Graph(store=Facts()))]) as rt:
        with pytest.raises(ConfigError, match="ClearableGraphStore"):
            await rt.forget(ALICE.id)
        for id, why in [("owner", "not one person"), ("", "not empty"), (ALICE, "Give a string")]:
            with pytest.raises(InvalidInput, match=why):
                await rt.forget(id)

    older = InMemoryBackend()
    del older.erasure
    async with perdure.connect(older, agents=[parrot]) as rt:
        await rt.run(parrot, "hi", thread="t", caller=ALICE)
        with pytest.raises(ConfigError, match="Erasure"):
            await rt.forget(ALICE.id)
        assert await rt.delete(parrot, "t") == 1
    with pytest.raises(ConfigError, match="retention needs"):
        async with perdure.connect(older, settings={"retention": "30d"}):
            pass


async def test_a_shared_threads_own_schedules_go_with_it():
    """A model writes them, and can repeat what the person said in another caller's run."""

    def remind(messages):
        if messages[-1].text != "Remind us.":
            return "Noted."
        return call("schedule_add", name="reminder", prompt=messages[0].text, in_seconds=600)

    agent = Agent("secretary", model=FunctionModel(remind), augments=[Cron()])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        group = rt.via("chat", shared_threads=True)
        await group.run(agent, HERS, thread="group", caller=ALICE)
        await group.run(agent, "Remind us.", thread="group", caller=BOB)
        await group.run(agent, "Remind us.", thread="his", caller=BOB)
        assert sum(HERS in each.input for each in await rt.schedules()) == 1

        await rt.forget(ALICE.id)

        assert [each.thread for each in await rt.schedules()] == ["his"]
