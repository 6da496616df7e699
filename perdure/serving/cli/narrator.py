"""A run's stream as it happens: the model's text on stdout, and the rest on stderr."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress

from perdure.fabric.commands.settle import Request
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
    **dict.fromkeys([Kind.CHILD_STARTED, Kind.CHILD_COMPLETED, Kind.CHILD_FAILED], ""),
    **dict.fromkeys(
        [
            Kind.RUN_RETRYING,
            Kind.SIGNAL_AWAITED,
            Kind.SIGNAL_RECEIVED,
            Kind.SIGNAL_SKIPPED,
            Kind.TOPIC_PUBLISHED,
        ],
        "The run ",
    ),
    Kind.RUN_RESTARTED: "The run begins again: ",
    Kind.TIMER_STARTED: "The run sleeps ",
    Kind.WAIT_EXPIRED: "",
}
"""The events that get a line, and what it begins with."""

CATCH_UP = 5
"""The most seconds for which a question is held back, while what led up to it is told."""


class Narrator:
    def __init__(self, run_id: str, live: bool, team: Collection[str]) -> None:
        self._run_id, self._live, self._team = run_id, live, team
        self._floor = asyncio.Condition()
        self._reached: set[str] = set()
        self._agents: dict[str, str] = {}
        self._mid_line = False
        self.answered = False
        """Whether the run's last reply was printed, so that its output need not be."""

    async def narrate(self, events: AsyncIterator[StreamEvent]) -> None:
        """Until the run ends."""
        try:
            async for event in events:
                async with self._floor:
                    self._tell(event)
                    self._floor.notify_all()
        finally:
            self.end_line()

    @asynccontextmanager
    async def silent(self, requests: Sequence[Request] = ()) -> AsyncIterator[None]:
        """Tell what led up to these requests of the tree, and then nothing until the block is left."""
        async with self._floor:
            with suppress(TimeoutError):
                async with asyncio.timeout(CATCH_UP):
                    await self._floor.wait_for(lambda: all(each.id in self._reached for each in requests))
            self.end_line()
            yield

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            out.write("\n")

    def _tell(self, event: StreamEvent) -> None:
        if event.kind is Kind.CHILD_STARTED:
            self._agents[event.data["child"]] = event.data["tool"]
        own = event.run_id == self._run_id
        who = "" if own else f"[{self._agents.get(event.run_id, event.run_id)}] "
        if event.kind is Kind.REQUEST_OPENED:
            self._reached.add(event.data["id"])
        elif event.kind in _TOLD:
            self._aside(who + _TOLD[event.kind] + timeline.describe(event.kind, event.data))
        elif event.kind is Kind.RUN_BLOCKED and not own:
            self._aside(f"{who}Run {event.run_id} is blocked: {event.data['reason']}")
        elif event.kind is Kind.RUN_FAILED and event.data["code"] == "error" and event.data.get("at"):
            self._aside(f"{who}The run failed at {event.data['at']}")
        if event.kind is Kind.CHILD_STARTED and (agent := event.data["tool"]) not in self._team:
            self._aside(f"{who}This command has no agent {agent}, so that child needs a worker that has it.")
        if self._live and own:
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
