"""One call of a tool, from the body's asking to the event that ends it.

A call has attempts. Each is prepared here, and taken through the gate by `BaseEffect._act`:

1. `prepare` validates the arguments, asks the policies, and waits for approvals. A `once` call also waits
   until any unconfirmed call that it would repeat is settled (`repeats.py`). Last, it waits for a thread or
   a connection, if it needs one. No intent is logged yet, so a cancel ends that, and a crash leaves no doubt.
2. `_record_intent` logs `tool.started`. Unless the tool only reads, the gate then commits that.
3. `_invoke` runs the tool's code.
4. `_conclude` turns the outcome into the call's last event, or logs that there will be another attempt.

So after a crash the log says which is true. With no intent, the attempt never began. With an intent and no
outcome, it may have: a `read` or `idempotent` tool then runs again, and a `once` tool is in doubt. The one
exception is an attempt that another system is known to have taken on, which is followed (see `rounds.py`).
"""

import asyncio
import time
from collections.abc import Awaitable
from functools import cached_property, partial
from typing import Any, cast

from perdure.agents.bindings import binding_of
from perdure.agents.delegation import Handoff
from perdure.agents.middleware import through_tool
from perdure.agents.searches import SEARCHES, Search
from perdure.agents.slots import Slot
from perdure.agents.threads import ONCE_THREADS, THREAD_SLOT
from perdure.agents.tool import FunctionTool
from perdure.agents.values import unvalidated
from perdure.fabric.engine.effects import recorded, repeats, rewound
from perdure.fabric.engine.effects.attempt import Attempt, Token
from perdure.fabric.engine.effects.base import Abandoned, Action, Next
from perdure.fabric.engine.effects.call import Call
from perdure.fabric.engine.effects.doubt import DoubtRules, OwnAttempt, wait_for_person
from perdure.fabric.engine.effects.live_progress import LiveProgress
from perdure.fabric.engine.effects.rounds import Rounds
from perdure.fabric.engine.effects.transaction import delivered_outcome, no_connection, transact
from perdure.fabric.engine.in_flight import GIVEN_UP, OVER
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.engine.wait_queue import Wait
from perdure.fabric.log import events, requests, restore_hold
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.events import DecodedEvent
from perdure.fabric.log.late_results import send_outcome
from perdure.fabric.log.made_calls import MadeCall
from perdure.fabric.log.outcomes import Done, Failed, Outcome, TryAgain, Unknown, not_executed
from perdure.fabric.log.pipeline import LeaseLost
from perdure.fabric.log.results import idempotency_key, result_event
from perdure.fabric.log.unconfirmed import UnconfirmedCall
from perdure.fabric.log.wording import moment
from perdure.fabric.recordings.answers import RecordedAnswers
from perdure.fabric.storage.store import Data, logger
from perdure.fabric.telemetry.counting import count_searches
from perdure.kernel.agent.bounds import Retry
from perdure.kernel.core.commands import in_tenant
from perdure.kernel.core.errors import ToolFailed
from perdure.kernel.tools.pending import Pending, Resumed
from perdure.kernel.tools.tool import Effect, Tool, ToolContext

ONCE = Effect.ONCE
READ = Effect.READ
TRANSACTION = Effect.TRANSACTION

CANCEL_TIMEOUT = 10
"""The seconds that a tool gets to tell another system to stop. A worker's exit waits for that."""


class ToolCall(Call[Tool]):
    """`pauses` are those between attempts."""

    expected_errors = (ToolFailed,)
    _live: LiveProgress
    """That of the attempt which was prepared last."""
    _searches: list[Search] | None = None
    """What the last attempt has searched for."""

    def __init__(
        self,
        scope: RunScope,
        key: str,
        tool: Tool | ToolFailed,
        arguments: Data,
        pauses: Retry,
        call_id: str = "",
    ) -> None:
        super().__init__(scope, key, tool, arguments, call_id)
        self._pauses = pauses
        self._token: Token | None = None
        self._unknown: Unknown | None = None
        """What came of this worker's last attempt, if that is in doubt."""
        self._began: float | None = None
        self._last_report: events.Report | None = None
        self._notes_read = 0
        """How many notes of stopped children there were when `prepare` read them."""
        binding = None
        if not call_id and isinstance(tool, FunctionTool) and tool.rules.effect is ONCE:
            binding = binding_of(tool.fn)
        if binding:
            self.log.progress.unconfirmed.bindings[key] = binding

    @cached_property
    def _rounds(self) -> Rounds:
        return Rounds(self)

    # 1. Preparing an attempt.

    async def prepare(self) -> Next:
        if (answers := self.scope.services.recorded) and not self._is_the_runtimes_own():
            return await self._answer_from(answers)
        progress = self.progress
        progress.as_asked = self._as_asked()
        if progress.running and self._in_doubt:
            return self._conclude(await self._recover())
        if progress.pending:
            await self._rounds.wait()
            if progress.is_under_way:
                return await self._next_round()
        if progress.request and "about" in progress.request:
            return await self._settle_earlier(progress.request["about"])
        if until := progress.until:
            await self.wait(Wait(f"a timer, to try {self.name} again at {moment(until)}", until=until))
        if self.scope.budget.counts_seconds:
            await self.scope.budget.check("seconds")
        tool = self._valid_tool()
        if ask_for_approval := await self._authorize(tool):
            return ask_for_approval
        progress = self.progress
        if self._comparison.done:
            return self._recorded_result(self._comparison)
        if (made := self._comparison.unfinished) and (
            made.note or made.idempotency_key != progress.idempotency_key
        ):
            return await self._go_on_as(made)
        resumed = self._rounds.resumed if progress.pending else None
        key = idempotency_key(self.log, progress)
        if first_state := getattr(tool, "first_state", None):
            is_retry = bool(progress.attempt or progress.idempotency_key)
            resumed = Resumed(first_state(key, is_retry))
        attempt = await self._attempt(tool, self._arguments, key, progress.attempt + 1, resumed)
        effect = tool.rules.effect
        if effect is ONCE:
            self._notes_read = await repeats.load_unconfirmed(self, bool(self._call_id))
            if ahead := repeats.call_in_the_way(self):
                await self.wait_for(ahead, f"an earlier call, which {self.name} might repeat")
                return None
            if earlier := repeats.repeated(self):
                return await self._settle_earlier(earlier)
        slot = None
        if tool.rules.blocking:
            slot = Slot(self.scope.services.tool_threads, attempt.ctx.tenant, attempt.ctx.run_id)
            THREAD_SLOT.set(slot)
            await slot.hold()
        elif effect is TRANSACTION:
            slot = Slot(self.scope.services.tool_connections, attempt.ctx.tenant, attempt.ctx.run_id)
            try:
                async with asyncio.timeout(tool.rules.timeout):
                    await slot.hold()
            except TimeoutError:
                return self._conclude(no_connection(tool.rules, progress))
        return Action(
            partial(self._invoke, attempt, tool),
            partial(self._record_intent, attempt, tool),
            partial(self._not_started, tool),
            needs_barrier=effect is not READ,
            uninterruptible=effect is ONCE or effect is TRANSACTION,
            slot=slot,
        )

    async def _attempt(
        self, tool: Tool, arguments: Data, key: str, number: int, resumed: Resumed | None = None
    ) -> Attempt:
        scope = self.scope
        meta = scope.meta
        self._token = Token()
        tool = scope.services.instrumented(tool)
        layers = scope.policies.layers(self.agent, "tool")
        invoke = partial(through_tool, layers, tool, bool(self.progress.approvals)) if layers else tool.invoke
        self._live = LiveProgress(self.log, scope.services.redactor.redact)
        withheld = bool(layers) and not all(each.live_progress for each in layers)
        if resumed and resumed.under_way and not self.progress.intent_after:
            withheld = True  # a report names its intent, which only the worker that logged it knows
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
            deps=await scope.deps(),
            cancellation=self._token,
            on_progress=None if withheld else self._live.report,
            resumed=resumed,
        )
        return Attempt(
            scope.services, tool, invoke, ctx, self._restore(tool, arguments), lambda: self.phase in OVER
        )

    # 2. The intent.

    def _record_intent(self, attempt: Attempt, tool: Tool) -> bool:
        log = self.log
        intent: events.ToolStarted = {
            "key": self.key,
            "tool": self.name,
            "arguments": self._arguments,
            "effect": str(tool.rules.effect),
            "attempt": attempt.ctx.attempt,
            "epoch": log.run.epoch,
            **self._verdict,
            **self._intent_labels(),
        }
        if tool.rules.effect is ONCE:
            # The gate may have waited, and a call that this one would repeat may have failed meanwhile.
            has_new_notes = log.progress.unconfirmed.notes_added != self._notes_read
            if has_new_notes or repeats.call_in_the_way(self) or repeats.repeated(self):
                return False
            intent["worker"] = log.run.worker if self.scope.services.shows_presence else None
        if len(intent["arguments"]) > len(self._asked) and not self.progress.edited:
            intent["defaults"] = [name for name in intent["arguments"] if name not in self._asked]
        if attempt.ctx.resumed and hasattr(tool, "first_state"):
            intent["pending"] = self._rounds.first(attempt.ctx.resumed.state)
        before = log.end
        log.record(events.TOOL_STARTED(intent))
        progress = self.progress
        progress.intent_after = before
        progress.as_asked = self._as_asked()
        if tool.rules.effect is ONCE and restore_hold.is_held(log):
            # The intent stands for the attempt that the database may have lost, and the tool is not called.
            requests.open_doubt_after_restore(log, progress, self._doubt_rules().returns)
            return False
        return True

    def _intent_labels(self) -> events.OfAModel:
        return {}

    # 3. The tool's code.

    async def _invoke(self, attempt: Attempt, tool: Tool) -> PendingEvent | None:
        effect = tool.rules.effect
        if effect is TRANSACTION:
            run_tool = partial(self._run_tool, attempt, tool)
            return self._conclude(
                await transact(self.log, self.progress, attempt, run_tool, tool.rules.retries)
            )
        if effect is ONCE:
            ONCE_THREADS.set(self.scope.services.once_threads)
        try:
            outcome = await self._run_tool(attempt, tool)
        except Pending as pending:
            await self._end_round(pending)
            return None
        if attempt.straggler:
            doubt = requests.outcome_subject(self.log, self.progress.attempt_id)
            self.scope.services.adopt(asyncio.create_task(self._follow(attempt.straggler, doubt)))
        elif effect is ONCE:
            self.scope.late_results.keep(self.progress.attempt_id, outcome)
        return self._conclude(outcome)

    def _not_started(self, tool: Tool) -> PendingEvent | None:
        """Withdraws the intent. A body that shields the call from its cancel still gets another attempt."""
        outcome = TryAgain(not_executed("Stopped before it began."))
        if tool.rules.effect is ONCE:
            self.scope.late_results.keep(self.progress.attempt_id, outcome)
        return self._conclude(outcome)

    async def _run_tool(self, attempt: Attempt, tool: Tool) -> Outcome | Unknown:
        progress = self.progress
        is_later_round = attempt.ctx.resumed is not None and attempt.ctx.resumed.under_way
        self._began = None if is_later_round else time.perf_counter()
        tracer = None if is_later_round else self.scope.tracer  # an attempt has one span
        self._searches = []
        SEARCHES.set(self._searches)
        call = attempt.invoke(may_retry=progress.failures < tool.rules.retries)
        self._live.open(progress.intent_after + 1)
        try:
            outcome = await (tracer.tool(call, progress) if tracer else call)
        finally:
            self._last_report = self._live.close()
        if not isinstance(outcome, Done):
            self.interrupt()  # a thread that went past its timeout can still see this
        return outcome

    async def _follow(self, straggler: asyncio.Task[Outcome | Unknown], doubt: str) -> None:
        await send_outcome(self.log.store, self.log.run, doubt, await straggler)

    def interrupt(self) -> None:
        if self._token:
            self._token.cancel()

    # Further rounds, if the tool has raised `Pending`.

    async def _end_round(self, pending: Pending) -> None:
        if not self.log.held:
            raise LeaseLost  # the next worker goes by the last round that was logged
        if self.phase in OVER:
            raise Abandoned
        under_way = pending.under_way or self.progress.is_under_way
        if not under_way:
            self._record_retry(TryAgain(not_executed(f"It waits for {pending.reason}.")))
        await self._rounds.record(pending, under_way)
        self.yield_to_cancel()

    async def _next_round(self) -> Action:
        """The call has been judged and has begun, so it needs neither a verdict nor an intent."""
        progress = self.progress
        tool = self._valid_tool()
        resumed = self._rounds.resumed
        key = idempotency_key(self.log, progress)
        attempt = await self._attempt(tool, self._arguments, key, progress.attempt, resumed)
        invoke = partial(self._invoke, attempt, tool)
        if not self._rounds.next_acts:
            return Action(invoke, needs_barrier=False)

        def not_started() -> None:
            self._rounds.record_begun(resumed is not None and resumed.interrupted)
            self.yield_to_cancel()

        begin = partial(self._rounds.record_begun, True)
        return Action(invoke, begin, not_started, uninterruptible=tool.rules.effect is ONCE)

    def on_close(self) -> None:
        progress = self.progress
        if progress.is_under_way and not isinstance(self.tool, ToolFailed) and hasattr(self.tool, "cancel"):
            key = idempotency_key(self.log, progress)
            attempt = self._attempt(self.tool, self._arguments, key, progress.attempt, self._rounds.resumed)
            self.scope.services.adopt(asyncio.create_task(self._cancel(self.tool, attempt)))

    async def _cancel(self, tool: Any, attempt: Awaitable[Attempt]) -> None:
        try:
            async with asyncio.timeout(CANCEL_TIMEOUT):
                await tool.cancel((await attempt).ctx)
        except Exception as error:
            run = in_tenant(self.log.run.id, self.log.run.tenant)
            logger.warning("Run %s could not cancel its call of %s: %s", run, self.name, error)

    # 4. The outcome.

    def _conclude(self, outcome: Outcome | Unknown) -> PendingEvent | None:
        """The event that ends the call, or None if it goes on."""
        if not self.log.held:
            raise LeaseLost  # the driver sends the outcome as a late result
        self._unknown = None
        match outcome:
            case Done() | Failed():
                return self._last_event(outcome)
            case TryAgain():
                self._record_retry(outcome)
                self.yield_to_cancel()
            case Unknown():
                self._unknown = outcome  # the intent stands with no outcome, so the call is in doubt
        return None

    def on_error(self, error: ToolFailed) -> PendingEvent | None:
        if self.progress.is_under_way and self.progress.running == ONCE and not self._unknown:
            # Its tool has gone or changed, which does not stop the work that the other system has taken on.
            return self._conclude(Unknown(f"It was begun, and cannot be followed: {error.message}"))
        return self._conclude(Failed(self._refused(error)))

    def _record_retry(self, outcome: TryAgain) -> None:
        progress = self.progress
        retrying: events.ToolRetrying = {
            "key": self.key,
            "tool": self.name,
            "attempt": progress.attempt,
            "until": self.now() + self._pauses.pause(progress.failures + 1) if outcome.backoff else None,
            **outcome.error,
            **outcome.remarks,
            **outcome.same_as_before,
        }
        self._add_last_report(retrying)
        self.log.record(events.TOOL_RETRYING(retrying))

    def _add_last_report(self, labels: events.Labels) -> None:
        if self._last_report:
            labels["progress"] = self._last_report
            self._last_report = None

    def _last_event(self, outcome: Done | Failed) -> PendingEvent:
        progress = self.progress
        progress.tool = self.name  # a call that was refused has no event yet
        labels = self._labels()
        if isinstance(self.tool, Handoff) and isinstance(outcome, Done):
            labels["speaker"] = self.tool.target
        if self._began is not None:
            labels["seconds"] = round((time.perf_counter() - self._began) * 1000) / 1000
        self._add_last_report(labels)
        if self._searches:
            labels["searches"] = self._searches
            count_searches(self.log.store, self.log.run, self._searches)
        unseen = self.phase is GIVEN_UP and not self._goes_to_a_model
        return result_event(self.log, progress, outcome, labels, unseen, self._returns)

    @property
    def _goes_to_a_model(self) -> bool:
        """Whether a model is shown the result, even if the body has stopped waiting for it."""
        return bool(self._call_id)

    def _workflow_value(self, event: DecodedEvent) -> Any:
        if failed := events.TOOL_FAILED.of(event):
            raise ToolFailed(self.name, failed["type"], failed["message"])
        completed = cast(events.ToolCompleted, event.data)
        unconfirmed = self.log.progress.unconfirmed
        if unconfirmed.bindings and "unconfirmed" not in completed:
            unconfirmed.bindings.pop(self.key, None)
        for call in completed.get("unconfirmed", ()):
            if call.get("done") and call["key"] == self.key:  # the body gave it up, and was resumed since
                unconfirmed.settle(call["id"])
        return self.log.values.restore_result(completed["result"], self._returns)

    @property
    def _returns(self) -> Any:
        """The type that the caller expects. A model is only shown the result."""
        tool = self.tool
        return tool.signature.returns if not self._call_id and isinstance(tool, FunctionTool) else Any

    # In an evaluation. No `Attempt` is made, and only an `Attempt` can reach a tool's code.

    def _is_the_runtimes_own(self) -> bool:
        return type(self.tool) is Handoff or self.tool is self.scope.prompt.reader

    async def _answer_from(self, answers: RecordedAnswers) -> Next:
        if not self.progress.running:
            if ask_for_approval := await self._authorize(self._valid_tool()):
                return ask_for_approval
            intent: events.ToolStarted = {
                "key": self.key,
                "tool": self.name,
                "arguments": self._arguments,
                "effect": str(READ),  # as nothing happens, nothing can be in doubt
                "attempt": self.progress.attempt + 1,
                "epoch": self.log.run.epoch,
            }
            self.log.record(events.TOOL_STARTED(intent))
        return self._conclude(await recorded.tool_outcome(self, answers))

    # An attempt in doubt: its own, or that of an earlier call which it would repeat.

    @property
    def needs_recovery(self) -> bool:
        return self._in_doubt and not self.progress.request and not self.scope.services.recorded

    @property
    def _in_doubt(self) -> bool:
        progress = self.progress
        if progress.running is None or (progress.is_under_way and not self._unknown):
            return False
        # If a deploy changed `effect=`, the stricter one applies.
        now_once = not isinstance(self.tool, ToolFailed) and self.tool.rules.effect is ONCE
        return progress.running in (ONCE, TRANSACTION) or now_once or progress.request is not None

    async def _recover(self) -> Outcome:
        if self.progress.running == TRANSACTION:
            return delivered_outcome(self.log, self.progress)
        doubt = self.progress.request
        if doubt and doubt.get("restored"):
            # `reconcile` is not asked, as a child that the database has lost had other keys.
            outcome = await wait_for_person(self, self._doubt_rules().returns)
            if isinstance(outcome, TryAgain):
                restore_hold.release(self.log, doubt["id"])
            return outcome
        return await OwnAttempt(self, self._doubt_rules(), self._unknown).outcome()

    async def _settle_earlier(self, earlier: UnconfirmedCall) -> PendingEvent | None:
        outcome = await repeats.settle(self, self._doubt_rules(), earlier)
        return self._conclude(outcome) if outcome else None

    def _doubt_rules(self) -> DoubtRules:
        returns = self._returns if self.log.values.fixes else Any  # runs of format 1 take any result
        if isinstance(self.tool, ToolFailed):
            return DoubtRules(self._attempt_to_reconcile, 0, 0, returns)
        rules = self.scope.services.instrumented(self.tool).rules
        return DoubtRules(self._attempt_to_reconcile, rules.quiet, rules.retries, returns)

    async def _attempt_to_reconcile(self, arguments: Data, key: str, number: int) -> Attempt | None:
        if isinstance(self.tool, ToolFailed):
            return None
        try:
            return await self._attempt(self.tool, arguments, key, number)
        except ToolFailed:  # a deploy has changed its parameters
            return None

    # In a rewind: the calls of its original.

    async def _compare(self, tool: Tool) -> rewound.Comparison:
        codec = self.log.store.codec
        arguments = self._arguments
        given = {name: value for name, value in arguments.items() if name in self._asked}
        # The last is how format 1 recorded them. After an edit, what was asked for no longer counts.
        forms = [
            arguments,
            *([] if self.progress.edited else [given, self._as_asked(), codec.flatten(given)]),
        ]
        fingerprints = self.log.progress.generated.fingerprints(codec, self.name, *forms)
        return await rewound.compare(self, self.name, fingerprints, tool.rules.effect, tool.spec.schema)

    def _recorded_result(self, found: rewound.Comparison) -> PendingEvent:
        assert found.done is not None
        assert found.outcome is not None
        what = f"The result of {self.name}"
        completed: events.ToolCompleted = {
            "key": self.key,
            "tool": self.name,
            "arguments": self._arguments,
            "result": self.log.values.fix_result(found.outcome["result"], self._returns, what),
            "recorded": found.done.source,
            "settles": [*self.progress.settles, found.done.note_id],
            **self._verdict,
            **self._labels(),
        }
        if found.is_again:
            completed["note"] = rewound.ASKED_AGAIN
        return self.log.encode(events.TOOL_COMPLETED(completed), what)

    async def _go_on_as(self, made: MadeCall) -> PendingEvent | None:
        if made.note:
            return await self._settle_earlier({**made.note, "fingerprints": self.fingerprints()})
        arguments = dict(made.arguments or {})
        if made.run.format == 1:
            arguments = {name: unvalidated(each) for name, each in arguments.items()}
        why = not_executed(f"It goes on with the call that run {made.run.id} did not finish.")
        same: events.SameAsBefore = {"idempotency_key": made.idempotency_key, "arguments": arguments}
        return self._conclude(TryAgain(why, same_as_before=same))
