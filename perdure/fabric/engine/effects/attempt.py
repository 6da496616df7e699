"""Runs a tool's code once, and says what came of it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from perdure.agents.middleware import Masked, Prevented, Replaced, Withheld
from perdure.agents.slots import Slot
from perdure.agents.threads import THREAD_SLOT
from perdure.fabric.engine.errors import place
from perdure.fabric.engine.risk import is_correction, is_lost_reply
from perdure.fabric.log.events import Error, Risk
from perdure.fabric.log.outcomes import Done, Failed, Outcome, TryAgain, Unknown, not_executed
from perdure.fabric.services import Services
from perdure.kernel.core.errors import NotExecuted, OutcomeUnknown
from perdure.kernel.tools.pending import Pending, RemoteTaskFailed
from perdure.kernel.tools.tool import Effect, Tool, ToolContext

RECONCILE_TIMEOUT = 60
"""In seconds. A cancel waits for `reconcile`, so a look-up that hangs must not last for ever."""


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
    def __init__(
        self,
        services: Services,
        tool: Tool,
        invoke: Callable[[ToolContext[Any], Mapping[str, Any]], Awaitable[Any]],
        ctx: ToolContext[Any],
        arguments: Mapping[str, Any],
        is_stopped: Callable[[], bool],
    ) -> None:
        """`is_stopped` tells the engine's own cancel from one that the tool raised, which is an outcome."""
        self.ctx = ctx
        self.straggler: asyncio.Task[Outcome | Unknown] | None = None
        """Waits for a thread that went past the timeout, and may still take effect."""
        self._services = services
        self._tool = tool
        self._invoke = invoke
        self._arguments = arguments
        self._is_stopped = is_stopped
        self._task = asyncio.current_task()

    async def invoke(self, may_retry: bool) -> Outcome | Unknown:
        """Only the outcome of a `once` tool can be unknown. Raises `Pending` if the tool does."""
        rules = self._tool.rules
        if rules.timeout is None:
            return await self._outcome(self._invoke(self.ctx, self._arguments), may_retry)
        if not (rules.blocking and rules.effect is Effect.ONCE):
            return await self._outcome(self._timed(rules.timeout), may_retry)
        # A thread cannot be stopped, so its outcome is still wanted after the timeout.
        task = asyncio.create_task(self._outcome(self._invoke(self.ctx, self._arguments), may_retry))
        try:
            await asyncio.wait([task], timeout=rules.timeout)
        except asyncio.CancelledError:
            task.cancel()
            raise
        if task.done():
            return task.result()
        self.straggler = task
        return Unknown(f"It took more than its timeout of {rules.timeout:g} s")

    async def _timed(self, timeout: float) -> Any:
        try:
            async with asyncio.timeout(timeout) as limit:
                return await self._invoke(self.ctx, self._arguments)
        except TimeoutError:
            if limit.expired():
                raise TimeoutError(f"It took more than its timeout of {timeout:g} s") from None
            raise

    async def _outcome(self, call: Awaitable[Any], may_retry: bool) -> Outcome | Unknown:
        try:
            return Done(await call)
        except Pending:
            raise
        except BaseException as error:
            self._raise_unless_the_tools_own(error)
            if self.ctx.resumed and self.ctx.resumed.under_way and isinstance(error, NotExecuted | Prevented):
                # That speaks for this round alone, and an earlier one has set the work going.
                error = OutcomeUnknown(f"It was begun, and cannot be followed: {error.__cause__ or error}")
            if self._tool.rules.effect is Effect.ONCE and not isinstance(error, NotExecuted):
                return self._outcome_of_once(error)
            return TryAgain(self.error(error), backoff=True) if may_retry else Failed(self.error(error))

    def _outcome_of_once(self, raised: BaseException) -> Outcome | Unknown:
        """Any error may have come after the effect, unless the tool itself says `NotExecuted`."""
        if isinstance(raised, Withheld):
            return Failed({**self.error(raised), "final": True})
        if isinstance(raised, Prevented):
            return Failed({**self.error(raised.__cause__ or raised), "risk": Risk.NONE})
        # Middleware chooses what the caller is shown, and the tool's own error decides the risk.
        own = raised.__cause__ or raised if isinstance(raised, Masked | Replaced) else raised
        error = self.error(raised.error if isinstance(raised, Replaced) else own)
        if is_lost_reply(raised):
            return Unknown(
                f"It raised {error['type']} ({error['message']})", self._services.store.clock.now()
            )
        error["risk"] = Risk.CORRECTION if is_correction(own) else Risk.POSSIBLE
        if isinstance(own, RemoteTaskFailed):
            error["key_is_spent"] = True
        return Done(raised.result, masked=error) if isinstance(raised, Masked) else Failed(error)

    def error(self, raised: BaseException) -> Error:
        return {
            "type": type(raised).__name__,
            "message": self._services.error_text(raised),
            "at": place(raised),
        }

    def _raise_unless_the_tools_own(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt) or (not self.straggler and self._is_stopped()):
            raise error
        # A coroutine is closed from outside its task. Inside it, `GeneratorExit` is the tool's own error.
        is_inside = asyncio._get_running_loop() and asyncio.current_task() is self._task
        if isinstance(error, GeneratorExit) and not is_inside:
            raise error

    async def reconcile(self) -> Done | TryAgain | Unknown:
        THREAD_SLOT.set(Slot(self._services.tool_threads, self.ctx.tenant, self.ctx.run_id))
        try:
            async with asyncio.timeout(RECONCILE_TIMEOUT):
                result = await self._tool.reconcile(self.ctx, self._arguments)
        except NotExecuted as error:
            text = self._services.error_text(error) or "The call did not take effect."
            return TryAgain(not_executed(text), {"by": "reconcile"})
        except OutcomeUnknown:
            return Unknown("")
        except BaseException as error:
            self._raise_unless_the_tools_own(error)
            return Unknown(f"reconcile raised {type(error).__name__} ({self._services.error_text(error)})")
        return Done(result, {"by": "reconcile"})
