"""Capabilities that one agent has at once."""

import json

import pytest

import perdure
from perdure import Caller
from perdure.capabilities import Chains, Cron, Files, Graph, Knowledge, Skills, Tasks
from tests.capabilities.obedient import obedient, order


def script(code):
    return order("run_script", code=code)


async def test_a_script_works_on_its_agents_board():
    async with perdure.connect("memory://", agents=[agent := obedient(Chains(), Tasks())]) as rt:
        await rt.run(agent, script("for each in 'ab':\n  await tasks_add(title=each)"), thread="t")
        assert [task.title for task in await rt.tasks(agent, "t")] == ["a", "b"]


async def test_a_script_sees_its_agents_schedules():
    async with perdure.connect("memory://", agents=[agent := obedient(Chains(), Cron())]) as rt:
        await rt.run(agent, order("schedule_add", name="tea", prompt="Tea", in_seconds=900), thread="t")
        listed = json.loads(await rt.run(agent, script("await schedule_list()"), thread="t"))
        assert [each["name"] for each in listed["schedules"]] == ["tea"]


async def test_a_scripts_plan_shows_its_diff_and_lands_in_the_threads_workspace(tmp_path):
    (tmp_path / "t").mkdir()
    agent = obedient(Chains(), Files(lambda meta: tmp_path / meta.thread))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        code = "await propose_changes(changes=[{'path': 'a.txt', 'content': 'one'}])"
        run = await rt.start(agent, script(code), thread="t")
        [request] = (await run.wait()).requests
        assert "+one" in request.prompt
        await rt.approve(request.id)
        await run.result()
    assert (tmp_path / "t/a.txt").read_text() == "one"


async def test_a_user_called_owner_does_not_get_the_owners_graph():
    fact = {"subject": "safe", "relation": "opens with", "object": "swordfish"}
    async with perdure.connect("memory://", agents=[agent := obedient(Graph())]) as rt:
        await rt.run(agent, order("graph_add", facts=[fact]))
        asking = order("graph_neighbours", name="safe")
        assert "swordfish" in await rt.run(agent, asking)
        assert "swordfish" not in await rt.run(agent, asking, caller=Caller("owner", "user"))


@pytest.mark.parametrize(
    ("augment", "asking"),
    [
        (Files, order("read_file", path="link.txt")),
        (Knowledge, order("search_knowledge", query="password")),
        (Skills, order("read_skill_file", name="own", path="link.txt")),
    ],
    ids=["files", "knowledge", "skills"],
)
async def test_no_link_leads_into_the_private_folder(tmp_path, augment, asking):
    (tmp_path / ".perdure").mkdir()
    (tmp_path / ".perdure/kept").write_text("The password is swordfish.")
    (tmp_path / "link.txt").symlink_to(".perdure/kept")
    (tmp_path / "SKILL.md").write_text("---\nname: own\n---\nMine.")
    async with perdure.connect("memory://", agents=[agent := obedient(augment(tmp_path))]) as rt:
        assert "swordfish" not in await rt.run(agent, asking)
