"""Runs the trials to their end before `crash_test` returns, so that a forgotten `await` skips nothing."""

import asyncio
from collections.abc import Coroutine, Generator
from concurrent.futures import Future
from contextvars import copy_context
from threading import Thread
from typing import Any, TypeVar

__tracebackhide__ = True

T = TypeVar("T")


class Points(list[str]):
    """The points at which the worker was killed. Awaiting the list gives the list."""

    def __await__(self) -> Generator[None, None, "Points"]:
        yield from ()
        return self


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end. If this thread already has a running loop, use another thread."""
    if not asyncio._get_running_loop():
        return asyncio.run(work)
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(asyncio.run(work))
        except BaseException as error:  # as from pytest.fail
            result.set_exception(error)

    # A daemon, so that Ctrl-C or a test's timeout can still end the process.
    Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return result.result()
