"""The application whose runs the databases hold. It is frozen: a user's code must go on working as it is."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import SecretStr

from perdure import (
    Agent,
    Approval,
    Budget,
    Caller,
    Context,
    File,
    Image,
    Middleware,
    ModelError,
    RunCancelled,
    RunFailed,
    ToolContext,
    Usage,
    tool,
    workflow,
)
from perdure.capabilities import Chains, Graph, Memories, Tasks
from perdure.kernel import LLMResponse, Text
from perdure.testing import FunctionModel, ScriptedModel, call

MADE_AT = datetime(2025, 3, 1, 12, tzinfo=UTC)
AUDIT_KEY = "the audit key of the first format"
TENANTS = ("default", "acme")

PICTURE = Image(b"\x89PNG\r\n\x1a\n\x00\xff", "image/png")
LARGE = "0123456789abcdef" * 4200
ODDITIES = {
    "text": "nul \x00, lone \ud800, emoji \U0001f600, quote ' and backslash \\",
    "numbers": [2**70, 10**4001, -0.0, 0.1, float("inf"), Decimal("1.10")],
    "bytes": b"\x00\xff",
    "collections": [(1, (2,)), {3}, frozenset({"a"}), {1: "one", (2, 3): None}, {"$bytes": "no tag"}],
    "times": [
        datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        datetime(2024, 1, 1),
        date(2024, 2, 29),
        time(23, 59, 59, 1),
        timedelta(days=-1, microseconds=5),
    ],
    "others": [UUID(int=7), SecretStr("hush"), PICTURE, File(b"%PDF", "application/pdf", "a.pdf")],
}


CAROL = Caller("carol", roles=["finance", "staff"])


@dataclass
class Order:
    id: str
    cents: int


# `ctx.deps` is the outside world: an async function that is told of each execution.


@tool
async def charge(ctx: ToolContext[Any], what: str) -> str:
    """Charge for something."""
    await ctx.deps(ctx, what)
    return f"charged {what}"


@tool(effect="idempotent")
async def ship(ctx: ToolContext[Any], what: str) -> str:
    """Ship something."""
    await ctx.deps(ctx, what)
    return f"shipped {what}"


@tool(approval=True, trust="owner")
async def refund(ctx: ToolContext[Any], cents: int) -> str:
    """Give money back."""
    await ctx.deps(ctx, "refund")
    return f"refunded {cents}"


@tool(approval=Approval(timeout=3600))
async def discount(ctx: ToolContext[Any]) -> str:
    """Lower the price."""
    await ctx.deps(ctx, "discount")
    return "discounted"


@tool(effect="read")
async def manual() -> str:
    """Read the manual."""
    return LARGE


@tool(effect="read", approval=Approval(to="role:finance"))
async def confirm(ctx: ToolContext[Any]) -> str:
    """Have it confirmed."""
    await ctx.deps(ctx, "confirm")
    return "confirmed"


@tool(effect="read", retries=1)
async def poll(ctx: ToolContext[Any]) -> str:
    """Ask a service that is often down."""
    await ctx.deps(ctx, "down once")
    return "up"


@tool(effect="read")
async def page() -> str:
    """Read a page."""
    return "Lorem ipsum. " * 50


def _agent(name, *calls, **options):
    """It makes the calls one after another, and answers with their results."""

    def reply(messages):
        results = [each.text for each in messages if each.role == "tool"]
        return calls[len(results)] if len(results) < len(calls) else "; ".join(results)

    return Agent(name, model=FunctionModel(reply), **options)


class Letters:
    model = "letters"

    async def embed(self, texts):
        return [[text.count(letter) + 0.01 for letter in "aez"] for text in texts]


AUGMENTS = [Memories(embedder=Letters()), Graph(), Tasks()]

clerk = _agent("clerk", call("charge", what="fee"), call("refund", cents=500), tools=[charge, refund])
haggler = _agent("haggler", call("discount"), tools=[discount])
payer = _agent("payer", call("charge", what="fee"), call("charge", what="hang"), tools=[charge])
shipper = _agent("shipper", call("charge", what="fee"), call("ship", what="hang"), tools=[charge, ship])
reader = Agent("reader", model=ScriptedModel([call("manual"), "A cat.", "Still a cat."]), tools=[manual])
learner = _agent(
    "learner",
    call("memory_store", text="Alice takes tea"),
    call("graph_add", facts=[{"subject": "billing", "relation": "needs", "object": "ledger"}]),
    call("tasks_add", title="Order tea"),
    augments=AUGMENTS,
)
# The query shares no word with the memory, so only its vector can find it.
recaller = _agent(
    "recaller", call("memory_recall", query="ae"), call("graph_neighbours", name="ledger"), augments=AUGMENTS
)


class Unsteady(Middleware):
    """A provider that is busy at first, and stalls after the text of its reply to "Stall"."""

    def __init__(self):
        self.refused, self.stalled = False, False

    async def on_start(self, meta, input):
        self.refused = False

    async def model(self, meta, request, call):
        if request.messages[-1].text == "Check" and not self.refused:
            self.refused = True
            raise ModelError("Busy.", "rate_limited", retryable=True)
        response = await call(request)
        if request.messages[-1].text == "Stall":
            self.stalled = True
            await asyncio.Event().wait()
        return response


def _recite(messages):
    if messages[-1].role == "tool":
        return "; ".join(each.text for each in messages if each.text)
    return "Half a thought" if messages[-1].text == "Stall" else call("confirm")


UNSTEADY = Unsteady()
_COSTLY = LLMResponse((Text("No order."),), usage=Usage(9000, 1))

checker = Agent(
    "checker",
    model=ScriptedModel([_COSTLY, call("confirm"), call("confirm"), {"id": "checked", "cents": 1}]),
    tools=[confirm],
    output=Order,
    budget=Budget(tokens=10_000),
    middleware=[UNSTEADY],
)
reciter = Agent("reciter", model=FunctionModel(_recite), tools=[confirm], middleware=[UNSTEADY])
scholar = Agent(
    "scholar",
    model=ScriptedModel([*[call("page")] * 7, call("confirm"), "Read."], context_window=1500),
    tools=[page, confirm],
)
scripter = _agent(
    "scripter",
    call("run_script", code="(await confirm()).upper()"),
    tools=[confirm],
    augments=[Chains(), *AUGMENTS],
)


@workflow
async def echo(ctx: Context, value: Any) -> Any:
    return value


@workflow
async def billing(ctx: Context, what: str) -> str:
    return await ctx.call(charge, what)


@workflow
async def asking(ctx: Context) -> int:
    await ctx.call(charge, "fee")
    return await ctx.ask("How many?", int) * 2


@workflow
async def listening(ctx: Context, value: Any) -> Any:
    await ctx.step("fee").call(charge, "fee")
    return [value, await ctx.receive("go", str), await ctx.receive("early", str)]


@workflow
async def sleeping(ctx: Context) -> bool:
    drawn = f"{ctx.now().isoformat()} {ctx.uuid()} {ctx.random()} {ctx.patched('first')}"
    charged = await ctx.call(charge, drawn)
    await ctx.sleep(timedelta(days=7))
    return charged == f"charged {drawn}"


@workflow
async def family(ctx: Context, order: Order) -> list[Any]:
    first = await ctx.call(billing, order.id)
    children = [await ctx.start(clerk, "Refund it"), await ctx.start(asking)]
    return [first, *[await child.result() for child in children], await ctx.call(ship, str(order.cents))]


@workflow
async def failing(ctx: Context) -> str:
    await ctx.call(charge, "fee")
    return await ctx.call(ship, "broken")


@workflow
async def veteran(ctx: Context, life: int) -> list[Any]:
    """It has been through much by its last question, and its output shows what replay made of that."""
    if life == 1:
        await ctx.restart(2)
    await ctx.sleep(1)
    seen = [life, await asyncio.wait_for(ctx.call(poll), 86_400), await ctx.receive("count", int)]
    try:
        await ctx.receive("never", timeout=1)
    except TimeoutError:
        seen.append("expired")
    try:
        await ctx.call(failing)
    except RunFailed:
        seen.append("failed")
    child = await ctx.start(listening, None)
    await child.signal("early", "bird")
    await child.cancel("Enough.")
    try:
        await child.result()
    except RunCancelled:
        seen.append("cancelled")
    await ctx.publish("gossip", life)
    seen.append(await ctx.ask("Which?", str, to="role:finance"))
    return [*seen, await ctx.ask("How many?", int, to="carol"), ctx.caller.roles]


@workflow
async def relapsing(ctx: Context) -> list[Any]:
    return [await ctx.call(ship, "down twice"), await ctx.ask("How many?", int)]


@workflow
async def edited(ctx: Context) -> list[Any]:
    return [await ctx.call(charge, "fee"), await ctx.receive("go", str)]


@workflow
async def undoing(ctx: Context) -> None:
    try:
        await ctx.receive("never")
    except asyncio.CancelledError:
        await ctx.sleep(timedelta(days=7))
        await ctx.call(charge, "undo")
        raise


AGENTS = [
    *(checker, reciter, scholar, scripter, veteran, relapsing, edited, undoing),
    *(clerk, haggler, payer, shipper, reader, learner, recaller),
    *(echo, billing, asking, listening, sleeping, family, failing),
]
