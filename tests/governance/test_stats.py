import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

import perdure
from perdure import Agent, InvalidInput, Usage, tool
from perdure.fabric.views import stats
from perdure.testing import ScriptedModel, call
from tests.governance.observed import clerk
from tests.support.waiting import eventually

plain = Agent("plain", model=ScriptedModel(["Hi"], usage=Usage(1, 1, cost=None)))


async def test_figures_count_one_tenants_runs(connect):
    async with connect(clerk, plain) as rt:
        await rt.run(clerk, "x" * 70_000)
        await rt.run(plain, "x")
        await rt.tenant("other").run(plain, "x")
        found = await rt.stats()
        assert (await rt.stats(agent=plain)).runs == (await rt.tenant("other").stats()).runs == 1
    assert (found.runs, found.truncated) == (2, False)
    assert found.steps_per_run == stats.Figure(1.5, 2, 3, 2)
    assert found.cost_per_run == stats.Figure(0.5, 1, 0.5, 0.5)
    assert found.tool_error_rate == stats.Figure(0.5, 2, 1, 1)
    assert found.policy_deny_rate == stats.Figure(1 / 3, 3, 1, 1)
    assert found.evidence_completeness == stats.Figure(5 / 6, 6, 5, 1)
    assert (found.context_size.count, found.context_size.max > 10_000) == (3, True)
    assert (found.intervention_rate.value, found.recovery_rate.value) == (0, None)


async def test_a_persons_refusal_is_an_intervention_and_no_policy_denial():
    @tool(approval=True)
    async def pay() -> str:
        """Pay."""
        return "paid"

    agent = Agent("payer", model=ScriptedModel([call("pay"), "No."]), tools=[pay])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        run = await rt.start(agent, "x")
        await rt.deny((await eventually(rt.requests))[0].id)
        await run.result()
        found = await rt.stats()
    assert (found.intervention_rate.value, found.policy_deny_rate.value) == (1, 0)
    assert found.tool_error_rate.count == 0


async def test_the_series_places_runs_in_time_and_since_leaves_older_ones_out(clock):
    async with perdure.connect("memory://", agents=[plain], clock=clock) as rt:
        for hours in (10, 20, 0.5):
            await rt.run(plain, "x")
            await clock.advance(hours * 3600)
        found = await rt.stats(since=timedelta(days=1))
    assert found.runs == 2
    assert [n for n, period in enumerate(found.series) if period.steps_per_run.count] == [3, 23]


@pytest.mark.parametrize(("limit", "size"), [("MAX_RUNS", 2), ("MAX_EVENTS", 4)])
async def test_reading_stops_at_its_limit_and_says_so(monkeypatch, limit, size):
    monkeypatch.setattr(stats, limit, size)
    monkeypatch.setattr(stats, "PAGE", 1)
    async with perdure.connect("memory://", agents=[plain]) as rt:
        for expected in [(1, False), (2, False), (2, True)]:
            await rt.run(plain, "x")
            found = await rt.stats()
            assert (found.steps_per_run.count, found.truncated) == expected


@pytest.mark.parametrize("since", [datetime(2020, 1, 1), datetime(9000, 1, 1, tzinfo=UTC), -1, "1d"])
async def test_a_wrong_since_is_refused(since):
    async with perdure.connect("memory://") as rt:
        with pytest.raises(InvalidInput, match="since"):
            await rt.stats(since=since)


@pytest.mark.slow
async def test_the_command_prints_a_table_or_json(tmp_path):
    url = f"sqlite:///{tmp_path}/runs.db"
    async with perdure.connect(url, agents=[clerk]) as rt:
        await rt.run(clerk, "x")

    def command(*words):
        return subprocess.check_output(
            [sys.executable, "-m", "perdure", "stats", "--url", url, *words], text=True
        )

    assert "tool error rate 50.0% 2" in " ".join(command().split())
    found = json.loads(command("--json", "--since", "1h"))
    assert (found["cost_per_run"]["value"], found["series"][-1]["runs"]) == (0.5, 1)
