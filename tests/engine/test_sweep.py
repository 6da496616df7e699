"""A cancel, and the loss of the lease, before each backend call of each kind of effect.

The worker sees the backend through `Interposer`, which counts its calls and lets another process act just
before one of them. Each kind of effect is run once for every call that it makes.
"""

import asyncio
import inspect
from contextlib import AsyncExitStack, suppress
from copy import copy
from itertools import count

import pytest

import perdure
from perdure import Agent, Budget, Context, RunFailed, Status, tool, workflow
from perdure.infrastructure.serving_factory import open_backend
from perdure.kernel import Commit, Transition, Wakeup
from perdure.testing import FunctionModel, call
from tests.support.waiting import eventually

MEMBERS = ["events", "journal", "inbox", "history", "runs", "requests", "blobs", "follows", "meter"]
QUICK = {"poll": 0.01}


class Silent:
    def send(self, hint, sender): ...

    def listen(self, listener, hear):
        return lambda: None


class Interposer:
    def __init__(self, backend, target, act):
        self.calls, self.struck, self.has_begun = 0, None, False
        self._target, self._act = target, act
        self.view = copy(backend)
        vars(self.view)["commit"] = self._before("commit", backend.commit)
        for member in MEMBERS:
            self._wrap(member, [name for name in dir(getattr(backend, member)) if not name.startswith("_")])
        self._wrap("register", ["put"])  # its reads are the worker's own polling

    def _wrap(self, member, names):
        real = getattr(self.view, member)
        wrapped = copy(real)
        for name in names:
            if inspect.iscoroutinefunction(method := getattr(real, name)):
                vars(wrapped)[name] = self._before(f"{member}.{name}", method)
        vars(self.view)[member] = wrapped

    def _before(self, name, method):
        async def interposed(*args, **kwargs):
            self.calls += 1
            if self.calls == self._target:
                self.struck = name
                await self._act()
            return await method(*args, **kwargs)

        return interposed


class Shop:
    """Each workflow has one kind of effect, after a look-up. `done` lists what has happened outside."""

    def __init__(self):
        self.done = done = []

        def acting(name, **options):
            async def act() -> None:
                done.append(name)

            return tool(name=name, **options)(act)

        pay, put, read = acting("pay"), acting("put", effect="idempotent"), acting("read", effect="read")
        guarded = acting("guarded", approval=True)

        @tool(effect="read")
        async def look() -> None: ...

        @tool(effect="read")
        async def flaky(ctx: perdure.ToolContext) -> None:
            if ctx.attempt == 1:
                raise ValueError("Not yet.")

        @workflow
        async def payer(ctx: Context, note: str = "") -> None:
            await ctx.call(pay)

        @workflow
        async def listener(ctx: Context) -> None:
            await ctx.receive("go")
            await ctx.call(pay)

        @workflow
        async def stumbler(ctx: Context) -> None:
            await ctx.call(flaky)
            await ctx.call(pay)

        def reply(messages):
            return "Done." if messages[-1].role == "tool" else call("pay")

        clerk = Agent("clerk", model=FunctionModel(reply), tools=[pay])

        async def signal(ctx):
            child = await ctx.start(listener)
            await child.signal("go")
            await child.result()

        async def again(ctx):
            with suppress(RunFailed):
                await ctx.call(stumbler)
            await ctx.call(stumbler)

        async def after(first, ctx):
            await first
            await ctx.call(pay)

        self.kinds = {
            "once": lambda ctx: ctx.call(pay),
            "idempotent": lambda ctx: ctx.call(put),
            "read": lambda ctx: ctx.call(read),
            "approved": lambda ctx: ctx.call(guarded),
            "model": lambda ctx: ctx.call(clerk, "Pay."),
            "child": lambda ctx: ctx.call(payer),
            "child with a budget": lambda ctx: ctx.call(payer, budget=Budget(children=1)),
            "child with a large input": lambda ctx: ctx.call(payer, "x" * 70_000),
            "child that is resumed": again,
            "detached child": lambda ctx: ctx.start(payer, detach=True),
            "signal to a child": signal,
            "publish": lambda ctx: ctx.publish("orders", "new"),
            "timer": lambda ctx: after(ctx.sleep(0), ctx),
            "question": lambda ctx: after(ctx.ask("Go on?"), ctx),
        }

        @workflow
        async def job(ctx: Context, kind: str) -> None:
            await ctx.call(look)
            await self.kinds[kind](ctx)

        self.agents = [job, payer, listener, stumbler, clerk]


KINDS = list(Shop().kinds)


async def trial(kind, target, hints, act):
    """Gives the shop and the run's state once all has ended, or None if there were fewer calls."""
    shop = Shop()
    async with AsyncExitStack() as stack:
        backend = await stack.enter_async_context(open_backend("memory://"))
        elsewhere = copy(backend)
        if not hints:
            vars(elsewhere)["notifier"] = Silent()
        client = await stack.enter_async_context(perdure.connect(elsewhere, worker=False, settings=QUICK))
        await client.follow("payer", "orders")
        run = await client.start("job", kind, id="r")
        interposer = Interposer(backend, target, lambda: act(shop, backend, client, interposer.struck))
        await stack.enter_async_context(perdure.connect(interposer.view, agents=shop.agents, settings=QUICK))

        async def all_have_ended():
            for request in await client.requests():
                with suppress(perdure.AlreadySettled):
                    if request.kind == "approval":
                        await client.approve(request.id)
                    elif request.kind == "question":
                        await client.answer(request.id, "yes")
            return all(each.status.ended for each in await client.runs())

        await eventually(all_have_ended, seconds=20)
        return (shop, await run.state(), await client.runs()) if interposer.struck else None


with_and_without_hints = pytest.mark.parametrize(
    "hints", [pytest.param(True, id="hints"), pytest.param(False, id="no hints", marks=pytest.mark.slow)]
)


@with_and_without_hints
@pytest.mark.parametrize("kind", KINDS)
async def test_nothing_begins_once_a_cancel_has_returned(kind, hints):
    seen = {}

    async def cancel(shop, backend, client, call_name):
        await (await client.get("r")).cancel()
        runs = await client.runs()
        seen.update(done=list(shop.done), runs=len(runs), call=call_name, publishing=publishing(call_name))
        seen["status"] = (await (await client.get("r")).state()).status
        await asyncio.sleep(0)  # a hint from another process takes a turn of the loop

    def publishing(call_name):
        """A publication has begun once its barrier is passed, and its first call comes straight after."""
        return kind == "publish" and (call_name == "register.put" or seen.get("publishing", False))

    stopped = 0
    for target in count(1):
        if not (found := await trial(kind, target, hints, cancel)):
            break
        shop, state, runs = found
        where = f"before call {target}, {seen['call']}"
        assert state.status == ("completed" if seen["status"] == "completed" else "cancelled"), where
        assert len(shop.done) <= 1, where
        stopped += not shop.done
        if seen["publishing"]:
            continue
        assert len(runs) == seen["runs"], where
        is_left_alone = kind == "detached child" and seen["runs"] == 2
        is_harmless = kind == "read" and not hints
        assert shop.done == seen["done"] or is_left_alone or is_harmless, where
    assert target > 1
    assert stopped or kind == "read"


@with_and_without_hints
@pytest.mark.parametrize("kind", KINDS)
async def test_nothing_is_lost_or_done_twice_when_the_lease_is_lost(kind, hints):
    async def take_over(shop, backend, client, call_name):
        for run in await backend.runs.find("default", statuses={Status.RUNNING}, limit=10):
            due = Transition(Status.WAITING, "another worker", Wakeup(at=0))
            await backend.commit(
                [Commit(id=f"take {run.id}", tenant="default", run_id=run.id, at=0, next=due)]
            )

    for target in count(1):
        if not (found := await trial(kind, target, hints, take_over)):
            break
        shop, _, runs = found
        assert {each.status for each in runs} == {"completed"}, f"before call {target}"
        assert len(shop.done) == 1 or (kind in ("read", "idempotent") and shop.done), f"before call {target}"
    assert target > 1
