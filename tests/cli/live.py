"""Models that stop part-way until a test lets them go on. They keep writing blanks, as a reply would."""

import asyncio
from pathlib import Path

from perdure import Agent, ModelError, Retry, Text
from perdure.kernel.llm.client import LLMResponse


class Lingering:
    """Without `last`, its first attempt fails and the next one answers."""

    def __init__(self, first, last=None, filler=" "):
        self._first, self._last, self._filler, self._failed = first, last, filler, False

    async def generate(self, request, on_text):
        if self._failed:
            return LLMResponse((Text("Right answer."),))
        said = list(self._first)
        for piece in said:
            on_text(piece)
        while not Path("go").exists():
            await asyncio.sleep(0.1)
            said.append(self._filler)
            on_text(self._filler)
        if self._last is None:
            self._failed = True
            raise ModelError("The line broke.", "model_unavailable", retryable=True)
        on_text(self._last)
        return LLMResponse((Text("".join([*said, self._last])),))


def halting():
    return Agent("halting", model=Lingering(["First half, "], "second half."))


def stumbling():
    return Agent("stumbling", model=Lingering(["Wrong start"]), retries=Retry(initial=0.01))
