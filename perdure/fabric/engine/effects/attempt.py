"""Running a tool's code once, and saying what came of it.

An outcome has the shape of a person's decision on a doubt: done, failed or retry. None means unknown.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from perdure.agents.middleware import Withheld
from perdure.fabric.dispatch.services import Services
from perdure.fabric.engine.failures import leaves_outcome_unknown, place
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
            failure = self.failure(error)
            if isinstance(error, Withheld):
                return {"outcome": "failed", "final": True, **failure}
            safe = self._tool.rules.effect is not Effect.ONCE or isinstance(error, NotExecuted)
            if not safe and leaves_outcome_unknown(error):
                self.cause = f"It raised {failure['type']} ({failure['message']})"
                return None
            return (
                {"outcome": "retry", "backoff": True, **failure}
                if safe and retry
                else {"outcome": "failed", **failure}
            )

    def failure(self, error: BaseException) -> Data:
        return {"type": type(error).__name__, "message": self._services.error_text(error), "at": place(error)}

    def _pass_on(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt | GeneratorExit) or (not self.straggler and self._stopped()):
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
