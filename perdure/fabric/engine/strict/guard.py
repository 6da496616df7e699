"""Stops a strict workflow's body from doing what every replay would do again.

Python offers two views of what code is about to do. Audit events announce the opening of sockets, files
and processes. The profile hook announces each call, which shows the use of what was opened earlier.
Nothing is patched.

Invariants:
- A refused operation has not happened.
- The first refusal is kept, and fails the run whatever the body does with the exception.
- Only the thread that runs the body is watched, and only while the body runs.
"""

import gc
import io
import os
import random
import sys
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import cache, wraps
from types import BuiltinMethodType, FrameType, TracebackType
from typing import Any, ParamSpec, TypeVar

from perdure.fabric.engine.strict.own_code import is_own, package_of
from perdure.fabric.engine.strict.unrepeatable import unrepeatable
from perdure.kernel.core.errors import Stopped

T = TypeVar("T")
P = ParamSpec("P")

_USE_A_TOOL = "Move it into a tool, and call that with `await ctx.call(tool, ...)`."

_NETWORK = "uses the network"
_DATABASE = "uses a database"
_PROCESS = "starts or signals a process"
_THREAD = "hands work to another thread or process"
_FILE = "changes a file"

_AUDIT_EVENTS = {
    **dict.fromkeys(("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"), _NETWORK),
    **dict.fromkeys(("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"), _NETWORK),
    **dict.fromkeys(("sqlite3.connect", "sqlite3.connect/handle"), _DATABASE),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn"), _PROCESS),
    **dict.fromkeys(("os.fork", "os.forkpty", "os.startfile", "os.kill", "os.killpg"), _PROCESS),
    **dict.fromkeys(("_thread.start_new_thread", "_thread.start_joinable_thread"), _THREAD),
    **dict.fromkeys(("open", "os.truncate", "os.remove", "os.rename", "os.mkdir", "os.rmdir"), _FILE),
    **dict.fromkeys(("os.link", "os.symlink", "os.chmod", "os.chown", "os.utime"), _FILE),
}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

_STATEMENTS = {"execute", "executemany", "executescript", "commit"}
_C_CALLS: dict[str, tuple[str, set[str]]] = {
    "_socket": (_NETWORK, {"send", "sendall", "recv", "recv_into", "recvfrom"}),
    "_ssl": (_NETWORK, {"read", "write"}),
    "sqlite3": (_DATABASE, _STATEMENTS),
    "psycopg2": (_DATABASE, _STATEMENTS),
    "_io": (_FILE, {"write", "writelines", "truncate"}),
    "_csv": (_FILE, {"writerow", "writerows"}),
    "posix": (_FILE, {"write", "writev", "pwrite", "sendfile"}),
}
"""Functions written in C, by the package of their class or module."""

_PYTHON_CALLS = {
    # These drivers reach their sockets from C, where no hook sees it.
    ("psycopg", "wait"): _DATABASE,
    ("psycopg", "connect"): _DATABASE,
    ("psycopg2", "connect"): _DATABASE,
    ("grpc", "_blocking"): _NETWORK,
    # A pool may have its threads or processes already.
    ("concurrent", "submit"): _THREAD,
    ("multiprocessing", "_check_running"): _THREAD,
    # Refused at the audit event, these would stay registered as about to start.
    ("threading", "start"): _THREAD,
    ("multiprocessing", "start"): _PROCESS,
}
_PYTHON_NAMES = frozenset(name for _, name in _PYTHON_CALLS)
_C_NAMES = frozenset(name for _, names in _C_CALLS.values() for name in names)
_UNREPEATABLE_NAMES = frozenset(
    ("time", "time_ns", "monotonic", "now", "utcnow", "today", "urandom", "random", "getrandbits")
)

_FREE_PACKAGES = frozenset(
    {
        *("importlib", "_frozen_importlib", "_frozen_importlib_external"),
        *("logging", "warnings", "loguru", "structlog"),
        *("bdb", "pdb", "pydevd", "_pydevd_bundle", "coverage", "platform", "weakref"),
    }
)
"""Whatever happens beneath these is let through: imports, logs, debuggers and finalizers."""

_BODY_BEGINS = (("perdure.agents.workflow", "run"), ("perdure.agents.guest", "run"), (__name__, "watch"))

_FREE_MODULES = (
    *("perdure.fabric.engine.workflow_context.", "perdure.fabric.engine.body."),
    # Not their whole packages, which also wrap the user's functions and HTTP clients.
    *("opentelemetry.sdk.", "tqdm._monitor."),
)
_FREE_FUNCTIONS = frozenset({"__del__", "_get_default_tempdir"})
_WRAPS_THE_USERS_CODE = ("loguru._logger", "catch_wrapper")


class Refusal(BaseException):
    """Unwinds a body that broke a rule. A retry loop with `except Exception` lets it pass."""


class _ThisThread(threading.local):
    guard: "Guard | None" = None
    collecting = False
    """True while the garbage collector runs the finalizers of objects that may be anyone's."""


_this_thread = _ThisThread()


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _AUDIT_EVENTS and (guard := _this_thread.guard):
        guard.audit(event, arguments, sys._getframe(1))


def _on_collection(phase: str, info: dict[str, int]) -> None:
    _this_thread.collecting = phase == "start"


@cache
def _install_hooks() -> None:
    """An audit hook cannot be removed, so a process gets it only when it first runs a strict body."""
    sys.addaudithook(_on_audit_event)
    gc.callbacks.append(_on_collection)


def unprofiled(function: Callable[P, T]) -> Callable[P, T]:
    """For the engine's own work inside a body, which is let through anyway. The profile hook slows it."""

    @wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        hook = sys.getprofile()
        if type(getattr(hook, "__self__", None)) is not Guard:
            return function(*args, **kwargs)
        sys.setprofile(None)
        try:
            return function(*args, **kwargs)
        finally:
            sys.setprofile(hook)

    return paused


class Guard:
    """Watches one run's body while it executes, and keeps the first rule that it breaks."""

    def __init__(self, checks_values: bool) -> None:
        self.failure: Stopped | None = None
        """The first rule that the body broke."""
        self.home = ""
        """The package of the workflow."""
        self.guest = ""
        """The name of the agent, if the body is another framework's loop."""
        self.watches_calls = True
        """Without this only audit events are checked, which is far quicker."""
        self.checks_values = checks_values
        """Whether reading the time or a random source is refused too."""
        self._scratch_databases: list[object] = []

    def watch(self, work: Callable[[], None]) -> None:
        """Run a part of the body under the checks."""
        _install_hooks()
        outer = _this_thread.guard
        generator_hooks = sys.get_asyncgen_hooks()
        # A thread has one profile hook. While a profiler has it, only the audit events are checked.
        profiles = self.watches_calls and sys.getprofile() is None
        # Otherwise the worker's own loop would run an abandoned async generator's `finally`, unchecked.
        sys.set_asyncgen_hooks(None, self._close_generator)
        _this_thread.guard = self
        if profiles:
            sys.setprofile(self._on_call)
        try:
            work()
        finally:
            if profiles:
                sys.setprofile(None)
            _this_thread.guard = outer
            sys.set_asyncgen_hooks(*generator_hooks)

    def _close_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        if _this_thread.guard is self and not _this_thread.collecting:
            with suppress(Exception, GeneratorExit, Refusal):
                generator.aclose().send(None)

    def check(self, does: str, frame: FrameType, way_out: str = _USE_A_TOOL) -> None:
        """Refuse what `frame` is about to do, if it does that for the body."""
        if frames := _body_frames(frame):
            own = next((each for each in frames if self._is_own(each)), frames[-1])
            message = (
                f"A workflow's body {does} at {_line(own)}, which every replay would do again. {way_out}"
            )
            if self.guest:
                message = (
                    f"{own.f_code.co_qualname} {does} at {_line(own)}. Agent {self.guest} runs that outside "
                    "its tools, where every replay would do it again. Move it into a tool."
                )
            self._fail(message, "real_io", own)
            raise Refusal(message)

    def audit(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if event == "open":
            path, _, flags = arguments
            if not flags & _WRITE_FLAGS or isinstance(path, int) or path == os.devnull:
                return
        elif event == "sqlite3.connect" and arguments[0] == ":memory:":
            return
        elif event == "sqlite3.connect/handle":
            if _body_frames(frame):  # then it is in memory, and a replay makes its own
                self._scratch_databases.append(arguments[0])
            return
        self.check(_AUDIT_EVENTS[event], frame)

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        try:
            if event == "c_call":
                if function.__name__ in _C_NAMES:
                    self._check_c_call(function, frame)
                elif function.__name__ in _UNREPEATABLE_NAMES and self.checks_values:
                    self._check_value(function, frame)
            elif event == "call" and frame.f_code.co_name in _PYTHON_NAMES:
                does = _PYTHON_CALLS.get((package_of(frame.f_globals), frame.f_code.co_name))
                if does:
                    self.check(does, frame)
        except Refusal:
            self._restore_profile_hook(frame)
            raise

    def _restore_profile_hook(self, frame: FrameType) -> None:
        """Python removes a profile hook that raises, and a body that caught the refusal would be unwatched.

        The trace hook is told of the exception before any handler runs, so it puts the profile hook back.
        """
        tracer = sys.gettrace()

        def restore(*_: object) -> None:
            if _this_thread.guard is self:
                sys.setprofile(self._on_call)
            sys.settrace(tracer)

        frame.f_trace = restore
        if frame.f_back:  # a Python function that is refused never starts, so its caller gets the exception
            frame.f_back.f_trace = restore
        sys.settrace(restore)

    def _check_c_call(self, function: Any, frame: FrameType) -> None:
        owner = function.__self__
        modules = [function.__module__ or "", *(kind.__module__ for kind in type(owner).__mro__)]
        for module in modules:
            does, names = _C_CALLS.get(module.partition(".")[0], ("", set()))
            if function.__name__ in names and not self._is_harmless(owner):
                self.check(does, frame)

    def _is_harmless(self, owner: Any) -> bool:
        """True for the terminal, a buffer in memory, and a database that the body made in memory."""
        if type(owner).__module__ == "_csv":  # a writer holds its file's `write`, and has no attribute for it
            files = [each.__self__ for each in gc.get_referents(owner) if isinstance(each, BuiltinMethodType)]
            return all(self._is_harmless(each) for each in files if isinstance(each, io.IOBase))
        if isinstance(owner, io.IOBase):
            try:
                return _is_stdout(owner) or owner.fileno() in _terminal()
            except (OSError, ValueError):  # no file is behind it
                return True
        return getattr(owner, "connection", owner) in self._scratch_databases

    def _check_value(self, function: Any, frame: FrameType) -> None:
        """Catches what `source_check` cannot see, such as a method of an object that the body is given."""
        owner = function.__self__
        if isinstance(owner, random.Random) and owner is not random.random.__self__:  # type: ignore[attr-defined]
            return  # the body may have seeded it
        if frame.f_code.co_name == "getrandbits" and frame.f_back and self._is_own(frame.f_back):
            return  # numpy's `RandomState(seed)` draws bits, from compiled code, and then discards them
        if found := unrepeatable(function, 0):
            passed_over = ("random", "secrets", "uuid", "asyncio", "perdure")
            frames = _body_frames(frame)
            if frames and package_of(frame.f_globals) not in ("asyncio", "perdure"):
                callers = [each for each in frames if package_of(each.f_globals) not in passed_over]
                if callers and all(map(self._is_own, callers)):
                    self._fail(found.message(_line(callers[0])), "nondeterministic", callers[0])

    def _is_own(self, frame: FrameType) -> bool:
        return is_own(frame.f_code, frame.f_globals, self.home)

    def _fail(self, message: str, code: str, frame: FrameType) -> None:
        if self.failure is None:
            place = TracebackType(None, frame, frame.f_lasti, frame.f_lineno)
            self.failure = Stopped(message, code).with_traceback(place)


def _body_frames(innermost: FrameType) -> list[FrameType]:
    """The stack from this frame out to the body's task, or nothing if the work is let through."""
    if _this_thread.collecting:
        return []
    frames = []
    frame: FrameType | None = innermost
    while frame:
        module = str(frame.f_globals.get("__name__"))
        function = frame.f_code.co_name
        if (module, function) in _BODY_BEGINS:
            break
        if f"{module}.".startswith(_FREE_MODULES) or function in _FREE_FUNCTIONS:
            return []
        if package_of(frame.f_globals) in _FREE_PACKAGES and (module, function) != _WRAPS_THE_USERS_CODE:
            return []
        if function in ("write", "flush") and _is_stdout(frame.f_locals.get("self")):
            return []  # `print` in a notebook, say
        frames.append(frame)
        frame = frame.f_back
    return frames


def _is_stdout(stream: object) -> bool:
    return stream is sys.stdout or stream is sys.stderr


def _terminal() -> set[int]:
    """The descriptors behind standard output and error, wherever they have been redirected."""
    descriptors = {1, 2}
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            descriptors.add(stream.fileno())
    return descriptors


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
