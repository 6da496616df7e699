"""An application whose every real act is written in `DONE`."""

import re
from decimal import Decimal

from pydantic import BaseModel

import perdure
from perdure.testing import ScriptedModel, call, record

DONE = []


class Order(BaseModel):
    id: str
    total: Decimal
    email: str


@perdure.tool(effect="read")
async def find(id: str, full: bool = False) -> Order:
    """Find an order."""
    DONE.append(f"find {id}")
    return Order(id=id, total=Decimal("19.90"), email="zoë@example.com")


@perdure.tool(reconcile=lambda ctx, **_: DONE.append("reconcile"))
def refund(id: str, amount: Decimal) -> str:
    """Refund an order."""
    DONE.append(f"refund {id}")
    return f"Refunded {amount}."


def redact(text):
    return re.sub(r"[\w.]+@example\.com", "<email>", text)


FIND = call("find", id="7")
REFUND = call("refund", id="7", amount="19.90")


def clerk(*replies, **options):
    options = {"tools": [find, refund], **options}
    return perdure.Agent("clerk", model=ScriptedModel(replies or [FIND, REFUND, "Done."]), **options)


async def recorded(agent, input="Refund order 7.", *others, during=None, start=None, **options):
    """Run an agent for real, and record that. `during` plays the people."""
    async with perdure.connect("memory://", agents=[agent, *others], **options) as rt:
        run = await rt.start(agent, input, **(start or {}))
        if during:
            await during(rt, run)
        async for _ in run.events():
            pass
        recording = await record(run)
    DONE.clear()
    return recording
