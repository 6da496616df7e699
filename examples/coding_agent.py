"""A coding agent: it runs the tests in a sandbox, and mends the code by a plan that a person approves.

    python examples/coding_agent.py

It needs bubblewrap. The model is scripted, unless MODEL names a real one, such as
anthropic:claude-sonnet-5-5.
"""

import asyncio
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import perdure
from perdure import Agent, ChatMessage, ToolUse
from perdure.capabilities import Files, Shell
from perdure.testing import FunctionModel, call

MODEL = os.environ.get("MODEL")

PROJECT = {
    "prices.py": "def discounted(cents, percent):\n    return cents - percent\n",
    "check.py": "from prices import discounted\n\nassert discounted(2000, 10) == 1800\nprint('passed')\n",
}


def scripted(messages: Sequence[ChatMessage]) -> str | ToolUse:
    last = messages[-1].text
    match sum(each.role == "assistant" for each in messages):
        case 0 | 3:
            return call("shell", command="python3 check.py")
        case 1:
            return call("read_file", path="prices.py")
        case 2:
            version = last.removeprefix("[version ").partition("]")[0]
            edit = {"old": "cents - percent", "new": "cents * (100 - percent) // 100"}
            return call(
                "propose_changes", changes=[{"path": "prices.py", "version": version, "edits": [edit]}]
            )
    return "The check passes now." if last.strip() == "passed" else "The check still fails."


def coder(project: Path) -> Agent[str]:
    python = Path(sys.base_prefix)
    return Agent(
        "coder",
        model=MODEL or FunctionModel(scripted),
        instructions="Find the fault, mend it with the smallest change, and check your work.",
        augments=[
            Files(project),
            # The shell cannot write, so every change is one that a person has seen.
            Shell(project, writable=False, readable=[python], env={"PATH": f"{python}/bin:/usr/bin:/bin"}),
        ],
    )


async def mend(rt: perdure.Runtime) -> str:
    run = await rt.start("coder", "`python3 check.py` fails. Mend the code.")
    while requests := (await run.wait()).requests:
        print(requests[0].prompt)
        await rt.approve(requests[0].id)  # in earnest, a person decides
    return str(await run.result())


async def main() -> None:
    with TemporaryDirectory() as folder:
        for name, text in PROJECT.items():
            Path(folder, name).write_text(text)
        async with perdure.connect("memory://", agents=[coder(Path(folder))]) as rt:
            print(await mend(rt))


if __name__ == "__main__":
    asyncio.run(main())
