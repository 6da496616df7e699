"""Run the tool loop on Perdure and its peers, and print the results as Markdown.

Each sample has a fresh process and database. Repeats are interleaved, so that a noisy minute does not
land on one target.
"""

import argparse
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

from benchmarks import databases, peers, report
from benchmarks.sample import DATABASE
from benchmarks.workload import CASES

TARGETS = [
    "perdure/memory/default",
    "langgraph/memory/default",
    "perdure/sqlite/default",
    "langgraph/sqlite/default",
    "dbos/sqlite/default",
    "dbos/sqlite/wal",
    "perdure/postgres/default",
    "langgraph/postgres/default",
    "langgraph/postgres/delta",
    "dbos/postgres/default",
    "absurd/postgres/default",
    "absurd/postgres/fastpoll",
]


def take_sample(target: str, case: str, postgres: str, timeout: float) -> report.Result:
    entry, backend, _ = target.split("/")
    python = sys.executable if entry == "perdure" else peers.python()
    ambient = {name: value for name, value in os.environ.items() if not name.startswith("PERDURE_")}
    seconds = None
    with databases.fresh(backend, postgres) as database:
        try:
            output = subprocess.check_output(
                [python, "-m", "benchmarks.sample", target, case],
                cwd=Path(__file__).parents[1],
                env={**ambient, DATABASE: database},
                timeout=timeout,
            )
            seconds = float(output.split()[-1])
            outcome = f"{seconds:.3f} s"
        except subprocess.TimeoutExpired:
            outcome = f"not done in {timeout:g} s"
        except subprocess.CalledProcessError:
            outcome = "failed"
    print(f"{case} on {target}: {outcome}", file=sys.stderr)
    return report.Result(case, target, seconds, os.getloadavg()[0])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--postgres", metavar="URL", default="", help="of a role that may create databases")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument(
        "--targets", nargs="+", default=[""], metavar="PART", help=f"parts of any of: {', '.join(TARGETS)}"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one sample")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    possible = [target for target in TARGETS if args.postgres or "/postgres/" not in target]
    for part in args.targets:
        if not any(part in target for target in possible):
            parser.error(f"{part!r} is in none of {', '.join(possible)}. The others need --postgres.")
    targets = [target for target in possible if any(part in target for part in args.targets)]
    results = [
        take_sample(target, case, args.postgres, args.timeout)
        for _, case, target in product(range(args.repeats), args.cases, targets)
    ]
    print(*report.lines(results), sep="\n")
    return int(any(result.seconds is None for result in results))


if __name__ == "__main__":
    sys.exit(main())
