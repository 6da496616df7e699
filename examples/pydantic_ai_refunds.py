"""An agent of Pydantic AI's, made durable by one line. Its refund needs approval, and is never paid twice.

    python examples/pydantic_ai_refunds.py
    perdure run examples/pydantic_ai_refunds.py "Refund order 42."

Set MODEL to one of Pydantic AI's, such as "openai:gpt-5.2". Set BANK_SECONDS to make the payment slow enough
to kill the process inside it. Each payment is a line of refunds.txt.
"""

import asyncio
import os
import time

from pydantic_ai import (
    Agent,
    ModelMessage,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.function import AgentInfo, FunctionModel

import perdure


def scripted(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    """Refunds the order that the customer names last, and passes on what the tool says."""
    last = messages[-1].parts[-1]
    if isinstance(last, ToolReturnPart):
        return ModelResponse([TextPart(str(last.content))])
    assert isinstance(last, UserPromptPart)
    return ModelResponse([ToolCallPart("refund", {"order": str(last.content).split()[-1].strip(".")})])


agent = Agent(os.environ.get("MODEL") or FunctionModel(scripted), name="support", instructions="Be brief.")


@agent.tool_plain
def refund(order: str) -> str:
    """Refund an order in full."""
    with open("refunds.txt", "a") as ledger:
        print(order, file=ledger)
    time.sleep(float(os.environ.get("BANK_SECONDS", "0")))
    return f"Order {order} is refunded."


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
