"""Keeps `sys.exit` and `GeneratorExit` in a tool from harming more than its call.

asyncio treats both specially. `SystemExit` in any task stops the event loop, and with it the worker. A
`GeneratorExit` that reaches a task through a future closes every coroutine that the task is in, the engine's
among them. So each task that an effect starts, at any depth, turns them into ordinary errors.
"""

import asyncio
from collections.abc import Coroutine, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

IN_EFFECT: ContextVar[bool] = ContextVar("perdure_in_effect", default=False)


class ToolExited(Exception):
    """Stands in for a `SystemExit` or a `GeneratorExit`."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(repr(error))


class _Contained(Coroutine[Any, Any, Any]):
    """A task's coroutine, which neither gives nor gets those two errors."""

    __slots__ = ("_inner",)

    def __init__(self, inner: Coroutine[Any, Any, Any]) -> None:
        self._inner = inner

    def send(self, value: Any) -> Any:
        try:
            return self._inner.send(value)
        except (SystemExit, GeneratorExit) as error:
            raise ToolExited(error) from error

    def throw(self, thrown: Any, *details: Any) -> Any:
        if isinstance(thrown, GeneratorExit):
            thrown = ToolExited(thrown)
        try:
            return self._inner.throw(thrown, *details)
        except (SystemExit, GeneratorExit) as error:
            raise ToolExited(error) from error

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._inner.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)  # anyio and debuggers read a task's frames


class _TaskFactory:
    """Makes a loop's tasks, and wraps the coroutines of those that an effect starts. Workers share one."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous
        self.workers = 0

    def __call__(self, loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> asyncio.Future[Any]:
        context = options.get("context")
        in_effect = IN_EFFECT.get() if context is None else context.get(IN_EFFECT)
        if in_effect and asyncio.iscoroutine(coro):
            coro = _Contained(coro)
        if self.previous:
            task: asyncio.Future[Any] = self.previous(loop, coro, **options)
            return task
        return asyncio.Task(coro, loop=loop, **options)


@contextmanager
def contained() -> Iterator[None]:
    """Install the task factory on the running loop, round any that the application has set."""
    loop = asyncio.get_running_loop()
    current: object = loop.get_task_factory()
    factory = current if isinstance(current, _TaskFactory) else _TaskFactory(current)
    loop.set_task_factory(factory)
    factory.workers += 1
    try:
        yield
    finally:
        factory.workers -= 1
        current = loop.get_task_factory()
        if not factory.workers and current is factory:
            loop.set_task_factory(factory.previous)
