"""Take one sample in this process, and print its figures as JSON: MODULE FUNCTION ARGUMENTS."""

import asyncio
import gc
import importlib
import json
import os
import sys
import time
import uuid
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from benchmarks import databases
from benchmarks.workload import WARM_UP_STEPS, Case, Run, Sample

DATABASE = "BENCHMARK_DATABASE"
"""A URL can hold a password, so it comes in the environment."""
Figures = dict[str, float]


def resident(field: str = "VmRSS") -> int:
    """This process's memory in bytes. `VmHWM` is its peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def launch(target: str, case: Case, database: str) -> AbstractAsyncContextManager[Run]:
    entry, backend, variant = target.split("/")
    return importlib.import_module(f"benchmarks.entries.{entry}").launch(
        Sample(case, backend, variant, database)
    )


async def checked(run: Run, steps: int) -> None:
    answer = await run(uuid.uuid4().hex, str(steps))
    if answer != str(steps * (steps + 1) // 2):
        raise AssertionError(f"The answer after {steps} steps is wrong: {answer!r}")


async def timed(run: Run, case: Case) -> Figures:
    slots = asyncio.Semaphore(case.concurrency)

    async def one() -> None:
        async with slots:
            await checked(run, case.steps)

    started, cpu = time.perf_counter(), time.process_time()
    await asyncio.gather(*(one() for _ in range(case.runs)))
    seconds, cpu, steps = time.perf_counter() - started, time.process_time() - cpu, case.runs * case.steps
    return {
        "step_ms": seconds * 1000 / steps,
        "rate": case.runs / seconds,
        "cpu_ms": cpu * 1000 / steps,
        "steps": steps,
    }


async def loop(database: str, target: str, **shape: int) -> Figures:
    case, backend = Case(**shape), target.split("/")[1]
    async with launch(target, case, database) as run:
        await checked(run, WARM_UP_STEPS)
        before = await databases.counters(backend, database)
        gc.collect()  # or the collection that the imports have made due lands in some samples and not others
        figures = await timed(run, case)
        after = await databases.counters(backend, database)
    return figures | {name: after[name] - before[name] for name in before}


if __name__ == "__main__":
    function = getattr(importlib.import_module(f"benchmarks.{sys.argv[1]}"), sys.argv[2])
    print(json.dumps(asyncio.run(function(os.environ[DATABASE], **json.loads(sys.argv[3])))))
