"""Keeps one try of a model call to what all workers share: pauses after a 429, and `limits.models`.

A request that may not go yet raises `HeldBack`. That is no failure: the run parks, and asks again. A single
model is asked for before middleware runs. A router chooses its model later, so its models ask for themselves.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from perdure.agents import allocator
from perdure.agents.router import with_members
from perdure.fabric.limits.model_queue import SHORT_WAIT, Queued
from perdure.fabric.limits.providers import Providers, digest
from perdure.fabric.log.events import Place
from perdure.kernel.core.errors import ModelError
from perdure.kernel.llm.client import LLMClient, LLMRequest, LLMResponse


class HeldBack(ModelError):
    """A request was not sent. With a `place` it is in a model's queue, and without, the model is paused."""

    def __init__(self, why: str, until: float, now: float, place: Place | None = None) -> None:
        # A router turns to its fallbacks from a model that is paused, and waits for one that has a queue.
        super().__init__(why, "queued" if place else "rate_limited", retryable=True, retry_after=until - now)
        self.until = until
        self.place = place


@dataclass(slots=True)
class Throttle:
    providers: Providers
    now: Callable[[], float]
    tenant: str
    place: Place | None
    """The call's place in a queue, if it has waited there."""
    default_pause: float
    """The seconds for which all workers pause after a 429 that names no time."""
    _admitted: dict[int, float | None] = field(default_factory=dict)
    """By model: what its first request has been charged, or None once that is sent."""

    def around(self, model: LLMClient) -> LLMClient:
        return with_members(model, lambda each: _Throttled(self, each))

    async def admit(self, model: LLMClient, request: LLMRequest) -> None:
        """Return when the model may be sent its first request of this try, or raise `HeldBack`."""
        name = _name(model)
        self.providers.note_called(name)
        if account := _account(model):
            until = await self.providers.paused_until(account)
            if until > self.now():
                why = f"the provider of {name} has answered 429 (rate_limited), and all workers back off"
                raise HeldBack(why, until, self.now())
        self._admitted[id(model)] = (
            await self._take_turn(name, request) if name in self.providers.limits else 0
        )

    async def _take_turn(self, name: str, request: LLMRequest) -> float:
        """Gives what the request has been charged."""
        tokens = allocator.request_tokens(request)
        place = self.place["position"] if self.place and self.place["model"] == name else None
        turn, at = await self.providers.in_queue(
            name, lambda queue: queue.ask(digest(self.tenant), tokens, place)
        )
        if isinstance(turn, Queued):
            limits = ", ".join(
                f"{limit} = {value:.12g}" for limit, value in self.providers.limits[name].items()
            )
            why = f'it is in the queue for limits.models."{name}" ({limits})'
            raise HeldBack(why, at + turn.delay, at, {"model": name, "position": turn.place})
        # In real time, so that `settle` under a `ManualClock` does not wait for the test.
        await asyncio.sleep(min(at + turn.delay - self.now(), SHORT_WAIT))
        return turn.cost

    async def send(
        self, model: LLMClient, request: LLMRequest, on_text: Callable[[str], None]
    ) -> LLMResponse:
        if id(model) not in self._admitted:
            await self.admit(model, request)
        name = _name(model)
        limits = self.providers.limits.get(name, {})
        estimate = allocator.request_tokens(request) if limits else 0
        charged = self._admitted[id(model)]
        self._admitted[id(model)] = None
        if charged is None and limits:
            # Middleware's second request cannot park without losing the first reply. Later calls wait for it.
            charged, _ = await self.providers.in_queue(name, lambda queue: queue.charge(estimate))
        try:
            response = await model.generate(request, on_text)
        except ModelError as error:
            await self._learn_from(model, error)
            raise
        if server := _server(model):
            await self.providers.note_reached(server)
        used = int(response.usage.input_tokens or 0) + int(response.usage.output_tokens or 0)
        if used and "tokens_per_minute" in limits:
            await self.providers.in_queue(name, lambda queue: queue.correct(charged or 0, estimate, used))
        return response

    async def _learn_from(self, model: LLMClient, error: ModelError) -> None:
        server = _server(model)
        if not server:
            return
        if error.code == "rate_limited" and error.retryable:
            pause = self.default_pause if error.retry_after is None else error.retry_after
            await self.providers.pause(_account(model), pause)
        if not error.reached:
            error.reached = await self.providers.was_reached(server)
        elif error.retryable:  # any other error may have been raised before anything was sent
            await self.providers.note_reached(server)


@dataclass(slots=True)
class _Throttled:
    throttle: Throttle
    model: LLMClient

    async def generate(self, request: LLMRequest, on_text: Callable[[str], None]) -> LLMResponse:
        return await self.throttle.send(self.model, request, on_text)


def _name(model: Any) -> str:
    """The model as `limits.models` names it."""
    return str(getattr(model, "qualified_name", "the model"))


def _server(model: Any) -> str:
    return str(getattr(model, "server_url", ""))


def _account(model: Any) -> str:
    """What a 429 is about. Providers count each model apart, so a fallback with the same key stays open."""
    server = _server(model)
    return server and digest(server, str(getattr(model, "key_digest", "")), _name(model))
