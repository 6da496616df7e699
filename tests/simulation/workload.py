"""The application's agents: a clerk with a model, and a workflow that follows a random plan."""

import asyncio
import json
from contextlib import suppress

from perdure import Agent, Context, Retry, RunCancelled, RunFailed, Supervision, ToolFailed, workflow
from perdure.fabric.storage.store import INLINE_BYTES
from perdure.testing import FunctionModel
from tests.simulation.model import reply
from tests.simulation.tools import BY_NAME, deed, flaky, guarded, pay, put, send

TOOLS = ["pay", "pay", "send", "send", "guarded", "put", "look"]
LEAVES = [*TOOLS, "sleep", "value", "ask", "agent", "again", "again", "delegate", "uncaught", "uncaught"]
LEAVES += ["detach", "detach"]
BRANCHES = ["sequence", "gather", "race", "timeout", "finally", "child", "supervised", "handle"]
BRANCHES += ["group", "collect"]
TRIES = 3


def plan(rng, depth, labels):
    kind = rng.choice(BRANCHES if depth and rng.random() < 0.8 else LEAVES)
    if kind == "agent":
        return [kind, next(labels), 0, script(rng, labels)]
    parts = [plan(rng, depth - 1, labels) for _ in range(2)] if kind in BRANCHES else []
    return [kind, next(labels), rng.randint(0, 9), parts]


def _compensation(labels):
    """A child that compensates when it is cancelled, beside an errand that fails once."""
    failing = next(label for label in labels if _number(label) % 3 == 1)
    return ["group", failing, 0, [["finally", next(labels), 0, [["sleep", next(labels), 9, []]]]]]


def _payments(labels):
    return ["gather", next(labels), 0, [["pay", next(labels), 0, []] for _ in range(3)]]


PLANS = {
    "compensation": _compensation,
    "stalls": _payments,
}
"""Fixed plans, by which a breakage that random ones seldom meet is found in a few seeds."""


def script(rng, labels):
    """An agent's input: a tag, and the calls of each of its steps."""
    steps = [
        [[rng.choice([*TOOLS, "errand", "errand", "relay"]), next(labels)] for _ in range(rng.randint(1, 2))]
        for _ in range(rng.randint(1, 2))
    ]
    return json.dumps([next(labels), steps])


def _number(label):
    """It chooses among a workflow's variants, and is the same for every try of a deed."""
    return int(deed(label).partition(":")[2])


@workflow
async def errand(ctx: Context, label: str) -> str:
    number = _number(label)
    await ctx.call(send if number % 3 == 2 else pay, f"{label}/{number % 2 and ctx.uuid()}")
    if number % 3 == 1:  # it fails after its effect, and goes on when it is resumed
        await ctx.call(flaky)
    return label


@workflow
async def relay(ctx: Context, label: str) -> str:
    if _number(label) % 4 < 2:
        return await ctx.call(errand, label)
    child = await ctx.start(errand, label)
    return await child.result()


@workflow
async def notice(ctx: Context, label: str) -> None:
    await ctx.call(put, label)


clerk = Agent(
    "clerk",
    model=FunctionModel(reply),
    tools=[*BY_NAME.values(), errand, relay],
    retries=Retry(3, initial=0.1),
)


class Body:
    """Labels quote how much has happened, so results in another order make a replay diverge."""

    def __init__(self, ctx):
        self.ctx, self.done = ctx, 0

    async def do(self, node):
        kind, label, number, parts = node
        if kind in TOOLS:
            with suppress(ToolFailed):
                await self.ctx.call(BY_NAME[kind], f"{label}/{self.done}")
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

    async def _again(self, label, number, _):
        tool = (pay, pay, send, send, guarded)[number // 2]
        await self._insist(lambda: self.ctx.call(tool, f"{label}/{number % 2 and self.ctx.uuid()}"))

    async def _delegate(self, label, number, _):
        await self._insist(lambda: self.ctx.call(errand if number < 6 else relay, label))

    async def _detach(self, label, *_):
        await self.ctx.start(notice, f"{label}/{self.done}", detach=True)

    async def _insist(self, call):
        """Call until that succeeds, and often stop waiting before a call is over."""
        for _ in range(TRIES):
            patience = (None, None, 0.03, 0.2)[int(self.ctx.random() * 4)]
            with suppress(ToolFailed, RunFailed, TimeoutError):
                async with asyncio.timeout(patience):
                    await call()
                return

    async def _uncaught(self, label, number, _):
        """Its failure fails the run, which a person, a parent or supervision may then resume."""
        await self.ctx.call((pay, send, errand)[number % 3], f"{label}/{self.done}")

    async def _sequence(self, label, number, parts):
        for part in parts:
            await self.do(part)

    async def _gather(self, label, number, parts):
        await asyncio.gather(*map(self.do, parts))

    async def _group(self, label, number, parts):
        """A child that fails has its sibling cancelled, and a resume must bring both back."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self.ctx.call("follow", {"plan": parts[0]}))
                group.create_task(self.ctx.call(errand, label))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _collect(self, label, number, parts):
        for result in await asyncio.gather(*map(self.do, parts), return_exceptions=True):
            if isinstance(result, Exception):
                raise result

    async def _race(self, label, number, parts):
        tasks = [asyncio.create_task(self.do(part)) for part in parts]
        for task in tasks:  # if the race itself is cancelled they run on, and may fail unseen
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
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


AGENTS = [follow, clerk, errand, relay, notice]
