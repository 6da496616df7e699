"""A durable timer."""

import math
from typing import TYPE_CHECKING

from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.log.changes import Draft
from perdure.fabric.log.ledger import Fact
from perdure.fabric.log.wording import moment
from perdure.kernel.core.options import MAX_SECONDS
from perdure.kernel.messaging.events import EventKind as Kind

if TYPE_CHECKING:
    from perdure.fabric.engine.execution import Execution


class Timer(Effect):
    def __init__(
        self, execution: "Execution", key: str, delay: float = math.inf, until: float | None = None
    ) -> None:
        super().__init__(execution, key)
        self._delay, self._until = min(delay, MAX_SECONDS), until

    def __str__(self) -> str:
        return f"a timer ({self.key})"

    async def perform(self) -> Draft:
        until = self.trail.until
        if until is None:
            until = self.now() + self._delay if self._until is None else self._until
            self.log.record(Kind.TIMER_STARTED, key=self.key, until=until)
        await self.wait(f"a timer, until {moment(max(until, 0))}", until=until)
        return self.log.draft(Kind.TIMER_FIRED, {"key": self.key})

    def value(self, fact: Fact) -> None:
        return None
