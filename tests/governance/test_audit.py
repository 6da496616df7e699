import asyncio
import sqlite3
from contextlib import closing

import asyncpg
import pytest

import perdure
from perdure import Agent, Router, tool, workflow
from perdure.fabric.storage.hash_chain import HashChain
from perdure.fabric.views import audit
from perdure.infrastructure.serving_factory import open_backend
from perdure.testing import ScriptedModel, call
from tests.cli.conftest import shell  # noqa: F401
from tests.conftest import fresh_database, start_servers
from tests.support.waiting import eventually

OLD, NEW = "old-" + "o" * 20, "new-" + "n" * 20
LARGE = "x" * 70_000


@tool(effect="read")
async def look(n: int) -> int:
    """Look."""
    return n


@tool
async def wipe() -> None:
    """Wipe."""


@tool(approval=True)
async def pay() -> str:
    """Pay."""
    return "paid"


helper = Agent("helper", model=ScriptedModel([call("look", n=1), "done"]), tools=[look])
payer = Agent("payer", model=ScriptedModel([call("look", n=1), call("pay"), "done"]), tools=[look, pay])
clerk = Agent(
    "clerk",
    model=Router({"small": ScriptedModel([call("look", n="x"), call("wipe"), call("look", n=2), "done"])}),
    tools=[look, wipe],
    policy=perdure.block_tools("wipe"),
)


@workflow
async def boss(ctx, text: str) -> str:
    return await ctx.call(clerk, "go")


def found(report):
    return [(each.run_id, each.seq, each.problem) for each in report.findings]


@pytest.fixture(params=["sqlite", "postgres"])
def sql_kind(request):
    return start_servers(request, request.param)


@pytest.fixture
async def url(sql_kind, tmp_path):
    async with fresh_database(sql_kind, tmp_path) as database:
        yield database["url"]


async def edit(url, *statements):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            db.executescript(";".join(statements))
        return
    db = await asyncpg.connect(url, server_settings={"search_path": "perdure"})
    try:
        await db.execute(";".join(statements))
    finally:
        await db.close()


def move(run, seq, to):
    return f"UPDATE events SET seq = {to} WHERE run_id = '{run}' AND seq = {seq}"


def copy(run, seq, source, source_seq):
    return f"""INSERT INTO events SELECT tenant, '{run}', {seq}, kind, at, data, spoken, link
        FROM events WHERE run_id = '{source}' AND seq = {source_seq}"""


def change(run, column):
    return f"UPDATE events SET {column} WHERE run_id = '{run}' AND seq = 3"


def remove(run, seq):
    return f"DELETE FROM events WHERE run_id = '{run}' AND seq = {seq}"


FIRST = "(SELECT data FROM events WHERE run_id = 'intact' AND seq = 1)"
FORGERIES = {
    "data": ([change("data", f"data = {FIRST}")], [(3, "edited")]),
    "text": ([change("text", "data = '{}'")], [(3, "edited")]),
    "kind": ([change("kind", "kind = 'tool.failed'")], [(3, "edited")]),
    "time": ([change("time", "at = at + 0.001")], [(3, "edited")]),
    "spoken": ([change("spoken", "spoken = NOT spoken")], [(3, "edited")]),
    "link": ([change("link", "link = ''")], [(3, "edited")]),
    "gap": ([remove("gap", 3)], [(3, "removed")]),
    "last": ([remove("last", 6)], [(6, "removed")]),
    "short": ([remove("short", 6), "UPDATE runs SET seq = 5 WHERE id = 'short'"], [(6, "removed")]),
    "swap": (
        [move("swap", 3, 99), move("swap", 4, 3), move("swap", 99, 4)],
        [(3, "reordered"), (4, "reordered")],
    ),
    "alien": ([remove("alien", 3), copy("alien", 3, "intact", 3)], [(3, "foreign")]),
    "early": ([copy("early", -1, "early", 1)], [(-1, "foreign")]),
}


async def test_each_edit_of_a_real_database_is_found_and_named(url):
    async with perdure.connect(url, agents=[helper]) as rt:
        await asyncio.gather(*(rt.run(helper, id, id=id) for id in ["intact", *FORGERIES]))
        assert await rt.verify() == perdure.Verification(len(FORGERIES) + 1, 6 * (len(FORGERIES) + 1), ())
        await edit(url, *(each for statements, _ in FORGERIES.values() for each in statements))
        expected = [(id, *each) for id, (_, findings) in FORGERIES.items() for each in findings]
        assert sorted(found(await rt.verify())) == sorted(expected)
        assert (await rt.verify("intact")).ok
        assert (await rt.tenant("other").verify()).runs == 0


async def test_an_edited_blob_and_an_edited_or_missing_child_are_found(url):
    async with perdure.connect(url, agents=[boss, clerk]) as rt:
        await rt.run(boss, LARGE, id="r")
        run = await rt.get("r")
        [start] = [each async for each in run.events() if each.kind == "child.started"]
        child = start.data["child"]
        assert ((report := await rt.verify("r")).runs, report.ok) == (2, True)
        await edit(url, "UPDATE blobs SET data = substr(data, 2)", change(child, "at = 0"))
        assert found(await rt.verify("r")) == [("r", 1, "blob"), (child, 3, "edited")]
        await edit(url, "DELETE FROM blobs", f"DELETE FROM runs WHERE id = '{child}'")
        assert found(await rt.verify("r")) == [("r", 1, "blob"), ("r", start.seq, "missing_child")]


async def test_a_keyed_chain_that_is_rewritten_without_the_key_is_found(url):
    async with perdure.connect(url, agents=[helper], settings={"audit_key": NEW}) as rt:
        await rt.run(helper, "go", id="r")
        async with open_backend(url) as backend:
            entries = await backend.events.read("default", "r", 0, 100)
        seal, link = HashChain(None).hasher("default", "r").entry_after, b""
        for each in entries:
            link = seal(link, each.seq, each.kind, 5.0, each.data, each.spoken).link
            literal = f"x'{link.hex()}'" if url.startswith("sqlite") else f"'\\x{link.hex()}'"
            await edit(url, f"UPDATE events SET at = 5, link = {literal} WHERE seq = {each.seq}")
        assert found(await rt.verify("r")) == [("r", 1, "unkeyed")]
        assert (await rt.verify("r", allow_unkeyed=True)).ok


async def test_the_chain_goes_on_over_workers_while_a_key_is_added_and_rotated(connect):
    async with connect(worker=False) as rt:
        await rt.start("payer", "go", id="r")
    async with connect(payer, settings={"audit_key": OLD}) as rt:
        [request] = (await (await rt.get("r")).wait()).requests
    async with connect(payer, settings={"audit_key": f"{NEW}, {OLD}"}) as rt:
        await rt.approve(request.id)
        run = await rt.get("r")
        await run.result()
        assert found(await rt.verify()) == [("r", 1, "unkeyed")]
        assert (await rt.verify(allow_unkeyed=True)).ok
        [evidence] = await run.evidence()
        verdicts = [each["verdict"] for each in evidence["verdicts"]]
        assert verdicts == ["allowed", "asked", "decided", "approved"]
    async with connect(worker=False, settings={"audit_key": NEW}) as rt:
        assert found(await rt.verify(allow_unkeyed=True)) == [("r", 2, "unknown_key")]
    async with connect(worker=False) as rt:
        assert [each.problem for each in (await rt.verify()).findings] == ["unknown_key"] * 2


async def test_the_chain_goes_on_over_resume_restart_cancel_and_fork(connect):
    failures = [ValueError("once")]

    @tool(effect="read")
    async def shaky() -> None:
        """Fail once."""
        if failures:
            raise failures.pop()

    @workflow
    async def rounds(ctx, n: int) -> int:
        for each in range(3):
            await ctx.call(look, n=each)
        await ctx.call(shaky)
        await ctx.sleep(0.01)
        await ctx.sleep(0.01)
        return ctx.restart(n - 1) if n else 0

    async with connect(rounds, helper, settings={"audit_key": NEW, "keep_parked": 0}) as rt:
        run = await rt.start(rounds, 1)
        assert (await run.wait()).status == "failed"
        await run.resume()
        assert await run.result() == 0
        assert {"run.resumed", "run.restarted"} <= {each.kind async for each in run.events()}
        await (await rt.start(helper, "later", delay=1000)).cancel()
        await rt.run(helper, LARGE, thread="t")
        await rt.fork(helper, "t", at=(await rt.history(helper, "t"))[-1].id, to="u")
        report = await rt.verify()
    assert (report.runs, report.findings) == (4, ())


async def test_the_chain_goes_on_when_a_worker_is_lost_in_a_call(connect):
    calls = []

    @tool(effect="idempotent")
    async def slow() -> None:
        """Hang the first time."""
        calls.append(1)
        if len(calls) == 1:
            await asyncio.Event().wait()

    agent = Agent("slow", model=ScriptedModel([call("slow"), "done"]), tools=[slow])
    async with connect(agent, settings={"drain": 0}) as rt:
        await rt.start(agent, "go", id="r")
        await eventually(lambda: calls)
    async with connect(agent) as rt:
        await (await rt.get("r")).result()
        assert (len(calls), (await rt.verify()).findings) == (2, ())


@pytest.mark.parametrize("sql_kind", ["postgres"], indirect=True)
async def test_an_enqueued_run_is_keyed(url, monkeypatch):
    monkeypatch.setenv("PERDURE_AUDIT_KEY", NEW)
    async with perdure.connect(url, agents=[helper]) as rt:
        db = await asyncpg.connect(url)
        id = await perdure.enqueue(db, helper, LARGE, require_transaction=False)
        await db.close()
        await (await rt.get(id)).result()
        assert await rt.verify() == perdure.Verification(1, 6, ())


async def test_a_short_key_is_refused_and_not_quoted():
    with pytest.raises(perdure.ConfigError, match="audit_key") as refusal:
        async with perdure.connect("memory://", settings={"audit_key": f"{NEW},tiny"}):
            pass
    assert "tiny" not in str(refusal.value)
    assert NEW not in repr(perdure.Settings(audit_key=NEW))


async def test_the_commands_export_evidence_and_exit_with_1_on_a_finding(shell):  # noqa: F811
    url = f"sqlite:///{shell.folder}/audit.db"
    shell.env["PERDURE_URL"] = url
    async with perdure.connect(url, agents=[boss, clerk]) as rt:
        await rt.run(boss, "go", id="r")
    shown, clean = await asyncio.gather(shell("show", "r", "--json"), shell("verify"))
    root, child = shown.json["evidence"]
    assert (clean.code, "of 2 runs: 0 findings" in clean.out) == (0, True)
    assert [(each["child"], each["state"]) for each in root["effects"]] == [(child["run_id"], "completed")]
    assert (root["head"]["seq"], root["head"]["keyed"]) == (len(shown.json["events"]), False)
    assert [each["tokens"] > 0 for each in child["context"]] == [True] * 4
    assert [each["route"]["tier"] for each in child["inferences"]] == ["small"] * 4
    verdicts = [(each["tool"], each["verdict"]) for each in child["verdicts"]]
    assert verdicts == [("wipe", "hidden"), ("wipe", "denied"), ("look", "allowed")]
    assert [(each["arguments"], each["state"]) for each in child["effects"]] == [({"n": 2}, "completed")]
    assert [each["tool"] for each in child["validation_failures"]] == ["look"]
    assert child["usage"]["input_tokens"] == sum(e["usage"]["input_tokens"] for e in child["inferences"])

    await edit(url, remove("r", 2))
    timeline, broken = await asyncio.gather(
        shell("show", child["run_id"]), shell("verify", "r", "--json", code=1)
    )
    assert f"denied: {child['verdicts'][1]['reason']}"[:40] in timeline.out
    assert "route tier=" in timeline.out
    assert (broken.code, broken.json["ok"], broken.json["findings"][0]["problem"]) == (1, False, "removed")


async def test_a_check_goes_on_past_a_thread_that_is_erased_meanwhile(monkeypatch):
    perform = audit._Check.perform

    async def then_erase(check):
        exists = await perform(check)
        if check._run.id == "d":  # the last of the first page
            await rt.delete(helper, "d")
        return exists

    monkeypatch.setattr(audit, "PAGE", 2)
    monkeypatch.setattr(audit._Check, "perform", then_erase)
    async with perdure.connect("memory://", agents=[helper]) as rt:
        for name in "abcde":
            await rt.run(helper, "Go", id=name, thread=name)
        report = await rt.verify()
    assert (report.ok, report.runs) == (True, 5)
