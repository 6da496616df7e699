"""Support triage: agents hand one conversation to each other, and a refund waits for approval.

    python examples/support_triage.py

The models are scripted, unless MODEL names a real one, such as anthropic:claude-sonnet-5-5.
"""

import asyncio
import os
from collections.abc import Sequence

import perdure
from perdure import Agent, ChatMessage, ToolUse, tool
from perdure.testing import FunctionModel, call

MODEL = os.environ.get("MODEL")


@tool(approval=True)
async def refund(invoice: str) -> str:
    """Refund an invoice in full."""
    print(f"refund: {invoice}")
    return f"Invoice {invoice} is refunded."


@tool(effect="idempotent")
async def reset_router() -> str:
    """Restart the customer's router."""
    print("reset_router")
    return "Your router has been restarted."


def scripted(**by_word: str | ToolUse) -> FunctionModel:
    """Replies by a word in the customer's last message, and passes on what its own tools say."""

    def reply(messages: Sequence[ChatMessage]) -> str | ToolUse:
        if messages[-1].role == "tool" and not messages[-2].calls[0].name.startswith("transfer_to_"):
            return messages[-1].text
        said = next(each.text for each in reversed(messages) if each.role == "user")
        return next((answer for word, answer in by_word.items() if word in said), "How can I help?")

    return FunctionModel(reply)


billing = Agent(
    "billing",
    description="Invoices and refunds.",
    model=MODEL
    or scripted(
        invoice=call("refund", invoice="A-17"),
        money="It takes three working days.",
        router=call("transfer_to_triage"),
    ),
    instructions="You handle invoices and refunds. Hand anything else to triage.",
    tools=[refund],
    handoffs=["triage"],  # by name, as triage is not defined yet
)
technical = Agent(
    "technical",
    description="Faults with the connection.",
    model=MODEL or scripted(router=call("reset_router")),
    instructions="You mend connections. Hand anything else to triage.",
    tools=[reset_router],
    handoffs=["triage"],
)
triage = Agent(
    "triage",
    model=MODEL or scripted(invoice=call("transfer_to_billing"), router=call("transfer_to_technical")),
    instructions="Hand the customer to the right colleague.",
    handoffs=[billing, technical],
)

AGENTS = (triage,)


async def conversation(rt: perdure.Runtime) -> list[str]:
    answers = []
    for message in ["I paid invoice A-17 twice.", "When will I have the money?", "Also, my router is down."]:
        # Every message is addressed to triage. Whoever has the conversation answers it.
        run = await rt.start(triage, message, thread="customer-1")
        while requests := (await run.wait()).requests:
            await rt.approve(requests[0].id)  # in earnest, a person decides
        answers.append(await run.result())
    return answers


async def main() -> None:
    async with perdure.connect("memory://", agents=AGENTS) as rt:
        print(*await conversation(rt), sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
