"""A batch on two workers, against a provider with a rate limit. Run `python -m benchmarks.rate_limit`.

The provider is a loopback server, called through the real SDK. The batch runs once with no settings, and once
with `limits.models`. This fails unless every run completes, and the second has under 1% of 429s.
"""

import argparse
import asyncio
import logging
import multiprocessing
import os
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from multiprocessing.synchronize import Event
from typing import Any

import perdure
from benchmarks import chat_server
from benchmarks.workflows import fresh
from perdure.infrastructure.providers.openai_compatible import OpenAICompatibleModel

AGENT = "clerk"
MODEL = "limited"
WORKERS = 2
TIMEOUT = 600
"""The seconds after which a batch counts as stuck."""


class Provider:
    """Answers at most `rate` requests in any one second, which is the strictest way to count."""

    def __init__(self, rate: int) -> None:
        self.url = ""
        self.served = 0
        self.refused = 0
        self._latest: deque[float] = deque(maxlen=rate)

    async def answer(self, request: bytes) -> bytes:
        now = time.monotonic()
        if len(self._latest) == self._latest.maxlen and now < self._latest[0] + 1:
            self.refused += 1
            return chat_server.response("429 Too Many Requests", "Retry-After: 1", "Slow down.")
        self._latest.append(now)
        self.served += 1
        return chat_server.reply(content="Done.")


@asynccontextmanager
async def limited_provider(rate: int) -> AsyncIterator[Provider]:
    provider = Provider(rate)
    async with chat_server.serving(provider.answer) as provider.url:
        yield provider


def with_limit(per_second: int) -> dict[str, Any]:
    return {"limits": {"models": {f"openai-compatible:{MODEL}": {"requests_per_minute": per_second * 60}}}}


@asynccontextmanager
async def worker(database: str, provider: str, settings: dict[str, Any]) -> AsyncIterator[perdure.Runtime]:
    model = OpenAICompatibleModel(MODEL, base_url=provider, api_key="")
    try:
        async with perdure.connect(
            database, agents=[perdure.Agent(AGENT, model=model)], settings=settings
        ) as rt:
            yield rt
    finally:
        await model.aclose()


def work(database: str, provider: str, settings: dict[str, Any], stop: Event) -> None:
    async def until_stopped() -> None:
        async with worker(database, provider, settings):
            await asyncio.to_thread(stop.wait, TIMEOUT)

    logging.disable(logging.WARNING)
    asyncio.run(until_stopped())


async def sample(
    database: str, runs: int, rate: int, settings: dict[str, Any]
) -> tuple[int, Provider, float]:
    """The runs that completed, the provider with its counts, and the seconds from the workers' start."""
    spawning = multiprocessing.get_context("spawn")
    stop = spawning.Event()
    async with limited_provider(rate) as provider, perdure.connect(database, worker=False) as rt:
        batch = [await rt.start(AGENT, "Go.") for _ in range(runs)]
        arguments = (database, provider.url, settings, stop)
        workers = [spawning.Process(target=work, args=arguments, daemon=True) for _ in range(WORKERS)]
        began = time.monotonic()
        for process in workers:
            process.start()
        completed = 0
        try:
            async with asyncio.timeout(TIMEOUT):
                for run in batch:
                    with suppress(perdure.RunFailed):
                        await run.result()
                        completed += 1
            return completed, provider, time.monotonic() - began
        finally:
            stop.set()
            for process in workers:
                await asyncio.to_thread(process.join)


async def compare(postgres: str, runs: int, rate: int, cases: list[str]) -> bool:
    print(f"| Settings | Completed | Requests | 429s | Seconds |\n{'|---' * 5}|")
    passed = True
    for case in cases:
        settings = with_limit(rate) if case == "limits" else {}
        async with fresh("postgres" if postgres else "sqlite", postgres) as database:
            completed, provider, seconds = await sample(database, runs, rate, settings)
        requests = provider.served + provider.refused
        share = provider.refused / requests
        refused = f"{provider.refused:,} ({share:.1%})"
        print(
            f"| {case} | {completed:,} of {runs:,} | {requests:,} | {refused} | {seconds:.0f} |", flush=True
        )
        passed = passed and completed == runs and (not settings or share < 0.01)
    return passed


def main() -> None:
    cases = ["none", "limits"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rate_limit", description=__doc__)
    parser.add_argument("--postgres", metavar="URL", default="", help="of a role that may create databases")
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--rate", type=int, default=50, help="the requests a second that the provider allows")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    args = parser.parse_args()
    if args.runs < 1 or args.rate < 1:
        parser.error("--runs and --rate must be at least 1")
    for name in [name for name in os.environ if name.startswith("PERDURE_")]:
        del os.environ[name]
    os.environ["no_proxy"] = "127.0.0.1"
    if not asyncio.run(compare(args.postgres, args.runs, args.rate, args.cases)):
        raise SystemExit("A run did not complete, or `limits.models` let through 1% of 429s or more.")


if __name__ == "__main__":
    main()
