"""A framework's model as an `LLMClient`, for one call."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from perdure.infrastructure.providers.pricing import Bill, Price, listed_cost, load_prices
from perdure.kernel.core.content import ContentBlock, ToolUse
from perdure.kernel.core.decimals import unrounded
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import LLMRequest, LLMResponse

OnText = Callable[[str], None]


@dataclass
class GuestModel:
    """Gives the runtime what it needs for budgets, `limits.models` and traces.

    `send` makes one attempt, and raises `ModelError`. If its reply's cost is None, that is looked up.
    """

    provider: str
    name: str
    send: Callable[[LLMRequest, OnText], Awaitable[LLMResponse]]
    price: Price | None = None
    server_url: str = ""
    key_digest: str = ""
    """Workers that have these and the name in common back off together after a 429. Neither is a secret."""
    extra_bodies: Sequence[Any] = ()
    """What the framework's settings add to the request's body. Each is a mapping or None."""

    _has_prices: ClassVar[bool] = False

    @property
    def qualified_name(self) -> str:
        return f"{self.provider}:{self.name}"

    @property
    def priced(self) -> bool:
        return self.cost_of(Usage()) is not None

    def cost_of(self, usage: Usage) -> float | None:
        if self.price:
            return self.price.of(usage)
        return listed_cost(Bill(usage), self.name, {"provider_id": self.provider})

    async def prepare(self) -> None:
        if not GuestModel._has_prices:
            await asyncio.to_thread(load_prices)
            GuestModel._has_prices = True

    async def generate(self, request: LLMRequest, on_text: OnText) -> LLMResponse:
        reply = await self.send(request, on_text)
        usage = reply.usage
        if self.price or (usage.cost is None and usage.tokens):
            usage = replace(usage, cost=self.cost_of(usage))
        blocks = tuple(_with_digits(each, request) for each in reply.blocks)
        return replace(reply, blocks=blocks, usage=usage, model=reply.model or self.name)


def _with_digits(block: ContentBlock, request: LLMRequest) -> ContentBlock:
    """The framework would read a long number into a float. Text it hands to a `Decimal` whole."""
    if not isinstance(block, ToolUse):
        return block
    schema = next((each.schema for each in request.tools if each.name == block.name), {})
    return replace(block, arguments=unrounded(block.arguments, schema))


def with_listed_cost(usage: Usage, model: str) -> Usage:
    return replace(usage, cost=listed_cost(Bill(usage), model, {})) if usage.cost is None else usage


def is_rewritten(asked: LLMRequest, given: LLMRequest) -> bool:
    """Whether middleware has changed what the model is told, so that the framework's own will not do."""
    return given.system != asked.system or list(given.messages) != list(asked.messages)
