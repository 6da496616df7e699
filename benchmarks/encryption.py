"""What encryption adds to a step, in instructions, which a busy machine does not disturb. Needs Valgrind.

    python -m benchmarks.encryption [--postgres URL]

A step is one model call and one `once` tool call, and includes its share of starting and ending its run.
Two sizes are counted, and their difference leaves start-up out. PostgreSQL's own work is not counted.
"""

import argparse
import asyncio
import compileall
import os
import re
import subprocess
import sys

import perdure
from benchmarks import databases, workload
from benchmarks.entries.perdure import looping

STEPS = 10
AT_ONCE = 20
PAYLOAD = 1024
ROUNDS = 1, 4


async def work(url: str, key: str, rounds: int) -> None:
    agent = looping(workload.Case(AT_ONCE * rounds, STEPS, AT_ONCE, PAYLOAD))
    settings = {"encryption_key": key or None, "lease": 600, "poll": 5}
    async with perdure.connect(url, agents=[agent], settings=settings) as rt:
        for _ in range(rounds):
            await asyncio.gather(*(rt.run(agent, str(STEPS)) for _ in range(AT_ONCE)))


def instructions(url: str, key: str, rounds: int) -> int:
    counting = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null"]
    command = [sys.executable, "-m", "benchmarks.encryption", "--work", url, key, str(rounds)]
    env = {**os.environ, "PYTHONHASHSEED": "0"}
    report = subprocess.run([*counting, *command], env=env, capture_output=True, text=True, check=True).stderr
    return int(re.findall(r"I\s+refs:\s+([\d,]+)", report)[-1].replace(",", ""))


def per_step(backend: str, postgres: str, key: str) -> float:
    compileall.compile_dir(os.path.dirname(perdure.__file__), quiet=1)  # or a first import would be counted
    counts = []
    for rounds in ROUNDS:
        with databases.fresh(backend, postgres) as database:
            url = {"memory": "memory://", "sqlite": f"sqlite:///{database}"}.get(backend, database)
            counts.append(instructions(url, key, rounds))
    return (counts[1] - counts[0]) / ((ROUNDS[1] - ROUNDS[0]) * AT_ONCE * STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", metavar="URL", help="a server on which databases may be created")
    parser.add_argument("--work", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        url, key, rounds = options.work
        return asyncio.run(work(url, key, int(rounds)))
    for backend in ["memory", "sqlite", *(["postgres"] if options.postgres else [])]:
        clear, sealed = (per_step(backend, options.postgres, key) for key in ("", "k" * 32))
        print(
            f"{backend}: {clear:,.0f} in the clear, {sealed:,.0f} sealed, {sealed / clear - 1:+.1%}",
            flush=True,
        )
    return None


if __name__ == "__main__":
    main()
