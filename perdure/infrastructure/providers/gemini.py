"""Google's Gemini API, through its Chat Completions endpoint."""

from functools import cached_property

from perdure.infrastructure.providers.endpoint import Variables
from perdure.infrastructure.providers.openai_compatible import OpenAICompatibleModel
from perdure.infrastructure.providers.pricing import listed_window
from perdure.infrastructure.providers.served_model import Reseller

__all__ = ["GeminiModel"]


class GeminiModel(OpenAICompatibleModel):
    """A Gemini model. The key defaults to GEMINI_API_KEY, and then to GOOGLE_API_KEY."""

    _reseller = Reseller("gemini", extra="gemini", in_price_list="google", in_traces="gcp.gemini")
    _variables = Variables(
        "GEMINI_BASE_URL",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "https://generativelanguage.googleapis.com/v1beta/openai",
    )

    @cached_property
    def context_window(self) -> int | None:
        """The model's listed window in tokens, or None if it is not listed."""
        # The list has the windows of most Gemini models only among OpenRouter's.
        resold = {"provider_id": "openrouter"}
        return listed_window(self.name, self._seller()) or listed_window(f"google/{self.name}", resold)
