"""One run of a conversation on the screen."""

import asyncio
from collections.abc import AsyncIterator

from perdure.fabric.run import RunState
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.events import StreamEvent
from perdure.serving.cli import timeline, wording
from perdure.serving.cli.chat.markdown import LiveMarkdown
from perdure.serving.cli.chat.thread_client import ThreadClient
from perdure.serving.cli.request_prompt import RequestPrompt
from perdure.serving.cli.stream_printer import StreamPrinter
from perdure.serving.cli.terminal import err, styled

REDRAW_SECONDS = 0.1
"""How often text that has stopped coming is redrawn: often enough to look live."""
REDRAWS_PER_POLL = 20
"""The run's state is read this seldom, every 2 s, as a fallback: an event announces nearly every pause."""

_PAUSES = frozenset({Kind.REQUEST_OPENED, Kind.REQUEST_CLOSED, Kind.RUN_BLOCKED})


class RunDisplay:
    """Shows one run. The stream's cursor is kept, so a run that is taken up again shows nothing twice."""

    def __init__(self, client: ThreadClient, id: str, *, typed_here: bool) -> None:
        self.id = id
        self._client = client
        self._typed_here = typed_here
        self._cursor: str | None = None
        self._markdown = LiveMarkdown()
        self._answered = False
        self._may_pause = True
        self._printer = StreamPrinter(id, live=False, team=client.team)

    async def follow(self, request_prompt: RequestPrompt | None) -> RunState:
        """Show the run until it ends.

        With a `request_prompt`, also ask about its requests, and stop at a pause that is not settled here.
        """
        printing = asyncio.create_task(self._printer.print_events(self._events()))
        self._may_pause = True
        ticks = 0
        try:
            while not (await asyncio.wait([printing], timeout=REDRAW_SECONDS))[0]:
                self._markdown.redraw()
                ticks += 1
                if not request_prompt or not (self._may_pause or ticks % REDRAWS_PER_POLL == 0):
                    continue
                self._may_pause = False
                if (state := await self._client.state(self.id)).paused:
                    async with self._printer.paused(state.requests[:1]):
                        self._markdown.finish()
                        if not (state.requests and await request_prompt.settle(state.requests[0])):
                            return state
            printing.result()
            return await self._client.state(self.id)
        finally:
            printing.cancel()
            await asyncio.wait([printing])
            self._markdown.finish()

    async def _events(self) -> AsyncIterator[StreamEvent]:
        async for event in self._client.stream(self.id, self._cursor):
            if event.kind not in (Kind.TEXT_DELTA, Kind.OUTPUT_PARTIAL):
                self._markdown.finish()
            # The printer holds the event back while a question is on the screen.
            yield event
            self._cursor = event.cursor
            self._may_pause |= event.kind in _PAUSES
            if event.kind is Kind.REQUEST_OPENED and not self._client.can_settle(event.data["to"]):
                who = event.data["to"] or "an owner"
                err.say(
                    styled(f"  The {event.data['kind']} {event.data['id']} is for {who} to settle.", "dim")
                )
            if event.run_id == self.id:
                self._show(event)

    def _show(self, event: StreamEvent) -> None:
        match event.kind:
            case Kind.RUN_STARTED if not self._typed_here:
                err.say(styled("> ", "bold"), timeline.describe(event.kind, event.data))
            case Kind.TEXT_DELTA:
                self._markdown.add(event.data["text"])
            case Kind.TEXT_RESET:
                err.say(styled("  The reply above was cut short, and does not count.", "dim"))
            case Kind.MODEL_COMPLETED:
                blocks = plain(event.data["blocks"])
                self._answered = any(each["type"] == "text" and each["text"] for each in blocks)
            case Kind.RUN_COMPLETED if not self._answered and event.data["output"] is not None:
                self._markdown.add(wording.text(event.data["output"]))
