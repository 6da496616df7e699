"""The page of guarantees names only tests that exist. Guarantees that fit no other file are held here."""

import asyncio
import re
from pathlib import Path

import pytest

import perdure
from benchmarks.soak.__main__ import shortfalls
from benchmarks.soak.ledger import Ledger
from perdure import Agent, Context, tool, workflow
from perdure.testing import ScriptedModel, call, settle
from tests.engine.test_trouble import Troubled

ROOT = Path(__file__).parents[1]


def test_every_guarantee_names_a_test_that_exists():
    page = (ROOT / "docs/internals/guarantees.md").read_text()
    files = [*(ROOT / "tests").rglob("test_*.py"), *(ROOT / "perdure/testing/conformance").glob("*.py")]
    defined = {name for file in files for name in re.findall(r"def (test_\w+)\(", file.read_text())}
    assert set(re.findall(r"`(test_\w+)`", page)) - defined == set()
    tables = re.findall(r"^\|.* Held by \|\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    rows = [row for table in tables for row in table.splitlines()]
    assert rows and [row for row in rows if "`test_" not in row] == []


@pytest.mark.parametrize("effect", ["once", "idempotent"])
async def test_until_an_intent_is_committed_its_tool_does_not_start_and_no_reader_sees_it(effect):
    reached, release, ran = asyncio.Event(), asyncio.Event(), []

    async def held(commits, commit):
        if any(entry.kind == "tool.started" for each in commits for entry in each.events):
            reached.set()
            await release.wait()
        return await commit(commits)

    @tool(effect=effect)
    async def pay() -> None:
        ran.append(release.is_set())

    agent = Agent("payer", model=ScriptedModel([call("pay"), "Paid."]), tools=[pay])
    async with perdure.connect(Troubled(held), agents=[agent]) as rt:
        run = await rt.start(agent, "Pay.")
        await reached.wait()
        for _ in range(100):  # every chance to start too early
            await asyncio.sleep(0)
        seen = [event.kind async for event in run.events(follow=False)]
        release.set()
        assert (await run.result(), ran) == ("Paid.", [True])
    assert seen and "tool.started" not in seen


async def test_a_parked_body_that_is_dropped_runs_no_effect_from_finally():
    ran, entered = [], []

    @tool
    async def tidy() -> None:
        ran.append("tidy")

    @workflow
    async def waits(ctx: Context) -> None:
        entered.append(True)
        try:
            await ctx.receive("go")
        finally:
            await ctx.call(tidy)

    async with perdure.connect("memory://", agents=[waits], settings={"keep_parked": 0}) as rt:
        run = await rt.start(waits)
        await settle(rt)
        state = await run.state()
        assert (state.status, "go" in state.reason, ran) == ("waiting", True, [])
        await run.signal("go")
        await run.result()
    assert len(entered) > 1 and ran == ["tidy"]


async def test_a_durable_url_keeps_history_schedules_followers_and_signals(database):
    talker = Agent("talker", model=ScriptedModel(["Hello."]))

    @workflow
    async def waits(ctx: Context) -> str:
        return await ctx.receive("go")

    async with perdure.connect(**database, agents=[talker]) as rt:
        await rt.run(talker, "Hi.", thread="t")
        await rt.schedule("yearly", talker, "Hi.", cron="0 0 1 1 *")
        await rt.follow(talker, "news")
    async with perdure.connect(**database, worker=False) as rt:
        await (await rt.start(waits, id="w")).signal("go", "now")
    async with perdure.connect(**database, agents=[talker, waits]) as rt:
        assert [message.text for message in await rt.history(talker, "t")] == ["Hi.", "Hello."]
        assert [each.name for each in await rt.schedules()] == ["yearly"]
        assert await rt.publish("news", "Hi.") == 1
        assert await (await rt.get("w")).result() == "now"


def test_the_soaks_audit_finds_what_was_lost_or_repeated(tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    # Sound; paid twice; mailed under two keys; never paid; never mailed; another receipt; never ended.
    orders = [("r", "kk"), ("rs", "k"), ("r", "kl"), ("", "k"), ("r", ""), ("s", "k"), ("r", "k")]
    for order, (receipts, keys) in enumerate(orders):
        for action, values in (("pay", receipts), ("mail", keys)):
            for value in values:
                ledger.write(action, order, value)
    assert ledger.audit({**dict.fromkeys(range(6), "r"), 6: None}) == ([3, 4, 5, 6], [1, 2])


def test_a_soak_fails_if_a_fault_did_not_happen_or_memory_grew():
    assert shortfalls({"SIGKILL": 5}, [], [60, 70, 80, 81]) == []
    assert "Never happened: provider down." in shortfalls({"SIGKILL": 5, "provider down": 0}, [], [80])[0]
    assert "its effect: SIGKILL" in shortfalls({"SIGKILL": 5}, ["SIGKILL"], [80])[0]
    assert "Memory grew" in shortfalls({"SIGKILL": 5}, [], [80, 80, 80, 90])[0]
