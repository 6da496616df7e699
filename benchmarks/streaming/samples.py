"""The streamed measures. Each is taken in a fresh process, for one of `clients.py`."""

import asyncio
import gc
import statistics
import time
from bisect import bisect_left

from benchmarks.sample import Figures
from benchmarks.streaming import clients
from benchmarks.streaming.clients import Converse, Setup
from benchmarks.streaming.provider import provider
from benchmarks.streaming.wires import DELTAS, WIRES

LADDER = [5, 7, 10, 14, 20, 28, 40, 56, 80, 110, 160, 220, 320, 450, 640]
"""The numbers of conversations that may be tried."""
MOST_DELAY = 0.1


async def _checked(converse: Converse, calls: int, on_text: clients.OnText = lambda text: None) -> None:
    pieces: list[str] = []

    def hear(text: str) -> None:
        pieces.append(text)
        on_text(text)

    await converse(hear)
    if (got := len("".join(pieces).split())) != calls * DELTAS:
        raise AssertionError(f"The reader got {got} deltas, and not {calls * DELTAS}.")


async def _collect_garbage() -> None:
    gc.collect()
    # A collected stream is closed on the loop. LangChain's next requests hang if they start before that.
    await asyncio.sleep(0.1)


async def cost(database: str, client: str, at_once: int, calls: int) -> Figures:
    """For each wire format, the milliseconds of CPU time that a step takes."""
    figures = {}
    with provider() as url:
        for wire in WIRES:
            async with getattr(clients, client)(Setup(url, database, wire, calls, 5, at_once)) as converse:
                await _checked(converse, calls)
                await _collect_garbage()
                began = time.process_time()
                await asyncio.gather(*(_checked(converse, calls) for _ in range(at_once)))
                figures[wire] = 1000 * (time.process_time() - began) / at_once / calls
    return figures


async def long_thread(database: str, calls: int) -> Figures:
    """For each wire format, the CPU time of the last steps of a run, as a multiple of the 6th to the 15th.

    Each reply comes all at once, so that little else hides what the thread's length costs.
    """
    figures = {}
    with provider() as url:
        for wire in WIRES:
            async with clients.perdure(Setup(url, database, wire, calls, 0, 1)) as converse:
                steps = await _step_times(converse, calls)
            figures[wire] = statistics.median(steps[-10:]) / statistics.median(steps[5:15])
    return figures


async def _step_times(converse: Converse, calls: int) -> list[float]:
    heard = 0
    ends: dict[int, float] = {}

    def on_text(text: str) -> None:
        nonlocal heard
        heard += text.count(" ")
        ends.setdefault(heard // DELTAS, time.process_time())

    await _checked(converse, calls, on_text)
    return [ends[step + 1] - ends[step] for step in range(1, calls)]


async def conversations(database: str, client: str, rungs: int) -> Figures:
    """The most on `LADDER` that one process streams at 50 deltas a second, with 99% within `MOST_DELAY`."""
    ladder = LADDER[:rungs]
    delays: dict[int, float] = {}
    with provider() as url:
        async with getattr(clients, client)(Setup(url, database, "messages", 2, 20, ladder[-1])) as converse:
            await _checked(converse, 2)
            # Upwards in long strides, as far too many would take minutes to get through.
            for stride in (3, 1):
                passed = [each for each, delay in delays.items() if delay <= MOST_DELAY]
                for at_once in ladder[bisect_left(ladder, max(passed, default=0)) :: stride]:
                    if at_once not in delays:
                        delays[at_once] = await _delay(converse, at_once)
                    if delays[at_once] > MOST_DELAY:
                        break
    most = max((each for each, delay in delays.items() if delay <= MOST_DELAY), default=0)
    return {"conversations": most, "delay_ms": 1000 * delays.get(most, 0)}


async def _delay(converse: Converse, at_once: int) -> float:
    """The 99th percentile. The conversations begin over one reply's time, so their steps do not coincide."""
    heard: list[tuple[float, str]] = []

    async def one(number: int) -> None:
        await asyncio.sleep(2 * number / at_once)
        await _checked(converse, 2, lambda text: heard.append((time.time(), text)))

    await _collect_garbage()
    await asyncio.gather(*map(one, range(at_once)))
    delays = [(at + 0.001 - float(sent)) % 1000 for at, text in heard for sent in text.split()]
    return statistics.quantiles(delays, n=100)[98]
