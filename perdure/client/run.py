"""`ClientRun`: a `Run` whose methods block."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec

from typing_extensions import TypeVar

from perdure.client.connection import Connection
from perdure.fabric.run import Run, RunState
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import InvalidInput, PerdureError
from perdure.kernel.core.options import Duration, seconds
from perdure.kernel.messaging.events import Event, StreamEvent

P = ParamSpec("P")
T = TypeVar("T")
Output = TypeVar("Output", default=Any, covariant=True)

_LAST_LOOK = 0.25
"""The seconds that a wait which has timed out may add, to say why."""

View = Callable[[Runtime], Runtime]
"""Narrows a process's runtime to one client's tenant and caller."""


def _blocking(
    method: Callable[Concatenate[Run[Any], P], Awaitable[T]],
) -> Callable[Concatenate["ClientRun[Any]", P], T]:
    """A method of `Run` as one of `ClientRun`, with the same parameters and docstring."""

    @wraps(method)
    def blocking(self: "ClientRun[Any]", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._connection.call(lambda rt: method(self._on(rt), *args, **kwargs))

    return blocking


def time_limit(timeout: Duration | None) -> float | None:
    """A `timeout=` in seconds. Raises `InvalidInput`."""
    if timeout is None:
        return None
    limit = seconds(timeout, "timeout")
    if limit == 0:
        raise InvalidInput(
            "timeout is 0, in which nothing can be read. To look without waiting, use state()."
        )
    return limit


async def _where(run: Run[Any]) -> str:
    """Why a wait for it has timed out, such as that no worker has its agent."""
    # The database may be what is slow, and the caller's time is up.
    with suppress(TimeoutError, PerdureError):
        async with asyncio.timeout(_LAST_LOOK):
            state = await run.state()
        if not state.status.ended:
            reason = f": {state.reason.removesuffix('.')}" if state.reason else ""
            return f"It goes on, and is {state.status}{reason}."
    return "It goes on, and state() says where it is."


class ClientRun(Generic[Output]):
    """A handle on a stored run, from a `Client`. It has the methods of `Run`, with no `await`."""

    def __init__(self, connection: Connection, view: View, run: Run[Output]) -> None:
        self.id = run.id
        self._connection = connection
        self._view = view
        self._run = run

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    def _on(self, rt: Runtime) -> Run[Output]:
        """The run on this process's runtime. After a fork, that is not the one that gave it."""
        rt = self._view(rt)
        return self._run._through(rt._services, rt._admission)

    state = _blocking(Run.state)
    signal = _blocking(Run.signal)
    cancel = _blocking(Run.cancel)
    resume = _blocking(Run.resume)
    prompt = _blocking(Run.prompt)
    evidence = _blocking(Run.evidence)
    unread = _blocking(Run.unread)

    def wait(self, *, ahead: bool = False, timeout: Duration | None = None) -> RunState:
        """The state once the run has ended or needs a person. After `timeout`, raises `TimeoutError`.

        With `ahead`, it also gives the state of the run that holds the thread, if that one needs a person.
        """
        return self._within(timeout, lambda run: run.wait(ahead=ahead))

    def result(self, *, timeout: Duration | None = None) -> Output:
        """The output, once the run ends. Raises `RunFailed`, `RunCancelled`, or `TimeoutError`."""
        return self._within(timeout, Run.result)

    def _within(self, timeout: Duration | None, wait: Callable[[Run[Output]], Awaitable[T]]) -> T:
        limit = time_limit(timeout)

        async def within(rt: Runtime) -> T:
            run = self._on(rt)
            try:
                async with asyncio.timeout(limit):
                    return await wait(run)
            except TimeoutError:
                where = await _where(run)
                raise TimeoutError(f"Gave up on run {self.id} after {limit:g} s. {where}") from None

        return self._connection.call(within)

    def rewind(self, to: int, id: str | None = None) -> "ClientRun[Output]":
        """A new run that keeps what had finished before this ended run's event `to`, and goes on.

        It repeats no call of this run without an approval. The same `id` again gives the same run.
        """
        new = self._connection.call(lambda rt: self._on(rt).rewind(to, id))
        return ClientRun(self._connection, self._view, new)

    def events(self, after: int = 0, *, follow: bool = True) -> Iterator[Event]:
        """The run's log until it ends, or without `follow` as far as it goes now."""
        return self._connection.iterate(lambda rt: self._on(rt).events(after, follow=follow))

    def stream(self, after: str | None = None) -> Iterator[StreamEvent]:
        """The events with live text, until the run ends. `after` is an event's cursor."""
        return self._connection.iterate(lambda rt: self._on(rt).stream(after))
