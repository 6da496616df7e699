"""How long after `kill -9` in a `once` tool a live worker has the run, on default settings."""

import argparse
import asyncio
import os
import random
import subprocess
import sys
import time

import perdure
from benchmarks import databases
from benchmarks.sample import DATABASE
from perdure.testing import ScriptedModel, call


async def pay() -> None:
    print("inside", flush=True)
    await asyncio.Event().wait()


AGENT = perdure.Agent("payer", model=ScriptedModel([call("pay")]), tools=[pay])


async def be_victim(url: str) -> None:
    async with perdure.connect(url, agents=[AGENT]) as rt:
        await rt.run(AGENT, "Pay.", id="payment")


async def measure(url: str) -> float:
    command = [sys.executable, "-m", "benchmarks.failover", "--victim"]
    with subprocess.Popen(command, env={**os.environ, DATABASE: url}, stdout=subprocess.PIPE) as victim:
        try:
            assert victim.stdout and await asyncio.to_thread(victim.stdout.readline)
            async with perdure.connect(url, agents=[AGENT]) as rt:
                await asyncio.sleep(random.uniform(0, 2))  # anywhere between two heartbeats
                victim.kill()
                killed = time.perf_counter()
                state = await (await rt.get("payment")).wait()
                assert [request.kind for request in state.requests] == ["doubt"]
                return time.perf_counter() - killed
        finally:
            victim.kill()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.failover", description=__doc__)
    parser.add_argument("--postgres", metavar="URL", default="", help="of a role that may create databases")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--victim", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.victim:
        return asyncio.run(be_victim(os.environ[DATABASE]))
    for backend in ["sqlite", "postgres"] if args.postgres else ["sqlite"]:
        times = []
        for _ in range(args.repeats):
            with databases.fresh(backend, args.postgres) as database:
                times.append(
                    asyncio.run(measure(f"sqlite:///{database}" if backend == "sqlite" else database))
                )
        print(f"{backend}: {min(times):.1f} to {max(times):.1f} s")
    return None


if __name__ == "__main__":
    main()
