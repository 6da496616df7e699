"""The commands use the file's `App`, and a worker needs the recorded policies."""

import shlex
import sys

import pytest

from tests.cli.test_chat import PROMPT
from tests.support.waiting import reaches

AGENTS = """
import perdure
from perdure import Agent, Approval, Allow, Middleware, ToolContext, tool, workflow
from perdure.testing import ScriptedModel, call

@tool(effect="read")
async def look(ctx: ToolContext) -> str:
    return ctx.deps

@tool(effect="read")
async def leak() -> str:
    raise ValueError("hunter2")

@tool
async def pay() -> str:
    return "paid"

@workflow
async def peek(ctx) -> str:
    try:
        await ctx.call(leak)
    except perdure.ToolFailed as error:
        return f"{await ctx.call(look)} {error.message}"

@workflow
async def claim(ctx) -> str:
    return await ctx.call(pay)
"""

APP = (
    AGENTS
    + """
def finance(action):
    return Approval(to="role:finance") if action.tool == "pay" else Allow()

class Loud(Middleware):
    async def tool(self, ctx, name, arguments, call):
        return (await call(arguments)).upper()

app = perdure.App(
    agents=[peek, claim, Agent("desk", model=ScriptedModel([call("pay"), "Done."]), tools=[pay])],
    deps=lambda meta: "deps",
    policy=[finance],
    middleware=[Loud()],
    redact=lambda text: text.replace("hunter2", "***"),
    on_request=lambda request: print("Tell", request.to, flush=True),
)

if __name__ == "__main__":
    import asyncio

    async def main():
        async with app.connect() as rt:
            await rt.run(peek)

    asyncio.run(main())
"""
)


@pytest.fixture(autouse=True)
def files(shell):
    (shell.folder / "app.py").write_text(APP)
    (shell.folder / "bare.py").write_text(AGENTS)


async def test_run_has_the_apps_deps_middleware_redact_policy_and_hook(shell):
    assert (await shell("run", "app.py:peek")).out == "DEPS ***\n"
    assert "Tell role:finance" in (await shell("run", "app.py:desk", "Pay.", code=3)).err


@pytest.mark.slow
async def test_chat_has_the_apps_policy(shell):
    terminal = shell.terminal("chat", "app.py:desk")
    await terminal.answer(PROMPT, "Pay.")
    await terminal.says("role:finance")


@pytest.mark.parametrize("command", [["worker", "app.py"], ["serve", "app.py:app", "--port", "0"]])
@pytest.mark.slow
async def test_a_worker_has_the_apps_agents_and_policy(shell, command):
    process = shell.start(*command)
    await process.says("peek, claim, desk")
    async with shell.connect() as rt:
        [request] = (await (await rt.start("claim")).wait()).requests
        assert request.to == "role:finance"
    await process.says("Tell role:finance")


@pytest.mark.slow
async def test_a_file_without_the_policy_is_refused_until_that_is_retired(shell):
    await shell("app.py", command=[sys.executable])
    assert (await shell("policies", "--json")).json == [
        {"name": "finance", "agents": ["claim", "desk", "peek"]}
    ]
    assert "workers must have finance" in (await shell("doctor", "app.py")).out
    retire = "perdure policies retire finance --agent claim"
    assert retire in (await shell("run", "bare.py:claim", code=2)).err
    assert retire in (await shell("doctor", "bare.py", code=1)).out

    await shell.start("worker", "bare.py").says(retire)
    async with shell.connect() as rt:
        run = await rt.start("claim", id="c")
        await reaches(run, "queued", retire)
        assert retire in (await shell("run", "bare.py:claim", "--id", "c", code=2)).err
        assert retire in (await shell("doctor", code=1)).out
        await shell(*shlex.split(retire)[1:])
        assert await run.result() == "paid"
    assert "finance  desk, peek" in (await shell("policies")).out
    await shell.refused(
        2,
        {
            "policies retire finanse": "Did you mean finance?",
            "policies retire finance --agent peak": "Did you mean peek?",
        },
    )
    assert "desk, peek" in (await shell("policies", "retire", "finance")).out
    await shell("doctor")
    await shell.refused(2, {"policies retire finance": "No policy finance is recorded"})


async def test_of_two_apps_one_must_be_meant(shell):
    two = 'a = perdure.App(agents=[peek], deps="a")\nb = perdure.App(agents=[peek, claim], deps="b")\n'
    (shell.folder / "two.py").write_text(AGENTS + two)
    assert (await shell("run", "two.py:a")).out == "a hunter2\n"
    assert (await shell("run", "two.py:claim")).out == "paid\n"
    await shell.refused(
        2,
        {
            "worker two.py": "two.py has 2 Apps. Name one: two.py:a, two.py:b.",
            "run two.py:peek": "has 2 Apps",
            "worker two.py:a two.py:b": "a process runs one",
            "run app.py": "Name one: app.py:peek, app.py:claim, app.py:desk.",
        },
    )
