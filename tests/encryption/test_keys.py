"""A missing or wrong key is a clear error, and costs no run."""

import asyncio
import secrets
from types import SimpleNamespace

import asyncpg
import psycopg
import pytest

import perdure
from perdure import Agent, ConfigError, Conflict, Context, ToolContext, tool, workflow
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.infrastructure.serving_factory import inspected, open_backend
from perdure.kernel import KeyRequired
from perdure.testing import FunctionModel, call
from tests.encryption.conftest import MARKER, NEW, OLD, only
from tests.support import markers
from tests.support.waiting import eventually, kinds, reaches


async def test_connecting_with_no_key_or_another_is_refused_before_any_run_is_touched(site):
    async with site.client(OLD) as rt:
        run = await rt.start("marker_echo", "hello")
        for key, words in [(None, "encryption_key is missing"), (NEW, "not the key"), ("short", "under 32")]:
            with pytest.raises(ConfigError, match=words) as refusal:
                async with site.connect(key):
                    pass
            assert not key or key not in str(refusal.value)
        assert await kinds(run) == ["run.started"]
        async with site.connect(OLD):
            assert await run.result() == "hello"


async def test_a_backend_that_cannot_be_sealed_takes_no_key():
    whole = InMemoryBackend()
    members = {name: getattr(whole, name) for name in dir(whole) if name[0] != "_" and name != "sealing"}
    with pytest.raises(ConfigError, match=r"perdure\.kernel\.Sealing"):
        async with perdure.connect(SimpleNamespace(**members), settings={"encryption_key": OLD}):
            pass


@tool(effect="read")
async def look_up(ctx: ToolContext) -> str:
    return await ctx.deps()


@workflow
async def looking(ctx: Context) -> str:
    return await ctx.call(look_up)


@only("sqlite", "postgres")
async def test_a_worker_from_before_the_sealing_writes_nothing_and_gives_its_runs_up(site, caplog):
    began, sealed = asyncio.Event(), asyncio.Event()

    async def slowly():
        began.set()
        await sealed.wait()
        return MARKER

    async def at_once():
        return "with the key"

    settings = {"lease": 0.5, "drain": 0.1}
    async with site.connect(None, [looking], deps=lambda meta: slowly, settings=settings) as keyless:
        await keyless.start(looking, id="under way")
        await began.wait()
        async with site.client(OLD) as rt:
            sealed.set()
            await rt.start(looking, id="later")
            await eventually(lambda: "cannot claim runs: The database is sealed" in caplog.text)
            with pytest.raises(KeyRequired, match="PERDURE_ENCRYPTION_KEY"):
                await keyless.start(looking)
            with pytest.raises(KeyRequired):
                await kinds(await keyless.get("later"))
        async with site.connect(OLD, [looking], deps=lambda meta: at_once) as rt:
            for run in [await rt.get("under way"), await rt.get("later")]:
                assert await run.result() == "with the key"
                assert "run.blocked" not in await kinds(run)
    assert await site.leaks() == []


async def test_a_rotation_waits_for_every_worker_to_have_the_new_key(site):
    async with site.client(OLD) as behind:
        async with site.connect(OLD) as rt:
            async with site.client(f"{NEW},{OLD}") as ahead:
                assert await ahead.run("marker_echo", "both") == "both"
            with pytest.raises(Conflict, match="lack the new key"):
                await site.rekey(f"{NEW},{OLD}")
            assert await rt.run("marker_echo", "still") == "still"
        await site.rekey(f"{NEW},{OLD}")
        with pytest.raises(KeyRequired):
            await behind.start("marker_echo", "too late")
    with pytest.raises(ConfigError, match="not the key"):
        async with site.client(OLD):
            pass


@only("postgres", "redis")
async def test_the_longest_progress_reaches_another_process_that_has_the_key(site):
    text, seen = f"{MARKER}\ud800" + "\0" * 1000, asyncio.Event()

    async def scan(ctx: ToolContext) -> None:
        ctx.progress(text, 0.5)
        await seen.wait()

    model = FunctionModel(lambda messages: "done" if messages[-1].role == "tool" else call("scan"))
    async with markers.overheard(site.database) as heard, site.client(OLD) as client:
        events = (await client.start("scanner", "Hi")).stream()
        await anext(events)
        async with site.connect(OLD, [Agent("scanner", model=model, tools=[scan])]):
            async for event in events:
                if event.kind == "tool.progress":
                    assert event.data["text"] == text[:400]
                    seen.set()
    assert heard and markers.holding(dict(enumerate(heard)), MARKER) == []


@only("postgres", "redis")
async def test_live_text_reaches_another_process_that_has_the_key(site):
    text, seen = f"{MARKER} " + '\U0001f600"' * 700, asyncio.Event()

    class Slow(FunctionModel):
        async def generate(self, request, on_text):
            while not seen.is_set():  # until the reader's subscription is in place
                on_text(text)
                await asyncio.sleep(0.1)
            return await super().generate(request, lambda _: None)

    agent = Agent("talker", model=Slow(lambda messages: "done"))
    async with markers.overheard(site.database) as heard, site.client(OLD) as client:
        events = (await client.start("talker", "Hi")).stream()
        await anext(events)
        async with site.connect(OLD, [agent]):
            live = ""
            async for event in events:
                live += event.data["text"] if event.kind == "text.delta" else ""
                if text in live:
                    seen.set()
    assert seen.is_set() and heard
    assert markers.holding(dict(enumerate(heard)), MARKER) == []


@only("postgres")
async def test_enqueue_seals_with_the_key_and_is_refused_without(site, monkeypatch):
    large = MARKER * 5000
    async with site.client(None):
        pass

    def enqueue(key, text, id):
        monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", key)
        with psycopg.connect(site.url) as db:
            return perdure.enqueue(db, "marker_echo", text, id=id)

    enqueue("", "in the clear", "before")
    for id, text in [("small", MARKER), ("large", large), ("before", "in the clear")] * 2:
        assert enqueue(OLD, text, id) == id
    with pytest.raises(Conflict):
        enqueue(OLD, large + "!", "large")
    for key, id in [("", "new"), ("", "small"), (NEW, "new")]:
        with pytest.raises(ConfigError, match="encryption_key"):
            enqueue(key, MARKER, id)

    # A rotation waits for the open transaction, and then finds its run.
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", f"{NEW},{OLD}")
    db = await asyncpg.connect(site.url)
    async with db.transaction():
        await perdure.enqueue(db, "marker_echo", MARKER, id="open")
        rekeying = asyncio.create_task(site.rekey(f"{NEW},{OLD}"))
        await eventually(lambda: db.fetchval("SELECT true FROM pg_locks WHERE NOT granted LIMIT 1"))
    await db.close()
    assert (await rekeying)["events"].sealed == 4

    async with site.connect(NEW) as rt:
        for id, text in [("small", MARKER), ("large", large), ("open", MARKER), ("before", "in the clear")]:
            assert await (await rt.get(id)).result() == text
    assert await site.leaks() == []


@only("postgres")
async def test_a_tool_in_the_transaction_commits_a_sealed_result(site):
    @tool(effect="transaction")
    async def book(ctx: ToolContext) -> str:
        return await ctx.connection.fetchval("SELECT $1::text", MARKER)

    @workflow
    async def booking(ctx: Context) -> str:
        return await ctx.call(book)

    async with site.connect(OLD, [booking]) as rt:
        run = await rt.start(booking)
        await reaches(run, "completed")
        assert await run.result() == MARKER
    assert await site.leaks() == []


@only("postgres")
async def test_workers_that_boot_together_under_a_role_that_owns_nothing_seal_once_and_rekey(site):
    async with site.client(None):
        pass
    role, owner = f"role_{secrets.token_hex(6)}", await asyncpg.connect(site.url)
    await owner.execute(
        f"""CREATE ROLE {role} LOGIN PASSWORD 'secret'; GRANT USAGE ON SCHEMA perdure TO {role};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA perdure TO {role}"""
    )
    try:
        site.settings["url"] = f"postgresql://{role}:secret@{site.url.rpartition('@')[2]}"

        async def boot():
            async with site.connect(OLD, [markers.marker_echo]) as rt:
                return await rt.run("marker_echo", MARKER)

        assert await asyncio.gather(boot(), boot(), boot()) == [MARKER] * 3
        async with open_backend(site.url) as backend:
            assert (await inspected(backend, perdure.Settings(encryption_key=OLD)))[1] == "sealed"
        assert (await site.rekey(f"{NEW},{OLD}"))["events"].sealed >= 6
    finally:
        await owner.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")
        await owner.close()


@only("postgres")
@pytest.mark.parametrize(("has_older_run", "state"), [(False, "sealed"), (True, "partial")])
async def test_a_new_database_that_enqueue_seals_needs_no_rekey(site, monkeypatch, has_older_run, state):
    async with site.client(None) as rt:
        if has_older_run:
            await rt.start("marker_echo", "in the clear")
    with monkeypatch.context() as patch, psycopg.connect(site.url) as db:
        patch.setenv("PERDURE_ENCRYPTION_KEY", OLD)
        perdure.enqueue(db, "marker_echo", "hello", id="first")
    async with open_backend(site.url) as backend:
        assert (await inspected(backend, perdure.Settings(encryption_key=OLD)))[1] == state
    async with site.connect(OLD) as rt:
        assert await (await rt.get("first")).result() == "hello"
