"""One Pydantic AI agent on Perdure and on DBOS: runs a second on PostgreSQL, and what follows `kill -9`.

    python -m benchmarks.guests --postgres URL

A run has five steps, each a model call and a tool call, and 50 runs go at once. The two take turns, each
sample in a new process and a new database. It takes under two minutes, once the peers are installed.
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import databases, failover, peers
from benchmarks.processes import command, figures
from benchmarks.sample import Figures

TARGETS = {"Perdure": "perdure_pydantic_ai/postgres/default", "DBOS": "dbos_pydantic_ai/postgres/default"}
GOAL = 1.5
WATCH_SECONDS = 12
"""Longer than Perdure's lease. DBOS gives no run to another live worker, however long one waits."""


def rate(target: str, postgres: str, runs: int) -> float:
    sample = command("sample.loop", target=target, runs=runs, steps=5, concurrency=50)
    with databases.fresh("postgres", postgres) as database:
        taken = figures(target, sample, database)
    if taken is None:
        raise SystemExit(f"The sample of {target} failed.")
    return taken["rate"]


def killed(postgres: str, target: str) -> Figures:
    with databases.fresh("postgres", postgres) as database:
        outcome = failover.trial(target, database, WATCH_SECONDS)
    if outcome is None:
        raise SystemExit(f"The workers of {target} did not start.")
    return outcome


def fate(outcome: Figures) -> str:
    if "seconds" in outcome:
        return f"taken over after {outcome['seconds']:.1f} s"
    afterwards = "resumed" if outcome["restarted"] else "not resumed"
    return f"not taken over in {WATCH_SECONDS} s; {afterwards} by a new worker"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", metavar="URL", required=True, help="where databases may be created")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--runs", type=int, default=100, help="in each sample")
    options = parser.parse_args()
    peers.python()

    rates: dict[str, list[float]] = {name: [] for name in TARGETS}
    for _ in range(options.rounds):
        for name, target in TARGETS.items():
            rates[name].append(rate(target, options.postgres, options.runs))
    with ThreadPoolExecutor(len(TARGETS)) as threads:
        outcomes = list(threads.map(partial(killed, options.postgres), TARGETS.values()))

    print("| Engine | Runs a second | Range | After `kill -9` in the tool | Times the effect ran |")
    print("|---|---|---|---|---|")
    for (name, taken), outcome in zip(rates.items(), outcomes, strict=True):
        speed = f"{statistics.median(taken):.1f} | {min(taken):.1f} to {max(taken):.1f}"
        print(f"| {name} | {speed} | {fate(outcome)} | {outcome['effects']} |")
    ratio = statistics.median(ours / theirs for ours, theirs in zip(*rates.values(), strict=True))
    print(f"\nPerdure makes {ratio:.2f} times the runs a second of DBOS, and the target is {GOAL}.")


if __name__ == "__main__":
    main()
