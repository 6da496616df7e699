"""Random workflows, crashed anywhere. PERDURE_TEST_SEEDS=17:18 runs one case again, and 0:5000 many."""

import asyncio
import os
import random
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count

import pytest

import perdure
from perdure import (
    Context,
    NotExecuted,
    RunCancelled,
    RunFailed,
    Supervision,
    ToolContext,
    ToolFailed,
    tool,
    workflow,
)
from perdure.fabric.storage.store import INLINE_BYTES
from perdure.infrastructure.serving_factory import open_backend
from perdure.testing import ManualClock, check_replay, settle

SEEDS = range(*map(int, os.environ.get("PERDURE_TEST_SEEDS", "0:300").split(":")))
LEAVES = ["once", "once", "equal", "read", "idempotent", "fail", "sleep", "value"]
BRANCHES = ["sequence", "gather", "group", "wait", "race", "completed", "semaphore", "lock", "queue"]
BRANCHES += ["timeout", "finally", "child", "large", "supervised", "handle", "dropped"]


def plan(rng, depth, labels):
    kind = rng.choice(BRANCHES if depth and rng.random() < 0.8 else LEAVES)
    parts = [plan(rng, depth - 1, labels) for _ in range(rng.randint(2, 3))] if kind in BRANCHES else []
    return [kind, next(labels), rng.randint(1, 3), parts]


class Body:
    """Follows a plan. Calls quote how much has happened, so results in another order make it diverge."""

    def __init__(self, ctx, world):
        self.ctx, self.world, self.trace = ctx, world, []

    async def do(self, node):
        kind, label, number, parts = node
        self.trace.append([kind, label, await getattr(self, f"_{kind}")(label, number, parts)])
        return label

    def _tasks(self, parts):
        return [asyncio.create_task(self.do(part)) for part in parts]

    def _once(self, label, *_):
        return self.ctx.call(self.world.once, label, len(self.trace))

    def _equal(self, *_):
        return self.ctx.call(self.world.once, None, 0)

    def _read(self, label, *_):
        return self.ctx.call(self.world.read, label, len(self.trace))

    def _idempotent(self, label, *_):
        return self.ctx.call(self.world.idempotent, label, len(self.trace))

    async def _fail(self, label, *_):
        with pytest.raises(ToolFailed, match="refused"):
            await self.ctx.call(self.world.once, label, "fail")

    def _sleep(self, label, number, _):
        return asyncio.sleep(number) if label % 2 else self.ctx.sleep(number)

    def _value(self, label, *_):
        values = self.ctx.random(), self.ctx.uuid(), self.ctx.now(), asyncio.get_running_loop().time()
        return self.ctx.call(self.world.once, label, str(values))

    async def _sequence(self, label, number, parts):
        return [await self.do(part) for part in parts]

    def _gather(self, label, number, parts):
        return asyncio.gather(*map(self.do, parts))

    async def _group(self, label, number, parts):
        async with asyncio.TaskGroup() as group:
            for part in parts:
                group.create_task(self.do(part))

    async def _wait(self, label, number, parts):
        done, pending = await asyncio.wait(self._tasks(parts), timeout=number)
        return [[task.result() for task in done], [await task for task in pending]]

    async def _race(self, label, number, parts):
        done, pending = await asyncio.wait(self._tasks(parts), return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        return [task.result() for task in done]

    async def _completed(self, label, number, parts):
        calls = [*self._tasks(parts), self._equal(), self._equal(), self._once(label)]
        return [await each for each in asyncio.as_completed(calls)]

    async def _holding(self, guard, part):
        async with guard:
            return await self.do(part)

    def _semaphore(self, label, number, parts):
        guard = asyncio.Semaphore(2)
        return asyncio.gather(*(self._holding(guard, part) for part in parts))

    def _lock(self, label, number, parts):
        guard = asyncio.Lock()
        return asyncio.gather(*(self._holding(guard, part) for part in parts))

    async def _queue(self, label, number, parts):
        queue = asyncio.Queue(1)

        async def produce(part):
            await queue.put(await self.do(part))

        async def consume():
            return [await self._read(await queue.get()) for _ in parts]

        return await asyncio.gather(consume(), *map(produce, parts))

    async def _timeout(self, label, number, parts):
        with suppress(TimeoutError):
            async with asyncio.timeout(number - 1):
                return await self._gather(label, number, parts)
        return "late"

    async def _finally(self, label, number, parts):
        try:
            return await self.do(parts[0])
        finally:
            await self._once(label)

    async def _child(self, label, number, parts, mode="", **options):
        with suppress(RunCancelled):
            return len(await self.ctx.call("follow", [["gather", label, 0, parts], mode], **options))

    def _large(self, *node):
        return self._child(*node, "large")

    async def _supervised(self, *node):
        with pytest.raises(RunFailed, match="refused"):
            await self._child(*node, "fail", supervision=Supervision(restarts=1))
            raise RunFailed("", "", "cancelled, and so not refused")

    async def _handle(self, label, number, parts, cancel=False):
        child = await self.ctx.start("follow", [parts[0], "listen"])
        await self.do(parts[1])
        await (child.cancel() if cancel else child.signal("go"))
        with suppress(RunCancelled):
            return len(await child.result())

    def _dropped(self, *node):
        return self._handle(*node, cancel=True)


class Doomed:
    """A backend as one process sees it, which can die at any commit."""

    def __init__(self, backend, world):
        self._backend, self._world = backend, world

    def __getattr__(self, name):
        return getattr(self._backend, name)

    @property
    def events(self):
        return self

    async def read(self, *args):
        if args[1] != "root":  # a parent fetches a large output, while its other effects commit
            for _ in range(3):
                await self._world.passing()
        return await self._backend.events.read(*args)

    async def commit(self, commits):
        await self._world.passing()
        verdicts = await self._backend.commit(commits)
        await self._world.passing()
        return verdicts


class World:
    """What outlives the crashes."""

    def __init__(self, seed):
        self.rng, self.clock = random.Random(seed), ManualClock(datetime(2030, 1, 1, tzinfo=UTC))
        self.plan = ["gather", 0, 0, [plan(self.rng, self.rng.randint(1, 3), count(1))]]
        self.fuses = [
            self.rng.randint(1, self.rng.choice([6, 20, 60])) for _ in range(self.rng.randint(1, 4))
        ]
        self.settings = {"poll": 0.05, "drain": 0, "keep_parked": self.rng.choice([0, 5])}
        self.cancel_at = self.rng.choice([0, 1, 2, *[None] * 9])
        self.fuse, self.dead = -1, asyncio.Event()
        self.done, self.labels, self.traces = {}, Counter(), {}
        self.once = tool(name="once", reconcile=self._look_up, quiet=0)(self._once)
        self.read = tool(name="read", effect="read")(self._harmless)
        self.idempotent = tool(name="idempotent", effect="idempotent")(self._harmless)
        self.follow = workflow(name="follow")(self._follow)

    async def passing(self):
        for _ in range(self.rng.choice([0, 0, 1, 3, 20])):
            await asyncio.sleep(0)
        self.fuse -= 1
        if self.fuse == 0:
            self.dead.set()
        if self.dead.is_set():
            await asyncio.Future()

    async def _once(self, ctx: ToolContext, label: int | None, after: int | str) -> str:
        await self.passing()
        self.labels[ctx.idempotency_key] += 1
        self.labels[label] += label is not None
        self.done[ctx.idempotency_key] = after
        await self.passing()
        if after == "fail":
            raise ValueError("refused")
        return ctx.idempotency_key

    async def _look_up(self, ctx, label, after):
        await self.passing()
        if ctx.idempotency_key not in self.done or after == "fail":
            if self.done.pop(ctx.idempotency_key, None):  # a refusal did nothing, so it may come again
                self.labels.subtract([ctx.idempotency_key, label])
            raise NotExecuted
        return ctx.idempotency_key

    async def _harmless(self, label: int, after: int) -> float:
        await self.passing()
        if label < 0:
            raise ValueError("refused")
        return self.rng.random()

    async def _follow(self, ctx: Context, order: list) -> list:
        node, mode = order
        body = Body(ctx, self)
        await body.do(node)
        if mode == "listen":
            await ctx.receive("go")
        if mode == "fail":
            await ctx.call(self.read, -1, 0)
        self.traces[ctx.run_id] = trace = [
            *body.trace,
            ["padding", 0, "x" * INLINE_BYTES * (mode == "large")],
        ]
        return trace

    async def drive(self, rt):
        run = await rt.start(self.follow, [self.plan, ""], id="root")
        for second in range(300):
            if second == self.cancel_at:
                await run.cancel()
            await settle(rt, timeout=20)
            while doubts := await rt.requests():
                # The body gave an equal call up, and means this one as a second.
                assert all(
                    each.arguments["label"] is None and "took effect" in each.prompt for each in doubts
                )
                await rt.resolve([each.id for each in doubts], "retry")
                await settle(rt, timeout=20)
            runs = await rt.runs(limit=1000)
            assert [each.reason for each in runs if each.status == "blocked"] == []
            if all(each.status.ended for each in runs):
                return
            await self.clock.advance(1)
        raise AssertionError(f"It never ends: {[each.reason for each in runs if not each.status.ended]}")

    async def live(self, backend, fuse):
        self.fuse, self.dead = fuse, asyncio.Event()
        options = {"agents": [self.follow], "clock": self.clock, "settings": self.settings}
        async with perdure.connect(Doomed(backend, self), **options) as rt:
            tasks = [asyncio.create_task(self.drive(rt)), asyncio.create_task(self.dead.wait())]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            for task in done:
                task.result()

    async def check(self, rt):
        assert [label for label, times in self.labels.items() if times > 1] == []
        for state in await rt.runs(limit=1000):
            run = await rt.get(state.id)
            self.traces.clear()
            await check_replay(run)
            if state.status == "completed":
                trace = await run.result()
                assert self.traces[run.id] == trace
                keys = [value for kind, _, value in trace if kind in ("once", "equal", "value")]
                assert len(set(keys)) == len(keys) and set(keys) <= set(self.done)
            elif state.parent is None:
                assert state.status == "cancelled" and self.cancel_at is not None, state.reason
            else:
                assert state.status == "cancelled" or "refused" in state.reason, state.reason


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
async def test_a_crash_anywhere_gives_no_false_divergence_and_no_repeated_effect(seed, monkeypatch):
    # At once or never, so that real time has no say in what a crash loses.
    monkeypatch.setattr("perdure.fabric.storage.committer.WRITE_BEHIND", 60 * (seed % 2))
    world = World(seed)
    async with open_backend("memory://") as backend:
        for fuse in [*world.fuses, -1]:
            await world.live(backend, fuse)
        async with perdure.connect(backend, agents=[world.follow], worker=False, clock=world.clock) as rt:
            await world.check(rt)
