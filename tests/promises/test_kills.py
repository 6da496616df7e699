"""Kills and lost replies around the writes that are no step of a run."""

import asyncio
import json
import re
import signal
import sys

import pytest

import perdure
from perdure import Agent
from perdure.testing import FunctionModel
from tests.capabilities.obedient import order
from tests.promises.dying import keeper
from tests.support.fleet import ROOT
from tests.support.proxy import Proxy
from tests.support.waiting import kinds

LARGE = "x" * 100_000
parrot = Agent("parrot", model=FunctionModel(lambda messages: messages[0].text))


async def killed(*arguments):
    command = [sys.executable, "-m", "tests.promises.dying", *arguments]
    process = await asyncio.create_subprocess_exec(*command, cwd=ROOT)
    assert await process.wait() == -signal.SIGKILL


@pytest.mark.slow
async def test_a_kill_after_a_memory_task_fact_or_schedule_is_written_leaves_it_written_once(url):
    fact = {"subject": "Ann", "relation": "likes", "object": "tea"}

    async def across_a_kill(**calls):
        async with perdure.connect(url, worker=False) as client:
            id = (await client.start("assistant", json.dumps(list(calls.items())), thread="t")).id
        await killed("tools", url)
        async with perdure.connect(url, agents=[keeper()], lease=1, settings={"poll": 0.05}) as rt:
            told, log = await (run := await rt.get(id)).result(), await kinds(run)
            assert (log.count("tool.started"), log.count("tool.completed")) == (8, 4)
            memories, graph, plans = [
                await rt.run("assistant", each, thread="t")
                for each in (
                    order("memory_recall", query="tea"),
                    order("graph_neighbours", name="Ann"),
                    order("schedule_list"),
                )
            ]
            return told, (
                memories.count("Ann likes tea."),
                [(each.title, each.status) for each in await rt.tasks("assistant", "t")],
                json.loads(graph)["facts"],
                [each["name"] for each in json.loads(plans)["schedules"]],
            )

    told, stored = await across_a_kill(
        memory_store={"text": "Ann likes tea."},
        tasks_add={"title": "Brew"},
        graph_add={"facts": [fact]},
        schedule_add={"name": "brew", "prompt": "Brew.", "in_seconds": 3600},
    )
    assert stored == (1, [("Brew", "todo")], [fact], ["brew"])
    told, stored = await across_a_kill(
        memory_forget={"id": re.match(r"Stored as (\w+)", told)[1]},
        tasks_update={"id": 1, "status": "done"},
        graph_add={"retract": [fact]},
        schedule_remove={"name": "brew"},
    )
    assert stored == (0, [("Brew", "done")], [], [])
    assert "Forgot" in told and "Removed." in told


async def fork_is_whole_and_single(rt):
    await rt.fork(parrot, "a", at=(await rt.history(parrot, "a"))[-1].id, to="b")
    assert [each.text for each in await rt.history(parrot, "b")] == [LARGE, LARGE]
    assert len(await rt.runs(thread="b")) == 1
    assert await rt.run(parrot, "Again.", thread="b") == LARGE


@pytest.mark.parametrize("durable_kind", ["sqlite"], indirect=True)
@pytest.mark.parametrize(("when", "copied"), [("before", 0), ("after", 2)])
@pytest.mark.slow
async def test_a_killed_fork_is_whole_or_absent_and_can_be_asked_for_again(url, when, copied):
    async with perdure.connect(url, agents=[parrot]) as rt:
        await rt.run(parrot, LARGE, thread="a")
        await killed("fork", url, when)
        assert len(await rt.history(parrot, "b")) == copied
        await fork_is_whole_and_single(rt)


@pytest.mark.parametrize("durable_kind", ["postgres"], indirect=True)
async def test_a_fork_whose_reply_is_lost_is_made_once(url):
    with Proxy(url) as proxy:
        async with perdure.connect(proxy.url, agents=[parrot]) as rt:
            await rt.run(parrot, LARGE, thread="a")
            proxy.cut_after(b"message.copied")
            await fork_is_whole_and_single(rt)
            assert proxy.cuts == 1
