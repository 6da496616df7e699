"""Results as Markdown tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.workload import CASES


@dataclass(frozen=True)
class Result:
    """`seconds` is None if the sample failed. `load` is the machine's one-minute load average."""

    case: str
    target: str
    seconds: float | None
    load: float


def _spread(values: Sequence[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})" if values else "-"


def lines(results: Sequence[Result]) -> Iterator[str]:
    tables: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        tables[result.case][result.target].append(result)
    for name, rows in tables.items():
        case = CASES[name]
        yield f"\n### {name}: {case.runs} x {case.steps} steps, {case.concurrency} at once\n"
        yield "| Target | ms a step: median (range) | Runs a second | Samples | Failed | Load |"
        yield "|---|---|---|---|---|---|"
        for target, samples in rows.items():
            times = [sample.seconds for sample in samples if sample.seconds is not None]
            step = _spread([seconds * 1000 / (case.runs * case.steps) for seconds in times])
            rate = _spread([case.runs / seconds for seconds in times])
            load = _spread([sample.load for sample in samples])
            yield f"| {target} | {step} | {rate} | {len(times)} | {len(samples) - len(times)} | {load} |"
