"""One call of a tool: attempts behind the barrier, and doubts."""

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from perdure.agents.bindings import Binding, binding_of
from perdure.agents.delegation import Handoff
from perdure.agents.middleware import through_tool
from perdure.agents.threads import ONCE_THREADS
from perdure.agents.tool import FunctionTool
from perdure.fabric.dispatch import asking
from perdure.fabric.dispatch.outcomes import idempotency_key, report_end, result_event, settle_doubt
from perdure.fabric.engine.effects.attempt import Attempt, Token
from perdure.fabric.engine.effects.doubt import EarlierAttempt, OwnAttempt
from perdure.fabric.engine.effects.gated import GatedCall
from perdure.fabric.engine.effects.stopped_child import read_stopped_children, wait_for_children_given_up
from perdure.fabric.engine.effects.transaction import ROLLED_BACK, transact
from perdure.fabric.log.changes import Draft
from perdure.fabric.log.ledger import Fact
from perdure.fabric.log.runlog import LeaseLost
from perdure.fabric.log.store import Data
from perdure.fabric.log.unconfirmed import UnconfirmedCall
from perdure.fabric.log.wording import moment
from perdure.kernel.agent.bounds import Retry
from perdure.kernel.core.errors import ToolFailed
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.tools import tool as kernel
from perdure.kernel.tools.tool import Tool, ToolContext

if TYPE_CHECKING:
    from perdure.fabric.engine.execution import Execution

ONCE, READ, TRANSACTION = kernel.Effect.ONCE, kernel.Effect.READ, kernel.Effect.TRANSACTION

_NOT_STARTED: Data = {"outcome": "retry", "type": "NotExecuted", "message": "Stopped before it began."}


class ToolCall(GatedCall[Tool]):
    def __init__(
        self,
        execution: "Execution",
        key: str,
        tool: Tool | ToolFailed,
        arguments: Data,
        pauses: Retry,
        call_id: str = "",
    ) -> None:
        super().__init__(execution, key, tool, arguments, call_id)
        self._pauses = pauses
        self._token: Token | None = None
        self._last: Attempt | None = None
        self._began: float | None = None
        self._binding: Binding | None = None
        if not call_id and isinstance(tool, FunctionTool) and tool.rules.effect is ONCE:
            self._binding = binding_of(tool.fn)
        if self._binding:
            self.log.ledger.unconfirmed.bindings[key] = self._binding

    def _value(self, fact: Fact) -> Any:
        if fact.kind == Kind.TOOL_FAILED:
            raise ToolFailed(self.name, fact.data["type"], fact.data["message"])
        if self._binding and "unconfirmed" not in fact.data:
            del self.log.ledger.unconfirmed.bindings[self.key]
        for call in fact.data.get("unconfirmed", ()):
            if call.get("done") and call["key"] == self.key:  # the body gave it up, and was resumed since
                self.log.ledger.unconfirmed.settle(call["id"])
        return self.log.values.restore_result(fact.data["result"], self._returns)

    @property
    def _returns(self) -> Any:
        """The type that its caller expects. A model is only shown the result."""
        typed = isinstance(self._tool, FunctionTool) and not self._call_id
        return cast(FunctionTool[..., Any], self._tool).signature.returns if typed else Any

    @property
    def _expected(self) -> Any:
        """The type of result that a person must give for a doubt. Runs of format 1 take any."""
        return self._returns if self.log.values.fixes else Any

    def interrupt(self) -> None:
        if self._token:
            self._token.cancel()

    @property
    def unsettled(self) -> bool:
        return self._in_doubt and not self.trail.request

    @property
    def _in_doubt(self) -> bool:
        trail = self.trail
        if trail.running is None:
            return False
        # If a deploy changed `effect=`, the stricter one applies.
        now_once = not isinstance(self._tool, ToolFailed) and self._tool.rules.effect is ONCE
        return trail.running in (ONCE, TRANSACTION) or now_once or trail.request is not None

    async def perform(self) -> Draft:
        if trail := self._trails.get(self.key):
            trail.as_asked = self._normalized()
        while True:
            try:
                if self._in_doubt:
                    outcome: Data | None = await self._recover()
                elif earlier := (self.trail.request or {}).get("about"):
                    outcome = await self._settle(earlier)
                else:
                    outcome = await self._try()
            except ToolFailed as refusal:
                outcome = {"outcome": "failed", **self._refused(refusal)}
            if outcome and (result := self._conclude(outcome)):
                return result

    async def _try(self) -> Data | None:
        if until := self.trail.until:
            await self.wait(f"a timer, to try {self.name} again at {moment(until)}", until=until)
        if self.log.timed_since is not None:
            await self.execution.allowance.check("seconds")
        tool = await self._authorize()
        number = self.trail.attempt + 1
        key = idempotency_key(self.log, self.trail)
        attempt = await self._attempt(tool, self._arguments, key, number)
        once = tool.rules.effect is ONCE
        if once and self._call_id:
            await self.execution.conversation.earlier()  # the thread's earlier runs may have left calls
        if once and self.execution.given_up:
            await wait_for_children_given_up(self)
        notes_added = self.log.ledger.unconfirmed.notes_added
        if once and self.log.ledger.unconfirmed.unread_notes:
            await read_stopped_children(self, self.fingerprints())
        await self.proceed()
        # Nothing is awaited from here to the intent, or a call could become unconfirmed unnoticed.
        if once and (self.log.ledger.unconfirmed or self.execution.given_up):
            if self.log.ledger.unconfirmed.notes_added != notes_added:
                return None  # a child was stopped meanwhile
            if ahead := self._equal_call_in_flight():
                await self.wait_for(ahead, f"an equal call of {self.name}, which is still running")
                return None
            if earlier := self.log.ledger.unconfirmed.repeated_by(
                self.name, self.fingerprints(), self._is_other
            ):
                return await self._settle(earlier)
        self._record_intent(tool, number)
        if once:
            return await self._once(attempt, tool)
        if tool.rules.effect is TRANSACTION:
            self.execution.protected.add(self)
            if not await self._barrier():
                return _NOT_STARTED
            return await transact(self, attempt, lambda: self._invoke(attempt, tool), tool.rules.retries)
        if tool.rules.effect is not READ and not await self._barrier():
            return _NOT_STARTED
        return await self._invoke(attempt, tool)

    def _record_intent(self, tool: Tool, number: int) -> None:
        log, before = self.log, self.log.end
        intent = {
            "key": self.key,
            "tool": self.name,
            "arguments": self._arguments,
            "effect": str(tool.rules.effect),
            "attempt": number,
            "epoch": log.run.epoch,
            **self._verdict,
        }
        if tool.rules.effect is ONCE:
            intent["worker"] = log.run.worker if self.execution.services.shows_presence else None
        log.append(log.draft(Kind.TOOL_STARTED, intent))
        self.trail.intent_after = before
        self.trail.as_asked = self._normalized()

    def _is_other(self, earlier: UnconfirmedCall) -> bool:
        return earlier["run"] == self.log.run.id and self._is_bound_otherwise(earlier["key"])

    def _is_bound_otherwise(self, key: str) -> bool:
        """Whether this run's call with that key went to another object, such as another account's client."""
        theirs = self.log.ledger.unconfirmed.bindings.get(key)
        return bool(self._binding and theirs and self._binding.differs(theirs))

    def _equal_call_in_flight(self) -> str | None:
        """The key of one that the body has stopped waiting for, as after a timeout of its own."""
        for other in self.execution.given_up.values():
            same_tool = isinstance(other, ToolCall) and other.name == self.name
            same_tool = same_tool and not self._is_bound_otherwise(other.key)
            if same_tool and not set(self.fingerprints()).isdisjoint(cast(ToolCall, other).fingerprints()):
                return other.key
        return None

    async def _settle(self, earlier: UnconfirmedCall) -> Data | None:
        """Settle the call that this one would repeat. None means that another call has done so."""
        asker = self.log.ledger.unconfirmed.askers.get(earlier["id"], self.key)
        if asker != self.key and asker in self.execution.replay.asked:
            await self.wait_for(asker, f"an earlier call of {self.name} to be settled")
            return None
        self.log.ledger.unconfirmed.askers[earlier["id"]] = self.key
        equal = not set(earlier["fingerprints"]).isdisjoint(self.fingerprints())
        outcome = await EarlierAttempt(
            self, earlier, equal, self._reconciler, self._quiet, self._expected
        ).outcome()
        return self.log.ledger.unconfirmed.in_place_of_note(earlier, outcome)

    async def _once(self, attempt: Attempt, tool: Tool) -> Data | None:
        """Nothing interrupts this, and its outcome reaches the run even if the lease is lost."""
        execution, which = self.execution, self.trail.attempt_id
        execution.protected.add(self)
        ONCE_THREADS.set(execution.services.once_threads)
        try:
            outcome = await self._invoke(attempt, tool) if await self._barrier() else _NOT_STARTED
        except LeaseLost:
            execution.keep_outcome(which, _NOT_STARTED)
            raise
        if attempt.straggler:
            doubt = asking.outcome_subject(self.log, which)
            execution.services.adopt(asyncio.create_task(self._follow(attempt.straggler, doubt)))
        else:
            execution.keep_outcome(which, outcome)
        if not self.log.held:
            raise LeaseLost
        self._last = None if outcome else attempt
        return outcome

    async def _invoke(self, attempt: Attempt, tool: Tool) -> Data | None:
        self._began = time.perf_counter()
        call = attempt.invoke(retry=self.trail.failures < tool.rules.retries)
        outcome = await (self.log.observer.tool(call, self.trail) if self.log.observer else call)
        if not outcome or outcome["outcome"] != "done":
            self.interrupt()  # a thread that went past its timeout can still see this
        return outcome

    async def _follow(self, straggler: asyncio.Task[Data | None], doubt: str) -> None:
        if outcome := await straggler:
            await settle_doubt(self.log.store, self.log.run, doubt, outcome)
        else:
            await report_end(self.log.store, self.log.run, doubt)

    async def _barrier(self) -> bool:
        """Commit the intent. Gives whether the tool may start."""
        while True:
            began = time.monotonic()
            await self.log.commit()
            if self.log.mailbox.behind:
                await self.log.mailbox.read()
                # A client that ends the run by force takes its message away, and only a commit shows that.
                await self.log.commit()
            # A worker that was paused meanwhile may have lost the run, so it asks again.
            sure = self.execution.services.leases_held_since(began) or time.monotonic() - began < 0.05
            if sure or self.trail.running != ONCE:
                return not (self.abandoned or self.execution.cancelling)

    async def _attempt(self, tool: Tool, arguments: Data, key: str, number: int) -> Attempt:
        meta, self._token = self.execution.meta, Token()
        tool = self.execution.services.instrument(tool)
        layers = self.execution.governance.layers(self.agent, "tool")
        invoke = partial(through_tool, layers, tool, bool(self.trail.approvals)) if layers else tool.invoke
        ctx = ToolContext(
            meta.run_id,
            meta.tenant,
            meta.thread,
            meta.caller,
            meta.metadata,
            agent=meta.agent,
            in_group=meta.in_group,
            host=meta.host,
            idempotency_key=key,
            attempt=number,
            deps=await self.execution.deps(),
            cancellation=self._token,
        )
        return Attempt(
            self.execution.services,
            tool,
            invoke,
            ctx,
            self._restored(tool, arguments),
            lambda: self.stopped,
        )

    async def _recover(self) -> Data:
        """The outcome of the attempt in doubt."""
        if self.trail.running == TRANSACTION:  # its result was committed with its writes, or neither was
            return self.log.take(asking.outcome_subject(self.log, self.trail.attempt_id)) or ROLLED_BACK
        retries = 0 if isinstance(self._tool, ToolFailed) else self._tool.rules.retries
        return await OwnAttempt(
            self, self._reconciler, self._quiet, retries, self._last, self._expected
        ).outcome()

    @property
    def _quiet(self) -> float:
        if isinstance(self._tool, ToolFailed):
            return 0
        return self.execution.services.instrument(self._tool).rules.quiet

    async def _reconciler(self, arguments: Data, key: str, number: int) -> Attempt | None:
        if isinstance(self._tool, ToolFailed):
            return None
        try:
            return await self._attempt(self._tool, arguments, key, number)
        except ToolFailed:  # a deploy has changed its parameters
            return None

    def _conclude(self, outcome: Data) -> Draft | None:
        """The event that ends the call, or None if it is to be tried again."""
        trail = self.trail
        if outcome["outcome"] == "retry":
            until = self.now() + self._pauses.pause(trail.failures + 1) if outcome.get("backoff") else None
            why = {name: value for name, value in outcome.items() if name not in ("outcome", "backoff")}
            self.log.record(
                Kind.TOOL_RETRYING, key=self.key, tool=self.name, attempt=trail.attempt, until=until, **why
            )
            self.execution.unprotect(self)
            return None
        more = self._labels()
        if isinstance(self._tool, Handoff) and outcome["outcome"] == "done":
            more["speaker"] = self._tool.target
        if self._began is not None:
            more["seconds"] = round((time.perf_counter() - self._began) * 1000) / 1000
        unseen = self.abandoned and not self._call_id
        return result_event(self.log, trail, outcome, more, unseen, self._returns)
