"""OpenRouter, which resells many providers' models through Chat Completions."""

import math
import re
from collections.abc import Mapping
from typing import Any

from perdure.infrastructure.providers.anthropic import BREAKPOINT
from perdure.infrastructure.providers.endpoint import Variables
from perdure.infrastructure.providers.model import present
from perdure.infrastructure.providers.openai_compatible import OpenAICompatibleModel
from perdure.infrastructure.providers.prompt import Prompt
from perdure.infrastructure.providers.served_model import Reseller

__all__ = ["OpenRouterModel"]


class OpenRouterModel(OpenAICompatibleModel):
    """A model on OpenRouter, as "maker/name". The key defaults to OPENROUTER_API_KEY."""

    _reseller = Reseller("openrouter", extra="openrouter", in_price_list="openrouter", in_traces="openrouter")
    _variables = Variables("OPENROUTER_BASE_URL", ("OPENROUTER_API_KEY",), "https://openrouter.ai/api/v1")
    _parts_refused = re.compile(
        r"signature|`(redacted_)?thinking` block|different conversation|encrypted.content", re.IGNORECASE
    )

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        body = super()._body(prompt)
        # The other makers cache unasked.
        if prompt.options.cache and "anthropic/" in self.name:
            thread = body["messages"]
            for message in (*thread.opening, *thread.recent[-1:]):
                _mark_breakpoint(message)
        return body | {"reasoning_effort": None, "reasoning": present(effort=prompt.options.effort)}

    def _charged(self, usage: Mapping[str, Any]) -> float | None:
        if usage.get("cost") is None:
            return None
        # With the user's own key at the provider, `cost` is only OpenRouter's fee.
        details = usage.get("cost_details") or {} if usage.get("is_byok") else {}
        cost = float(usage["cost"]) + float(details.get("upstream_inference_cost") or 0)
        return cost if 0 <= cost < math.inf else None


def _mark_breakpoint(message: dict[str, Any]) -> None:
    if isinstance(message["content"], str):
        message["content"] = [{"type": "text", "text": message["content"]}]
    message["content"][-1]["cache_control"] = BREAKPOINT
