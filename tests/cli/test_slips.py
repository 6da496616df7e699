"""The slips of a person who approves, erases or changes keys are pointed out."""

import pytest

import perdure
from perdure import Agent, Allow, Approval, Caller, tool
from perdure.testing import ScriptedModel, call
from tests.support.waiting import logged


@pytest.mark.slow
async def test_two_people_approve_by_their_roles(shell, tmp_path):
    url = shell.env["PERDURE_URL"] = f"sqlite:///{tmp_path}/desk.db"

    @tool(approval=Approval(to="role:manager"))
    def refund() -> str:
        return "paid"

    def finance(action):
        return Approval(to="role:finance") if action.tool == "refund" else Allow()

    desk = Agent("desk", model=ScriptedModel([call("refund"), "Done."]), tools=[refund], policy=finance)
    async with perdure.connect(url, agents=[desk]) as rt:
        run = await rt.start(desk, "Go", caller=Caller("ann"))
        first = (await run.wait()).requests[0].id
        assert "--by bob --role" in (await shell("approve", first, "--by", "role:manager", code=2)).err
        assert "needs --by" in (await shell("approve", first, "--role", "manager", code=2)).err
        await shell("approve", first, "--by", "bob", "--role", "manager")
        second = (await run.wait()).requests[0].id
        await shell("approve", second, "--by", "bob", "--role", "finance", code=6)
        await shell("approve", second, "--by", "eve", "--role", "finance")
        assert await run.result() == "Done."
        assert [each.data["by"] for each in await logged(run, "request.closed")] == ["bob", "eve"]


async def test_rekey_with_the_keys_the_wrong_way_round_says_so(shell, tmp_path):
    url = shell.env["PERDURE_URL"] = f"sqlite:///{tmp_path}/desk.db"
    old, new = "old-" * 10, "new-" * 10
    desk = Agent("desk", model=ScriptedModel(["Done."]))
    async with perdure.connect(url, agents=[desk], settings={"encryption_key": old}) as rt:
        await rt.run(desk, "Go")
    shell.env["PERDURE_ENCRYPTION_KEY"] = f"{old},{new}"
    assert "the new one goes first" in (await shell("rekey")).err
