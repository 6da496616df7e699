"""Time one target on one case in this process, and print the seconds."""

import asyncio
import importlib
import os
import sys
import time
import uuid

from benchmarks.workload import CASES, Run, Sample

WARM_UP_STEPS = 5
DATABASE = "BENCHMARK_DATABASE"
"""A URL can hold a password, so it comes in the environment."""


async def checked(run: Run, steps: int) -> None:
    answer = await run(uuid.uuid4().hex, str(steps))
    if answer != str(steps * (steps + 1) // 2):
        raise AssertionError(f"The answer after {steps} steps is wrong: {answer!r}")


async def measure(entry: str, sample: Sample) -> float:
    case, slots = sample.case, asyncio.Semaphore(sample.case.concurrency)
    async with importlib.import_module(f"benchmarks.entries.{entry}").launch(sample) as run:

        async def one() -> None:
            async with slots:
                await checked(run, case.steps)

        await checked(run, WARM_UP_STEPS)
        started = time.perf_counter()
        await asyncio.gather(*(one() for _ in range(case.runs)))
        return time.perf_counter() - started


if __name__ == "__main__":
    entry, backend, variant = sys.argv[1].split("/")
    print(asyncio.run(measure(entry, Sample(CASES[sys.argv[2]], backend, variant, os.environ[DATABASE]))))
