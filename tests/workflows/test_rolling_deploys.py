"""Old and new code on one database at once. Each `connect` is a worker, and so a build, of its own."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest

import perdure
from perdure import Agent, Context, RunFailed, tool, workflow
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.testing import ScriptedModel, call, settle
from tests.support.waiting import eventually, kinds, reaches

on_memory = pytest.mark.parametrize("mode", [["memory", "kept"]], ids=["memory"])


class Shop:
    def __init__(self, connect):
        self.connect, self.done, self.replays = connect, [], []

    async def charge(self, cents: int) -> int:
        self.done.append(cents)
        return cents

    def worker(self, cents, *more, **options):
        """Its source is the same for every price, so only a replay can tell them apart."""

        @workflow(name="order")
        async def order(ctx: Context) -> int:
            self.replays.append(cents)
            await ctx.call(self.charge, cents)
            await ctx.receive("go")
            return cents

        return self.connect(order, *more, settings={"keep_parked": 0}, **options)

    async def leave_waiting(self, cents, count=1):
        async with self.worker(cents) as rt:
            for number in range(count):
                await rt.start("order", id=f"{cents}-{number}")
            await settle(rt)
        self.replays.clear()

    async def occupy(self, stack, cents):
        """A worker that is live, and takes no run until the returned event is set."""
        held, release = asyncio.Event(), asyncio.Event()

        @tool(effect="read")
        async def hold() -> None:
            held.set()
            await release.wait()

        @workflow(name=f"busy{cents}")
        async def busy(ctx: Context) -> None:
            await ctx.call(hold)

        rt = await stack.enter_async_context(self.worker(cents, busy, concurrency=1))
        stack.callback(release.set)
        await rt.start(busy)
        await held.wait()
        return release


@pytest.fixture
def shop(connect):
    return Shop(connect)


async def test_runs_reach_the_code_that_fits_them_while_old_and_new_workers_overlap(shop):
    await shop.leave_waiting(5, 8)
    await shop.leave_waiting(6, 8)
    async with shop.worker(5) as rt, shop.worker(5), shop.worker(6):
        runs = [await rt.get(f"{cents}-{number}") for number in range(8) for cents in (5, 6)]
        for run in runs:
            await run.signal("go")
        assert [await run.result() for run in runs] == [5, 6] * 8
        assert not [run for run in runs if "run.blocked" in await kinds(run)]
    assert shop.done == [5] * 8 + [6] * 8


async def test_a_run_is_blocked_when_the_only_worker_that_it_fits_goes(shop):
    await shop.leave_waiting(6)
    async with AsyncExitStack() as new:
        await shop.occupy(new, 6)
        async with shop.worker(5) as rt:
            run = await rt.get("6-0")
            await run.signal("go")
            await reaches(run, "queued", "a worker with other code")
            await new.aclose()
            assert "charge(cents=6)" in (await reaches(run, "blocked", "diverged")).reason
            async with shop.worker(6):
                assert await run.result() == 6


@on_memory
async def test_each_worker_tries_a_run_once_and_again_on_resume(shop, caplog):
    caplog.set_level("INFO", "perdure")
    await shop.leave_waiting(9)
    async with shop.worker(1) as rt, shop.worker(2), shop.worker(3):
        run = await rt.get("9-0")
        await run.signal("go")
        await reaches(run, "blocked")
        await settle(rt)
        assert sorted(shop.replays) == [1, 2, 3]
        assert caplog.text.count("Run 9-0 has diverged on this worker") == 3
        await run.resume()
        await reaches(run, "blocked")
        assert sorted(shop.replays) == [1, 1, 2, 2, 3, 3]
        earlier = set(shop.replays[3:5])
        shop.replays.clear()
        async with shop.worker(4):
            await eventually(lambda: 4 in shop.replays)
            await reaches(run, "blocked")
        assert earlier.isdisjoint(shop.replays)
        await run.cancel(force=True)
        await reaches(run, "cancelled")


@on_memory
async def test_a_script_gets_its_own_run_and_holds_up_no_other(shop):
    await shop.leave_waiting(6, 2)
    async with shop.worker(5) as rt, shop.worker(6, worker="own") as script:
        own, other = await script.get("6-0"), await rt.get("6-1")
        for run in (own, other):
            await run.signal("go")
        assert await own.result() == 6
        await reaches(other, "blocked", "diverged")
        assert await (await script.get("6-1")).result() == 6


@on_memory
async def test_a_worker_that_lacks_a_patch_leaves_the_run_to_one_that_has_it(shop):
    def version(has_patch):
        @workflow(name="order")
        async def order(ctx: Context) -> int:
            dearer = has_patch and ctx.patched("dearer")
            await ctx.receive("go")
            return await ctx.call(shop.charge, 6 if dearer else 5)

        return order

    async with shop.connect(version(True)) as rt:
        for number in range(7):
            await rt.start("order", id=str(number))
        await settle(rt)
    async with shop.connect(version(False)) as rt, shop.connect(version(False)):
        runs = [await rt.get(str(number)) for number in range(7)]
        async with shop.connect(version(True)):
            for run in runs[:5]:
                await run.signal("go")
            assert [await run.result() for run in runs[:5]] == [6] * 5
        await runs[5].signal("go")
        assert await runs[5].result() == 5


@on_memory
async def test_a_worker_that_diverges_gives_the_run_back_to_one_that_only_lacks_a_patch(shop):
    def version(cents, has_patch=False):
        @workflow(name="order")
        async def order(ctx: Context) -> int:
            if has_patch:
                ctx.patched("old news")
            await ctx.call(shop.charge, cents)
            return await ctx.receive("go")

        return order

    async with shop.connect(version(5, has_patch=True)) as rt:
        await reaches(await rt.start("order", id="run"), "waiting")
    async with AsyncExitStack() as other:
        release = await shop.occupy(other, 7)
        async with shop.connect(version(5)) as rt:
            run = await rt.get("run")
            await run.signal("go", 1)
            await reaches(run, "queued", "other code")
            release.set()
            assert await run.result() == 1
            assert "run.blocked" not in await kinds(run)


@on_memory
async def test_an_approved_call_of_a_new_tool_is_left_to_a_worker_that_has_it(connect):
    paid = []

    @tool(approval=True)
    async def pay() -> None:
        paid.append(1)

    def clerk(*tools):
        return Agent("clerk", model=ScriptedModel([call("pay"), "done"]), tools=tools)

    async with connect(clerk(pay)) as rt:
        requests = [(await (await rt.start("clerk", "pay", id=str(n))).wait()).requests[0] for n in range(5)]
    async with connect(clerk()) as rt, connect(clerk(pay)):
        for number, request in enumerate(requests):
            await rt.approve(request.id)
            await (await rt.get(str(number))).result()
    assert len(paid) == 5


@on_memory
async def test_a_new_input_and_a_new_child_are_left_to_the_workers_that_have_them(connect):
    @dataclass
    class Old:
        name: str

    @workflow(name="order")
    async def old(ctx: Context, input: Old) -> str:
        return input.name

    @workflow
    async def screen(ctx: Context) -> str:
        return "screened"

    @workflow(name="order")
    async def new(ctx: Context, input: int) -> str:
        return await ctx.call(screen)

    async with connect(old), connect(new, screen), connect(worker=False) as client:
        assert [await client.run("order", number) for number in range(5)] == ["screened"] * 5
        assert await client.run("order", {"name": "a"}) == "a"
        with pytest.raises(RunFailed, match="input"):
            await client.run("order", "neither")


async def test_a_worker_that_was_taken_for_dead_tries_the_runs_that_were_blocked_meanwhile(monkeypatch):
    backend, cut_off = InMemoryBackend(), set()
    shop = Shop(lambda *agents, **options: perdure.connect(backend, agents=agents, **options))
    admit = backend.sealing.admit_worker

    def admit_worker(worker, *rest):
        if worker in cut_off:
            raise perdure.Unavailable("The network is down.")
        admit(worker, *rest)

    monkeypatch.setattr(backend.sealing, "admit_worker", admit_worker)
    await shop.leave_waiting(6)
    async with shop.worker(6, lease=0.3):
        cut_off.update(each.id for each in await backend.scheduler.workers())

        async def looks_dead():
            return not await backend.scheduler.workers()

        await eventually(looks_dead)
        async with shop.worker(5) as rt:
            run = await rt.get("6-0")
            await run.signal("go")
            await reaches(run, "blocked")
            cut_off.clear()
            assert await run.result() == 6


async def test_a_backend_without_routing_blocks_at_once_and_says_so():
    backend = InMemoryBackend()
    backend.scheduler.readmit = None
    shop = Shop(lambda *agents, **options: perdure.connect(backend, agents=agents, **options))
    await shop.leave_waiting(6)
    async with shop.worker(5) as rt, shop.worker(5):
        run = await rt.get("6-0")
        await run.signal("go")
        await reaches(run, "blocked", "lacks perdure.kernel.Routing")
