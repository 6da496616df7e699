"""An event loop with virtual time, on which processes can be frozen, and the outside world made to fit it."""

import asyncio
import gc
import random
from collections import deque
from contextlib import contextmanager
from contextvars import ContextVar
from heapq import heappop, heappush
from itertools import count

import pytest

from perdure.fabric.storage.hints import Watch
from perdure.infrastructure.config.settings import Settings

MAX_CALLBACKS = 300_000
GRACE = 1
"""How long a client has to finish a chore. It is short, so that workers often take over from a live one."""

PROCESS = ContextVar("process", default=None)
"""Tasks and callbacks inherit it, so the loop knows whose each one is."""


class Stuck(Exception):
    """The loop has nothing left to run, or never stops running."""


class Task(asyncio.Task):
    def __init__(self, coro, loop, context):
        self._number = next(loop.numbers)
        super().__init__(coro, loop=loop, context=context)

    def __hash__(self):
        return self._number


class Loop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.set_debug(False)
        self.now, self.numbers = 0.0, count()
        self.frozen = {}
        """The callbacks that each frozen process has missed. A dead one is never thawed."""
        self._soon, self._later, self._tasks = deque(), [], []
        self.set_task_factory(self._new_task)  # a worker puts its own factory round this one

    def time(self):
        return self.now

    def _new_task(self, loop, coro, *, context=None, **_):
        self._tasks.append(task := Task(coro, self, context))
        return task

    def call_soon(self, callback, *args, context=None):
        self._soon.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heappush(self._later, (when, next(self.numbers), handle))
        return handle

    def freeze(self, process):
        self.frozen.setdefault(process, [])

    def thaw(self, process):
        self._soon.extend(self.frozen.pop(process, ()))

    def run(self, coro):
        asyncio._set_running_loop(self)
        try:
            task = self.create_task(coro)
            self._run_until(task.done)
            return task.result()
        finally:
            asyncio._set_running_loop(None)

    def _run_until(self, done):
        soon, later, frozen = self._soon, self._later, self.frozen
        for _ in range(MAX_CALLBACKS):
            if soon:
                handle = soon.popleft()
            elif done():
                return
            elif later:
                when, _, handle = heappop(later)
                self.now = max(self.now, when)
            else:
                break
            if handle._cancelled:
                continue
            if frozen and (process := handle._context.get(PROCESS)) in frozen:
                frozen[process].append(handle)
            else:
                handle._run()
        raise Stuck

    def unwind(self):
        """End every task now. The garbage collector would run their clean-up during another seed."""
        for process in list(self.frozen):
            self.thaw(process)
        asyncio._set_running_loop(self)
        try:
            while tasks := [task for task in self._tasks if not task.done()]:
                for task in tasks:
                    task.cancel()
                for _ in range(len(self._soon)):
                    if not (handle := self._soon.popleft()).cancelled():
                        handle._run()
        finally:
            asyncio._set_running_loop(None)
            self.close()


class HeartbeatTask:
    """Takes the place of the heartbeat's thread."""

    def __init__(self, target, **_):
        self._heartbeat = target.__self__

    def start(self):
        task = asyncio.create_task(self._heartbeat._beat_until_stopped())
        task.add_done_callback(lambda _: self._heartbeat._stopped.set_result(None))


@contextmanager
def controlled(loop, seed, epoch):
    """Everything that the engine draws from outside now comes from the loop and the seed."""
    entropy = random.Random(f"entropy {seed}").randbytes

    def number(self):
        if "_number" not in vars(self):
            self._number = next(loop.numbers)
        return self._number

    def settings(given, **_):
        return Settings(**given)

    with pytest.MonkeyPatch.context() as patch:
        for target, value in {
            "time.monotonic": loop.time,
            "time.perf_counter": loop.time,
            "time.time": lambda: epoch + loop.now,
            "os.urandom": entropy,
            "random._urandom": entropy,
            "os.getpid": lambda: 1,
            "socket.gethostname": lambda: "host",
            "asyncio.new_event_loop": lambda: loop,
            "perdure.fabric.workers.heartbeat.Thread": HeartbeatTask,
            "perdure.fabric.commands.topics.GRACE": GRACE,
            "perdure.fabric.commands.erasing.GRACE": GRACE,
            "perdure.fabric.workers.restore_watch.PAUSE": float("inf"),  # this database is never restored
            "perdure.infrastructure.serving_factory.connecting.load_settings": settings,
        }.items():
            patch.setattr(target, value)
        patch.setattr(Watch, "__hash__", number)  # they are kept in sets
        gc.disable()  # finalizers must not run at a moment that earlier seeds chose
        try:
            yield
        finally:
            gc.enable()
