"""A model mends a call that a built-in `once` tool refused, and no person is needed."""

import pytest

import perdure
from perdure import Agent
from perdure.capabilities import Chains, Files, Shell
from perdure.testing import FunctionModel, call


async def results(augment, *calls):
    """What a model is told, when it makes these calls one after another."""
    told = []

    def reply(said):
        told[:] = [each.text for each in said if each.role == "tool"]
        return calls[len(told)] if len(told) < len(calls) else "Done."

    agent = Agent("a", model=FunctionModel(reply), augments=[augment])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        state = await (await rt.start(agent, "Go")).wait()
    assert (state.status, state.requests) == ("completed", ())
    return told


@pytest.mark.parametrize("path", ["../out", "", "a\0b", "x" * 300, "kept", "kept/under", ".perdure/x"])
async def test_a_plan_for_a_path_that_cannot_be_written(tmp_path, path):
    (tmp_path / "kept").write_text("as it was")
    plans = [call("propose_changes", changes=[{"path": each, "content": "new"}]) for each in (path, "note")]
    refused, applied = await results(Files(tmp_path, approval=False), *plans)
    assert "Applied" not in refused
    assert "Applied" in applied


@pytest.mark.parametrize("command", ["echo \0", "x" * 200_000, "no-such-program", "echo 'open"], ids=len)
async def test_a_command_that_cannot_run(tmp_path, command):
    commands = [call("shell", command=each) for each in (command, "echo mended")]
    told = await results(Shell(tmp_path, sandbox=False, approval=False), *commands)
    assert told[1].strip() == "mended"


@pytest.mark.parametrize("code", ["1 +", "1 / 0", "await missing()", "#" * 200_000], ids=len)
async def test_a_script_that_fails(code):
    told = await results(Chains(), call("run_script", code=code), call("run_script", code="6 * 7"))
    assert told[1] == "42"
