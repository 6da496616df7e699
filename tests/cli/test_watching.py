"""Progress and typed input at the command line."""

import json

import pytest

APP = """
import os, time
from dataclasses import dataclass
from perdure import Agent, ModelError, Retry, ToolContext
from perdure.testing import FunctionModel, ScriptedModel, call

def scan(ctx: ToolContext) -> str:
    ctx.progress("\\x1b[2J[bold]Page\\n1", 0.25)
    while not os.path.exists("go"):
        time.sleep(0.01)
    for page in range(2, 1001):
        ctx.progress(f"Page {page}")
    return "scanned"

scanner = Agent("scanner", model=ScriptedModel([call("scan"), "Done."]), tools=[scan])

@dataclass
class Order:
    cents: int

packer = Agent("packer", model=FunctionModel(lambda messages: messages[-1].text), input=Order)

def down(messages):
    raise ModelError("It is down.", retryable=True)

stuck = Agent("stuck", model=FunctionModel(down), retries=Retry(attempts=2, initial=0.01))
"""
FIRST = r"scan 25%: \x1b[2J[bold]Page 1"


@pytest.fixture(autouse=True)
def app(shell):
    (shell.folder / "watched.py").write_text(APP)


async def test_run_prints_progress_as_text_while_the_tool_works(shell):
    process = shell.start("run", "watched.py:scanner", "hi")
    await process.says(FIRST)
    shell.go()
    done = await process.done()
    assert done.out == "Done.\n" and "\x1b" not in done.err
    assert done.err.endswith("  scan: Page 1000\n  scan -> scanned\n")


async def test_chat_prints_progress(shell):
    terminal = shell.terminal("chat", "watched.py:scanner")
    await terminal.answer("> ", "hi")
    await terminal.says(FIRST)
    shell.go()
    await terminal.says("scan: Page 1000")
    await terminal.says("Done.")


async def test_an_agent_with_an_input_type_takes_json(shell):
    assert json.loads((await shell("run", "watched.py:packer", '{"cents": 5}')).out) == {"cents": 5}
    await shell.refused(2, {"run watched.py:packer five": "not a valid Order"})


async def test_a_run_that_is_taken_up_again_tells_of_earlier_retries_as_past(shell):
    assert "will be tried again" in (await shell("run", "watched.py:stuck", "hi", "--id", "r", code=1)).err
    for prompt in (["hi"], []):
        again = await shell("run", "watched.py:stuck", *prompt, "--id", "r", code=1)
        assert "The model failed earlier, with" in again.err and "will be tried" not in again.err
