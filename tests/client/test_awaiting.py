"""`await perdure.connect()` outside a notebook."""

import asyncio

import anyio
import pytest

import perdure
from perdure import Augment, Context, workflow


@workflow
async def one(ctx: Context) -> int:
    return 1


class Scoped(Augment):
    """As many clients do, it holds a task group, which only the task that entered it may leave."""

    stopped = False

    async def start(self):
        self._group = await anyio.create_task_group().__aenter__()

    async def stop(self):
        await self._group.__aexit__(None, None, None)
        self.stopped = True


async def test_one_task_may_open_it_and_another_close_it():
    augment = Scoped()
    rt = await asyncio.ensure_future(perdure.App(agents=[one], augments=[augment]).connect("memory://"))
    assert await rt.run(one) == 1
    await asyncio.gather(rt.aclose(), rt.tenant("acme").aclose())
    assert augment.stopped
    await rt.aclose()
    with pytest.raises(perdure.PerdureError, match="runtime is closed"):
        await rt.run(one)


async def test_a_second_runtime_leaves_the_first_open(tmp_path):
    first, second = [await perdure.connect(f"sqlite:///{tmp_path}/runs.db", agents=[one]) for _ in range(2)]
    await second.aclose()
    assert await first.run(one) == 1
    await first.aclose()


async def test_an_error_in_opening_is_raised_by_the_await():
    with pytest.raises(perdure.ConfigError, match="scheme"):
        await perdure.connect("mysql://x")


async def test_cancelling_the_await_stops_what_had_started():
    starting = asyncio.Event()

    class Stuck(Augment):
        async def start(self):
            starting.set()
            await asyncio.Event().wait()

    first = Scoped()
    opening = asyncio.ensure_future(perdure.connect("memory://", augments=[first, Stuck()]))
    await starting.wait()
    opening.cancel()
    await asyncio.wait([opening])
    assert opening.cancelled()
    assert first.stopped


async def test_the_runtime_of_a_block_is_closed_only_by_leaving_it():
    async with perdure.connect("memory://") as rt:
        with pytest.raises(perdure.ConfigError, match="block is left"):
            await rt.aclose()


def test_one_that_nobody_closes_ends_with_its_event_loop(tmp_path):
    augment = Scoped()

    async def forgetful():
        rt = await perdure.connect(f"sqlite:///{tmp_path}/runs.db", agents=[one], augments=[augment])
        await rt.start(one, id="left")

    asyncio.run(forgetful())
    assert augment.stopped
    assert perdure.run(one, None, f"sqlite:///{tmp_path}/runs.db", id="left") == 1
