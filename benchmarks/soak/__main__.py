"""Run orders on three workers under faults, and audit an outside ledger. It needs Linux."""

import argparse
import asyncio
import logging
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import perdure
from benchmarks import chat_server
from benchmarks.soak.cluster import Cluster
from benchmarks.soak.faults import Faults
from benchmarks.soak.ledger import Ledger
from benchmarks.soak.provider import Provider
from benchmarks.soak.shop import agent_for
from benchmarks.soak.workers import Workers
from perdure import AlreadySettled, Request, Runtime, Unavailable
from tests.support.servers import Redis

T = TypeVar("T")

LOOK = 0.5
"""The seconds between the operator's looks at the open requests."""
QUIET_LOOKS = 6
"""A doubt is left alone for this many looks with no worker paused, after which its attempt is over."""
BACKLOG = 500
"""Starts wait while this many orders are unpaid. On a slow machine most runs would else miss the faults."""
FINISH = 300
"""The seconds that the runs get to end, once the last has been started."""
MAX_GROWTH = 0.1
"""The share by which the worker's memory may grow after the third of its ten samples, when it is warm."""


async def insisting(ask: Callable[[], Awaitable[T]]) -> T:
    while True:
        with suppress(Unavailable):
            return await ask()
        await asyncio.sleep(LOOK)


class Soak:
    def __init__(self, rt: Runtime, faults: Faults, ledger: Ledger) -> None:
        self.rt, self.faults, self.ledger = rt, faults, ledger
        self.started = 0
        self.statuses: Counter[str] = Counter()
        self.memory: dict[int, float] = {}
        self.doubts: Counter[str] = Counter()
        self.settled: Counter[str] = Counter()

    async def run(self, runs: int, rate: int) -> dict[int, str | None]:
        """Each order's output, or None if its run has not completed."""
        async with asyncio.TaskGroup() as group:
            operator = group.create_task(self._operate())
            faults = group.create_task(self.faults.inject(lambda: self.started / runs))
            await self._place(runs, rate)
            await faults
            with suppress(TimeoutError):
                async with asyncio.timeout(FINISH):
                    while await self._unfinished():
                        await asyncio.sleep(LOOK)
            operator.cancel()
        print("Auditing", file=sys.stderr)
        outputs: list[str | None] = []
        for first in range(0, runs, 100):
            outputs += await asyncio.gather(*map(self._output, range(first, min(first + 100, runs))))
        return dict(enumerate(outputs))

    async def _place(self, runs: int, rate: int) -> None:
        async def start(order: int) -> None:
            await insisting(partial(self.rt.start, agent_for(order), str(order), id=f"order-{order}"))

        batch = max(rate // 2, 1)
        for first in range(0, runs, batch):
            while first - self.ledger.count("pay") >= BACKLOG:
                await asyncio.sleep(LOOK)
            last = min(first + batch, runs)
            await asyncio.gather(asyncio.sleep(batch / rate), *map(start, range(first, last)))
            self.started = last
            if last * 10 // runs > first * 10 // runs:
                self.memory[last] = self.faults.workers.megabytes()
                print(f"{last:,} started, {self.faults.done.total()} faults", file=sys.stderr)

    async def _unfinished(self) -> bool:
        # Twice, because a run may change its status between two listings.
        for status in 2 * [each for each in perdure.Status if not each.ended]:
            if await insisting(partial(self.rt.runs, status=status, limit=1)):
                return True
        return False

    async def _output(self, order: int) -> str | None:
        try:
            run = await self.rt.get(f"order-{order}", output=str)
        except perdure.RunNotFound:
            return None
        state = await run.state()
        self.statuses[str(state.status)] += 1
        if state.status == "completed":
            return await run.result()
        print(f"{run.id} is {state.status}: {state.reason}", file=sys.stderr)
        return None

    async def _operate(self) -> None:
        """Stands in for a person, who approves, and settles doubts by looking in the ledger."""
        while True:
            await asyncio.sleep(LOOK)
            requests = await insisting(self.rt.requests)
            await asyncio.gather(*(insisting(partial(self._settle, each)) for each in requests))

    async def _settle(self, request: Request) -> None:
        if request.kind == "approval":
            return await self.rt.approve(request.id)
        self.doubts[request.id] = 0 if self.faults.pausing else self.doubts[request.id] + 1
        if self.doubts[request.id] > QUIET_LOOKS:
            receipts = self.ledger.of("pay", request.arguments["order"])
            with suppress(AlreadySettled):
                if receipts:
                    await self.rt.resolve(request.id, "done", result=receipts[0])
                else:
                    await self.rt.resolve(request.id, "retry")
                self.settled["done" if receipts else "retry"] += 1
        return None


async def measure(url: str, faults: Faults, ledger: Ledger, runs: int, rate: int) -> bool:
    began = time.monotonic()
    async with asyncio.timeout(10 * runs / rate + 2 * FINISH), perdure.connect(url, worker=False) as rt:
        soak = Soak(rt, faults, ledger)
        lost, repeated = ledger.audit(await soak.run(runs, rate))
    diverged, failed = faults.workers.diverged(), faults.provider.failed
    most_failures = max(failed.values(), default=0)
    print(f"Runs: {runs:,} in {time.monotonic() - began:.0f} s", dict(soak.statuses))
    print(f"Faults: {faults.done.total()}", dict(sorted(faults.done.items())))
    print(
        f"Model calls that failed: {len(failed):,}, in {failed.total():,} tries, at most {most_failures} each"
    )
    print(f"Runs that diverged on a worker: {len(diverged):,}")
    print(f"Doubts seen: {len(soak.doubts)}; settled by the operator:", dict(soak.settled))
    print("Idempotent calls run again:", sum(len(ledger.of("mail", order)) > 1 for order in range(runs)))
    print("Worker memory, MB by runs started:", {at: round(size, 1) for at, size in soak.memory.items()})
    print(f"Lost: {len(lost)}", *lost[:20])
    print(f"Repeated: {len(repeated)}", *repeated[:20])
    felt = {"a run diverged": len(diverged), "a model call failed three times": most_failures >= 3}
    problems = shortfalls({**faults.done, **felt}, faults.missed, list(soak.memory.values()))
    for problem in problems:
        print(problem)
    return not (lost or repeated or problems)


def shortfalls(counts: Mapping[str, int], missed: list[str], megabytes: list[float]) -> list[str]:
    """What fails a soak in which nothing was lost or repeated."""
    problems = [f"A fault did not have its effect: {name}." for name in missed]
    if never := [name for name, count in counts.items() if not count]:
        problems.append(f"Never happened: {', '.join(never)}. Give more --runs, or a lower --rate.")
    if (warm := megabytes[2:]) and warm[-1] > warm[0] * (1 + MAX_GROWTH):
        problems.append(f"Memory grew from {warm[0]:.1f} to {warm[-1]:.1f} MB, by over {MAX_GROWTH:.0%}.")
    return problems


async def soak_on(cluster: Cluster, redis: Redis, folder: Path, args: argparse.Namespace) -> bool:
    ledger, provider = Ledger(folder / "ledger"), Provider()
    async with chat_server.serving(provider.answer) as provider_url:
        arguments = [cluster.url, redis.url, provider_url, str(ledger.path)]
        with Workers(arguments, args.log or folder / "log") as workers:
            faults = Faults(workers, cluster, redis, provider, args.seed)
            return await measure(cluster.url, faults, ledger, args.runs, args.rate)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000, help="1 to 1,000,000")
    parser.add_argument("--rate", type=int, default=50, help="runs started a second, 1 to 1,000")
    parser.add_argument("--seed", type=int, default=0, help="for the order of the faults")
    parser.add_argument("--log", type=Path, help="a file that gets the workers' log")
    args = parser.parse_args()
    if not (1 <= args.runs <= 1_000_000 and 1 <= args.rate <= 1000):
        parser.error("Give --runs from 1 to 1,000,000 and --rate from 1 to 1,000.")
    logging.getLogger("perdure").setLevel(logging.ERROR)  # every outage here is intended
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no worker is left behind
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster, Redis() as redis:
        clean = asyncio.run(soak_on(cluster, redis, Path(folder), args))
    sys.exit(0 if clean else 1)


if __name__ == "__main__":
    main()
