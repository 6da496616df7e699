"""How the cost of erasing grows with a thread's turns and children. Run `python -m benchmarks.erasing`."""

import argparse
import asyncio
import logging
import os
import time
from contextlib import suppress
from statistics import median

import perdure
from benchmarks.workflows import fresh
from perdure import Caller, Context, workflow
from perdure.testing import settle

PERSON = Caller("person")
AT_ONCE = 100
CASES = {"turns": ("prune", "forget"), "children": ("prune", "forget"), "waiting": ("forget",)}
"""With the ways to erase each. In the last, the children's questions are still open."""


@workflow
async def turn(ctx: Context) -> None:
    """It gets a signal, so that it has a message to erase."""
    await ctx.receive("go")


@workflow
async def asking(ctx: Context, timeout: float | None) -> None:
    with suppress(TimeoutError):
        await ctx.ask("Is it?", bool, timeout=timeout)


@workflow
async def parent(ctx: Context, width: int) -> None:
    timeout = ctx.metadata.get("timeout")
    await asyncio.gather(*(ctx.call(asking, timeout) for _ in range(width)))


async def fill(rt: perdure.Runtime, case: str, size: int) -> None:
    if case == "children":
        return await rt.run(parent, size, thread="thread", caller=PERSON, metadata={"timeout": 0.01})
    if case == "waiting":
        await rt.start(parent, size, thread="thread", caller=PERSON)
        return await settle(rt, timeout=3600)
    for _ in range(size // AT_ONCE):
        runs = await asyncio.gather(*(rt.start(turn, thread="thread", caller=PERSON) for _ in range(AT_ONCE)))
        await asyncio.gather(*(run.signal("go") for run in runs))
        await asyncio.gather(*(run.result() for run in runs))
    return None


async def sample(case: str, how: str, backend: str, size: int, postgres: str) -> float:
    """The milliseconds that erasing one thread takes."""
    async with fresh(backend, postgres) as url, perdure.connect(url, agents=[turn, asking, parent]) as rt:
        await rt.forget("nobody")  # loads the code, and opens the connections
        await fill(rt, case, size)
        began = time.perf_counter()
        erased = await (rt.prune(older_than=0) if how == "prune" else rt.forget(PERSON.id))
        taken = time.perf_counter() - began
        assert (erased, await rt.runs()) == (1, [])
    return taken * 1000


def main() -> None:
    backends = ["memory", "sqlite", "postgres"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.erasing", description=__doc__)
    parser.add_argument("--postgres", metavar="URL", default="", help="of a role that may create databases")
    parser.add_argument("--size", type=int, default=100, help="the smaller size; the larger is ten times it")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.repeats < 1 or args.size < AT_ONCE or args.size % AT_ONCE:
        parser.error(f"--repeats must be at least 1, and --size a multiple of {AT_ONCE}")
    for name in [name for name in os.environ if name.startswith("PERDURE_")]:
        del os.environ[name]
    logging.disable(logging.WARNING)  # each question would be announced
    print(f"| Of | By | Backend | Wall ms: {args.size:,} | {args.size * 10:,} | Ratio |\n{'|---' * 6}|")
    for case in args.cases:
        for how in CASES[case]:
            for backend in backends if args.postgres else backends[:2]:
                small, large = (
                    median(
                        asyncio.run(sample(case, how, backend, size, args.postgres))
                        for _ in range(args.repeats)
                    )
                    for size in (args.size, args.size * 10)
                )
                print(
                    f"| {case} | `{how}` | {backend} | {small:,.1f} | {large:,.1f} | {large / small:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
