"""The application whose runs the databases hold. It is frozen: a user's code must go on working as it is.

It has all of format 1's application, whose runs these databases hold too. What it adds runs in other tenants.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from uuid import UUID, uuid4

from pydantic import BaseModel, Field, PrivateAttr, field_validator

import perdure
from perdure import (
    Agent,
    Allow,
    Approval,
    Budget,
    Caller,
    Context,
    Middleware,
    ModelError,
    NotExecuted,
    ToolContext,
    ToolFailed,
    Usage,
    cap_calls,
    tool,
    workflow,
)
from perdure.capabilities import MCP
from perdure.kernel import BlobStore
from perdure.testing import FunctionModel, ScriptedModel, call
from tests.release.format_1 import app as format_1
from tests.release.format_1.app import asking, charge, listening, ship

ENCRYPTION_KEY = "the encryption key of the second format"
TENANT = "globex"
CAPPED_TENANT = "initech"
LIMITS = {
    "tenants": {CAPPED_TENANT: {"tokens_per_day": 100}},
    "network": {"caller_per_minute": 1},
    "models": {"slow:model": {"requests_per_minute": 1}},
}
SHOP = "http://127.0.0.1:8642"
"""The address of the MCP server, for which its tokens are stored."""

ALICE = Caller("alice")
DAVE = Caller("dave", roles=["finance", "legal"])
LEE = Caller("lee", roles=["legal"])


# Values that come back as their classes.


class Urgency(Enum):
    HIGH = 2


class Spot(NamedTuple):
    lat: float
    lon: float


@dataclass
class Car:
    plate: str


@dataclass
class Van:
    plate: str


@dataclass
class Camper(Van):
    beds: int = 2


class Claim(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    cents: int
    vehicle: Car | Van
    urgency: Urgency = Urgency.HIGH
    spot: Spot
    photo: PurePosixPath
    notes: deque[Decimal]
    hidden: str = Field("", exclude=True)
    _private: str = PrivateAttr("")

    @field_validator("cents")
    @classmethod
    def with_fee(cls, cents):
        """A value that was validated a second time would show it."""
        return cents + 1


def claim():
    made = Claim(
        id=UUID(int=2),
        cents=100,
        vehicle=Camper("AB 12", beds=3),
        spot=Spot(1.5, -2.5),
        photo=PurePosixPath("photos/dent.png"),
        notes=deque([Decimal("1.10")]),
        hidden="excluded",
    )
    made._private = "private"
    return made


NEW_ID = Field(default_factory=uuid4)


@tool
async def assess(ctx: ToolContext[Any], claim: Claim, ref: UUID = NEW_ID) -> Claim:
    """Assess a claim."""
    ctx.progress("Looking.", 0.5)
    await ctx.deps(ctx, "assess")
    return claim


@workflow
async def typed(ctx: Context, claim: Claim) -> list[Claim]:
    assessed = await ctx.call(assess, claim)
    await ctx.receive("go")
    return [claim, assessed, await ctx.receive("early", Claim)]


# Calls that may have taken effect.


@workflow
async def persisting(ctx: Context) -> str:
    try:
        return await ctx.call(charge, "garbled")
    except ToolFailed:
        await ctx.receive("go")
        return await ctx.call(charge, "garbled")


def _not_found(ctx: ToolContext[Any]) -> str:
    raise NotExecuted


@tool(reconcile=_not_found)
async def wire(ctx: ToolContext[Any]) -> str:
    """Send money."""
    await ctx.deps(ctx, "lost")
    return "wired"


@workflow
async def wiring(ctx: Context) -> str:
    return await ctx.call(wire)


@workflow
async def shipping(ctx: Context, what: str) -> str:
    await ctx.call(charge, "postage")
    return await ctx.call(ship, what)


@workflow
async def delegating(ctx: Context) -> list[Any]:
    return [await ctx.call(shipping, "down once"), await ctx.receive("go")]


@workflow
async def impatient(ctx: Context) -> int:
    """It gives up on a child that has charged, and then calls it again, which must not charge twice."""
    child = asyncio.create_task(ctx.call(asking))
    await ctx.receive("stop")
    child.cancel()
    await ctx.receive("go")
    return await ctx.call(asking)


@workflow(budget=Budget(tokens=1000, seconds=3600))
async def settling(ctx: Context) -> list[Any]:
    helper = await ctx.start(listening, None, detach=True, thread="helper")
    await helper.signal("early", "bird")
    await helper.signal("go", "now")
    fee = await ctx.call(charge, "settlement")
    count = await ctx.ask("How many?", int)
    await ctx.publish("settled", "at last")
    return [fee, count, await ctx.call(charge, "bonus")]


# Agents.


@tool(approval=Approval(to="role:finance"))
async def pay_out(ctx: ToolContext[Any], cents: int) -> str:
    """Pay a claim."""
    await ctx.deps(ctx, f"pay {cents}")
    return f"paid {cents}"


def legal_review(action):
    return Approval(to="role:legal") if action.tool == "pay_out" else Allow()


@tool(effect="idempotent")
async def keep(ctx: ToolContext[Any]) -> str:
    """Keep a report."""
    blobs = await ctx.host.store(BlobStore)
    await blobs.put(ctx.tenant, ctx.run_id, "report", b"\x00 the report")
    return "kept"


@tool(effect="read")
async def fetch(ctx: ToolContext[Any]) -> str:
    """Read the report."""
    blobs = await ctx.host.store(BlobStore)
    return (await blobs.get(ctx.tenant, ctx.run_id, "report"))[2:].decode()


def _calling(*calls):
    """A model that makes the calls one after another, and answers with their results."""

    def reply(messages):
        results = [each.text for each in messages if each.role == "tool"]
        return calls[len(results)] if len(results) < len(calls) else "; ".join(results)

    return FunctionModel(reply)


# The last call is one more than the cap allows, if the first was counted.
adjuster = Agent(
    "adjuster",
    model=_calling(call("keep"), call("pay_out", cents=900), call("fetch"), call("keep")),
    instructions="Settle claims fairly.",
    tools=[keep, pay_out, fetch],
    policy=[legal_review, cap_calls(1, "keep")],
)
manager = Agent(
    "manager",
    model=ScriptedModel([[call("charge", what="twice")] * 2, call("clerk", input="Refund it"), "Managed."]),
    tools=[charge, format_1.clerk],
    policy=[legal_review],
)
spender = Agent(
    "spender",
    model=ScriptedModel([call("charge", what="fee"), "Spent."], usage=Usage(200, 10, 20, 30, cost=0.5)),
    tools=[charge],
)


class Provider(ScriptedModel):
    """A model that has a name and a server, so that workers share what they know of it."""

    server_url = "https://models.example"

    def __init__(self, name):
        super().__init__(["Served."])
        self.qualified_name = name
        self.is_busy = False

    async def generate(self, request, on_text):
        if self.is_busy:
            raise ModelError("Busy.", "rate_limited", retryable=True, retry_after=60)
        return await super().generate(request, on_text)


BUSY = Provider("busy:model")
queuer = Agent("queuer", model=Provider("slow:model"))
waiter = Agent("waiter", model=BUSY)


class Farewell(Middleware):
    """An end hook in which a worker can be killed."""

    def __init__(self):
        self.stalls = False
        self.has_stalled = False

    async def on_end(self, meta, status, output):
        if self.stalls:
            self.has_stalled = True
            await asyncio.Event().wait()


FAREWELL = Farewell()
leaver = Agent("leaver", model=ScriptedModel(["Goodbye."]), middleware=[FAREWELL])

AGENTS = [
    *format_1.AGENTS,
    *(typed, persisting, wiring, shipping, delegating, impatient, settling),
    *(adjuster, manager, spender, queuer, waiter, leaver),
]


def agents_of_extras():
    """Apart, as their libraries are slow to import, and two of them need the MCP server."""
    import pydantic_ai

    async def deposit() -> pydantic_ai.ToolReturn:
        ctx = guest.tool_context()
        await ctx.deps(ctx, "deposit")
        return pydantic_ai.ToolReturn("deposited", metadata={"receipt": 7})

    async def balance() -> str:
        ctx = guest.tool_context()
        await ctx.deps(ctx, "balance")
        return "paid"

    # Pydantic AI's test model calls each tool once, and answers with their results.
    theirs = pydantic_ai.Agent("test", name="guest", tools=[deposit, balance])
    guest = perdure.durable(theirs, approval=["balance"])
    shop = MCP(url=f"{SHOP}/mcp", oauth=True)
    return [
        guest,
        Agent("shopper", model=_calling(call("whoami")), augments=[shop]),
        Agent("builder", model=_calling(call("build")), augments=[shop]),
    ]
