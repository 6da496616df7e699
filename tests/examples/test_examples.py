"""Each example has one result and one set of effects, whatever the backend, and however often it replays.

The examples' tools print what they do, so the output is the record of effects.
"""

import asyncio
import importlib
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from perdure import Budget, RunCancelled, RunFailed
from perdure.testing import ManualClock, check_replay, override, settle

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def scripted_models(monkeypatch):
    monkeypatch.delenv("MODEL", raising=False)


@pytest.fixture(params=[5, 0], ids=["kept", "replayed"])
def connect(request, connect):
    return partial(connect, settings={"keep_parked": request.param})


@pytest.fixture
def effects(capsys):
    return lambda: capsys.readouterr().out.splitlines()


def example(name):
    return importlib.import_module(f"examples.{name}")


async def test_the_research_team_reports_without_the_researchers_that_failed(connect, effects):
    team = example("research_team")
    async with connect(*team.AGENTS) as rt:
        run = await rt.start(team.research, "Are heat pumps worth it?")
        report = await run.result()
        assert (await run.state()).usage.cost == pytest.approx(14 * 0.04)
        assert await check_replay(run) == 1
        going = [0]
        async for event in run.events():
            change = {"child.started": 1, "child.completed": -1, "child.failed": -1}.get(event.kind, 0)
            going.append(going[-1] + change)
    text = "Heat pumps suit most homes. " + " ".join(team.LIBRARY.values())
    assert report == team.Report(text, True, {"grants": "model_error", "rumours": "budget_exceeded"})
    assert max(going) == 3
    *searches, last = effects()
    assert sorted(searches) == [f"search: {each}" for each in ["cold", "cost", "noise", *["rumours"] * 3]]
    assert last == f"publish: {text}"


async def test_the_research_team_publishes_nothing_once_its_cap_is_spent(connect, effects):
    team = example("research_team")
    async with connect(*team.AGENTS) as rt:
        with pytest.raises(RunFailed, match="budget_exceeded"):
            await rt.run(team.research, "Are heat pumps worth it?", budget=Budget(cost=0.04))
    assert effects() == []


async def test_the_saga_undoes_each_order_that_is_not_kept(connect, clock, effects):
    saga = example("order_saga")
    async with connect(*saga.AGENTS, clock=clock) as rt:
        assert await saga.a_month(rt, clock) == {
            "kept": "completed",
            "returned": "returned: too small",
            "lost": "lost in the post",
            "remote": "failed: no carrier goes there",
        }
    done = {}
    for line in effects():
        order, step = line.split(": ")
        done.setdefault(order, []).append(step)
    assert done == {
        "kept": ["reserve", "charge 1999", "ship", "pay the seller"],
        "returned": ["reserve", "charge 4500", "ship", "refund pay-returned", "release"],
        "lost": ["reserve", "charge 700", "ship", "refund pay-lost", "release"],
        "remote": ["reserve", "charge 1200", "refund pay-remote", "release"],
    }


async def test_the_saga_undoes_a_cancelled_order(connect, effects):
    saga = example("order_saga")
    async with connect(*saga.AGENTS) as rt:
        run = await rt.start(saga.fulfil, saga.Order("a", 5))
        await settle(rt)
        await run.cancel()
        with pytest.raises(RunCancelled):
            await run.result()
    assert effects() == ["a: reserve", "a: charge 5", "a: ship", "a: refund pay-a", "a: release"]


async def test_a_cancel_during_the_undoing_does_not_cut_it_short(connect, effects):
    saga = example("order_saga")
    refunding, cancelled = asyncio.Event(), asyncio.Event()

    async def slow_refund(order_id, payment):
        refunding.set()
        await cancelled.wait()
        print("a: refund")

    with override(saga.refund, fn=slow_refund):
        async with connect(*saga.AGENTS) as rt:
            run = await rt.start(saga.fulfil, saga.Order("a", 5, "AQ"))
            await refunding.wait()
            await run.cancel()
            cancelled.set()
            with pytest.raises(RunCancelled):
                await run.result()
    assert effects() == ["a: reserve", "a: charge 5", "a: refund", "a: release"]


async def test_triage_passes_one_thread_between_three_agents(connect, effects):
    support = example("support_triage")
    async with connect(*support.AGENTS) as rt:
        assert await support.conversation(rt) == [
            "Invoice A-17 is refunded.",
            "It takes three working days.",
            "Your router has been restarted.",
        ]
        history = await rt.history(support.triage, "customer-1")
    assert [call.name for message in history for call in message.calls] == [
        *("transfer_to_billing", "refund"),
        *("transfer_to_triage", "transfer_to_technical", "reset_router"),
    ]
    assert effects() == ["refund: A-17", "reset_router"]


async def test_the_monitor_pages_once_for_each_change_and_goes_on(connect, effects):
    watch = example("monitor")
    clock = ManualClock(watch.START)
    async with connect(*watch.AGENTS, clock=clock) as rt:
        state = await watch.an_hour(rt, clock)
    assert state.status == "waiting" and "10:05" in state.reason
    probes = [f"probe: shop at {watch.START + watch.EVERY * n:%H:%M}" for n in range(13)]
    assert effects() == [
        *probes[:5],
        "page: Heads up: shop is down at 09:20.",
        *probes[5:8],
        "page: Heads up: shop is up at 09:35.",
        *probes[8:],
    ]


async def test_the_assistant_plans_from_its_memory_and_notes_and_reminds(connect, clock, effects, tmp_path):
    personal = example("personal_assistant")
    async with connect(personal.assistant(tmp_path), clock=clock) as rt:
        await personal.two_conversations(rt, clock)
    task = "Book Green Table (restaurants.md, line 5)"
    assert effects()[2:] == [f"[todo] {task}", f"Reminder: {task}"]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("research_team", "Spent $0.56"),
        ("order_saga", "'remote': 'failed: no carrier goes there'}"),
        ("support_triage", "Your router has been restarted."),
        ("monitor", "until 2030-01-01T10:05:00+00:00"),
        ("personal_assistant", "Reminder: Book Green Table (restaurants.md, line 5)"),
    ],
)
@pytest.mark.slow
def test_an_example_runs_by_itself(name, ending, tmp_path):
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert done.stdout.strip().endswith(ending)
