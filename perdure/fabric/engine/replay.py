"""Runs a body, and hands it results in the order of the log.

A run that goes on after a crash or a long wait starts from the top. Its body must then take the same way
as before, also with many tasks. Two rules see to that:

- Results are handed over one at a time, each when no task of the body is runnable.
- They are logged in that order. Handing them over again from the log leads the body to where it was.

`catch_up` performs and writes nothing. If today's code does not ask for what the log holds, it raises
`Diverged` before any new effect has started.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextvars import Context
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from perdure.fabric.engine.body_loop import BodyLoop, Future
from perdure.fabric.engine.errors import chain
from perdure.fabric.engine.in_flight import ANSWERED, InFlight, OpenEffect
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.events import (
    CHILD_FAILED,
    RUN_CANCELLING,
    TOOL_FAILED,
    VALUE_COMPUTED,
    VALUE_RECORDED,
    DecodedEvent,
)
from perdure.fabric.log.wording import describe_call
from perdure.fabric.log.writer import EVENTS_PER_TURN, RunLog
from perdure.kernel.core.errors import PerdureError
from perdure.kernel.tools.tool import LEAF

_FAILURES = (TOOL_FAILED.kind, CHILD_FAILED.kind, VALUE_COMPUTED.kind)
"""The kinds that can hand the body an error. The last does so for a guest's model call."""

_PATCH_IT = (
    "put the change behind ctx.patched(name), or undo it. ctx.step(key), used from the start, "
    "lets a call's arguments change."
)


class Diverged(Exception):
    """The code no longer does what the log says that it did."""

    def __init__(self, what: str, way_out: str = _PATCH_IT) -> None:
        super().__init__(what)
        self.way_out = way_out


class Replay:
    def __init__(
        self, log: RunLog, in_flight: InFlight, make_timer: Callable[[str, float], OpenEffect], strict: bool
    ) -> None:
        """`make_timer` gives the effect behind `asyncio.sleep` and its kin, from a key and a delay."""
        self._log = log
        self._progress = log.progress
        self._in_flight = in_flight
        self._timers = count(1)
        self.loop = BodyLoop(
            log.progress.started_at,
            lambda delay: self.ask(make_timer(self.timer_key(), delay)),
            strict,
            is_new=not (log.progress.stored_results or log.progress.effects),
        )
        self.finished: asyncio.Task[Any] | None = None
        """The body's task, once that is done."""
        self.abandoned: list[OpenEffect] = []
        """The effects that the body has stopped waiting for since the driver last looked."""
        self.new_values: list[PendingEvent] = []
        """The values that the body has drawn since then."""
        self._main: asyncio.Task[Any] | None = None
        self._unclaimed = set(log.progress.effects)
        """The keys of the effects that are open in the log, and that the body has not asked for yet."""
        self.unused_values = set(log.progress.recorded_values)
        """The names of the values in the log that the body has not asked for yet."""
        self.is_optional: Callable[[str], bool] = _never
        """Whether the body may leave out the recorded effect with this key. Only a guest's may."""
        self.check_state: Callable[[], None] | None = None
        """Raises `Diverged` if the body has caught up without something that it had. Only a guest's can."""
        self._has_asked = False
        self.unasked: set[str] = set()
        """Those keys that were left when the replay caught up. The log does not need the body to ask."""
        self.failures: list[str] = []
        """The keys of the effects whose failure the body has been handed, and that could be tried again."""
        self.failures_before_last_ask = 0
        self.has_cleaned_up = False
        """Whether the body went on to wait for anything after it was handed a cancel."""
        self._keys: WeakKeyDictionary[PerdureError, str] = WeakKeyDictionary()

    # What the body's context uses.

    @property
    def is_replaying(self) -> bool:
        """Whether the log goes on beyond where the body is."""
        return bool(self._progress.stored_results or self._unclaimed)

    def ask(self, effect: OpenEffect) -> Future[Any]:
        self.check_inside()
        (self._unclaimed or self.unasked).discard(effect.key)
        effect.future = self.loop.create_future()
        effect.future.on_cancel = partial(self.abandoned.append, effect)
        self._in_flight.add(effect)
        self._has_asked = True
        return effect.future

    def check_inside(self) -> None:
        if asyncio._get_running_loop() is not self.loop:
            raise PerdureError(f"A workflow's context was used outside its body, such as in a tool. {LEAF}")
        if self.loop.dropped:
            raise GeneratorExit

    def timer_key(self) -> str:
        return f"timer:{next(self._timers)}"

    def recorded_value(self, name: str, make: Callable[[], Any]) -> Any:
        """The value in the log, or a new one. That is logged once the body is idle and has not diverged."""
        values = self._progress.recorded_values
        self.unused_values.discard(name)
        if name not in values:
            event = self._log.encode(VALUE_RECORDED({"mark": name, "value": make()}))
            self.new_values.append(event)
            values[name] = event.decoded.data["value"]
        return values[name]

    # What the driver uses.

    async def catch_up(self, body: Coroutine[Any, Any, Any], stored: Sequence[DecodedEvent]) -> None:
        """Start the body and hand it every stored result. `stored` is the journal, for messages."""
        self._main = self.loop.create_task(body, context=Context())
        self._run_until_idle()
        results = self._progress.stored_results
        handed = 0
        while results:
            key = results[0].data.get("key")
            if key and key not in self._in_flight.effects:
                if not self.is_optional(key):
                    raise self._diverged(key, stored)
                results.popleft()
                continue
            self.hand(results.popleft())
            handed += 1
            if handed % EVENTS_PER_TURN == 0:
                await asyncio.sleep(0)
        for key, effect in self._progress.effects.items():
            # A failure that is to be tried again may be mended by asking for something else.
            may_be_left = effect.closed or effect.will_retry or self.is_optional(key)
            if key not in self._in_flight.effects and not may_be_left:
                raise self._diverged(key, stored)
        if self.check_state:
            self.check_state()
        self.unasked = self._unclaimed
        self._unclaimed = set()

    def hand(self, event: DecodedEvent) -> None:
        """Give the body one result, or the cancel, and let it run until it is idle."""
        assert self._main is not None
        self.loop.now = max(self.loop.now, event.at)
        if event.kind == RUN_CANCELLING.kind:
            self._main.cancel()
            self._run_until_idle()
            self.has_cleaned_up = not self.finished
        else:
            self._resolve(self._in_flight.effects[event.data["key"]], event)
            self._run_until_idle()

    def _resolve(self, effect: OpenEffect, event: DecodedEvent) -> None:
        self._in_flight.move(effect, ANSWERED)
        effect.future.on_cancel = None  # without the cycle, the garbage collector has far less to do
        if effect.future.done():
            return
        try:
            effect.future.set_result(effect.value(event))
        except Exception as error:
            effect.future.set_exception(error)
            if event.kind in _FAILURES and isinstance(error, PerdureError) and not event.data.get("final"):
                self.failures.append(effect.key)
                self._keys[error] = effect.key

    def _run_until_idle(self) -> None:
        self.loop.run_until_idle()
        if self._main and self._main.done():
            self.finished = self._main
        elif self._has_asked:
            self._has_asked = False
            self.failures_before_last_ask = len(self.failures)

    def causes(self, error: BaseException) -> set[str]:
        """Those of `failures` that are behind this error."""
        ours = (each for each in chain(error) if isinstance(each, PerdureError))
        return {self._keys[each] for each in ours if each in self._keys}

    def stuck(self, error: Exception, stored: Sequence[DecodedEvent]) -> Diverged:
        """The body cannot get as far as the log goes."""
        keys = [event.data["key"] for event in self._progress.stored_results if "key" in event.data]
        keys += sorted(self._unclaimed)
        ahead = _describe(keys[0], stored) if keys else "a cancel"
        return Diverged(f"the log has {ahead}, and the code now stops before that ({error})")

    def drop(self) -> None:
        if self.finished and not self.finished.cancelled():
            self.finished.exception()  # or asyncio would log it as never retrieved
        self.loop.drop()

    def _diverged(self, key: str, stored: Sequence[DecodedEvent]) -> Diverged:
        known = {*self._progress.effects, *(event.data.get("key") for event in self._progress.stored_results)}
        others = [str(effect) for effect in self._in_flight.effects.values() if effect.key not in known]
        if main := self.finished:
            error = None if main.cancelled() else main.exception()
            instead = f"raises {type(error).__name__} ({error}) before that" if error else "ends before that"
        else:
            instead = f"asks for {others[0]} instead" if others else "does not ask for it"
        return Diverged(f"the log has {_describe(key, stored)}, and the code now {instead}")


def _never(key: str) -> bool:
    return False


def _describe(key: str, stored: Sequence[DecodedEvent]) -> str:
    for event in stored:
        if event.data.get("key") == key:
            if event.data.get("tool") and "arguments" in event.data:
                return describe_call(event.data["tool"], event.data["arguments"])
            if "call" in event.data:
                return str(event.data["call"])
    return key
