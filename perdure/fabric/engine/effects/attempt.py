"""Running a tool's code once, and saying what came of it.

An outcome has the shape of a person's decision on a doubt: done, failed or retry. None means unknown.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from perdure.agents.middleware import Masked, Prevented, Replaced, Withheld
from perdure.fabric.dispatch.services import Services
from perdure.fabric.engine.failures import place
from perdure.fabric.engine.risk import is_correction, is_lost_reply
from perdure.fabric.log.ledger import Risk
from perdure.fabric.log.store import Data
from perdure.kernel.core.errors import NotExecuted, OutcomeUnknown
from perdure.kernel.tools.tool import Effect, Tool, ToolContext

RECONCILE_TIMEOUT = 60


class Token:
    """The kernel's `CancellationToken`."""

    cancelled = False
    _event: asyncio.Event | None = None

    def cancel(self) -> None:
        self.cancelled = True
        if self._event:
            self._event.set()

    async def wait(self) -> None:
        if not self.cancelled:
            self._event = self._event or asyncio.Event()
            await self._event.wait()


class Attempt:
    """`stopped` tells the engine's own cancel from one that the tool raised, which is an outcome."""

    def __init__(
        self,
        services: Services,
        tool: Tool,
        invoke: Callable[[ToolContext[Any], Mapping[str, Any]], Awaitable[Any]],
        ctx: ToolContext[Any],
        arguments: Mapping[str, Any],
        stopped: Callable[[], bool],
    ) -> None:
        self._services, self._tool, self._arguments, self._stopped = services, tool, arguments, stopped
        self._invoke, self.ctx = invoke, ctx
        self.cause = ""
        """Why the outcome is unknown."""
        self.straggler: asyncio.Task[Data | None] | None = None
        """A thread that went past the timeout, and may still take effect."""
        self.ended_at: float | None = None
        """When it ended with an unknown outcome."""
        self._task = asyncio.current_task()

    async def invoke(self, retry: bool) -> Data | None:
        """`retry` says whether the tool has a retry left."""
        rules = self._tool.rules
        if rules.timeout is None:
            return await self._outcome(self._invoke(self.ctx, self._arguments), retry)
        if not (rules.blocking and rules.effect is Effect.ONCE):
            return await self._outcome(self._timed(rules.timeout), retry)
        task = asyncio.create_task(self._outcome(self._invoke(self.ctx, self._arguments), retry))
        try:
            await asyncio.wait([task], timeout=rules.timeout)
        except asyncio.CancelledError:
            task.cancel()
            raise
        if task.done():
            return task.result()
        self.cause, self.straggler = f"It took more than its timeout of {rules.timeout:g} s", task
        return None

    async def _timed(self, timeout: float) -> Any:
        try:
            async with asyncio.timeout(timeout) as limit:
                return await self._invoke(self.ctx, self._arguments)
        except TimeoutError:
            if limit.expired():
                raise TimeoutError(f"It took more than its timeout of {timeout:g} s") from None
            raise

    async def _outcome(self, call: Awaitable[Any], retry: bool) -> Data | None:
        try:
            return {"outcome": "done", "result": await call}
        except BaseException as error:
            self._pass_on(error)
            if self._tool.rules.effect is not Effect.ONCE or isinstance(error, NotExecuted):
                outcome = {"outcome": "retry", "backoff": True} if retry else {"outcome": "failed"}
                return {**outcome, **self.failure(error)}
            return self._outcome_of_once(error)

    def _outcome_of_once(self, error: BaseException) -> Data | None:
        """Any error may have come after the effect, unless the tool itself says `NotExecuted`."""
        if isinstance(error, Withheld):
            return {"outcome": "failed", "final": True, **self.failure(error)}
        if isinstance(error, Prevented):
            return {"outcome": "failed", "risk": Risk.NONE, **self.failure(error.__cause__ or error)}
        # Middleware chooses what the caller is shown, and the tool's own error decides the risk.
        own = error.__cause__ or error if isinstance(error, Masked | Replaced) else error
        failure = self.failure(error.error if isinstance(error, Replaced) else own)
        if is_lost_reply(error):
            self.cause = f"It raised {failure['type']} ({failure['message']})"
            self.ended_at = self._services.store.clock.now()
            return None
        risk = Risk.CORRECTION if is_correction(own) else Risk.POSSIBLE
        if isinstance(error, Masked):
            return {"outcome": "done", "result": error.result, "risk": risk, **failure}
        return {"outcome": "failed", "risk": risk, **failure}

    def failure(self, error: BaseException) -> Data:
        return {"type": type(error).__name__, "message": self._services.error_text(error), "at": place(error)}

    def _pass_on(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt) or (not self.straggler and self._stopped()):
            raise error
        # A coroutine is closed from outside its task. Inside it, this is the tool's own error.
        if isinstance(error, GeneratorExit) and not (
            asyncio._get_running_loop() and asyncio.current_task() is self._task
        ):
            raise error

    async def reconcile(self) -> Data | None:
        try:
            async with asyncio.timeout(RECONCILE_TIMEOUT):
                result = await self._tool.reconcile(self.ctx, self._arguments)
        except NotExecuted as error:
            text = self._services.error_text(error) or "The call did not take effect."
            return {"outcome": "retry", "by": "reconcile", "type": "NotExecuted", "message": text}
        except OutcomeUnknown:
            return None
        except BaseException as error:
            self._pass_on(error)
            self.cause = f"reconcile raised {type(error).__name__} ({self._services.error_text(error)})"
            return None
        return {"outcome": "done", "by": "reconcile", "result": result}
