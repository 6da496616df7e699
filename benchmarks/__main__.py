"""Measure Perdure and its peers, and write the tables and the chart of docs/internals/performance.md."""

import argparse
import os
import platform
import signal
import sqlite3
import sys
import time
from pathlib import Path

from benchmarks import chart, databases, report
from benchmarks.measures import ROWS, WITHOUT_POSTGRES, Plan
from benchmarks.processes import ROOT
from benchmarks.results import PYTHON, Results, number

PAGE = ROOT / "docs" / "internals" / "performance.md"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--postgres", metavar="URL", default="", help="of a role that may create databases")
    add(
        "--rows",
        nargs="*",
        choices=list(ROWS),
        help="take only these again; with none, only rewrite the page",
    )
    add(
        "--targets",
        nargs="+",
        default=[""],
        metavar="PART",
        help="only names with such a part, as in: perdure",
    )
    add("--repeats", type=int, default=3, help="the most samples of a target in a row (3)")
    add("--patience", type=float, default=12, help="seconds that a target's repeats must fit in (12)")
    add("--watch", type=float, default=15, help="seconds to wait for a takeover after kill -9 (15)")
    add("--tiny", action="store_true", help="try it on small sizes, and write to benchmarks/.tiny")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    possible = list(ROWS if args.postgres else WITHOUT_POSTGRES)
    args.rows = possible if args.rows is None else args.rows
    if lacking := [row for row in args.rows if row not in possible]:
        parser.error(f"Give --postgres for: {', '.join(lacking)}")
    return args


def machine(postgres: str) -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    software = f"Python {platform.python_version()} and SQLite {sqlite3.sqlite_version}"
    if postgres:
        try:
            version, *synced = databases.ask(
                postgres,
                "SELECT ARRAY[current_setting('server_version'), current_setting('fsync'), "
                "current_setting('synchronous_commit')]",
            )
        except Exception as error:
            raise SystemExit(f"Cannot reach --postgres: {error}") from None
        if "off" in synced:
            raise SystemExit("This server does not sync its commits. Turn fsync and synchronous_commit on.")
        software = f"PostgreSQL {version.split()[0]}, {software}"
    cores = f"{os.cpu_count()} cores ({cpu or platform.machine()})"
    return f"Measured on {cores} and {memory:.0f} GB, with {software}."


def take(row: str, plan: Plan, results: Results) -> bool:
    """Replace the samples of the row's chosen targets. Gives whether all of them succeeded."""
    taken: dict[str, list[dict[str, float]]] = {}
    started = time.monotonic()
    for name, figures in ROWS[row](plan):
        sample = {"failed": True} if figures is None else figures
        print(f"{row} {name}:", *(f"{key}={number(value)}" for key, value in sample.items()), file=sys.stderr)
        taken.setdefault(name, []).append(sample | {"load": round(os.getloadavg()[0], 2)})
    if not taken:
        print(f"{row} has nothing that matches --targets", file=sys.stderr)
    print(f"{row} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    results.rows.setdefault(row, {}).update(taken)
    return not any("failed" in sample for samples in taken.values() for sample in samples)


def main() -> int:
    args = arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its databases are dropped
    plan = Plan(args.postgres, args.repeats, args.patience, args.watch, args.tiny, args.targets)
    kept, page = ROOT / "benchmarks" / f"results-{PYTHON}.json", PAGE
    if args.tiny:
        (folder := ROOT / "benchmarks" / ".tiny").mkdir(exist_ok=True)
        kept, page = folder / kept.name, folder / page.name
    results, succeeded = Results.read(kept), True
    if args.postgres or not results.machine:
        results.machine = machine(args.postgres)
    try:
        for row in args.rows:
            succeeded &= take(row, plan, results)
            results.write(kept)
    finally:
        files = sorted(kept.parent.glob("results-*.json"))
        by_python = {each.stem.removeprefix("results-"): Results.read(each) for each in files}
        by_python = dict(sorted((by_python | {PYTHON: results}).items()))
        page.write_text(report.filled(PAGE.read_text(), by_python))
        page.with_suffix(".svg").write_text(chart.svg(by_python[max(by_python)]))
    print(*report.headline(by_python), "", *report.targets(results), sep="\n")
    return int(not succeeded)


if __name__ == "__main__":
    sys.exit(main())
