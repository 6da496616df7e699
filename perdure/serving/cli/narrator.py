"""A run's stream as it happens: the model's text on stdout, and the rest on stderr."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from perdure.fabric.requests import Request
from perdure.fabric.run import Run
from perdure.kernel.core.content import Text
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.events import StreamEvent
from perdure.serving.cli import timeline, wording
from perdure.serving.cli.terminal import err, out, styled

_TOLD = {
    Kind.RUN_RECOVERED: "The run goes on: ",
    Kind.MODEL_RETRYING: "The model ",
    Kind.OUTPUT_REJECTED: "The answer was rejected: ",
    **dict.fromkeys([Kind.TOOL_STARTED, Kind.TOOL_RETRYING, Kind.TOOL_COMPLETED, Kind.TOOL_FAILED], ""),
}
"""The events that get a line, and what it begins with."""


class Narrator:
    def __init__(self, run: Run[Any], live: bool) -> None:
        self._run, self._live = run, live
        self._floor = asyncio.Condition()
        self._reached: set[str] = set()
        self._mid_line = False
        self.answered = False
        """Whether the run's last reply was printed, so that its output need not be."""

    async def narrate(self) -> None:
        """Until the run ends."""
        try:
            async for event in self._run.stream():
                async with self._floor:
                    self._tell(event)
                    self._floor.notify_all()
        finally:
            self.end_line()

    @asynccontextmanager
    async def silent(self, requests: Sequence[Request] = ()) -> AsyncIterator[None]:
        """Tell what led up to these requests of the run, and then nothing until the block is left."""
        async with self._floor:
            await self._floor.wait_for(lambda: all(each.id in self._reached for each in requests))
            self.end_line()
            yield

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            out.write("\n")

    def _tell(self, event: StreamEvent) -> None:
        if event.kind is Kind.REQUEST_OPENED:
            self._reached.add(event.data["id"])
        elif event.kind in _TOLD:
            self._aside(_TOLD[event.kind] + timeline.describe(event.kind, event.data))
        if self._live and event.run_id == self._run.id:
            self._relay(event)

    def _relay(self, event: StreamEvent) -> None:
        match event.kind:
            case Kind.TEXT_DELTA:
                out.write(event.data["text"])
                self._mid_line = not event.data["text"].endswith("\n")
            case Kind.TEXT_RESET:
                self._aside("The reply above was cut short, and does not count.")
            case Kind.MODEL_COMPLETED:
                self.answered = any(isinstance(block, Text) and block.text for block in event.data["blocks"])

    def _aside(self, words: str) -> None:
        self.end_line()
        err.say(styled(f"  {wording.brief(words)}", "dim"))
