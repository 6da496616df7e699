"""The support agent, its tools, and a scripted model for it."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.tool import tool
from perdure.kernel.agent.bounds import Budget
from perdure.kernel.core.content import Text, ToolUse
from perdure.kernel.core.errors import NotExecuted
from perdure.kernel.llm.client import LLMRequest, LLMResponse
from perdure.kernel.tools.tool import ToolContext
from perdure.serving.cli.demo.ledger import Entry, Ledger, dollars

ORDER = "42"
PRICE = 4999
COMPLAINT = f"My order {ORDER} arrived broken. Please refund it."
INSTRUCTIONS = (
    "You work in a shop's support. Look the order up, refund all that was paid without asking back, "
    "and then tell the customer in one sentence."
)


@dataclass(frozen=True)
class Shop:
    ledger: Ledger
    delay: float
    """The seconds that the refund tool hangs after the money has moved."""


@tool(effect="read")
def find_order(ctx: ToolContext[Shop], order_id: str) -> dict[str, Any]:
    """Look an order up."""
    entries = [entry for entry in ctx.deps.ledger.entries() if entry.order_id == order_id]
    if not entries:
        raise LookupError(f"There is no order {order_id}.")
    return {"order_id": order_id, "paid_cents": sum(entry.cents for entry in entries)}


def find_refund(ctx: ToolContext[Shop], order_id: str, cents: int) -> str:
    for entry in ctx.deps.ledger.entries("refund"):
        if entry.reference == ctx.idempotency_key:
            return _receipt(entry)
    raise NotExecuted("The ledger has no such refund.")


@tool(effect="once", approval=True, reconcile=find_refund)
async def refund(ctx: ToolContext[Shop], order_id: str, cents: int) -> str:
    """Pay money back to the customer."""
    entry = await asyncio.to_thread(ctx.deps.ledger.add, "refund", order_id, -cents, ctx.idempotency_key)
    await asyncio.sleep(ctx.deps.delay)
    return _receipt(entry)


def _receipt(entry: Entry) -> str:
    return f"Refunded {dollars(-entry.cents)} as ledger entry {entry.number}."


class Script:
    """A scripted model. Its next reply depends on the thread alone, so any worker can continue it."""

    async def generate(self, request: LLMRequest, on_text: Callable[[str], None]) -> LLMResponse:
        reply: Text | ToolUse
        match [message.text for message in request.messages if message.role == "tool"]:
            case []:
                reply = ToolUse(find_order.name, {"order_id": ORDER})
            case [order]:
                reply = ToolUse(refund.name, {"order_id": ORDER, "cents": json.loads(order)["paid_cents"]})
            case results:
                reply = Text(f"Sorry about that! {results[-1]}")
                on_text(reply.text)
        return LLMResponse((reply,), model="scripted")


def support_agent(name: str, model: str | None) -> Agent[str]:
    return Agent(
        name,
        model=Script() if model is None else model,
        instructions=INSTRUCTIONS,
        tools=[find_order, refund],
        budget=Budget(steps=8),
    )
