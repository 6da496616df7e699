"""A run parks and ends under a flood of signals, and `on_end` is told how it really ends."""

import asyncio

import pytest

import perdure
from perdure import Agent, Context, Middleware, workflow
from perdure.infrastructure.serving_factory import open_backend
from perdure.testing import FunctionModel
from tests.conftest import fresh_backend
from tests.governance import logic
from tests.support.waiting import reaches


async def test_a_run_parks_starts_a_child_and_ends_though_a_signal_overtakes_every_call(kind, tmp_path):
    @workflow
    async def child(ctx: Context) -> int:
        return 1

    @workflow
    async def job(ctx: Context) -> int:
        return await ctx.receive("go", int) + await ctx.call(child)

    async with fresh_backend(kind, tmp_path) as backend:
        commit, find, sent = backend.commit, backend.requests.find, []

        async def signal():
            sent.append(1)
            message = perdure.kernel.Message(f"r/{len(sent)}", "r", f"signal:noise{len(sent)}", b"{}", 0)
            await commit(
                [perdure.kernel.Commit(id="n", tenant="default", run_id="r", at=0, deliver=(message,))]
            )

        async def overtaken_commit(commits):
            if any(each.fence for each in commits):
                await signal()
            return await commit(commits)

        async def overtaken_find(*args, **kwargs):
            if is_looking:
                await signal()
            return await find(*args, **kwargs)

        backend.commit, backend.requests.find, is_looking = overtaken_commit, overtaken_find, False
        async with perdure.connect(backend, agents=[job, child], settings={"poll": 0.05}) as rt:
            run = await rt.start(job, id="r")
            await reaches(run, "waiting")
            is_looking = True
            assert not (await run.state()).status.ended
            is_looking = False
            await run.signal("go", 1)
            assert await run.result() == 2
            assert len(await run.unread()) == len(sent)


class Bill(Middleware):
    def __init__(self):
        self.told, self.inside, self.go = [], asyncio.Event(), asyncio.Event()

    async def on_end(self, meta, status, output):
        self.told.append((meta.run_id, status, output))
        self.inside.set()
        await self.go.wait()


def parrot(bill):
    return Agent("parrot", model=FunctionModel(lambda messages: messages[-1].text), middleware=[bill])


@pytest.mark.parametrize("force", [False, True])
async def test_a_cancel_that_comes_during_on_end_is_too_late(connect, force):
    bill = Bill()
    async with connect(parrot(bill)) as rt:
        run = await rt.start("parrot", "one", id="r")
        await bill.inside.wait()
        await run.cancel(force=force)
        bill.go.set()
        assert await run.result() == "one"
    assert bill.told == [("r", "completed", "one")]


@logic
async def test_steering_that_comes_during_on_end_gets_a_run_of_its_own(connect):
    bill = Bill()
    async with connect(parrot(bill)) as rt:
        first = await rt.start("parrot", "one", id="r", thread="t")
        await bill.inside.wait()
        second = await rt.start("parrot", "two", id="s", thread="t", busy="steer")
        bill.go.set()
        assert [await first.result(), await second.result()] == ["one", "two"]
    assert bill.told == [("r", "completed", "one"), ("s", "completed", "two")]


async def test_the_next_worker_tells_on_end_the_same_though_a_cancel_has_come():
    first, second = Bill(), Bill()
    second.go.set()
    async with open_backend("memory://") as backend, perdure.connect(backend, worker=False) as client:
        run = await client.start("parrot", "one", id="r")
        async with perdure.connect(backend, agents=[parrot(first)], settings={"drain": 0}):
            await first.inside.wait()
        await run.cancel()
        async with perdure.connect(backend, agents=[parrot(second)]):
            assert await run.result() == "one"
    assert first.told == second.told == [("r", "completed", "one")]


async def test_steering_gets_a_run_of_its_own_while_the_next_worker_calls_on_end():
    first, second = Bill(), Bill()
    async with open_backend("memory://") as backend, perdure.connect(backend, worker=False) as client:
        run = await client.start("parrot", "one", id="r", thread="t")
        async with perdure.connect(backend, agents=[parrot(first)], settings={"drain": 0}):
            await first.inside.wait()
        async with perdure.connect(backend, agents=[parrot(second)]):
            await second.inside.wait()
            later = await client.start("parrot", "two", id="s", thread="t", busy="steer")
            second.go.set()
            assert [await run.result(), await later.result()] == ["one", "two"]


async def test_a_cancel_that_is_too_late_for_a_failure_holds_when_the_run_is_resumed():
    def failing(bill):
        @workflow(middleware=[bill])
        async def job(ctx: Context) -> None:
            raise ValueError("no")

        return job

    first, second = Bill(), Bill()
    second.go.set()
    async with open_backend("memory://") as backend, perdure.connect(backend, worker=False) as client:
        run = await client.start("job", id="r")
        async with perdure.connect(backend, agents=[failing(first)], settings={"drain": 0}):
            await first.inside.wait()
        await run.cancel()
        async with perdure.connect(backend, agents=[failing(second)]):
            assert (await run.wait()).status == "failed"
            await run.resume()
            assert (await run.wait()).status == "cancelled"


async def test_an_output_with_no_room_to_spare_ends_the_run_as_on_end_is_told():
    bill = Bill()
    bill.go.set()

    @workflow(middleware=[bill])
    async def nest(ctx: Context, depth: int):
        output = []
        for _ in range(depth):
            output = [output]
        return output

    async with perdure.connect("memory://", agents=[nest]) as rt:
        statuses = [(await (await rt.start(nest, depth)).wait()).status for depth in range(95, 102)]
    assert set(statuses) == {"completed", "failed"}
    assert [status for _, status, _ in bill.told] == statuses
