"""The private event loop on which a run's body executes.

It has no I/O and no clock of its own. It runs only when told to, and stops when no task is runnable,
so the same results in the same order always lead the body the same way.
"""

import asyncio
import inspect
import sys
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context, copy_context
from functools import wraps
from itertools import count
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar, cast

from perdure.fabric.engine.strict.guard import Guard, Refusal, unprofiled
from perdure.fabric.engine.strict.source_check import first_unrepeatable_call, home_of
from perdure.fabric.storage.store import logger
from perdure.kernel.core.errors import Stopped
from perdure.kernel.tools.tool import Effect

T = TypeVar("T")
P = ParamSpec("P")

MAX_CALLBACKS = 1_000_000
"""A body that runs this many callbacks without waiting for an effect is taken to be spinning."""

MAX_CLOSES = 20
"""How often a dropped coroutine is closed. Only one that swallows `GeneratorExit` in a loop outlasts this."""

REAL_IO = (
    "A workflow's body awaited real I/O, which could not be replayed. "
    "Move it into a tool, and call that with `await ctx.call(tool, ...)`."
)


class Future(asyncio.Future[T]):
    """Hashes by creation number, so that sets of them, as in `asyncio.wait`, keep their order on replay."""

    __slots__ = ("_number", "on_cancel")

    def __init__(self, loop: "BodyLoop") -> None:
        self._number = next(loop.numbers)
        self.on_cancel: Callable[[], None] | None = None
        super().__init__(loop=loop)

    def __hash__(self) -> int:
        return self._number

    def cancel(self, msg: Any = None) -> bool:
        cancelled = super().cancel(msg)
        if cancelled and self.on_cancel:
            self.on_cancel()
        return cancelled


class Task(asyncio.Task[T]):
    def __init__(self, coro: Coroutine[Any, Any, T], loop: "BodyLoop", **options: Any) -> None:
        self._number = next(loop.numbers)
        super().__init__(coro, loop=loop, **options)
        self._log_destroy_pending = False

    def __hash__(self) -> int:
        return self._number


class Call(Coroutine[Any, Any, T]):
    """A coroutine that hashes by creation number, because `as_completed` puts its arguments in a set."""

    def __init__(self, coro: Coroutine[Any, Any, T]) -> None:
        loop = asyncio._get_running_loop()
        self._coro = coro
        self._number = next(loop.numbers) if isinstance(loop, BodyLoop) else 0

    def __hash__(self) -> int:
        return self._number

    def send(self, value: Any) -> Any:
        return self._coro.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coro.throw(*error)

    def close(self) -> None:
        self._coro.close()

    def __await__(self) -> Generator[Any, None, T]:
        return self._coro.__await__()


def numbered(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Call[T]]:
    """Make an async method return a `Call`."""
    return wraps(method)(lambda *args, **kwargs: Call(method(*args, **kwargs)))


class Restart(BaseException):
    """Unwinds a body that is to begin again with the input `args[0]`. `except Exception` lets it pass."""


def _no_timer(delay: float) -> NoReturn:
    raise GeneratorExit


def _close(coroutine: Coroutine[Any, Any, Any]) -> None:
    """Unwind all of a coroutine, or the garbage collector would run the rest of it outside the checks.

    A clean-up that yields, as `asyncio.sleep(0)` does, makes `close` raise and leaves the coroutine there.
    Its caller would then let go of it, so the innermost is closed first.
    """
    for _ in range(MAX_CLOSES):
        if inspect.iscoroutine(awaited := getattr(coroutine, "cr_await", None)):
            _close(awaited)
        # A clean-up that is refused here fails the run when the body really gets to it.
        with suppress(Exception, BaseExceptionGroup, asyncio.CancelledError, Refusal):
            coroutine.close()
            return


if TYPE_CHECKING:  # the type stubs demand every method of a full event loop
    _Loop = Any
else:
    _Loop = asyncio.AbstractEventLoop


class BodyLoop(_Loop):  # type: ignore[misc]
    """As much of an asyncio event loop as tasks, futures and timeouts need.

    Each timer is a durable effect, which `start_timer` asks for. Whatever would do real I/O is refused.
    """

    def __init__(
        self, now: float, start_timer: Callable[[float], Future[Any]], strict: bool, is_new: bool
    ) -> None:
        """`is_new` says that the run has had no effect yet."""
        self._guard = Guard(checks_values=is_new) if strict else None
        self.now = now
        """The time of the last result that the body was handed."""
        self.numbers = count()
        self.dropped = False
        self._is_guests = False
        self._start_timer = start_timer
        self._ready: deque[asyncio.Handle] = deque()
        self._tasks: dict[asyncio.Task[Any], Context | None] = {}
        """A guest's are unwound in their own contexts, as frameworks reset context variables on the way."""
        self._timers: dict[int, Future[Any]] = {}

    @unprofiled
    def check_body(self, body: Callable[..., Any]) -> None:
        """Called by a workflow just before its function starts. A failure is raised at its first wait."""
        if guard := self._guard:
            guard.home = home_of(body)
            if guard.checks_values and (message := first_unrepeatable_call(body, guard.home)):
                guard.failure = Stopped(message, "nondeterministic")

    def host_guest(self, name: str, runs_users_code: bool) -> None:
        """The body is another framework's loop. Its effects are keyed by position, so it may read clocks."""
        self._is_guests = True
        if self._guard:
            self._guard.guest = name
            self._guard.checks_values = False
            self._guard.watches_calls = runs_users_code

    def run_in_executor(self, executor: Any, function: Callable[..., T], *args: Any) -> Future[T]:
        """Frameworks hand their users' sync callbacks to threads. Here they run at once, under the checks."""
        if not self._is_guests:
            self._refuse()
        future = self.create_future()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def check_direct_call(self, tool: str, effect: Effect) -> None:
        if self._guard:
            self._guard.check(f"calls {tool} itself", sys._getframe(1), f"Use `await ctx.call({tool}, ...)`.")
        elif effect is not Effect.READ:
            raise Stopped(
                f"A workflow's body called {tool} itself, so every replay would run it again. "
                f"Use `await ctx.call({tool}, ...)`.",
                "real_io",
            )

    def run_until_idle(self) -> None:
        """Run the body until each of its tasks waits for an effect, or has ended."""
        if self._ready:
            self._as_running_loop(self._run_ready)

    def _run_ready(self) -> None:
        guard = self._guard
        for _ in range(MAX_CALLBACKS):
            if guard and guard.failure:
                raise guard.failure
            if not self._ready:
                return
            handle = self._ready.popleft()
            if not handle.cancelled():
                try:  # noqa: SIM105
                    handle._run()
                except SystemExit:  # it is its task's outcome, and must not end the worker
                    pass
        raise Stopped("The body spins without waiting for anything. Await an effect or a sleep.", "spinning")

    def drop(self) -> None:
        """Unwind every task with `GeneratorExit`. That is no cancel, and nothing can be awaited during it."""
        self.dropped = True
        if self._tasks:
            self._as_running_loop(self._unwind)
        self._tasks.clear()
        self._ready.clear()
        self._timers.clear()
        self._start_timer = _no_timer

    def _unwind(self) -> None:
        for task, context in [each for each in self._tasks.items() if not each[0].done()]:
            coroutine = cast(Coroutine[Any, Any, Any], task.get_coro())
            if context is None:
                _close(coroutine)
            else:
                context.run(_close, coroutine)

    def _as_running_loop(self, work: Callable[[], None]) -> None:
        # These are the hooks that asyncio gives to other event loops.
        real = asyncio.get_running_loop()
        task = asyncio.current_task(real)
        if task:
            asyncio._leave_task(real, task)
        asyncio._set_running_loop(self)
        try:
            if self._guard:
                self._guard.watch(work)
            else:
                work()
        finally:
            asyncio._set_running_loop(real)
            if task:
                asyncio._enter_task(real, task)

    def create_future(self) -> Future[Any]:
        if self.dropped:
            raise GeneratorExit
        if self._is_guests:
            self._adopt_current_task()
        return Future(self)

    def create_task(self, coro: Any, **options: Any) -> Task[Any]:
        if self.dropped:
            coro.close()
            raise GeneratorExit
        context = options.get("context")
        if self._is_guests:
            self._adopt_current_task()
            if context is None:
                context = copy_context()
        task: Task[Any] = Task(coro, self, name=options.get("name"), context=context)
        self._tasks[task] = context if self._is_guests else None
        task.add_done_callback(self._forget)
        return task

    def _adopt_current_task(self) -> None:
        """LangGraph starts eager tasks, which bypass `create_task`. `drop` must unwind those too."""
        if sys.version_info >= (3, 12) and (task := asyncio.current_task(self)) and task not in self._tasks:
            cast(Any, task)._log_destroy_pending = False
            self._tasks[task] = task.get_context()
            task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.pop(task, None)

    def call_soon(
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        handle = asyncio.Handle(callback, args, self, context)
        if not self.dropped:
            self._ready.append(handle)
        return handle

    def call_later(
        self, delay: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        handle = asyncio.TimerHandle(self.now + delay, callback, args, self, context)
        timer = self._start_timer(delay)
        self._timers[id(handle)] = timer

        def fire(_: object) -> None:
            if self._timers.pop(id(handle), None):
                handle._run()

        timer.add_done_callback(fire)
        return handle

    def call_at(
        self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        return self.call_later(when - self.now, callback, *args, context=context)

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        if timer := self._timers.pop(id(handle), None):
            timer.cancel()

    def time(self) -> float:
        return self.now

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return not self.dropped

    def is_closed(self) -> bool:
        return self.dropped

    def get_task_factory(self) -> None:
        return None

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self.dropped:
            logger.error(
                "In a run's body: %s (%s)", context["message"], type(context.get("exception")).__name__
            )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        if self._guard and asyncio._get_running_loop() is self:
            self._guard.check("awaits real I/O", sys._getframe(1))
        raise Stopped(REAL_IO, "real_io")

    call_soon_threadsafe = getaddrinfo = getnameinfo = _refuse
    create_connection = create_unix_connection = create_server = create_datagram_endpoint = _refuse
    sock_connect = sock_recv = sock_recv_into = sock_sendall = sock_accept = _refuse
    subprocess_exec = subprocess_shell = connect_read_pipe = connect_write_pipe = _refuse
    add_reader = add_writer = _refuse
