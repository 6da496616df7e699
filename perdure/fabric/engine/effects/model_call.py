"""One model call of the loop, with the only retry layer that it has."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from perdure.agents.loop import Reply
from perdure.agents.middleware import through_model
from perdure.agents.router import client_of, members
from perdure.fabric.dispatch import notes
from perdure.fabric.engine import budget
from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.engine.estimates import OpenCall
from perdure.fabric.engine.risk import is_lost_reply
from perdure.fabric.log import history
from perdure.fabric.log.changes import Draft
from perdure.fabric.log.ledger import Fact, call_key
from perdure.fabric.log.wording import moment
from perdure.kernel.core.content import ChatMessage, Text, ToolUse
from perdure.kernel.core.errors import ConfigError, ModelError, Stopped
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import LLMClient, LLMRequest, LLMResponse, StopReason
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.hints import Hint, HintKind, TextDelta
from perdure.kernel.runtime.records import Spend

if TYPE_CHECKING:
    from perdure.fabric.engine.execution import Execution

MAX_CALLS = 1000
"""The most tool calls that one reply may hold."""

RECAP = 0.5

_STOPS = {each.value: each for each in StopReason}

MAX_RETRY_AFTER = 86_400

RECHECK = 900
"""How often a run looks at a spent cap again. In a rolling deploy, an old worker may have looked last."""


class ModelCall(Effect):
    def __init__(self, execution: "Execution", step: int, messages: Sequence[ChatMessage]) -> None:
        super().__init__(execution, f"model:{step}")
        self._step, self._messages = step, messages
        self._take, self._offset = "", 0
        self._text: list[str] = []
        self._after, self._recap_at = 0, 0.0
        self._spending = execution.services.quotas.spending(self.log.run.tenant)
        self._cleared = False
        """Whether the tenant's caps have been checked since the last call."""
        self._open_calls: set[OpenCall] = set()
        """The calls that have not been charged for. Middleware may make several at once."""

    async def perform(self) -> Draft:
        execution = self.execution
        self._agent = execution.agent_named(
            self.log.ledger.speaker or (await execution.conversation.earlier()).speaker
        )
        if self._step > execution.allowance.steps:
            raise Stopped(
                f"Agent {self._agent.name} made {execution.allowance.steps} model calls without an answer. "
                "Raise Budget(steps=) if it needs more, and resume the run.",
                "budget_exceeded",
            )
        # Otherwise a crash could forget a reply whose text has already been shown.
        if self.log.committed < execution.last_reply:
            await self.log.commit()
        while True:
            trail = self._trails.get(self.key)  # only a call that has failed or waited has one
            if trail and (until := trail.until):
                await self.wait(f"a timer, to call the model again at {moment(until)}", until=until)
            if self._spending.caps:
                await self._wait_for_caps()
            nearly_spent = execution.allowance.counts and await execution.allowance.check(
                "tokens", "cost", "seconds"
            )
            await self.proceed()
            notes.steer(self.log, self._step)
            if nearly_spent:
                notes.warn(self.log, self._step, nearly_spent)
            try:
                return await self._infer(await self._model(), trail.failures if trail else 0)
            except ModelError as error:
                if error.code == "context_overflow":
                    execution.conversation.refused(error)
                else:
                    self._retry_later(error)

    async def _wait_for_caps(self) -> None:
        while spent := await self._spending.spent(math.inf):
            if self.trail.capped_until != spent.until:
                self.log.record(Kind.TIMER_STARTED, key=self.key, until=spent.until, limit=spent.name)
            self.execution.wake_on_start = True
            await self.wait(
                f"a timer, until {moment(spent.until)}, as its tenant has spent the limit {spent}",
                until=min(spent.until, self.now() + RECHECK),
            )
        self.execution.wake_on_start, self._cleared = False, True

    async def _model(self) -> LLMClient:
        model = await self._agent.choose_model(self.execution.meta)
        try:
            client = client_of(model, self.execution.services.resolve_model)
        except ConfigError as error:
            raise ModelError(str(error)) from None
        for each in members(client):
            if hasattr(each, "prepare"):
                await each.prepare()
        return client

    async def _infer(self, model: LLMClient, failures: int) -> Draft:
        messages = [*self._messages, *notes.heard(self.log, self._step)]
        request = await self.execution.conversation.request(
            self._agent, model, messages, partial(self._call, model)
        )
        self._take, self._text, self._offset = f"{self.log.run.epoch}.{failures}", [], 0
        self._after, started = self.log.end, time.perf_counter()
        response = await self._call(model, request)
        if response.hosted:
            await self.execution.governance.count_hosted(self._agent, self.key, response.hosted)
        return self._completed(response, time.perf_counter() - started)

    async def _call(self, model: LLMClient, request: LLMRequest) -> LLMResponse:
        """Through the middleware. What the model used is charged, whatever middleware makes of the reply."""
        if self._spending.caps and not self._cleared:  # a summary came first
            await self._wait_for_caps()
        self._cleared = False
        await self.proceed()  # again, as choosing the model and making the request take time
        layers = self.execution.governance.layers(self._agent, "model")
        self._withheld = bool(layers) and not all(each.live_text for each in layers)
        on_text = _unheard if request.summarizing or self._withheld else self._on_text
        if not layers:
            return await self._generate(model, on_text, request)
        response = await through_model(
            layers, self.execution.meta, request, partial(self._generate, model, on_text)
        )
        return replace(response, usage=_numbers(response.usage))

    async def _generate(
        self, model: LLMClient, on_text: Callable[[str], None], request: LLMRequest
    ) -> LLMResponse:
        for each in members(model) if self._needs_price else ():
            if not getattr(each, "priced", True):
                raise self._unpriced(getattr(each, "name", ""))
        open_call = OpenCall(model, request, on_text)
        self._open_calls.add(open_call)
        try:
            response = await self._send(model, request, open_call)
        except ModelError:
            if not open_call.text:  # a request that was refused costs nothing
                self._open_calls.discard(open_call)
            raise
        else:
            self._open_calls.discard(open_call)
        finally:
            self._charge_estimate(open_call)
        usage = _numbers(response.usage)
        if not usage.tokens and (self._spending.caps or self.execution.allowance.counts):
            # Some servers report no usage at all.
            usage = replace(open_call.estimate(needs_price=False), cost=usage.cost)
        if charging := self._charge(usage):
            await asyncio.shield(charging)  # a cancel must not make the call free
        if usage.cost is None and self._needs_price:
            raise self._unpriced(response.model)
        return response if usage is response.usage else replace(response, usage=usage)

    async def _send(self, model: LLMClient, request: LLMRequest, open_call: OpenCall) -> LLMResponse:
        try:
            call, observer = model.generate(request, open_call.on_text), self.log.observer
            text = self.execution.services.error_text
            return await (observer.chat(call, model, request, text, self._withheld) if observer else call)
        except ModelError:
            raise
        except Exception as error:
            outage = is_lost_reply(error)
            code = "model_unavailable" if outage else "model_error"
            raise ModelError(
                f"The model raised {type(error).__name__}: {error}", code, retryable=outage
            ) from error

    def _charge_estimate(self, open_call: OpenCall) -> None:
        if open_call in self._open_calls:
            self._open_calls.remove(open_call)
            self._charge(open_call.estimate(self._needs_price))

    def _charge(self, usage: Usage) -> asyncio.Task[None] | None:
        """Add to the run's spend. Gives the task that adds to the tenant's, if that has caps."""
        unpriced = usage.cost is None and self.execution.allowance.priced
        # An unknown cost would stay unknown, and the run could not be resumed once it has a price.
        self.log.pending.spend += (Spend(replace(usage, cost=0) if unpriced else usage),)
        if not self._spending.caps:
            return None
        charging = asyncio.create_task(self._spending.charge(usage))
        self.execution.services.adopt(charging)
        return charging

    @property
    def _needs_price(self) -> bool:
        return self.execution.allowance.priced or self._spending.priced

    def _unpriced(self, name: str) -> Stopped:
        model = f"The model {name}".strip()
        return self._spending.unpriced(model) if self._spending.priced else budget.unpriced(model)

    def _on_text(self, text: str) -> None:
        if text and not self.abandoned:
            run, offset, now = self.log.run, self._offset, time.monotonic()
            self._text.append(text)
            self._offset += len(text)
            if not offset or now >= self._recap_at:
                # All of it again, for readers who have joined since. Longer texts are repeated less often.
                text, offset, self._recap_at = "".join(self._text), 0, now + RECAP * (1 + self._offset / 5000)
            delta = TextDelta(self._step, self._take, offset, text, self._after)
            self.log.store.hub.emit(Hint(HintKind.TEXT, run.tenant, run.id, run.lineage[0], delta))

    def _retry_later(self, error: ModelError) -> None:
        self._text = []
        failures, retries = self.trail.failures + 1, self._agent.retries
        if not error.retryable or failures >= retries.attempts:
            raise error
        pause = max(retries.pause(failures), min(error.retry_after or 0, MAX_RETRY_AFTER))
        self.log.record(
            Kind.MODEL_RETRYING,
            key=self.key,
            step=self._step,
            take=self._take,
            code=error.code,
            message=self.execution.services.error_text(error),
            until=self.now() + pause,
        )

    def _completed(self, response: LLMResponse, seconds: float) -> Draft:
        blocks, calls = list(response.blocks), 0
        for position, block in enumerate(blocks):
            if isinstance(block, ToolUse):
                id = self.log.name("call_", call_key(self._step, calls))
                blocks[position] = ToolUse(block.name, block.arguments, id, block.raw, block.origin)
                calls += 1
        if calls > MAX_CALLS:
            raise ModelError(
                f"The model made {calls:,} tool calls in one reply, and the limit is {MAX_CALLS:,}."
            )
        if self._text and not "".join(each.text for each in blocks if isinstance(each, Text)).startswith(
            "".join(self._text)
        ):
            self._take += "'"  # middleware or a fallback gave other text than readers have seen
        data = {
            "key": self.key,
            "step": self._step,
            "take": self._take,
            "blocks": blocks,
            "stop": str(response.stop),
            "model": response.model,
            "usage": response.usage,
            "context": self.execution.conversation.evidence(),
            "seconds": round(seconds * 1000) / 1000,
        }
        data.update(self.execution.conversation.unrecorded())
        if response.route:
            data["route"] = response.route
        if response.hosted:
            data["hosted"] = list(response.hosted)
        if self._agent is not self.execution.agent:
            data["speaker"] = self._agent.name
        draft = self.log.draft(Kind.MODEL_COMPLETED, data, "The model's reply")
        self._text = []
        self.execution.last_reply = self.log.recorded + 1
        return draft

    def interrupt(self) -> None:
        # Now, and not when the task unwinds, as the run's last commit may leave before that.
        for open_call in list(self._open_calls):
            self._charge_estimate(open_call)
        if self._text and self.execution.cancelled:
            text, self._text = "".join(self._text), []
            self.log.record(Kind.MODEL_INTERRUPTED, key=self.key, take=self._take, text=text, closed=True)

    def value(self, fact: Fact) -> Reply:
        self.execution.conversation.replied(fact.data)
        message = history.message(self.log.run.id, fact.kind, fact.data, self.log.store.codec)
        agent = self.execution.agent_named(fact.data.get("speaker"))
        return Reply(agent, notes.heard(self.log, self._step), message, _STOPS[fact.data["stop"]])


def _unheard(text: str) -> None:
    pass


def _numbers(usage: Usage) -> Usage:
    """A custom model may report a `Decimal` or a None, which no backend can add up."""
    whole = type(usage.input_tokens) is type(usage.output_tokens) is int
    whole = whole and type(usage.cache_read_tokens) is type(usage.cache_write_tokens) is int
    if whole and type(usage.cost) is float and math.isfinite(usage.cost):
        return usage
    return Usage(
        int(usage.input_tokens or 0),
        int(usage.output_tokens or 0),
        int(usage.cache_read_tokens or 0),
        int(usage.cache_write_tokens or 0),
        float(usage.cost) if usage.cost is not None and math.isfinite(usage.cost) else None,
    )


class Rejection(Effect):
    """Tells the model that its answer will not do."""

    def __init__(self, execution: "Execution", key: str, why: str) -> None:
        super().__init__(execution, key)
        self._why = why

    async def perform(self) -> Draft:
        why = self.execution.services.error_text(self._why)
        return self.log.draft(Kind.OUTPUT_REJECTED, {"key": self.key, "message": why})

    def value(self, fact: Fact) -> ChatMessage:
        return history.message(self.log.run.id, fact.kind, fact.data, self.log.store.codec)
