"""Absurd: an async task whose steps are the model and the tool, with worker and client in one process.

By default it waits as its SDK does. The variant `fastpoll` polls for work and for results every 10 ms.
A worker has one connection. The variant `five` polls as fast, and shares the tasks among five workers.
Installing its schema needs `psql` on PATH.
"""

import asyncio
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from absurd_sdk import AsyncAbsurd, AsyncTaskContext

from benchmarks import databases, workload

FAST_POLL = 0.01


@asynccontextmanager
async def launch(sample: workload.Sample) -> AsyncIterator[workload.Run]:
    add, fast = workload.adder(sample.case.payload), sample.variant != "default"

    async def tool_loop(prompt: str, ctx: AsyncTaskContext) -> str:
        return await workload.tool_loop(
            prompt,
            lambda messages: ctx.step("model", lambda: workload.model(messages)),
            lambda a, b: ctx.step("add", lambda: add(a, b)),
        )

    async def run(run_id: str, prompt: str) -> str:
        task_id = (await client.spawn("tool-loop", prompt))["task_id"]
        if not fast:
            return str((await client.await_task_result(task_id)).result)
        while True:
            snapshot = await client.fetch_task_result(task_id)
            if snapshot is not None and snapshot.state in ("completed", "failed", "cancelled"):
                return str(snapshot.result)
            await asyncio.sleep(FAST_POLL)

    absurdctl = Path(sys.executable).with_name("absurdctl")
    if not await databases.value(sample.url, "SELECT to_regnamespace('absurd') IS NOT NULL"):
        subprocess.run([absurdctl, "init", "-d", sample.url], check=True, stdout=subprocess.DEVNULL)
    client = AsyncAbsurd(sample.url)
    workers = [AsyncAbsurd(sample.url) for _ in range(5 if sample.variant == "five" else 1)]
    await client.create_queue()
    for app in (client, *workers):
        app.register_task("tool-loop")(tool_loop)
    polling = {"poll_interval": FAST_POLL} if fast else {}
    share = sample.case.concurrency // len(workers)
    working = [asyncio.create_task(each.start_worker(concurrency=share, **polling)) for each in workers]
    try:
        yield run
    finally:
        for task in working:
            task.cancel()
        await asyncio.gather(*working, return_exceptions=True)
        for app in (*workers, client):
            await app.close()
