"""An agent of LangChain's, made durable by one line. Its refund needs approval, and is never paid twice.

    python examples/langchain_refunds.py
    perdure run examples/langchain_refunds.py "Refund order 42."

Set MODEL to one of LangChain's, such as "openai:gpt-5.2". Set BANK_SECONDS to make the payment slow enough to
kill the process inside it. Each payment is a line of refunds.txt.
"""

import asyncio
import os
import time
from typing import Any

from langchain.agents import create_agent
from langchain.chat_models import BaseChatModel
from langchain.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult

import perdure


class Scripted(BaseChatModel):
    """Refunds the order that the customer names last, and passes on what the tool says."""

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **settings: Any) -> "Scripted":
        return self

    def _generate(self, messages: Any, *more: Any, **settings: Any) -> ChatResult:
        last = messages[-1]
        if isinstance(last, ToolMessage):
            reply = AIMessage(last.text)
        else:
            order = last.text.split()[-1].strip(".")
            call = {"name": "refund", "args": {"order": order}, "id": f"call_{len(messages)}"}
            reply = AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def refund(order: str) -> str:
    """Refund an order in full."""
    with open("refunds.txt", "a") as ledger:
        print(order, file=ledger)
    time.sleep(float(os.environ.get("BANK_SECONDS", "0")))
    return f"Order {order} is refunded."


support = perdure.durable(
    create_agent,
    name="support",
    model=os.environ.get("MODEL") or Scripted(),
    tools=[refund],
    system_prompt="Be brief.",
    approval=["refund"],
)


async def main() -> None:
    async with perdure.connect("memory://", agents=[support]) as rt:
        run = await rt.start(support, "Refund order 42.")
        for request in (await run.wait()).requests:
            print("Approving", request.tool, request.arguments)
            await rt.approve(request.id)
        print(await run.result())


if __name__ == "__main__":
    asyncio.run(main())
