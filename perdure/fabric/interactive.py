"""Blocking calls in a notebook, whose cells run inside an event loop even when they look like a script.

Elsewhere a running loop means async code, where a blocking call would stall every other task.
"""

import asyncio
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from perdure.kernel.core.errors import PerdureError


def is_interactive() -> bool:
    """True in a notebook and at a prompt. Python and IPython both define `sys.ps1` only there."""
    return hasattr(sys, "ps1")


def check_may_block(what: str) -> None:
    """Raise `PerdureError` in async code, unless that is a notebook's cell."""
    loop = asyncio._get_running_loop()
    if loop is None:
        return
    # Only the event loop of a run's body has this method.
    if hasattr(loop, "check_body"):
        raise PerdureError(
            f"{what} cannot be used in a workflow's body, as every replay would do it again. Use ctx."
        )
    if not (is_interactive() and threading.current_thread() is threading.main_thread()):
        raise PerdureError(
            f"{what} blocks, so it cannot be used in async code. Use `async with perdure.connect()`."
        )


@contextmanager
def without_running_loop() -> Iterator[None]:
    """Set the notebook's event loop aside, so that another can run on this thread.

    Another thread would not do: Python gives an interrupt only to the main one.
    """
    outer = asyncio._get_running_loop()
    if outer is None:
        yield
        return
    # These are the hooks that asyncio gives to other event loops.
    task = asyncio.current_task(outer)
    if task:
        asyncio._leave_task(outer, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio.set_event_loop(outer)
        asyncio._set_running_loop(outer)
        if task:
            asyncio._enter_task(outer, task)
