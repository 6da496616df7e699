"""A durable timer."""

import math

from perdure.fabric.engine.effects.base import BaseEffect, Next
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.engine.wait_queue import Wait
from perdure.fabric.log.events import TIMER_FIRED, TIMER_STARTED, DecodedEvent
from perdure.fabric.log.wording import moment
from perdure.kernel.core.options import MAX_SECONDS


class Timer(BaseEffect):
    """Ends after `delay`, or at the time `until`."""

    def __init__(
        self, scope: RunScope, key: str, delay: float = math.inf, until: float | None = None
    ) -> None:
        super().__init__(scope, key)
        self._delay = min(delay, MAX_SECONDS)
        self._until = until

    def __str__(self) -> str:
        return f"a timer ({self.key})"

    async def prepare(self) -> Next:
        until = self.progress.until
        if until is None:
            until = self.now() + self._delay if self._until is None else self._until
            self.log.record(TIMER_STARTED({"key": self.key, "until": until}))
        await self.wait(Wait(f"a timer, until {moment(max(until, 0))}", until=until))
        return self.log.encode(TIMER_FIRED({"key": self.key}))

    def value(self, event: DecodedEvent) -> None:
        return None
