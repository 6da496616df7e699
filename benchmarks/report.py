"""Results as Markdown, written between the markers of a page."""

import re
from collections.abc import Callable, Iterator, Mapping

from benchmarks.measures import OURS, WITH_FIVE_WORKERS
from benchmarks.results import Missing, Results, label, number
from benchmarks.targets import HEADLINE, TARGETS, WIRE_NAMES

COMPARED = [
    *(("streamed", wire, f"ms of CPU a streamed step, {name}") for wire, name in WIRE_NAMES.items()),
    ("step", "step_ms", "ms a step, PostgreSQL"),
    ("postgres", "rate", "Runs a second, PostgreSQL"),
    ("five", "rate", "Runs a second, PostgreSQL, beside five Absurd workers"),
    ("sqlite", "rate", "Runs a second, SQLite"),
    ("memory", "rate", "Runs a second, in memory"),
    ("import", "import_ms", "ms to import"),
]
BUSY = 0.7
"""The share of a database's CPU that a plan may count on."""


def _spread(values: list[float]) -> str:
    return f"{number(min(values))} to {number(max(values))}" if values[1:] else ""


def headline(by_python: Mapping[str, Results]) -> Iterator[str]:
    yield f"| Measure | Target | {' | '.join(f'Python {each}' for each in by_python)} |"
    yield "|---" * (2 + len(by_python)) + "|"
    for measure, target, judge in HEADLINE:
        cells = []
        for results in by_python.values():
            try:
                measured, met = judge(results)
                cells.append(measured if met else f"{measured} (**missed**)")
            except Missing:
                cells.append("not measured")
        yield f"| {measure} | {target} | {' | '.join(cells)} |"


def targets(results: Results) -> Iterator[str]:
    yield "| Measure | Target | Measured | Met |\n|---|---|---|---|"
    for measure, target, judge in TARGETS:
        try:
            measured, met = judge(results)
            yield f"| {measure} | {target} | {measured} | {'yes' if met else '**no**'} |"
        except Missing:
            yield f"| {measure} | {target} | not measured | |"


def machine(results: Results) -> Iterator[str]:
    if not (
        loads := [each["load"] for row in results.rows.values() for taken in row.values() for each in taken]
    ):
        raise Missing
    yield f"{results.machine} The load average was {min(loads):.1f} to {max(loads):.1f}."


def samples(results: Results) -> Iterator[str]:
    yield "| Measure | Framework | Median | Range | Samples |\n|---|---|---|---|---|"
    for row, figure, title in COMPARED:
        for target in results.rows.get(row, {}):
            try:
                values, middle = results.values(row, target, figure), results.median(row, target, figure)
                yield f"| {title} | {label(target)} | {number(middle)} | {_spread(values)} | {len(values)} |"
            except Missing:
                yield f"| {title} | {label(target)} | failed | | |"


def five(results: Results) -> Iterator[str]:
    ours, theirs = (results.median("five", target, "rate") for target in WITH_FIVE_WORKERS)
    yield (
        f"Five Absurd workers in one process do {number(theirs)} runs a second. "
        f"One of Perdure's does {number(ours)} in the same rounds, or {ours / theirs:.1f} times as many."
    )


def kill(results: Results) -> Iterator[str]:
    yield "| Framework | Database | The run | Times the effect ran |\n|---|---|---|---|"
    for target, (trial,) in results.rows.get("kill", {}).items():
        if "failed" in trial:
            fate = "the trial failed"
        elif "seconds" in trial:
            fate = f"taken over after {trial['seconds']:.1f} s"
        else:
            fate = f"not taken over in {trial['watched']:g} s; "
            fate += "resumed by a new worker" if trial.get("restarted") else "nor by a new worker"
        database = "SQLite" if "/sqlite/" in target else "PostgreSQL"
        yield f"| {label(target)} | {database} | {fate} | {trial.get('effects', '')} |"


def floor(results: Results) -> Iterator[str]:
    yield "| Database | ms a bare commit | ms a step of Perdure, 50 steps of 1 KB a run |\n|---|---|---|"
    for backend, name in (("postgres", "PostgreSQL"), ("sqlite", "SQLite")):
        bare = results.median("floor", f"bare/{backend}", "commit_ms")
        ours = results.median("growth", f"perdure/{backend}/default short", "step_ms")
        yield f"| {name} | {number(bare)} | {number(ours)} |"


def ahead(results: Results) -> Iterator[str]:
    found = []
    for row, figure, title in [
        *COMPARED,
        ("growth", "step_ms", "ms a step over 500 steps, PostgreSQL"),
        ("growth", "stored", "Bytes stored by 500 steps, PostgreSQL"),
    ]:
        medians = results.medians(row, figure)
        ours = OURS if row == "growth" else next((name for name in medians if name.startswith("perdure")), "")
        mine = results.median(row, ours, figure)
        for target in sorted(results.rows[row].keys() - medians.keys()):
            found.append(f"- {title}: unknown for {label(target)}, of which a sample failed.")
        for target, theirs in medians.items():
            if not target.startswith(("perdure", "bare")) and (
                theirs > mine if figure == "rate" else theirs < mine
            ):
                found.append(f"- {title}: {label(target)} {number(theirs)}, and Perdure {number(mine)}.")
    yield from found or ["No peer was ahead in time a step, runs a second, import time or bytes stored."]


def capacity(results: Results) -> Iterator[str]:
    steps = results.median("cost", OURS, "steps")
    cpu, wal, stored = (
        results.median("cost", OURS, name) / steps for name in ("server_cpu", "wal", "stored")
    )
    streams = results.median("conversations", OURS, "conversations")
    if not cpu or not streams:
        raise Missing
    yield (
        f"A step costs PostgreSQL {number(cpu * 1000)} ms of CPU, {number(wal / 1000)} KB of write-ahead "
        f"log and {number(stored / 1000)} KB of tables and indexes. "
        f"A worker's core streams {streams:.0f} conversations.\n"
    )
    yield (
        f"| Database cores, {BUSY:.0%} busy | Steps a second | Active runs, at 5 s a step | Worker cores "
        "| Log, MB a second | Stored, GB a day |\n|---|---|---|---|---|---|"
    )
    for cores in (2, 8, 32):
        rate = cores * BUSY / cpu
        cells = (rate, rate * 5, rate * 5 / streams, rate * wal / 1e6, rate * stored * 86_400 / 1e9)
        yield f"| {cores} | {' | '.join(number(float(f'{cell:.2g}')) for cell in cells)} |"


PARTS: dict[str, Callable[[Results], Iterator[str]]] = {
    part.__name__: part for part in (targets, machine, samples, five, kill, floor, ahead, capacity)
}


def filled(page: str, by_python: Mapping[str, Results]) -> str:
    newest = by_python[max(by_python)]

    def fill(found: re.Match[str]) -> str:
        try:
            text = "\n".join(headline(by_python) if found[1] == "headline" else PARTS[found[1]](newest))
        except Missing:
            text = "Not measured."
        return f"<!-- measured: {found[1]} -->\n\n{text}\n\n<!-- end -->"

    return re.sub(r"<!-- measured: (\w+) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)
