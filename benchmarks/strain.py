"""One worker on PostgreSQL with very many runs, or with a very long one."""

import asyncio
import logging
import time
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

import perdure
from benchmarks import databases, workload
from benchmarks.entries.perdure import looping, reply
from benchmarks.sample import Figures, resident
from perdure.testing import FunctionModel, call

RESUMES = 3
RETAKEN = (
    "SELECT count(*) FROM perdure.runs WHERE epoch > (SELECT epoch FROM perdure.runs WHERE id = 'quick')"
)


async def crowd(database: str, runs: int) -> Figures:
    """No call's second begins until every run is in its call, so they really are there at once."""
    calls, full = 0, asyncio.Event()

    async def slow(messages: Sequence[perdure.ChatMessage]) -> str:
        nonlocal calls
        if messages[0].text == "slow":
            if (calls := calls + 1) == runs:
                full.set()
            await full.wait()
            await asyncio.sleep(1)
        return "done"

    agent = perdure.Agent("crowd", model=FunctionModel(slow))
    async with perdure.connect(database, agents=[agent], concurrency=runs) as rt:
        await rt.run(agent, "quick", id="quick")
        before, handles, started = resident(), [], time.perf_counter()
        while left := runs - len(handles):
            handles += await asyncio.gather(*(rt.start(agent, "slow") for _ in range(min(left, 50))))
        for handle in handles:
            assert await handle.result() == "done"
        grown, seconds = resident("VmHWM") - before, time.perf_counter() - started
    retaken = await databases.value(database, RETAKEN)
    return {"runs": runs, "seconds": seconds, "kb": grown / runs / 1000, "lost": max(retaken, calls - runs)}


async def resume(database: str, steps: int) -> Figures:
    """From an approval to the approved call, on a worker that has never seen the run."""
    logging.getLogger("perdure").setLevel(logging.ERROR)  # each approval is announced
    reached, ticks = asyncio.Queue[float](), []

    @perdure.tool(effect="once", approval=True)
    async def go_on() -> str:
        """Go on."""
        reached.put_nowait(time.perf_counter())
        return "on"

    def long_reply(messages: Sequence[perdure.ChatMessage]) -> str | perdure.ToolUse:
        return reply(messages) if len(messages) // 2 < steps else call("go_on")

    tools = [perdure.tool(effect="once")(workload.adder(0)), go_on]
    budget = perdure.Budget(steps=steps + RESUMES + 1)
    long = perdure.Agent("long", model=FunctionModel(long_reply), tools=tools, budget=budget)
    short = looping(workload.Case(runs=1, steps=1))

    async def bystander(rt: perdure.Runtime) -> None:
        while reached.empty():
            await rt.run(short, "1")
            ticks.append(time.perf_counter())

    async with perdure.connect(database, agents=[long]) as rt:
        state = await (await rt.start(long, str(steps), id="long")).wait()
    times, stalls = [], []
    for _ in range(RESUMES):
        async with perdure.connect(database, agents=[long, short]) as rt:
            await rt.run(short, "1")
            ticks[:] = [started := time.perf_counter()]
            await asyncio.gather(rt.approve(state.requests[0].id), bystander(rt))
            times.append(reached.get_nowait() - started)
            stalls += [later - earlier for earlier, later in pairwise(ticks)]
            state = await (await rt.get("long")).wait()
    return {"steps": steps, "resume_ms": median(times) * 1000, "stall_ms": max(stalls) * 1000}
