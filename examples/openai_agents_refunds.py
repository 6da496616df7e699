"""An agent of OpenAI Agents, made durable by one line. Its refund needs approval, and is never paid twice.

    python examples/openai_agents_refunds.py
    perdure run examples/openai_agents_refunds.py "Refund order 42."

Set MODEL to one of OpenAI's, such as "gpt-5.2". Set BANK_SECONDS to make the payment slow enough to kill the
process inside it. Each payment is a line of refunds.txt.
"""

import asyncio
import os
import time
from typing import Any

from agents import Agent, function_tool
from agents.testing import ModelCall, ModelStep, ScriptedModel, assistant_message, function_call

import perdure


def scripted(call: ModelCall) -> list[Any]:
    """Refunds the order that the customer names last, and passes on what the tool says."""
    stand_in.enqueue(ModelStep.respond(scripted))
    last: Any = call.input[-1]
    if "output" in last:
        return [assistant_message(last["output"])]
    order = last["content"].split()[-1].strip(".")
    return [function_call("refund", {"order": order}, call_id=f"call_{len(call.input)}")]


stand_in = ScriptedModel([ModelStep.respond(scripted)])


@function_tool
def refund(order: str) -> str:
    """Refund an order in full."""
    with open("refunds.txt", "a") as ledger:
        print(order, file=ledger)
    time.sleep(float(os.environ.get("BANK_SECONDS", "0")))
    return f"Order {order} is refunded."


agent = Agent(
    name="support", instructions="Be brief.", model=os.environ.get("MODEL") or stand_in, tools=[refund]
)

support = perdure.durable(agent, approval=["refund"])


async def main() -> None:
    async with perdure.connect("memory://", agents=[support]) as rt:
        run = await rt.start(support, "Refund order 42.")
        for request in (await run.wait()).requests:
            print("Approving", request.tool, request.arguments)
            await rt.approve(request.id)
        print(await run.result())


if __name__ == "__main__":
    asyncio.run(main())
