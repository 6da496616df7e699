"""The samples that each row takes. A row yields a name and its figures, which are None after a failure."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from benchmarks import databases, failover
from benchmarks.processes import command, figures
from benchmarks.sample import Figures
from benchmarks.workload import CASES

Taken = Iterator[tuple[str, Figures | None]]
Job = Callable[[], Figures | None]

OURS, OUR_FILE = "perdure/postgres/default", "perdure/sqlite/default"
LANGGRAPH, DBOS, ABSURD = (f"{peer}/postgres/default" for peer in ("langgraph", "dbos", "absurd"))
ON_POSTGRES = [OURS, LANGGRAPH, "langgraph/postgres/delta", DBOS, ABSURD, "absurd/postgres/fastpoll"]
WITH_FIVE_WORKERS = [OURS, "absurd/postgres/five"]
ON_SQLITE = [OUR_FILE, "langgraph/sqlite/default", "dbos/sqlite/default", "dbos/sqlite/wal"]
IN_MEMORY = [f"{name}/memory/default" for name in ("perdure", "langgraph", "pydantic_ai", "openai_agents")]
IN_MEMORY += ["langgraph/memory/plain"]
BARE_READER = "bare/memory/default"
STREAMING_PEERS = ["pydantic_ai/memory/default", "langchain/memory/default"]
STREAMING = [OURS, *STREAMING_PEERS, BARE_READER]
IMPORT = """
import time
started = time.perf_counter()
from {} import Agent
print('{{"import_ms": %f}}' % ((time.perf_counter() - started) * 1000))
"""


@dataclass(frozen=True)
class Plan:
    postgres: str
    repeats: int
    patience: float
    watch: float
    tiny: bool
    only: Sequence[str]

    def wants(self, name: str) -> bool:
        return any(part in name for part in self.only)

    def size(self, full: int) -> int:
        return max(full // 25, min(full, 2)) if self.tiny else full

    def shape(self, case: str) -> dict[str, int]:
        full = CASES[case]
        return asdict(full) | {"runs": self.size(full.runs), "steps": self.size(full.steps)}

    def alone(self, target: str, function: str, /, **arguments: Any) -> Figures | None:
        with databases.fresh(target.split("/")[1], self.postgres) as database:
            return figures(target, command(function, **arguments), database)

    def loops(self, case: str, targets: Sequence[str], suffix: str = "") -> dict[str, Job]:
        return {
            target + suffix: partial(self.alone, target, "sample.loop", target=target, **self.shape(case))
            for target in targets
        }

    def interleaved(self, jobs: dict[str, Job], repeats: int | None = None) -> Taken:
        """A job is repeated only while its samples fit in `patience`."""
        spent = dict.fromkeys(filter(self.wants, jobs), 0.0)
        for done in range(repeats or self.repeats):
            for name in list(spent):
                started = time.monotonic()
                yield name, jobs[name]()
                spent[name] += time.monotonic() - started
                if spent[name] / (done + 1) * (done + 2) > self.patience:
                    del spent[name]


def growth(plan: Plan) -> Taken:
    ours = [OURS, OUR_FILE]
    yield from plan.interleaved(plan.loops("growth50", ours, " short") | plan.loops("growth500", ours))
    yield from plan.interleaved(plan.loops("growth500", [DBOS, "absurd/postgres/fastpoll"]), repeats=1)


def parked(plan: Plan) -> Taken:
    if not plan.wants(OURS):
        return
    runs, beside = plan.size(100_000), command("parked.beside", runs=plan.size(15), steps=20)
    with (
        databases.fresh("postgres", plan.postgres) as none,
        databases.fresh("postgres", plan.postgres) as many,
    ):
        for database, count in ((none, 0), (many, runs)):
            if figures(OURS, command("parked.seed", runs=count), database) is None:
                yield f"{OURS} seeding", None
                return
        jobs: dict[str, Job] = {f"{OURS} none": partial(figures, OURS, beside, none)}
        yield from plan.interleaved(jobs | {OURS: partial(figures, OURS, beside, many)})
        yield f"{OURS} woken", figures(OURS, command("parked.wake", runs=runs), many)


def crowd(plan: Plan) -> Taken:
    return plan.interleaved(
        {OURS: partial(plan.alone, OURS, "strain.crowd", runs=plan.size(2000))}, repeats=1
    )


def resume(plan: Plan) -> Taken:
    lengths = {f"{OURS} short": 500, OURS: 2000}
    jobs = {
        name: partial(plan.alone, OURS, "strain.resume", steps=plan.size(n)) for name, n in lengths.items()
    }
    return plan.interleaved(dict(jobs), repeats=1)


def imports(plan: Plan) -> Taken:
    jobs = {name: partial(figures, name, ["-c", IMPORT.format(name)]) for name in ("perdure", "pydantic_ai")}
    list(plan.interleaved(dict(jobs), repeats=1))  # to write the bytecode
    return plan.interleaved(dict(jobs))


def kill(plan: Plan) -> Taken:
    targets = list(filter(plan.wants, [OURS, OUR_FILE, LANGGRAPH, DBOS, ABSURD]))
    with ExitStack() as stack:
        stores = [stack.enter_context(databases.fresh(each.split("/")[1], plan.postgres)) for each in targets]
        with ThreadPoolExecutor(5) as threads:
            outcomes = threads.map(partial(failover.trial, watch=plan.watch), targets, stores)
            yield from zip(targets, outcomes, strict=True)


def floor(plan: Plan) -> Taken:
    jobs: dict[str, Job] = {
        f"bare/{backend}": partial(plan.alone, f"bare/{backend}", f"floor.{backend}", commits=plan.size(300))
        for backend in ("postgres", "sqlite")
    }
    return plan.interleaved(jobs)


def streamed(plan: Plan, function: str, repeats: int | None = None, **arguments: int) -> Taken:
    sample = f"streaming.samples.{function}"
    jobs: dict[str, Job] = {
        target: partial(plan.alone, target, sample, client=target.partition("/")[0], **arguments)
        for target in STREAMING
    }
    return plan.interleaved(jobs, repeats)


def long_thread(plan: Plan) -> Taken:
    calls = 20 if plan.tiny else 206
    return plan.interleaved({OURS: partial(plan.alone, OURS, "streaming.samples.long_thread", calls=calls)})


ROWS: dict[str, Callable[[Plan], Taken]] = {
    "import": imports,
    "streamed": lambda plan: streamed(plan, "cost", at_once=plan.size(20), calls=plan.size(4)),
    "thread": long_thread,
    "conversations": lambda plan: streamed(plan, "conversations", repeats=1, rungs=1 if plan.tiny else 15),
    "floor": floor,
    "step": lambda plan: plan.interleaved(plan.loops("single", ON_POSTGRES)),
    "postgres": lambda plan: plan.interleaved(plan.loops("throughput", ON_POSTGRES)),
    "five": lambda plan: plan.interleaved(plan.loops("throughput", WITH_FIVE_WORKERS)),
    "sqlite": lambda plan: plan.interleaved(plan.loops("throughput", ON_SQLITE)),
    "memory": lambda plan: plan.interleaved(plan.loops("throughput", IN_MEMORY)),
    "cost": lambda plan: plan.interleaved(plan.loops("cost", [OURS])),
    "growth": growth,
    "crowd": crowd,
    "resume": resume,
    "kill": kill,
    "parked": parked,  # last, because the server is still writing its rows out afterwards
}
WITHOUT_POSTGRES = ("import", "sqlite", "memory")
