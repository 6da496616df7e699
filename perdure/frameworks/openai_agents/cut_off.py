"""Finds out whether a reply over Chat Completions was cut off.

The SDK drops the `finish_reason`, and reports such a reply as complete. Its calls can look valid, and lack
arguments. So this reads the chunks on their way to the SDK.
"""

from collections.abc import AsyncIterator
from copy import copy
from typing import Any

from agents import OpenAIResponsesModel

from perdure.kernel.llm.client import StopReason

_CUT_OFF = ("length", "content_filter")


class StopWatcher:
    """Send the request to `model`, and then read `stop`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.stop = StopReason.END
        self._original = model
        if hasattr(model, "_fetch_response") and not isinstance(model, OpenAIResponsesModel):
            self.model = copy(model)  # other runs share the original
            self.model._fetch_response = self._fetch

    async def _fetch(self, *arguments: Any, **options: Any) -> Any:
        fetched = await self._original._fetch_response(*arguments, **options)
        if not isinstance(fetched, tuple):
            self.read(fetched)
            return fetched
        response, stream = fetched
        return response, _Stream(stream, self)

    def read(self, chunk: Any) -> None:
        if any(choice.finish_reason in _CUT_OFF for choice in getattr(chunk, "choices", None) or ()):
            self.stop = StopReason.LENGTH


class _Stream:
    def __init__(self, stream: Any, watcher: StopWatcher) -> None:
        self._stream = stream
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def __aiter__(self) -> AsyncIterator[Any]:
        async for chunk in self._stream:
            self._watcher.read(chunk)
            yield chunk
