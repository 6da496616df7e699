"""`rt = await perdure.connect()`: a runtime that stays open until `aclose`, with no block around it.

Each cell of a notebook is a task of its own, and what an augment opens may have to be closed by the task that
opened it. So one task enters the runtime's block, and waits there.

People run the cell that connects again and again, and seldom close what it made before. That older worker
would go on claiming runs, and execute them with code that has since been redefined. So in a notebook a new
worker first closes the runtimes that it replaces.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import Context
from functools import wraps
from types import TracebackType
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

from perdure.fabric.interactive import is_interactive
from perdure.fabric.services import Services
from perdure.fabric.storage.store import logger
from perdure.fabric.workers.worker import Worker
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError


class _Runtime(Protocol):
    _services: Services
    _worker: Worker | None


P = ParamSpec("P")
R = TypeVar("R", bound=_Runtime)


class Opening(Generic[R]):
    """What `connect` gives. Use it in `async with`, or await it and call `aclose` later."""

    def __init__(self, block: AbstractAsyncContextManager[R]) -> None:
        self._block = block

    async def __aenter__(self) -> R:
        return await self._block.__aenter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self._block.__aexit__(kind, error, trace)

    def __await__(self) -> Generator[Any, None, R]:
        return _Holder(self._block).opened().__await__()

    def __repr__(self) -> str:
        return "<a runtime that is not open yet: await it, or use it in `async with`>"


def opens_runtime(generator: Callable[P, AsyncIterator[R]]) -> Callable[P, Opening[R]]:
    """As `asynccontextmanager`, and the result can be awaited too."""
    block = asynccontextmanager(generator)

    @wraps(generator)
    def opening(*args: P.args, **kwargs: P.kwargs) -> Opening[R]:
        return Opening(block(*args, **kwargs))

    return opening


class _Holder(Generic[R]):
    """The task that stays inside one runtime's block."""

    def __init__(self, block: AbstractAsyncContextManager[R]) -> None:
        self._loop = asyncio.get_running_loop()
        self._runtime: asyncio.Future[R] = self._loop.create_future()
        self._closing = asyncio.Event()
        # With the caller's context variables, all that tools ever print would go to the cell that connected.
        self._task = self._loop.create_task(self._hold(block), context=Context())
        self._task.add_done_callback(lambda _: _held.pop(self, None))

    async def _hold(self, block: AbstractAsyncContextManager[R]) -> None:
        async with block as rt:
            _held[self] = rt
            self._runtime.set_result(rt)
            await self._closing.wait()

    async def opened(self) -> R:
        either: list[asyncio.Future[Any]] = [self._runtime, self._task]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._task.cancel()
            await asyncio.wait([self._task])
            raise
        if self._task.done():
            self._task.result()  # raises what kept it from opening
        return self._runtime.result()

    async def close(self) -> None:
        if self._loop is asyncio.get_running_loop():
            self._closing.set()
            await asyncio.shield(self._task)
            return
        # Its loop stands still while `perdure.run` blocks a cell, so waiting for it would never end.
        with suppress(RuntimeError):  # that loop has closed
            self._loop.call_soon_threadsafe(self._closing.set)


_held: dict[_Holder[Any], _Runtime] = {}
"""The awaited runtimes that are open. This also keeps their tasks from the garbage collector."""


async def close(services: Services) -> None:
    """Close the awaited runtime that has these services, unless it is closed."""
    for holder, rt in list(_held.items()):
        if rt._services is services:
            return await holder.close()
    if not services.store.committer.is_closed:
        raise ConfigError(
            "This runtime closes when its `async with` block is left. "
            "To close it yourself, open it with `rt = await perdure.connect(...)`."
        )
    return None


async def close_replaced(database: object, agents: Mapping[str, AgentProtocol[Any]], is_script: bool) -> None:
    """In a notebook, close the awaited runtimes that would compete with a new worker for these agents' runs.

    A script's worker is soon gone, so it replaces only a runtime that has an older definition.
    """
    if not is_interactive():
        return
    for holder, rt in list(_held.items()):
        older = rt._services
        if rt._worker is None or older.database != database:
            continue
        shared = older.agents.keys() & agents.keys()
        redefined = sorted(name for name in shared if older.agents[name] is not agents[name])
        if is_script and redefined:
            logger.warning(
                "A runtime with an older %s has been closed. Connect again to use it.", redefined[0]
            )
        if redefined or (shared and not is_script):
            await holder.close()
