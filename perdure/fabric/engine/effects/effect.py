"""A recorded step. The body asks for it on its own loop, and it is performed on the real one."""

import asyncio
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from perdure.fabric.engine.body import Future
from perdure.fabric.engine.waits import Wait
from perdure.fabric.log.changes import Draft
from perdure.fabric.log.ledger import Fact, Trail
from perdure.fabric.log.store import Data

if TYPE_CHECKING:
    from perdure.fabric.engine.execution import Execution


class Abandoned(Exception):
    """The body no longer wants this effect, and the effect has reached a point where it can stop."""


class Effect(ABC):
    """It may be stopped and performed again on another worker, so it starts from its `trail`."""

    future: Future[Any]
    starts_child = False

    def __init__(self, execution: "Execution", key: str) -> None:
        self.execution, self.log, self.key = execution, execution.log, key
        self._trails = self.log.ledger.trails
        self.task: asyncio.Task[None] | None = None
        self.abandoned = False
        self.stopped = False
        """The engine has cancelled its task."""

    @abstractmethod
    async def perform(self) -> Draft:
        """Do the work, and give the event that ends it."""

    @abstractmethod
    def value(self, fact: Fact) -> Any:
        """What the body gets for that event, live or on replay. It may raise."""

    def interrupt(self) -> None:  # noqa: B027
        """Its result is no longer wanted."""

    def __str__(self) -> str:
        return self.key

    @property
    def trail(self) -> Trail:
        return self._trails.get(self.key) or Trail(self.key)

    @property
    def unsettled(self) -> bool:
        """Whether an earlier worker left something that must be looked into, wanted or not."""
        return False

    def now(self) -> float:
        return self.log.store.clock.now()

    async def wait(
        self,
        reason: str,
        *,
        subject: str | None = None,
        until: float | None = None,
        blocks: bool = False,
        take: bool = True,
    ) -> Data | None:
        """The next message on `subject`, or None once `until` has come. The run may park meanwhile.

        Without `take`, the message stays unread.
        """
        while True:
            if self.abandoned:
                raise Abandoned
            over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self.execution.suspend(self, Wait(self.key, subject, until, reason, blocks, over))
            await over
            expired = until is not None and until <= self.now()
            mail = self.log.mailbox.peek(subject)
            if subject and mail and not (expired and until is not None and mail.at > until):
                return self.log.take(subject) if take else mail.data
            if expired:
                return None

    async def wait_for(self, key: str, reason: str) -> None:
        """Wait until the effect with that key has a result or is closed. The run may park meanwhile."""
        while key in self.execution.replay.asked:
            if self.abandoned:
                raise Abandoned
            over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self.execution.suspend(self, Wait(self.key, None, None, reason, False, over, after=key))
            await over

    async def proceed(self) -> None:
        """Hold new work back while a cancel is on its way to the body, or the worker is leaving."""
        if self.execution.services.policy_check.is_stale:
            await self.execution.services.policy_check.renew()  # the worker leaves a run that it may not have
        if self.log.mailbox.behind:
            await self.log.mailbox.read()
        if self.abandoned or self.execution.holding:
            await self.wait("its turn", until=0)
