"""Serving until the process is told to stop."""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from perdure.fabric.log.hub import Bell


async def until_told_to_stop(drain: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Wait for SIGTERM or Ctrl-C, then drain, unless a second one comes. The old handlers are put back."""
    loop, bell = asyncio.get_running_loop(), Bell()

    def ring(*_: object) -> None:
        loop.call_soon_threadsafe(bell.ring)

    on_main = threading.current_thread() is threading.main_thread()
    previous = {each: signal.signal(each, ring) for each in (signal.SIGINT, signal.SIGTERM) if on_main}
    try:
        await bell.wait()
        draining = asyncio.create_task(drain())
        draining.add_done_callback(ring)
        await bell.wait()
        draining.cancel()
        await asyncio.wait([draining])
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)
