"""`perdure rekey` beside workers, after a kill, on released data, and after `perdure copy`."""

import asyncio
import sqlite3
from contextlib import ExitStack, closing

import pytest

import perdure
from perdure import ConfigError, Context, ToolContext, tool, workflow
from perdure.capabilities import Knowledge
from perdure.fabric.storage.tags import tags_of
from perdure.infrastructure.codec import JsonCodec
from perdure.infrastructure.serving_factory import copy_database, load_settings
from perdure.kernel import Edge, GraphStore, KeyRequired, Memory, Namespace, Passage
from perdure.testing import ScriptedModel, call
from tests.cli.shell import Shell
from tests.encryption.conftest import ALICE, MARKER, NEW, OLD, Site, only
from tests.release.format_1 import app
from tests.release.format_1 import test_format as format_1
from tests.release.format_1.test_format import recorded, store, url  # noqa: F401
from tests.support import markers
from tests.support.waiting import eventually, kinds


@tool(effect="idempotent")
async def move_on(ctx: ToolContext, step: int) -> bool:
    """Replace what the last step stored. Gives whether just that was found."""
    memory, graph = await ctx.host.store(Memory), await ctx.host.store(GraphStore)
    space, place = Namespace(ctx.tenant, ctx.run_id), (ctx.tenant, ctx.run_id)
    last, edge = Edge("at", "step", str(step - 1)), Edge("at", "step", str(step))
    found = [match.id for match in await memory.search(space, ["step", f"n{step - 2}"], 9, {"kind": "step"})]
    facts = await graph.touching(*place, ["at"], 9)
    passage = Passage(str(step), MARKER, {"kind": "step"}, "file", terms={"step": 1, f"n{step}": 1})
    await memory.replace(space, "file", [passage])
    await graph.add(*place, [edge])
    await graph.remove(*place, [last])
    return (found, list(facts)) == (([last.object], [last]) if step else ([], []))


@tool
def goes_on(ctx: ToolContext) -> bool:
    return not ctx.deps.is_set()


@workflow
async def stepping(ctx: Context) -> list[bool]:
    found = []
    while await ctx.call(goes_on):
        found.append(await ctx.call(move_on, len(found)))
    return [*found, await ctx.call(move_on, len(found))]


async def test_runs_and_searches_go_on_through_a_rotation(site):
    both, rekeyed = f"{NEW},{OLD}", asyncio.Event()
    async with site.client(OLD):
        pass
    async with site.connect(both, [stepping], deps=rekeyed) as rt:
        runs = [await rt.tenant(f"tenant{n}").start(stepping) for n in range(3)]

        async def under_way():
            return all([len(await kinds(run)) > 10 for run in runs])

        await eventually(under_way)
        await site.rekey(both)
        rekeyed.set()
        for run in runs:
            assert all(await run.result())
            assert not {"run.blocked", "run.recovered", "tool.retrying"} & set(await kinds(run))
    assert not any(tally.sealed or tally.damaged for tally in (await site.rekey(NEW)).values())
    async with site.client(NEW) as rt:
        assert [(await rt.tenant(f"tenant{n}").verify()).ok for n in range(3)] == [True] * 3


@only("sqlite")
@pytest.mark.slow
async def test_the_command_is_killed_halfway_and_run_again(site, cached_bytecode):
    async with site.client(None) as rt:
        await asyncio.gather(*(rt.start("marker_echo", MARKER, id=f"{n:04}") for n in range(1000)))
    with ExitStack() as stack, closing(sqlite3.connect(site.url.removeprefix("sqlite:///"))) as db:
        shell = Shell(site.folder, stack)
        shell.env["PERDURE_URL"] = site.url
        await shell.refused(2, {"rekey": "There is no key to seal with"})
        shell.env["PERDURE_ENCRYPTION_KEY"] = OLD
        assert "seals the database" in (await shell.start("doctor").done()).out
        assert not db.execute("SELECT 1 FROM slips").fetchall()

        def clear():
            return db.execute("SELECT count(*) FROM events WHERE link <> X''").fetchall()[0][0]

        # Sealing this row never ends, so the kill comes in the middle of a transaction.
        forever = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
        db.execute(f"CREATE VIEW forever AS {forever}")
        stall = "WHEN NEW.run_id = '0500' BEGIN SELECT * FROM forever; END"
        db.execute(f"CREATE TRIGGER stall AFTER UPDATE ON events {stall}")
        first = shell.start("rekey")
        await eventually(lambda: clear() == 600)
        first.popen.kill()
        await eventually(lambda: first.popen.poll() is not None)
        db.execute("DROP TRIGGER stall")
        assert "Run: perdure rekey" in (await shell("doctor", code=1)).out

        assert (await shell("rekey", "--json")).json["events"] == {"sealed": 600, "damaged": 0}
        assert await site.leaks() == []
        assert "all content is sealed" in (await shell.start("doctor").done()).out
        assert MARKER in (await shell("show", "0500")).out
        del shell.env["PERDURE_ENCRYPTION_KEY"]
        await shell.refused(2, {"runs": "encryption_key is missing"})


@only("sqlite")
async def test_rekey_needs_the_folder_that_holds_artifacts(site):
    async with site.connect(None, settings={"artifacts": site.folder / "artifacts"}) as rt:
        await rt.run("marker_keeper", MARKER)
    with pytest.raises(ConfigError, match="artifacts is missing"):
        await site.rekey(OLD)


@only("sqlite")
async def test_plaintext_that_looks_sealed_is_read_and_sealed_like_any_other(site):
    lookalike = "~kaaaaaaaa"
    async with site.connect(None) as rt:
        await markers.plant(rt, lookalike, ALICE)
    async with site.connect(OLD) as rt:
        await markers.check_readable(rt, lookalike, ALICE)
        assert not any(tally.damaged for tally in (await site.rekey(OLD)).values())
        await markers.check_readable(rt, lookalike, ALICE)


async def test_documents_are_found_by_keyed_terms_and_follow_their_files(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    model = ScriptedModel([call("search_knowledge", query="refunds"), "Done."])
    agent = perdure.Agent("reader", model=model, augments=[Knowledge(folder, embedder=markers.Embedder())])
    for key, days in [(None, 10), (OLD, 10), (OLD, 200), (OLD, 3000)]:
        (folder / f"{MARKER}.md").write_text(f"# {MARKER}\nA refund takes {days} days.")
        if days == 3000:
            await site.rekey(OLD)
        async with site.connect(key, [agent]) as rt:
            thread = (await (run := await rt.start(agent, "How long?")).state()).thread
            await run.result()
            found = (await rt.history(agent, thread))[2].text
            assert found.count("A refund takes") == 1 and f"{days} days" in found and f"{MARKER}.md" in found
    assert [each for each in await site.leaks() if not each.startswith("redis")] == []


@pytest.mark.slow
async def test_a_database_of_the_first_release_is_sealed_and_its_runs_finish(url, recorded, tmp_path):  # noqa: F811
    site = Site({"url": url}, tmp_path)
    assert await site.leaks("The van is broken")
    assert not any(tally.damaged for tally in (await site.rekey(OLD)).values())
    for text in ("The van is broken", "Alice takes tea", "Order tea", "Europe/Paris"):
        assert await site.leaks(text) == []

    async def world(ctx, what):
        pass

    settings = {**format_1.SETTINGS, "encryption_key": OLD}
    async with perdure.connect(url, worker=False, settings=settings) as rt:
        await format_1.check_runs(rt)
        await format_1.check_values(rt)
        await format_1.check_schedules_and_tokens(rt, recorded)
    async with perdure.connect(url, agents=app.AGENTS, deps=lambda meta: world, settings=settings) as rt:
        await format_1.finish(rt)
        await format_1.check_what_agents_kept(rt)
        await format_1.check_chains(rt)


@only("postgres")
@pytest.mark.slow
async def test_the_copy_of_a_sealed_file_is_sealed(site):
    source = Site({"url": f"sqlite:///{site.folder}/source.db"}, site.folder)
    async with source.connect(OLD) as rt:
        await markers.plant(rt, MARKER, ALICE)
    async with site.client(None) as keyless:
        await copy_database(source.url, load_settings(url=site.url))
        with pytest.raises(KeyRequired):
            await keyless.start("marker_echo", MARKER)
    async with site.connect(OLD) as rt:
        await markers.check_readable(rt, MARKER, ALICE)
    assert await site.leaks() == []


async def test_runs_are_found_by_metadata_under_every_key_and_no_guess_can_be_checked(site):
    [guess] = tags_of({"claim": 7}, JsonCodec(1000))

    async def start(key):
        async with site.client(key) as rt:
            await rt.start("chat", "hi", metadata={"claim": 7, "kind": "car"})
            return len(await rt.runs(metadata={"claim": 7, "kind": "car"}))

    assert await start(None) == 1
    assert await site.leaks(guess)
    assert await start(OLD) == 2
    async with site.client(f"{NEW},{OLD}") as early:
        await site.rekey(f"{NEW},{OLD}")
        assert len(await early.runs(metadata={"claim": 7})) == 2
    assert await start(NEW) == 3
    assert not await site.leaks(guess)
