"""One model call of the loop, with the only layer of retries that it has.

A model call changes nothing outside, so it needs no barrier, and after a crash it is simply made again.
Pauses between tries (`model_retries.py`) and waits for a turn (`throttle.py`) are durable timers, during
which the run is parked. If the thread has outgrown the model's window, the call first asks for a summary,
which passes the gate like any other request.
"""

import time
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.loop import Reply
from perdure.agents.middleware import through_model
from perdure.agents.router import Model, Router, client_of, members
from perdure.fabric.engine import notes
from perdure.fabric.engine.effects import model_retries
from perdure.fabric.engine.effects.base import Action, BaseEffect, Next
from perdure.fabric.engine.effects.live_text import LiveText
from perdure.fabric.engine.effects.metering import MeteredCalls, as_numbers
from perdure.fabric.engine.effects.throttle import HeldBack, Throttle
from perdure.fabric.engine.in_flight import WANTED
from perdure.fabric.engine.request_recorder import TOO_LARGE
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.engine.wait_queue import Wait
from perdure.fabric.log import events, history
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.effect_progress import EffectProgress, with_failure
from perdure.fabric.log.events import DecodedEvent, call_key
from perdure.fabric.log.live import About, Answer
from perdure.fabric.log.wording import MODEL_RETRY, moment
from perdure.fabric.storage.retry import retrying
from perdure.fabric.storage.store import Data
from perdure.kernel.core.content import ChatMessage, ContentBlock, Text, ToolUse
from perdure.kernel.core.errors import ConfigError, ModelError, Stopped, Unstorable
from perdure.kernel.llm.client import LLMClient, LLMRequest, LLMResponse, StopReason

MAX_CALLS = 1000
"""The most tool calls that one reply may hold. More than that is a model stuck in a loop."""

MAX_CAUSE = 300
"""The characters of the last error that a waiting run's reason shows. Its event has the rest."""

RECHECK_CAP = 900
"""How often a run looks at a spent cap again. In a rolling deploy, an old worker may have looked last."""

_STOPS = {each.value: each for each in StopReason}


class ModelCall(BaseEffect):
    """`messages` are those of this run so far."""

    expected_errors = (ModelError,)
    _agent: Agent[Any]
    """The one that has the conversation."""

    def __init__(self, scope: RunScope, step: int, messages: Sequence[ChatMessage]) -> None:
        super().__init__(scope, f"model:{step}")
        self._step = step
        self._messages = messages
        self._metered: MeteredCalls | None = None
        self._live: LiveText | None = None
        """The text of the try that is under way."""
        self._held_back: Wait | None = None
        """What to wait for before asking for a turn again. A worker that takes the run over asks at once."""

    async def prepare(self) -> Next:
        scope = self.scope
        log = self.log
        self._agent = scope.agent_named(log.progress.speaker or (await scope.prompt.earlier()).speaker)
        metered = self._metered = self._metered or MeteredCalls(scope)
        if self._step > scope.budget.steps:
            raise Stopped(
                f"Agent {self._agent.name} made {scope.budget.steps} model calls without an answer. "
                "Raise Budget(steps=) if it needs more, and resume the run.",
                "budget_exceeded",
            )
        # Otherwise a crash could forget a reply whose text has already been shown.
        if log.committed < scope.prompt.last_reply:
            await log.commit()
        progress = log.progress.effects.get(self.key)  # only a call that has failed or waited has any
        if progress:
            await self._wait_for_next_try(progress)
        if metered.tenant.caps:
            await self._wait_for_caps(metered)
        nearly_spent = scope.budget.counts and await scope.budget.check("tokens", "cost", "seconds")
        await self._take_notes(nearly_spent or None)
        model = await self._model(metered)
        request = await self._request(model)
        if metered.throttle and not isinstance(model, Router):
            await metered.throttle.admit(model, request)
        act = self._summarize if request.summarizing else self._infer
        return Action(partial(act, metered, model, request), needs_barrier=False)

    async def _take_notes(self, nearly_spent: str | None) -> None:
        log = self.log
        if log.mailbox.stale:
            await log.mailbox.sync()  # for steering
        notes.take_steering(log, self._step)
        if answers := self.scope.services.recorded:
            answers.steer(log, self._step)
        if nearly_spent:
            notes.warn_of_budget(log, self._step, nearly_spent)

    def _request(self, model: LLMClient) -> Awaitable[LLMRequest]:
        messages = [*self._messages, *notes.injected_messages(self.log, self._step)]
        return self.scope.prompt.request(self._agent, model, messages)

    def _chosen_model(self) -> Awaitable[Model]:
        return self._agent.choose_model(self.scope.meta)

    async def _wait_for_next_try(self, progress: EffectProgress) -> None:
        if self._held_back:
            await self.wait(self._held_back)
            self._held_back = None
        elif progress.until:
            reason = f"{MODEL_RETRY} at {moment(progress.until)}"
            if failures := progress.model_failures:
                reason += f", after {failures.code}: {failures.message[:MAX_CAUSE]}"
            await self.wait(Wait(reason, until=progress.until))

    async def _wait_for_caps(self, metered: MeteredCalls) -> None:
        while spent := await retrying(metered.tenant.spent):
            if self.progress.capped_until != spent.until:
                self.log.record(
                    events.TIMER_STARTED({"key": self.key, "until": spent.until, "limit": spent.name})
                )
            reason = f"a timer, until {moment(spent.until)}, as its tenant has spent the limit {spent}"
            await self.wait(Wait(reason, until=min(spent.until, self.now() + RECHECK_CAP), on_start=True))

    async def _model(self, metered: MeteredCalls) -> LLMClient:
        """The client for this try, ready to be called through `metered`."""
        answers = self.scope.services.recorded
        model = (answers and answers.model) or await self._chosen_model()
        try:
            client = client_of(model, self.scope.services.resolve_model)
        except ConfigError as error:
            raise ModelError(str(error)) from None
        metered.throttle = None
        for each in members(client):
            for body in getattr(each, "extra_bodies", ()):
                self._agent.check_hosted((), body or {})
            if hasattr(each, "prepare"):
                await each.prepare()
            if hasattr(each, "server_url") or hasattr(each, "qualified_name"):
                metered.throttle = self._throttle()
        return client

    def _throttle(self) -> Throttle:
        held = self.progress.held
        return Throttle(
            self.scope.services.quotas.providers,
            self.now,
            self.log.run.tenant,
            place=held.get("place") if held else None,
            default_pause=self._agent.retries.pause(1),
        )

    async def _summarize(self, metered: MeteredCalls, model: LLMClient, request: LLMRequest) -> None:
        self.scope.prompt.recorder.handed = None  # a request for a summary is no step's
        await self.scope.prompt.record_summary(self._agent, await self._generate(metered, model, request))

    async def _infer(self, metered: MeteredCalls, model: LLMClient, request: LLMRequest) -> PendingEvent:
        live = self._live = LiveText(self.log, self._step, self._take())
        self._begin_try()
        began = time.perf_counter()
        try:
            response = await self._generate(metered, model, request)
        finally:
            live.close()
        if response.hosted:
            await self.scope.policies.count_hosted(self._agent, self.key, response.hosted)
        event = self._completed(response, live, time.perf_counter() - began)
        self._live = None
        return event

    def _begin_try(self) -> None:
        self.scope.prompt.begin_try(self._step)

    async def _generate(self, metered: MeteredCalls, model: LLMClient, request: LLMRequest) -> LLMResponse:
        layers = self.scope.policies.layers(self._agent, "model")
        withheld = bool(layers) and not all(each.live_text for each in layers)
        on_text = _unheard if request.summarizing or withheld else self._on_text
        if not layers:
            return await metered.generate(self._agent, model, on_text, withheld, request)
        generate = partial(metered.generate, self._agent, model, on_text, withheld)
        response = await through_model(layers, self.scope.meta, request, generate)
        return replace(response, usage=as_numbers(response.usage))

    def _take(self) -> str:
        progress = self.log.progress.effects.get(self.key)
        attempt = f"{self.log.run.epoch}.{progress.failures if progress else 0}"
        agent = self._agent
        return About("" if agent is self.scope.agent else agent.name, self._answer_form()).take(attempt)

    def _answer_form(self) -> Answer:
        format = self._agent.format
        if not format.schema:
            return Answer.TEXT
        return Answer.WRAPPED if format.wrapped else Answer.OBJECT

    def _on_text(self, text: str) -> None:
        if text and self._live and self.phase in WANTED:
            self._live.add(text)

    def on_error(self, error: ModelError) -> PendingEvent | None:
        self._live = None
        if isinstance(error, HeldBack):
            self._hold_back(error)
        elif error.code == "context_overflow":
            self.scope.prompt.refused(error)
        else:
            self._retry(error)
        return None

    def _hold_back(self, held: HeldBack) -> None:
        now = self.now()
        before = self.progress.held
        failures = self.progress.model_failures
        since = before["held_since"] if before else failures.since if failures else now
        if held.place:
            until = model_retries.in_queue(held.until, now - since, now)
        else:
            until = model_retries.after_pause(held.until, now - since, self._seed())
        timer: events.TimerStarted = {
            "key": self.key,
            "until": until,
            "held_since": since,
            "reason": str(held),
        }
        if held.place:
            timer["place"] = held.place
        self.log.record(events.TIMER_STARTED(timer))
        reason = f"a timer, until {moment(until)}, as {held}"
        self._held_back = Wait(reason, until=until, on_start=bool(held.place))

    def _seed(self) -> str:
        return f"{self.log.run.id} {self.key} {self.log.seq}"

    def _retry(self, error: ModelError) -> None:
        now = self.now()
        retries = self._agent.retries
        message = self.scope.services.error_text(error)
        count = self.progress.failures + 1
        failures = with_failure(self.progress.model_failures, error.code, message, now)
        if model_retries.gives_up(retries, error, count, failures, now):
            raise error
        if retries.attempts is None and count >= model_retries.FEW_ATTEMPTS:
            self.scope.services.quotas.providers.warn_of_outage(message)
        retry: events.ModelRetrying = {
            "key": self.key,
            "step": self._step,
            "take": self._take(),
            "code": error.code,
            "message": message,
            "until": now + model_retries.pause(retries, error, count, self._seed()),
            "failed_at": now,
        }
        if count == 1:  # an outage must not store it again with every try
            self.scope.prompt.recorder.add_unanswered(retry)
        self.log.record(events.MODEL_RETRYING(retry))

    def _completed(self, response: LLMResponse, live: LiveText, seconds: float) -> PendingEvent:
        prompt = self.scope.prompt
        completed: events.ModelCompleted = {
            "key": self.key,
            "step": self._step,
            "take": live.take,
            "blocks": self._with_own_ids(response.blocks),
            "stop": str(response.stop),
            "model": response.model,
            "usage": response.usage,
            "context": self._evidence(response),
            "seconds": round(seconds * 1000) / 1000,
        }
        shown = live.text
        if shown and not "".join(each.text for each in response.blocks if isinstance(each, Text)).startswith(
            shown
        ):
            completed["take"] += "'"  # middleware or a fallback gave other text than readers have seen
        if (memory := prompt.unrecorded_memory()) is not None:
            completed["memory"] = memory
        if response.route:
            completed["route"] = response.route
        if response.hosted:
            completed["hosted"] = list(response.hosted)
        if response.left_out:
            completed["left_out"] = list(response.left_out)
        if self._agent is not self.scope.agent:
            completed["speaker"] = self._agent.name
        completed["sent"] = self._sent(response)
        try:
            event = self.log.encode(events.MODEL_COMPLETED(completed))
        except Unstorable:  # the reply counts for more than the account of its request
            completed["sent"] = TOO_LARGE
            event = self.log.encode(events.MODEL_COMPLETED(completed), "The model's reply")
        prompt.recorder.handed = None
        return event

    def _evidence(self, response: LLMResponse) -> Data:
        return self.scope.prompt.evidence()

    def _sent(self, response: LLMResponse) -> events.Sent:
        return self.scope.prompt.recorder.answered(response)

    def _with_own_ids(self, blocks: Sequence[ContentBlock]) -> list[ContentBlock]:
        """Providers reuse and garble the ids of calls, so each call gets one that follows from its place."""
        renamed = list(blocks)
        calls = 0
        for position, block in enumerate(blocks):
            if isinstance(block, ToolUse):
                id = self.log.derive_id("call_", call_key(self._step, calls))
                renamed[position] = ToolUse(block.name, block.arguments, id, block.raw, block.origin)
                calls += 1
        if calls > MAX_CALLS:
            raise ModelError(
                f"The model made {calls:,} tool calls in one reply, and the limit is {MAX_CALLS:,}."
            )
        return renamed

    def interrupt(self) -> None:
        if self._metered:
            self._metered.charge_unfinished()
        live = self._live
        self._live = None
        if live:
            live.close()
        if live and live.text and self.scope.cancel_requested:
            kept: events.ModelInterrupted = {
                "key": self.key,
                "take": live.take,
                "text": live.text,
                "closed": True,
            }
            self.scope.prompt.recorder.add_unanswered(kept)
            self.log.record(events.MODEL_INTERRUPTED(kept))

    def value(self, event: DecodedEvent) -> Reply:
        self.scope.prompt.replied(event.data)
        message = history.message(self.log.run.id, event.kind, event.data, self.log.store.codec)
        agent = self.scope.agent_named(event.data.get("speaker"))
        return Reply(
            agent, notes.injected_messages(self.log, self._step), message, _STOPS[event.data["stop"]]
        )


def _unheard(text: str) -> None:
    pass
