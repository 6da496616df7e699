"""Agents that get into trouble. As a program, it is a worker whose `on_trouble` prints and never returns."""

import asyncio
import json
import sys

import perdure
from perdure.testing import FunctionModel, call


def _refuse(messages):
    raise perdure.ModelError("The key is wrong.", code="model_auth")


@perdure.tool
async def wire() -> str:
    """Send money."""
    raise TimeoutError


@perdure.tool(approval=True)
async def refund(note: str) -> str:
    """Refund."""
    return "refunded"


def _ask_once(messages):
    return "Done." if len(messages) > 1 else call("refund", note=messages[0].text)


doomed = perdure.Agent("doomed", model=FunctionModel(_refuse))
fine = perdure.Agent("fine", model=FunctionModel(lambda messages: "Done."))
careful = perdure.Agent("careful", model=FunctionModel(_ask_once), tools=[refund])


@perdure.workflow
async def payer(ctx: perdure.Context, input: str) -> str:
    return await ctx.call(wire)


@perdure.workflow
async def boss(ctx: perdure.Context, input: str) -> str:
    return await ctx.call(payer if input == "pay" else doomed, input)


AGENTS = [doomed, fine, careful, payer, boss]


async def _hang(state):
    print("told of", state.id, flush=True)
    await asyncio.Event().wait()


async def _main():
    async with perdure.connect(agents=AGENTS, on_trouble=_hang, settings=json.loads(sys.argv[1])) as rt:
        await rt.serve()


if __name__ == "__main__":
    asyncio.run(_main())
