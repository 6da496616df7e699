import json

import perdure
from perdure import Agent, Context, workflow
from perdure.capabilities import Tasks
from perdure.kernel import Task, TaskStatus
from perdure.testing import FunctionModel
from tests.capabilities.obedient import Twice, obedient, order


async def test_a_client_reads_the_board_and_a_repeated_call_adds_one_task(connect):
    agent = obedient(Tasks(), middleware=[Twice()])
    async with connect(agent) as rt, connect(worker=False) as client:
        for title in ("Pack", "Ship\n it"):
            await rt.run(agent, order("tasks_add", title=title), thread="t")
        await rt.run(agent, order("tasks_update", id=1, status="done"), thread="t")
        assert await client.tasks("assistant", "t") == [Task(1, "Pack", TaskStatus.DONE), Task(2, "Ship it")]
        assert await rt.run(agent, order("tasks_list"), thread="t") == "1. [done] Pack\n2. [todo] Ship it"
        assert "no task 1" in await rt.run(agent, order("tasks_update", id=1, status="todo"), thread="other")
        assert await client.tenant("other").tasks("assistant", "t") == []


async def test_deleting_a_thread_erases_its_childrens_boards_and_no_others(connect):
    agent = obedient(Tasks())

    @workflow
    async def lead(ctx: Context) -> str:
        return await ctx.call(agent, order("tasks_add", title="Child's"))

    async with connect(agent, lead) as rt:
        await rt.run(lead, thread="t")
        [child] = await rt.runs(agent=agent)
        await rt.run(agent, order("tasks_add", title="Own"), thread="t")
        assert await rt.tasks(agent, child.thread) == [Task(1, "Child's")]
        await rt.delete(lead, "t")
        assert (await rt.tasks(agent, child.thread), await rt.tasks(agent, "t")) == ([], [Task(1, "Own")])
        await rt.delete(agent, "t")
        assert await rt.tasks(agent, "t") == []


async def test_a_turn_begins_with_the_open_tasks(tmp_path):
    url, agent = f"sqlite:///{tmp_path}/db", obedient(Tasks())
    async with perdure.connect(url, agents=[agent]) as rt:
        for title in ("Pack", "Ship"):
            await rt.run(agent, order("tasks_add", title=title), thread="t")
        await rt.run(agent, order("tasks_update", id=1, status="cancelled"), thread="t")
    agent = Agent("assistant", model=FunctionModel(lambda messages: messages[-2].text), augments=[Tasks()])
    async with perdure.connect(url, agents=[agent]) as rt:
        shown = await rt.run(agent, "Go on", thread="t")
    assert "2. [todo] Ship" in shown
    assert "Pack" not in shown


async def test_a_full_board_and_an_empty_title_are_explained(monkeypatch):
    monkeypatch.setattr("perdure.capabilities.tasks.MAX_OPEN", 2)
    async with perdure.connect("memory://", agents=[agent := obedient(Tasks())]) as rt:
        calls = [("tasks_add", {"title": title}) for title in " abc"]
        answer = await rt.run(agent, json.dumps(calls), thread="t")
        assert "not empty" in answer
        assert "Finish or cancel" in answer
        assert len(await rt.tasks(agent, "t")) == 2
