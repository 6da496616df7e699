"""A run's stream as it happens: the model's text on stdout, and the rest on stderr."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress

from perdure.fabric.internals import Request
from perdure.kernel.core.content import Text
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.events import StreamEvent
from perdure.serving.cli import timeline
from perdure.serving.cli.terminal import err, out, styled

_PREFIXES = {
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

_PAST_PREFIXES = {
    **{kind: _PREFIXES[kind] for kind in (Kind.MODEL_RETRYING, Kind.TOOL_RETRYING, Kind.RUN_RETRYING)},
    Kind.TIMER_STARTED: "The run slept ",
}
"""The same for the events that announce a time, if that had passed before this command began."""

PROGRESS_SECONDS = 1
"""A call's progress gets a line at most this often, so that it does not scroll the rest away."""

CATCH_UP_SECONDS = 5
"""How long a question waits for the events before it to be printed. A stalled stream must not hide it."""


class StreamPrinter:
    """Prints a line for each notable event of a run's tree, and with `live` the root's text as it comes.

    `team` names the agents that have a worker, so that a child which has none can be pointed out.
    """

    def __init__(self, run_id: str, live: bool, team: Collection[str]) -> None:
        self._run_id = run_id
        self._live = live
        self._team = team
        self._screen = asyncio.Condition()
        """Held while an event is printed or a question is asked, so that the two never mix."""
        self._requests_seen: set[str] = set()
        self._progress: dict[tuple[str, str], StreamEvent] = {}
        """The newest report of each call that is yet to be printed, by its run and key."""
        self._has_progress = asyncio.Event()
        self.since = time.time()
        """A wait that was to end before this is told as past."""
        self._mid_line = False
        self.answered = False
        """Whether the run's last reply was printed, so that its output need not be."""

    async def print_events(self, events: AsyncIterator[StreamEvent]) -> None:
        """Print each event, until the stream ends."""
        pacing = asyncio.create_task(self._pace_progress())
        try:
            async for event in events:
                async with self._screen:
                    self._print_event(event)
                    self._screen.notify_all()
        finally:
            pacing.cancel()
            self.end_line()

    async def _pace_progress(self) -> None:
        while True:
            await self._has_progress.wait()
            async with self._screen:
                self._has_progress.clear()
                for call in list(self._progress):
                    self._print_progress(call)
            await asyncio.sleep(PROGRESS_SECONDS)

    def _print_progress(self, call: tuple[str, str]) -> None:
        if event := self._progress.pop(call, None):
            self._print_note(event, self._who(event) + timeline.describe(event.kind, event.data))

    def _who(self, event: StreamEvent) -> str:
        return "" if event.run_id == self._run_id else f"[{event.agent or event.run_id}] "

    @asynccontextmanager
    async def paused(self, requests: Sequence[Request] = ()) -> AsyncIterator[None]:
        """Print the events up to the opening of these requests, and then nothing until the block is left."""
        async with self._screen:
            with suppress(TimeoutError):
                async with asyncio.timeout(CATCH_UP_SECONDS):
                    await self._screen.wait_for(
                        lambda: all(each.id in self._requests_seen for each in requests)
                    )
            self.end_line()
            yield

    def end_line(self) -> None:
        """Finish the line of live text, if one is open, so that the next output starts at the margin."""
        if self._mid_line:
            self._mid_line = False
            out.write("\n")

    def _print_event(self, event: StreamEvent) -> None:
        call = event.run_id, event.data.get("key", "")
        if event.kind is Kind.TOOL_PROGRESS:
            self._progress[call] = event
            self._has_progress.set()
            return
        self._print_progress(call)  # a call's last report comes before its result
        own = event.run_id == self._run_id
        who = self._who(event)
        if event.kind is Kind.REQUEST_OPENED:
            self._requests_seen.add(event.data["id"])
        elif event.kind in _PAST_PREFIXES and (until := event.data.get("until")) and until < self.since:
            self._print_note(
                event, who + _PAST_PREFIXES[event.kind] + timeline.as_past(event.kind, event.data)
            )
        elif event.kind in _PREFIXES:
            self._print_note(event, who + _PREFIXES[event.kind] + timeline.describe(event.kind, event.data))
        elif event.kind is Kind.RUN_BLOCKED and not own:
            self._print_note(event, f"{who}Run {event.run_id} is blocked: {event.data['reason']}")
        elif event.kind is Kind.RUN_FAILED and event.data["code"] == "error" and event.data.get("at"):
            self._print_note(event, f"{who}The run failed at {event.data['at']}")
        if event.kind is Kind.CHILD_STARTED and (agent := event.data["tool"]) not in self._team:
            self._print_note(
                event, f"{who}This command has no agent {agent}, so that child needs a worker that has it."
            )
        if event.kind is Kind.MODEL_COMPLETED:
            for note in timeline.left_out(event.data):
                self._print_note(event, f"{who}{note}")
        if self._live and own:
            self._print_text(event)

    def _print_text(self, event: StreamEvent) -> None:
        match event.kind:
            case Kind.TEXT_DELTA:
                out.write(event.data["text"])
                self._mid_line = not event.data["text"].endswith("\n")
            case Kind.TEXT_RESET:
                self._print_note(event, "The reply above was cut short, and does not count.")
            case Kind.MODEL_COMPLETED:
                self.answered = any(isinstance(block, Text) and block.text for block in event.data["blocks"])

    def _print_note(self, event: StreamEvent, words: str) -> None:
        self.end_line()
        err.say(styled(f"  {timeline.shortened(event.kind, words)}", "dim"))
