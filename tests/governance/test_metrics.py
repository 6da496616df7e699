"""Outcomes, what waits, and retrieval: in `stats`, `/metrics` and `doctor`."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

import perdure
from perdure.capabilities import Knowledge, Memories
from perdure.infrastructure.sqlite import monitoring
from perdure.testing import FunctionModel, ScriptedModel, call, settle
from tests.governance.troubled import AGENTS, careful, doomed, fine, payer
from tests.serving.served import served


async def scraped(rt):
    async with served(rt) as site:
        response = await site.http.get("/metrics", headers=(await site.client()).headers)
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    families = text_string_to_metric_families(response.text)
    return {
        (each.name.removeprefix("perdure_"), *each.labels.values()): each.value
        for family in families
        for each in family.samples
    }


async def command(*words):
    line = [sys.executable, "-m", "perdure", *words]
    return await asyncio.to_thread(subprocess.run, line, capture_output=True, text=True)


@pytest.mark.parametrize("key", [None, "k" * 32])
async def test_another_process_sees_outcomes_and_what_waits(connect, clock, key):
    options = {"clock": clock, "settings": {"encryption_key": key}}
    async with connect(*AGENTS, **options) as rt:
        acme = rt.tenant("acme")
        for tenant, agent in [(rt, doomed), (acme, doomed), (acme, doomed), (acme, fine), (acme, careful)]:
            await tenant.start(agent, "hi")
        await settle(rt)
        await clock.advance(100)
        await acme.start(payer, "pay")
        await settle(rt)
    async with connect(worker=False, **options) as rt:
        acme = rt.tenant("acme")
        await acme.start("fine", "hi", thread="t", priority=5)
        await acme.start("fine", "behind the first", thread="t")
        await acme.start("fine", "not yet", delay=3600)
        await clock.advance(20)
        await rt.start("fine", "hi")
        await clock.advance(10)
        found = await scraped(rt)
        stats, of_payer, own = await acme.stats(), await acme.stats(agent="payer"), await rt.stats()
    assert {series: value for series, value in found.items() if value} == {
        ("runs_ended_total", "doomed", "failed"): 3,
        ("runs_ended_total", "fine", "completed"): 1,
        ("run_failures_total", "doomed", "model_auth"): 3,
        ("blocked_runs", "payer", "doubt"): 1,
        ("queue_depth", "fine"): 2,
        ("oldest_queued_run_age_seconds", "fine"): 30,
        ("oldest_open_request_age_seconds",): 130,
    }
    assert found["queue_depth", "doomed"] == found["runs_ended_total", "fine", "failed"] == 0
    counts = {"queued": 3, "waiting": 1, "blocked": 1, "completed": 1, "failed": 2}
    assert stats.outcomes == {"running": 0, "cancelled": 0, **counts}
    assert (stats.failures, stats.failure_rate.value) == ({"model_auth": 2}, 2 / 3)

    def waiting(now):
        return now.blocked, now.queue_depth, now.oldest_queued_run_age, now.oldest_open_request_age

    assert waiting(stats.now) == ({"doubt": 1}, 1, 30, 130)
    assert waiting(of_payer.now) == ({"doubt": 1}, 0, None, 30)
    assert waiting(own.now) == ({}, 1, 10, None)


async def test_running_runs_and_workers_are_counted_and_any_code_stays_text(connect):
    began, release = asyncio.Event(), asyncio.Event()
    code = 'a "b"\n\\c'

    async def reply(messages):
        began.set()
        await release.wait()
        raise perdure.ModelError("No.", code=code)

    agent = perdure.Agent("slow", model=FunctionModel(reply))
    async with connect(agent) as rt:
        run = await rt.start(agent, "hi")
        await began.wait()
        found = await scraped(rt)
        assert (found["running_runs", "slow"], found["workers", "slow"]) == (1, 1)
        release.set()
        await run.wait()
        await settle(rt)
        assert (await scraped(rt))["run_failures_total", "slow", code] == 1


async def test_only_the_default_tenants_owner_may_scrape():
    async with perdure.connect("memory://") as rt, served(rt) as site:
        assert (await site.http.get("/metrics")).status_code == 401
        for stranger in (await site.client("ann"), await site.client(tenant="acme")):
            assert (await site.http.get("/metrics", headers=stranger.headers)).status_code == 403


class Compass:
    model = "compass"

    async def embed(self, texts):
        return [[1, 0] if "Ann" in text else [0.6, 0.8] if "drink" in text else [0, 1] for text in texts]


async def test_searches_that_find_nothing_and_best_scores_are_counted(connect, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "refunds.md").write_text("Refunds take five days.")
    replies = [
        call("memory_store", text="Ann likes tea."),
        call("memory_recall", query="drink"),
        call("memory_recall", query="weather"),
        call("search_knowledge", query="refunds"),
        call("search_knowledge", query="zebras"),
        "Done.",
    ]
    augments = [Memories(embedder=Compass()), Knowledge(tmp_path / "docs")]
    agent = perdure.Agent("clerk", model=ScriptedModel(replies), augments=augments)
    async with connect(agent) as rt:
        await rt.run(agent, "hello")  # which is a search of the memories too
        stats, found = await rt.stats(), await scraped(rt)
    assert (stats.memory_miss_rate.total, stats.memory_miss_rate.count) == (2, 3)
    assert (stats.memory_best_similarity.value, stats.memory_best_keyword_score.count) == (0.6, 0)
    assert (stats.knowledge_miss_rate.value, stats.knowledge_best_similarity.count) == (0.5, 0)
    assert (found["search_misses_total", "clerk", "memory"], found["searches_total", "clerk", "memory"]) == (
        2,
        3,
    )
    assert found["search_best_similarity_sum", "clerk", "memory"] == 0.6
    assert found["search_best_keyword_score_count", "clerk", "knowledge"] == 1
    best = found["search_best_keyword_score_sum", "clerk", "knowledge"]
    assert best == stats.knowledge_best_keyword_score.value > 0


@pytest.mark.slow
async def test_stats_says_first_that_all_failed_and_doctor_fails_on_a_block_in_any_tenant(tmp_path):
    url = f"sqlite:///{tmp_path}/runs.db"
    async with perdure.connect(url, agents=AGENTS) as rt:
        await asyncio.gather(*(rt.start(doomed, "hi") for _ in range(200)))
        await settle(rt)
        assert (await command("stats", "--url", url)).stdout.startswith(
            "200 of 200 runs failed: 200 model_auth\n"
        )
        assert (await command("doctor", "--url", url)).returncode == 0
        await (await rt.tenant("acme").start(payer, "pay", id="stuck")).wait()
        done = await command("doctor", "--url", url)
    assert done.returncode == 1
    assert "Blocked (doubt): stuck (tenant acme). `perdure show stuck --tenant acme`" in done.stdout


@pytest.mark.slow
async def test_a_count_in_sqlite_takes_no_more_steps_as_runs_pile_up(tmp_path):
    async with perdure.connect(f"sqlite:///{tmp_path}/runs.db", worker=False):
        pass
    steps = []
    with closing(sqlite3.connect(tmp_path / "runs.db")) as db:
        for first, last in [(1, 200), (201, 10_000)]:
            db.execute(
                """WITH RECURSIVE numbers(n) AS (SELECT ? UNION ALL SELECT n + 1 FROM numbers WHERE n < ?)
                INSERT INTO runs (tenant, id, agent, thread, lineage, format, priority, created_at,
                    status, updated_at, rank, reason, seq, base, epoch, mail, turn, admitted, wake_on_start,
                    last_commit, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens,
                    seconds, children)
                SELECT 't' || n, n, 'a', n, n || char(10), 2, 0, n,
                    json_array('queued', 'blocked', 'waiting', 'completed') ->> (n % 4), n,
                    iif(n % 4, NULL, n), '', 1, 1, 0, 0, 1, 1, 0, '', 0, 0, 0, 0, 0, 0 FROM numbers""",
                (first, last),
            )
            ticks = []
            db.set_progress_handler(lambda ticks=ticks: ticks.append(1), 10)
            assert [each.runs for each in monitoring._headcounts(db, None, 50)] == [50, 50]
            db.set_progress_handler(None, 0)
            steps.append(len(ticks))
    assert steps[1] <= steps[0] + 10
