"""Agents for MCP clients. As a file to serve, it also prints, as users' files do."""

import os
import subprocess
from pathlib import Path

import perdure
from perdure import Agent, Approval
from perdure.testing import ScriptedModel, call

print("Importing the shop.")


@perdure.tool(approval=Approval(prompt="Is that right?"))
def pay(ledger: str) -> str:
    """Pay."""
    print("Paying.")
    subprocess.run(["echo", "A program prints too."], check=True)
    with Path(ledger).open("a") as file:
        file.write(f"paid by {os.getpid()}\n")
    return "paid"


@perdure.workflow
async def checkout(ctx, ledger: str) -> str:
    """Pay for the basket."""
    return await ctx.call(pay, ledger)


@perdure.tool(effect="read")
def count() -> int:
    """Count."""
    return 3


inner = Agent("inner", model=ScriptedModel([call("count"), "Three."]), tools=[count])
outer = Agent("outer", model=ScriptedModel(["Hello."]), tools=[inner])
