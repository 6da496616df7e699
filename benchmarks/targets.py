"""Each target, what was measured for it, and whether it is met."""

from collections.abc import Callable, Sequence
from functools import partial

from benchmarks.measures import (
    BARE_READER,
    IN_MEMORY,
    ON_POSTGRES,
    ON_SQLITE,
    OUR_FILE,
    OURS,
    STREAMING_PEERS,
)
from benchmarks.results import Missing, Results, label, number

Verdict = tuple[str, bool]


def step(peer: str, share: float, results: Results) -> Verdict:
    theirs = [target for target in results.rows.get("step", {}) if target.startswith(peer)]
    if not theirs:
        raise Missing(peer)
    best, name = min((results.median("step", target, "step_ms"), target) for target in theirs)
    ours = results.median("step", OURS, "step_ms")
    return f"{ours / best:.2f}: {number(ours)} ms, and {label(name)} {number(best)}", ours <= best * share


def rate(row: str, targets: Sequence[str], times: float, results: Results) -> Verdict:
    ours = results.median(row, targets[0], "rate")
    best, name = max((results.median(row, target, "rate"), target) for target in targets[1:])
    return f"{ours / best:.1f} times: {number(ours)}, and {label(name)} {number(best)}", ours >= best * times


def growth(target: str, results: Results) -> Verdict:
    long, short = (results.median("growth", name, "step_ms") for name in (target, f"{target} short"))
    stored = results.median("growth", target, "stored") / 1e6
    return f"{long / short:.2f} times; {stored:.2f} MB", long <= short * 1.5 and stored <= 1.4


def parked(results: Results) -> Verdict:
    results.values("parked", f"{OURS} woken", "woken")
    time, memory = (
        results.median("parked", OURS, figure) / results.median("parked", f"{OURS} none", figure) - 1
        for figure in ("step_ms", "memory")
    )
    return f"step time {time:+.0%}; memory {memory:+.1%}", time <= 0.2 and memory <= 0.1


def crowd(results: Results) -> Verdict:
    kb, lost = results.median("crowd", OURS, "kb"), sum(results.values("crowd", OURS, "lost"))
    return f"{kb:.0f} KB; {lost} lost", kb < 100 and not lost


def resume(results: Results) -> Verdict:
    long, short = (results.median("resume", name, "resume_ms") for name in (OURS, f"{OURS} short"))
    stall = results.median("resume", OURS, "stall_ms")
    said = f"{long / short:.1f} times ({number(long)} ms); longest wait {number(stall)} ms"
    return said, long <= short * 5 and stall <= 250


def imports(results: Results) -> Verdict:
    ours, theirs = (results.median("import", name, "import_ms") for name in ("perdure", "pydantic_ai"))
    return f"{ours / theirs:.2f}: {number(ours)} ms, and Pydantic AI {number(theirs)}", ours <= theirs / 2


def kill(results: Results) -> Verdict:
    effects = max(results.median("kill", target, "effects") for target in (OURS, OUR_FILE))
    if not {OURS, OUR_FILE} <= (times := results.medians("kill", "seconds")).keys():
        return "not taken over", False
    seconds = max(times[OURS], times[OUR_FILE])
    return f"{seconds:.1f} s; {'repeated' if effects > 1 else 'not repeated'}", seconds <= 10 and effects == 1


def streamed(wire: str, results: Results) -> Verdict:
    ours, floor = (results.median("streamed", target, wire) for target in (OURS, BARE_READER))
    best, name = min((results.median("streamed", target, wire), target) for target in STREAMING_PEERS)
    said = f"{number(ours)} ms: {ours / best:.2f} of {label(name)}'s, and {ours / floor:.1f} times the floor"
    return said, ours <= best / 3 and ours <= floor * 2


def long_thread(results: Results) -> Verdict:
    ratios = [results.median("thread", OURS, wire) for wire in WIRE_NAMES]
    return f"{min(ratios):.1f} to {max(ratios):.1f} times, by format", max(ratios) <= 2


def conversations(results: Results) -> Verdict:
    targets = [OURS, *STREAMING_PEERS, BARE_READER]
    counts = {target: results.median("conversations", target, "conversations") for target in targets}
    return ", ".join(f"{label(target)} {count:.0f}" for target, count in counts.items()), True


WIRE_NAMES = {
    "messages": "Anthropic's Messages",
    "responses": "OpenAI's Responses",
    "chat": "Chat Completions",
}
_CHEAP = "a third of the best peer's, and at most twice the floor"
HEADLINE: list[tuple[str, str, Callable[[Results], Verdict]]] = [
    *((f"CPU a streamed step, {name}", _CHEAP, partial(streamed, wire)) for wire, name in WIRE_NAMES.items()),
    ("CPU for step 200 of a run, beside step 10", "at most twice", long_thread),
    ("Conversations that one core streams", "none", conversations),
    (
        "Scripted runs a second, PostgreSQL",
        "10 times the best peer",
        partial(rate, "postgres", ON_POSTGRES, 10),
    ),
    ("Scripted runs a second, SQLite", "10 times the best peer", partial(rate, "sqlite", ON_SQLITE, 10)),
]
"""These are given for each version of Python, and the others for the newest."""

_FLAT = "a step at most 1.5 times as slow as at 50 steps; at most 1.4 MB stored"
TARGETS: list[tuple[str, str, Callable[[Results], Verdict]]] = [
    ("Time a step, PostgreSQL", "a third of DBOS's", partial(step, "dbos", 1 / 3)),
    ("Time a step, PostgreSQL", "a third of LangGraph's", partial(step, "langgraph", 1 / 3)),
    ("Time a step, PostgreSQL", "two thirds of Absurd's", partial(step, "absurd", 2 / 3)),
    ("Runs a second, in memory", "8 times the best peer", partial(rate, "memory", IN_MEMORY, 8)),
    ("500 steps with 1 KB results, PostgreSQL", _FLAT, partial(growth, OURS)),
    ("500 steps with 1 KB results, SQLite", _FLAT, partial(growth, OUR_FILE)),
    ("100,000 parked runs", "step time within 20%, and worker memory within 10%, of none", parked),
    ("2,000 runs at once in a 1 s model call", "under 100 KB of worker memory a run; no lease lost", crowd),
    (
        "Resuming a 2,000-step run",
        "at most 5 times as long as 500 steps; other runs wait at most 250 ms",
        resume,
    ),
    ("`from perdure import Agent`", "half the time of Pydantic AI's import", imports),
    ("`kill -9` in a tool", "taken over within 10 s; effect not repeated", kill),
]
