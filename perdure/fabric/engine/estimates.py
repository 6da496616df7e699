"""What a model call has used when its provider does not say.

A provider reports usage at the end of its reply, and bills a reply that was cut short all the same. If such
calls were free here, a caller could escape every limit by interrupting each run just before it answers.
"""

from collections.abc import Callable
from dataclasses import replace

from perdure.agents import allocator
from perdure.agents.router import members
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import LLMClient, LLMRequest

ASSUMED_PRICE = 25 / 1_000_000
"""US dollars for a token of a custom model without `cost_of`: a leading model's price for output."""


class OpenCall:
    """A request that has been sent to a model, and the text that has come back so far."""

    def __init__(self, model: LLMClient, request: LLMRequest, on_text: Callable[[str], None]) -> None:
        self._model = model
        self._request = request
        self._on_text = on_text
        self.text: list[str] = []

    def on_text(self, text: str) -> None:
        self.text.append(text)
        self._on_text(text)

    def estimate(self, needs_price: bool) -> Usage:
        """The whole request, and that text, at the price of the dearest model that may have answered."""
        usage = Usage(allocator.request_tokens(self._request), allocator.text_tokens("".join(self.text)))
        assumed = usage.tokens * ASSUMED_PRICE if needs_price else 0.0
        costs = [
            each.cost_of(usage) if hasattr(each, "cost_of") else assumed for each in members(self._model)
        ]
        return replace(usage, cost=None if None in costs else max(costs))
