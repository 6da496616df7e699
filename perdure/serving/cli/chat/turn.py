"""One run of a conversation on the screen."""

import asyncio
from collections.abc import AsyncIterator

from perdure.fabric.run import RunState
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.events import StreamEvent
from perdure.serving.cli import timeline, wording
from perdure.serving.cli.chat.link import Link
from perdure.serving.cli.chat.markdown import Page
from perdure.serving.cli.interview import Interview
from perdure.serving.cli.narrator import Narrator
from perdure.serving.cli.terminal import err, styled

TICK = 0.1
"""The seconds between redraws of text that has stopped coming."""
LOOK_AGAIN = 20
"""The ticks between looks at a run whose events give no reason to look."""

_PAUSES = frozenset({Kind.REQUEST_OPENED, Kind.REQUEST_CLOSED, Kind.RUN_BLOCKED})


class Turn:
    """It keeps its place, so a run that is left and taken up again shows nothing twice."""

    def __init__(self, link: Link, id: str, *, typed_here: bool) -> None:
        self.id, self._link, self._typed_here = id, link, typed_here
        self._cursor: str | None = None
        self._page, self._answered, self._may_pause = Page(), False, True
        self._narrator = Narrator(id, live=False, team=link.team)

    async def follow(self, interview: Interview | None) -> RunState:
        """Until the run ends or, with an interview, needs something that it does not get here."""
        narrating = asyncio.create_task(self._narrator.narrate(self._events()))
        self._may_pause, ticks = True, 0
        try:
            while not (await asyncio.wait([narrating], timeout=TICK))[0]:
                self._page.redraw()
                ticks += 1
                if not interview or not (self._may_pause or ticks % LOOK_AGAIN == 0):
                    continue
                self._may_pause = False
                if (state := await self._link.state(self.id)).paused:
                    async with self._narrator.silent(state.requests[:1]):
                        self._page.finish()
                        if not (state.requests and await interview.settle(state.requests[0])):
                            return state
            narrating.result()
            return await self._link.state(self.id)
        finally:
            narrating.cancel()
            await asyncio.wait([narrating])
            self._page.finish()

    async def _events(self) -> AsyncIterator[StreamEvent]:
        async for event in self._link.stream(self.id, self._cursor):
            if event.kind is not Kind.TEXT_DELTA:
                self._page.finish()
            # The narrator holds the event back while a question is on the screen.
            yield event
            self._cursor = event.cursor
            self._may_pause |= event.kind in _PAUSES
            if event.kind is Kind.REQUEST_OPENED and not self._link.settles(event.data["to"]):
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
                self._page.add(event.data["text"])
            case Kind.TEXT_RESET:
                err.say(styled("  The reply above was cut short, and does not count.", "dim"))
            case Kind.MODEL_COMPLETED:
                blocks = plain(event.data["blocks"])
                self._answered = any(each["type"] == "text" and each["text"] for each in blocks)
            case Kind.RUN_COMPLETED if not self._answered and event.data["output"] is not None:
                self._page.add(wording.text(event.data["output"]))
