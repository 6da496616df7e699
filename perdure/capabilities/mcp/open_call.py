"""A call whose request is open, during which a server of the protocol's older revisions may ask questions.

Such a server sends its question on the connection, and waits. The call therefore runs in a task of its own,
which outlives the round that began it. The run parks meanwhile, and a later round brings the answer.
"""

import asyncio
import uuid
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

QUESTION_TIMEOUT = 3600
"""Seconds. The server keeps a request open for all that time, and most give up far sooner."""

CANCELLED = {"action": "cancel"}


class Asked(NamedTuple):
    key: str
    """Tells this question from the call's others, so that a late answer never goes to the next one."""
    params: Any


class OpenCall:
    task: asyncio.Task[Any]
    limit: asyncio.Timeout
    """The call's timeout, which does not run while a person is asked."""

    def __init__(self, caller: tuple[str, str], timeout: float) -> None:
        self.id = uuid.uuid4().hex
        self.caller = caller
        """The tenant, and the caller's id."""
        self.timeout = timeout
        self.asked: Asked | None = None
        self._response: asyncio.Future[dict[str, Any]] | None = None
        self._withdraw: Callable[[], None] | None = None
        self._has_news = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()

    def start(self, sending: Coroutine[Any, Any, Any]) -> None:
        self.task = asyncio.create_task(sending)
        self.task.add_done_callback(self._on_end)

    # What the connection uses.

    async def ask(self, params: Any) -> dict[str, Any]:
        """Wait for the response to a question."""
        loop = asyncio.get_running_loop()
        async with self._one_at_a_time:
            if self.task.done() or self.limit.expired():
                return CANCELLED
            self.limit.reschedule(None)
            self._response = loop.create_future()
            self.asked = Asked(uuid.uuid4().hex, params)
            self._has_news.set()
            try:
                return await asyncio.wait_for(self._response, QUESTION_TIMEOUT)
            except TimeoutError:
                return CANCELLED
            finally:
                self._stop_asking()
                with suppress(RuntimeError):  # the call has ended
                    self.limit.reschedule(loop.time() + self.timeout)

    # What the rounds use.

    async def outcome(self) -> Any:
        """The call's result, or `Asked`. Raises the call's error."""
        try:
            while not (self.task.done() or self.asked):
                self._has_news.clear()
                await self._has_news.wait()
        except asyncio.CancelledError:
            self.drop()
            raise
        return self.task.result() if self.task.done() else self.asked

    def answer(self, key: str, response: dict[str, Any]) -> None:
        if self.asked and self.asked.key == key:
            self._withdraw = None
            self._respond(response)

    def when_moot(self, key: str, withdraw: Callable[[], None]) -> None:
        if self.asked and self.asked.key == key:
            self._withdraw = withdraw
        else:
            withdraw()

    def drop(self) -> None:
        self._withdraw = None
        self.task.cancel()

    def _on_end(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled():
            task.exception()  # no round may come for it, and asyncio would then log it
        self._respond(CANCELLED)
        self._has_news.set()

    def _respond(self, response: dict[str, Any]) -> None:
        if self._response and not self._response.done():
            self._response.set_result(response)
        self._stop_asking()

    def _stop_asking(self) -> None:
        self.asked = None
        if withdraw := self._withdraw:
            self._withdraw = None
            withdraw()
