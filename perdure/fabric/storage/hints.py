"""Passes hints to whoever in this process waits for them.

A hint says only that something may have changed, and it can be lost. So whoever gets one reads the
database, and every wait also ends by itself, to poll. Hints make things quick, and nothing depends on them
to be right.
"""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import Callable, Container, Iterator, Set
from contextlib import contextmanager
from typing import NamedTuple

from perdure.kernel.messaging.hints import Hint, HintKind, Notifier
from perdure.kernel.storage.history import Entry

WATCHERS_PER_POLL = 100
"""More watchers than this poll less often, so that together they put a fixed load on the database."""

DELTAS_KEPT = 10_000
"""A reader that falls further behind gets the rest of the text when the model call ends."""

TICK = 0.04
"""The seconds for which live text is gathered. At 25 pieces a second, text looks continuous."""

POLLS_PUT_OFF = 4
"""For how many intervals hints may stand in for a poll, and so how late a lost hint can make a watcher."""
_FOR_WORKERS = frozenset({HintKind.WORK, HintKind.MAIL, HintKind.CANCEL})


class WakeFlag:
    """Wakes one waiter. If it is set while nobody waits, the next wait returns at once."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        self._is_set = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, timeout: float | None = None) -> None:
        if not self._is_set:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = None if timeout is None else loop.call_later(timeout, self.set)
            try:
                await self._waiter
            finally:
                if timer:
                    timer.cancel()
        self._is_set = False


class Wake(NamedTuple):
    """Why a `Watch` has woken."""

    changed: Set[str]
    """The runs that hints have named."""
    should_poll: bool


class Watch:
    """One reader's subscription to the hints about a run. `HintBus.watch` makes it."""

    def __init__(self, hints: "HintBus", kinds: Set[HintKind]) -> None:
        self._hints = hints
        self._kinds = kinds
        self._wake = WakeFlag()
        self.deltas: deque[Hint] = deque(maxlen=DELTAS_KEPT)
        self._changed: set[str] = set()
        self._polled = time.monotonic()
        self.last: Entry | None = None
        """The event with which this process has just ended the watched run."""

    def on_hint(self, hint: Hint) -> None:
        if hint.kind in self._kinds:
            if hint.delta:
                self.deltas.append(hint)
            else:
                self._changed.add(hint.run_id)
            self._wake.set()

    async def wait_for_ending(self, tenant: str, run_id: str) -> None:
        """Wait until the run may have ended."""
        await self.wait()
        while not self.last and (tenant, run_id) in self._hints.executing:
            await self.wait()

    async def wait(self) -> Wake:
        """Wait for a hint, or until it is time to poll."""
        every = self._hints.poll * (1 + self._hints.watchers // WATCHERS_PER_POLL)
        await self._wake.wait(every)
        changed = self._changed
        self._changed = set()
        # Hints about one run of a tree must not put off for ever the poll that finds another's changes.
        if (changed or self.deltas) and time.monotonic() < self._polled + every * POLLS_PUT_OFF:
            return Wake(changed, should_poll=False)
        self._polled = time.monotonic()
        return Wake(changed, should_poll=True)


class HintBus:
    """Sends this process's hints to the others, and hands every hint to the worker or the watchers here."""

    def __init__(self, notifier: Notifier, poll: float) -> None:
        self.poll = poll
        self.watchers = 0
        self.executing: Container[tuple[str, str]] = ()
        """The runs that this process has, whose endings it needs no polling to learn of."""
        self._tell_worker: Callable[[Hint], None] | None = None
        self._notifier = notifier
        self._id = uuid.uuid4().hex
        self._watches: dict[tuple[str, str], set[Watch]] = {}
        self._at_tick: list[Callable[[], None]] = []
        self.close = notifier.listen(self._id, self._on_hint)

    def attach_worker(self, on_hint: Callable[[Hint], None], executing: Container[tuple[str, str]]) -> None:
        """Called by this process's worker, which starts after the store has been opened."""
        self._tell_worker = on_hint
        self.executing = executing

    def emit(self, hint: Hint) -> None:
        self._on_hint(hint)
        self._notifier.send(hint, self._id)

    def at_next_tick(self, callback: Callable[[], None]) -> None:
        """One timer serves all runs, so that their hints also leave the process together."""
        if not self._at_tick:
            asyncio.get_running_loop().call_later(TICK, self._tick)
        self._at_tick.append(callback)

    def _tick(self) -> None:
        callbacks = self._at_tick
        self._at_tick = []
        for callback in callbacks:
            callback()

    def ended(self, tenant: str, run_id: str, last: Entry) -> None:
        """Hand a run's last event to its watchers, which saves each of them a read."""
        for watch in self._watches.get((tenant, run_id), ()):
            watch.last = last

    def _on_hint(self, hint: Hint) -> None:
        if hint.kind in _FOR_WORKERS:
            if self._tell_worker:
                self._tell_worker(hint)
            return
        watched = (hint.run_id,) if hint.run_id == hint.root else (hint.run_id, hint.root)
        for run_id in watched:
            for watch in self._watches.get((hint.tenant, run_id), ()):
                watch.on_hint(hint)

    @contextmanager
    def watch(self, tenant: str, run_id: str, *kinds: HintKind) -> Iterator[Watch]:
        """Subscribe to this run, and to its tree if it is a root. Watch first and then read, to miss
        nothing.
        """
        watch = Watch(self, frozenset(kinds))
        watches = self._watches.setdefault((tenant, run_id), set())
        watches.add(watch)
        self.watchers += 1
        try:
            yield watch
        finally:
            self.watchers -= 1
            watches.remove(watch)
            if not watches:
                del self._watches[tenant, run_id]
