"""Work that Ctrl-C or SIGTERM stops in good order."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


async def unless_signalled(work: Coroutine[Any, Any, T]) -> T | signal.Signals:
    """The work's result, or the signal that came first, once the work has cleaned up after itself."""
    loop, task = asyncio.get_running_loop(), asyncio.create_task(work)
    heard: list[signal.Signals] = []

    def hear(number: int, _: object) -> None:
        if not heard:
            heard.append(signal.Signals(number))
            loop.call_soon_threadsafe(task.cancel)

    previous = {each: signal.signal(each, hear) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        return await task
    except asyncio.CancelledError:
        if not heard:
            raise
        return heard[0]
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)
