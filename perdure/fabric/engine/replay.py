"""A run's body, and the effects that it has asked for.

Results are handed over one at a time, each when no task of the body is runnable. They are logged in
that order, so handing them over again from the log leads the body to where it was.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import partial
from typing import Any

from perdure.fabric.engine.body import BodyLoop, Future
from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.engine.failures import chain
from perdure.fabric.log.ledger import Fact, Ledger
from perdure.fabric.log.runlog import EVENTS_PER_TURN
from perdure.kernel.core.errors import PerdureError
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.tools.tool import LEAF


class Diverged(Exception):
    """The code no longer does what the log says that it did."""


class Replay:
    def __init__(self, ledger: Ledger, timer: Callable[[float], Effect], strict: bool) -> None:
        self._ledger = ledger
        is_new = not (ledger.replay or ledger.trails)
        self.loop = BodyLoop(ledger.started_at, lambda delay: self.ask(timer(delay)), strict, is_new)
        self.asked: dict[str, Effect] = {}
        """The effects that have no result yet."""
        self.fresh: dict[str, Effect] = {}
        """Those of them that have not been started."""
        self.abandoned: list[Effect] = []
        """Those that the body has stopped waiting for since this was last looked at."""
        self._unclaimed = set(ledger.trails)
        self._main: asyncio.Task[Any] | None = None
        self._asks = self._asks_when_idle = 0
        self._failures: dict[int, tuple[BaseException, str]] = {}
        self.finished: asyncio.Task[Any] | None = None
        """The body's task, once that is done."""

    @property
    def behind(self) -> bool:
        """Whether the log goes on beyond where the body is."""
        return bool(self._ledger.replay or self._unclaimed)

    def ask(self, effect: Effect) -> Future[Any]:
        self.check_inside()
        self._unclaimed.discard(effect.key)
        effect.future = self.loop.create_future()
        effect.future.on_cancel = partial(self.abandoned.append, effect)
        self.asked[effect.key] = self.fresh[effect.key] = effect
        self._asks += 1
        return effect.future

    def check_inside(self) -> None:
        if asyncio._get_running_loop() is not self.loop:
            raise PerdureError(f"A workflow's context was used outside its body, such as in a tool. {LEAF}")
        if self.loop.dropped:
            raise GeneratorExit

    def hand(self, fact: Fact) -> None:
        """Give the body one result, or the cancel, and let it run until it is idle."""
        assert self._main is not None
        self.loop.now = max(self.loop.now, fact.at)
        if fact.kind == Kind.RUN_CANCELLING:
            self._main.cancel()
        else:
            self._resolve(fact)
        self._run()

    def _resolve(self, fact: Fact) -> None:
        effect = self.asked.pop(fact.data["key"])
        self.fresh.pop(effect.key, None)
        effect.future.on_cancel = None  # without the cycle, the garbage collector has far less to do
        if effect.future.done():
            return
        try:
            effect.future.set_result(effect.value(fact))
        except Exception as error:
            effect.future.set_exception(error)
            if fact.kind in (Kind.TOOL_FAILED, Kind.CHILD_FAILED) and not fact.data.get("final"):
                self._failures[id(error)] = error, effect.key

    def _run(self) -> None:
        self.loop.run_until_idle()
        if self._main and self._main.done():
            self.finished = self._main
        elif self._asks > self._asks_when_idle:
            self._asks_when_idle = self._asks
            self._failures.clear()  # the body has acted on them, so they stand

    def died_of(self, error: BaseException) -> list[str]:
        """The failed effects behind this error that a resume can try again."""
        return [self._failures[id(each)][1] for each in chain(error) if id(each) in self._failures]

    async def catch_up(self, body: Coroutine[Any, Any, Any]) -> None:
        """Start the body and hand it every stored result. Raises `Diverged` before anything has happened."""
        self._main = self.loop.create_task(body, context=Context())
        self._run()
        recorded, handed = self._ledger.replay, 0
        while recorded:
            data = recorded[0].data
            if "key" in data and data["key"] not in self.asked:
                raise self._diverged(data["key"])
            self.hand(recorded.popleft())
            if (handed := handed + 1) % EVENTS_PER_TURN == 0:
                await asyncio.sleep(0)
        for key, trail in self._ledger.trails.items():
            # A failure that is to be tried again may be mended by asking for something else.
            if key not in self.asked and not (trail.closed or trail.voided):
                raise self._diverged(key)
        self._unclaimed.clear()

    def _diverged(self, key: str) -> Diverged:
        known = {*self._ledger.trails, *(fact.data.get("key") for fact in self._ledger.replay)}
        others = [str(effect) for effect in self.asked.values() if effect.key not in known]
        if main := self.finished:
            error = None if main.cancelled() else main.exception()
            instead = f"raises {type(error).__name__} ({error}) before that" if error else "ends before that"
        else:
            instead = f"asks for {others[0]} instead" if others else "does not ask for it"
        return Diverged(f"the log has {self._ledger.describe(key)}, and the code now {instead}")

    def stuck(self, error: Exception) -> Diverged:
        """The body cannot get as far as the log goes."""
        keys = [fact.data["key"] for fact in self._ledger.replay if "key" in fact.data]
        ahead = next((self._ledger.describe(key) for key in [*keys, *sorted(self._unclaimed)]), "a cancel")
        return Diverged(f"the log has {ahead}, and the code now stops before that ({error})")

    def drop(self) -> None:
        if self.finished and not self.finished.cancelled():
            self.finished.exception()
        self.loop.drop()
        self.asked.clear()
        self.fresh.clear()
