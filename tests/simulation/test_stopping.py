import asyncio

import perdure
from perdure import Context, workflow
from perdure.fabric.workers.worker import Worker
from perdure.infrastructure.in_memory import InMemoryBackend


@workflow
async def waits(ctx: Context, _: str) -> None:
    await ctx.receive("never")


async def test_a_cancel_while_a_worker_lets_go_still_drops_bodies_and_stops_the_heartbeat(monkeypatch):
    workers, start = [], Worker.start
    monkeypatch.setattr(Worker, "start", lambda self: workers.append(self) or start(self))

    async def cancels_the_stop():
        try:
            await asyncio.Event().wait()
        finally:
            stopping.cancel()

    async with perdure.connect(
        InMemoryBackend(), agents=[waits], settings={"drain": 0.05, "keep_parked": 60}
    ) as rt:
        await rt.start(waits, "")
        [worker] = workers
        async with asyncio.timeout(10):
            while not worker._parked._kept:
                await asyncio.sleep(0.01)
        worker._tasks["in flight"] = asyncio.create_task(cancels_the_stop())
        stopping = asyncio.create_task(worker.stop())
        await asyncio.wait([stopping])
        assert stopping.cancelled()
        assert not worker._parked._kept
        assert worker._heartbeat._stopping
