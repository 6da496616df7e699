"""How the cost of a workflow grows with its children and its age. Run `python -m benchmarks.workflows`."""

import argparse
import asyncio
import os
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple
from urllib.parse import urlsplit

import perdure
from perdure import Context, tool, workflow

WINDOW = 100
"""The wakes that are timed together, as one alone is too short to measure."""


class Reading(NamedTuple):
    wall: float
    cpu: float

    @classmethod
    def now(cls) -> "Reading":
        return cls(time.perf_counter(), time.process_time())

    def until(self, later: "Reading", count: int = 1) -> "Reading":
        """In milliseconds for each of `count`."""
        return Reading(*((b - a) * 1000 / count for a, b in zip(self, later, strict=True)))


@tool(effect="read")
async def double(number: int) -> int:
    return number * 2


@workflow
async def child(ctx: Context, number: int) -> int:
    return await ctx.call(double, number)


@workflow
async def at_once(ctx: Context, width: int) -> int:
    return sum(await asyncio.gather(*(ctx.call(child, number) for number in range(width))))


@workflow
async def by_tens(ctx: Context, width: int) -> int:
    slots = asyncio.Semaphore(10)

    async def one(number: int) -> int:
        async with slots:
            return await ctx.call(child, number)

    return sum(await asyncio.gather(*map(one, range(width))))


async def children(url: str, parent: perdure.Workflow[int]) -> tuple[Reading, Reading]:
    readings = []
    async with perdure.connect(url, agents=[parent, child]) as rt:
        for width in (10, 100, 1000):
            began = Reading.now()
            assert await rt.run(parent, width) == width * (width - 1)
            readings.append(began.until(Reading.now()))
    return readings[1], readings[2]


async def wakes(url: str, last: int) -> tuple[Reading, Reading]:
    readings: list[Reading] = []

    @tool(effect="read")
    async def probe() -> None:
        readings.append(Reading.now())

    @workflow
    async def monitor(ctx: Context, left: int) -> None:
        await ctx.call(probe)
        if left:
            await ctx.sleep(0.002)
            ctx.restart(left - 1)

    half = WINDOW // 2
    async with perdure.connect(url, agents=[monitor]) as rt:
        await rt.run(monitor, last + half)
    assert len(readings) == last + half + 1
    early, late = (readings[at - half].until(readings[at + half], WINDOW) for at in (100, last))
    return early, late


@asynccontextmanager
async def fresh(backend: str, postgres: str) -> AsyncIterator[str]:
    if backend == "memory":
        yield "memory://"
    elif backend == "sqlite":
        # Not the system's temporary folder: that is often in memory, where a sync costs nothing.
        with tempfile.TemporaryDirectory(prefix=".sample-", dir=Path(__file__).parent) as folder:
            yield f"sqlite:///{folder}/sample.db"
    else:
        import asyncpg

        name, server = f"benchmark_{uuid.uuid4().hex[:12]}", await asyncpg.connect(postgres)
        await server.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(postgres)._replace(path=f"/{name}").geturl()
        finally:
            await server.execute(f"DROP DATABASE {name} WITH (FORCE)")
            await server.close()


async def sample(case: str, backend: str, args: argparse.Namespace) -> tuple[Reading, Reading]:
    async with fresh(backend, args.postgres) as url:
        if case == "wakes":
            return await wakes(url, args.wakes)
        return await children(url, at_once if case == "at_once" else by_tens)


def row(case: str, backend: str, samples: list[tuple[Reading, Reading]]) -> str:
    cells = [case, backend]
    for clock in range(2):
        small, large = ([pair[size][clock] for pair in samples] for size in range(2))
        ratios = [b / a for a, b in zip(small, large, strict=True)]
        spread = f" ({min(ratios):.1f} to {max(ratios):.1f})" if samples[1:] else ""
        cells += [f"{median(small):,.1f}", f"{median(large):,.1f}", f"{median(ratios):.1f}{spread}"]
    return f"| {' | '.join(cells)} | {os.getloadavg()[0]:.1f} |"


def main() -> None:
    cases, backends = ["at_once", "by_tens", "wakes"], ["memory", "sqlite", "postgres"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workflows", description=__doc__)
    parser.add_argument("--postgres", metavar="URL", default="", help="of a role that may create databases")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--backends", nargs="+", choices=backends)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--wakes", type=int, default=10_000, help="the wake to compare with the 100th")
    args = parser.parse_args()
    if args.repeats < 1 or args.wakes < 100:
        parser.error("--repeats must be at least 1, and --wakes at least 100")
    if "postgres" in (args.backends or ()) and not args.postgres:
        parser.error("The backend postgres needs --postgres.")
    for name in [name for name in os.environ if name.startswith("PERDURE_")]:
        del os.environ[name]
    print("| Case | Backend | Wall ms: small | large | ratio | CPU ms: small | large | ratio | Load |")
    print("|---" * 9 + "|")
    for case in args.cases:
        for backend in args.backends or backends[: 3 if args.postgres else 2]:
            samples = [asyncio.run(sample(case, backend, args)) for _ in range(args.repeats)]
            print(row(case, backend, samples))
            sys.stdout.flush()


if __name__ == "__main__":
    main()
