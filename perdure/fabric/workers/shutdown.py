"""Serving until the process is told to stop."""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from perdure.fabric.storage.hints import WakeFlag


async def until_told_to_stop(drain: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Wait for SIGTERM or Ctrl-C, then drain, unless a second one comes. The old handlers are put back."""
    loop, wake = asyncio.get_running_loop(), WakeFlag()

    def ring(*_: object) -> None:
        loop.call_soon_threadsafe(wake.set)

    on_main = threading.current_thread() is threading.main_thread()
    previous = {each: signal.signal(each, ring) for each in (signal.SIGINT, signal.SIGTERM) if on_main}
    try:
        await wake.wait()
        draining = asyncio.create_task(drain())
        draining.add_done_callback(ring)
        await wake.wait()
        draining.cancel()
        await asyncio.wait([draining])
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)
