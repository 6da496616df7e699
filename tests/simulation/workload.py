"""The application: tools with an outside ledger, a model, and a workflow that follows a random plan."""

import asyncio
import json
from contextlib import suppress

from perdure import (
    Agent,
    Approval,
    Context,
    ModelError,
    NotExecuted,
    Retry,
    RunCancelled,
    RunFailed,
    Supervision,
    ToolContext,
    ToolFailed,
    tool,
    workflow,
)
from perdure.fabric.log.store import INLINE_BYTES
from perdure.testing import FunctionModel, call
from tests.simulation.loop import PROCESS

TOOLS = ["pay", "pay", "send", "send", "guarded", "put", "look"]
LEAVES = [*TOOLS, "sleep", "value", "ask", "agent"]
BRANCHES = ["sequence", "gather", "race", "timeout", "finally", "child", "supervised", "handle"]


def plan(rng, depth, labels):
    kind = rng.choice(BRANCHES if depth and rng.random() < 0.8 else LEAVES)
    if kind == "agent":
        return [kind, next(labels), 0, script(rng, labels)]
    parts = [plan(rng, depth - 1, labels) for _ in range(2)] if kind in BRANCHES else []
    return [kind, next(labels), rng.randint(0, 9), parts]


def script(rng, labels):
    """An agent's input: a tag, and the calls of each of its steps."""
    steps = [
        [[rng.choice([*TOOLS, "errand"]), next(labels)] for _ in range(rng.randint(1, 2))]
        for _ in range(rng.randint(1, 2))
    ]
    return json.dumps([next(labels), steps])


def is_script(message):
    """The engine's warning about a budget comes as a user's message too."""
    return message.role == "user" and message.text.startswith('["')


async def _once(ctx: ToolContext, label: str) -> str:
    process = PROCESS.get()
    world = process.world
    world.checks.tool_begins(ctx, label, once=True)
    await process.passing(2)
    if world.voided.get(label, 0) >= ctx.attempt:
        raise NotExecuted("That attempt was called off.")
    world.checks.takes_effect(label)
    await process.passing(2)
    if world.strikes("network", 1):
        world.fault("broken tool connection")
        raise ConnectionResetError("The tool's reply was lost.")
    return label


async def _reconcile(ctx, label):
    process = PROCESS.get()
    await process.passing()
    if not process.world.happened(label, ctx.attempt):
        raise NotExecuted
    return label


pay = tool(name="pay", reconcile=_reconcile)(_once)
send = tool(name="send")(_once)
guarded = tool(name="guarded", approval=Approval(timeout=1.5))(_once)


@tool(effect="idempotent")
async def put(ctx: ToolContext, label: str) -> str:
    process = PROCESS.get()
    process.world.checks.tool_begins(ctx, label, once=False)
    await process.passing(2)
    process.world.checks.stores(label)
    await process.passing()
    return label


@tool(effect="read")
async def look(label: str) -> float:
    await PROCESS.get().passing(2)
    return PROCESS.get().world.rng.random()


@tool(effect="read")
async def flaky(ctx: ToolContext) -> None:
    if ctx.attempt == 1:
        raise ValueError("not yet")


@workflow
async def errand(ctx: Context, label: str) -> str:
    return await ctx.call(pay, label)


async def _reply(messages):
    process = PROCESS.get()
    world = process.world
    asked = max(index for index, message in enumerate(messages) if is_script(message))
    tag, steps = json.loads(messages[asked].text)
    step = sum(message.role == "assistant" for message in messages[asked:])
    world.checks.model_begins(tag, step, messages)
    await process.passing(2)
    if world.strikes("model", 1):
        world.fault("model error")
        raise ModelError("The model is down.", "model_unavailable", retryable=world.rng.random() < 0.9)
    world.checks.served[tag] += 1  # each reply is one output token
    if step == len(steps):
        return tag
    return [call(name, **{"input" if name == "errand" else "label": label}) for name, label in steps[step]]


clerk = Agent(
    "clerk",
    model=FunctionModel(_reply),
    tools=[pay, send, guarded, put, look, errand],
    retries=Retry(initial=0.1),
)


class Body:
    """Labels quote how much has happened, so results in another order make a replay diverge."""

    def __init__(self, ctx):
        self.ctx, self.done = ctx, 0

    async def do(self, node):
        kind, label, number, parts = node
        if kind in TOOLS:
            with suppress(ToolFailed):
                await self.ctx.call(globals()[kind], f"{label}/{self.done}")
        else:
            with suppress(RunCancelled):
                await getattr(self, f"_{kind}")(label, number, parts)
        self.done += 1

    async def _sleep(self, label, number, _):
        before = self.ctx.now()
        await self.ctx.sleep(number / 10)
        assert (self.ctx.now() - before).total_seconds() > number / 10 - 0.001, "The timer rang early."

    async def _value(self, label, *_):
        await self.ctx.call(put, f"{label}/{self.ctx.random()}/{self.ctx.uuid()}")

    async def _ask(self, label, number, _):
        with suppress(TimeoutError):
            assert await self.ctx.ask(label, timeout=0.5 if number % 2 else None) == label

    async def _agent(self, label, number, script):
        try:
            assert await self.ctx.call(clerk, script) == json.loads(script)[0]
        except RunFailed as error:
            assert error.code in ("model_unavailable", "budget_exceeded"), error

    async def _sequence(self, label, number, parts):
        for part in parts:
            await self.do(part)

    async def _gather(self, label, number, parts):
        await asyncio.gather(*map(self.do, parts))

    async def _race(self, label, number, parts):
        tasks = [asyncio.create_task(self.do(part)) for part in parts]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        for task in done:
            task.result()

    async def _timeout(self, label, number, parts):
        with suppress(TimeoutError):
            async with asyncio.timeout(number / 20):
                await self._gather(label, number, parts)

    async def _finally(self, label, number, parts):
        try:
            await self.do(parts[0])
        finally:
            await self.do(["pay", label, 0, []])

    async def _child(self, label, number, parts):
        await self.ctx.call("follow", {"plan": ["gather", label, 0, parts], "large": number == 0})

    async def _supervised(self, label, number, parts):
        again = Supervision(restarts=1, backoff=Retry(initial=0.1))
        await self.ctx.call("follow", {"plan": parts[0], "flaky": True}, supervision=again)

    async def _handle(self, label, number, parts):
        child = await self.ctx.start("follow", {"plan": parts[0], "signals": 1})
        await self.do(parts[1])
        await (child.cancel() if number < 3 else child.signal("go", 0))
        await child.result()


@workflow
async def follow(ctx: Context, order: dict) -> dict:
    async def listen():
        return [await ctx.receive("go") for _ in range(order.get("signals", 0))]

    _, heard = await asyncio.gather(Body(ctx).do(order["plan"]), listen())
    if order.get("flaky"):
        await ctx.call(flaky)
    return {"heard": heard, "padding": "x" * INLINE_BYTES * order.get("large", False)}


AGENTS = [follow, clerk, errand]
