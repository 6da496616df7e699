"""The loop of `perdure chat`, whether the agent is here or behind a gateway."""

import asyncio
import signal
import uuid
from collections.abc import Coroutine
from typing import Any

from perdure.kernel.core.errors import InvalidInput, PerdureError, RunNotFound, Unavailable
from perdure.kernel.runtime.records import Status
from perdure.serving.cli import exits
from perdure.serving.cli.chat.link import Link
from perdure.serving.cli.chat.markdown import drawn
from perdure.serving.cli.chat.prompt import read_message
from perdure.serving.cli.chat.turn import Turn
from perdure.serving.cli.exits import Exit
from perdure.serving.cli.interview import Interview
from perdure.serving.cli.keyboard import Keyboard
from perdure.serving.cli.signals import Listener
from perdure.serving.cli.terminal import err, out, styled

RECALLED = 10
"""The messages of a thread that are shown when it is picked up, not counting tool calls and results."""
SEARCHED = 100
"""The last messages and runs of a thread that are read."""
GRACE = 5
"""The seconds that a cancel on its way still gets after a second Ctrl-C."""
HELP = """/retry   Continue a failed or blocked run.
/cancel  Cancel an unfinished run. Ctrl-C cancels the one on the screen.
/quit    End the chat, as Ctrl-D does."""


class _Terminated(Exception):
    pass


class Conversation:
    def __init__(self, link: Link) -> None:
        self._link, self._keyboard, self._listener = link, Keyboard(), Listener()
        self._interview = Interview(link.desk, self._keyboard)
        self._turns: dict[str, Turn] = {}
        """The runs whose end has not been shown, in the order of the thread."""
        self._failed: dict[str, Turn] = {}
        """The last run that failed, which keeps its place on the screen for /retry."""

    async def hold(self) -> Exit:
        await self._recall()
        try:
            with self._listener:
                await self._attend(self._catch_up())
                while True:
                    await self._exchange()
        except EOFError:
            return Exit.OK
        except _Terminated:
            return Exit.TERMINATED

    async def _exchange(self) -> None:
        err.say()
        try:
            typed = await self._listener.unless_signalled(read_message(self._keyboard))
        except InvalidInput as error:
            exits.report(error)
            return
        if typed is signal.SIGTERM:
            raise _Terminated
        if isinstance(typed, signal.Signals):
            _note("Ctrl-D or /quit ends the chat.")
        elif typed == "/quit":
            raise EOFError
        elif typed == "/help":
            for line in HELP.splitlines():
                _note(line)
        elif command := {"/retry": self._retry, "/cancel": self._cancel}.get(typed):
            await self._attend(command())
        else:
            await self._attend(self._send(typed))

    async def _recall(self) -> None:
        await self._find_unfinished()
        said = []
        for message in await self._link.history(SEARCHED):
            text = "".join(each["text"] for each in message["blocks"] if each.get("type") == "text")
            # An unfinished run is shown from its own events.
            if text and message["id"].rpartition("/")[0] not in self._turns:
                said.append((message["role"], text))
        for role, text in said[-RECALLED:]:
            if role == "user":
                err.say(styled("\n> ", "bold"), text)
            else:
                for line in drawn(text):
                    out.say(line)

    async def _find_unfinished(self) -> None:
        for state in reversed(await self._link.runs(SEARCHED)):
            if not state.status.ended and state.id not in self._turns:
                self._turns[state.id] = Turn(self._link, state.id, typed_here=False)

    async def _attend(self, work: Coroutine[Any, Any, None]) -> None:
        """Ctrl-C cancels the run on the screen. No error ends the chat."""
        try:
            if not (await self._interrupted(work) and self._turns):
                return
            if not await self._interrupted(self._cancel(by_ctrl_c=True)):
                return
            err.say()
        except PerdureError as error:
            exits.report(error)
        if self._turns:
            _note("Enter takes up the unfinished run again.")

    async def _interrupted(self, work: Coroutine[Any, Any, None]) -> bool:
        if (heard := await self._listener.unless_signalled(work)) is signal.SIGTERM:
            raise _Terminated
        return heard is not None

    async def _send(self, text: str) -> None:
        await self._find_unfinished()
        if text:
            id = f"chat-{uuid.uuid4().hex[:16]}"
            # Noted first, because Ctrl-C or a lost reply may come when the run is already stored.
            self._turns[id] = Turn(self._link, id, typed_here=True)
            try:
                await self._link.start(id, text)
            except PerdureError as error:
                if not isinstance(error, Unavailable):
                    del self._turns[id]
                raise
            if len(self._turns) > 1:
                _note("Your message is queued behind an earlier run.")
        await self._catch_up()

    async def _retry(self) -> None:
        if not (last := list(self._turns) or [each.id for each in await self._link.runs(1)]):
            raise InvalidInput("This thread has no run to try again.")
        await self._link.resume(last[0])
        self._turns.setdefault(
            last[0], self._failed.get(last[0]) or Turn(self._link, last[0], typed_here=False)
        )
        await self._catch_up()

    async def _cancel(self, *, by_ctrl_c: bool = False) -> None:
        if not (turn := next(iter(self._turns.values()), None)):
            raise InvalidInput("This thread has no run to cancel.")
        try:
            await self._store_cancel(turn.id)
        except RunNotFound:
            del self._turns[turn.id]
            return
        if by_ctrl_c:
            # Not before the cancel is stored: whoever reads this may stop waiting at once.
            _note("\nCancelling. A `once` tool in flight finishes first. Ctrl-C again stops waiting.")
        await self._follow(turn, None)
        if self._turns:
            _note("A message is still queued. Enter shows its run.")

    async def _store_cancel(self, run_id: str) -> None:
        """A double tap on Ctrl-C must not undo the first, nor a silent gateway hold the chat."""
        storing = asyncio.create_task(self._link.cancel(run_id))
        try:
            await asyncio.shield(storing)
        except asyncio.CancelledError:
            try:
                await asyncio.wait_for(storing, GRACE)
            except (TimeoutError, PerdureError):
                _note("\nThe run may not be cancelled. /cancel tries again.")
            raise

    async def _catch_up(self) -> None:
        for turn in list(self._turns.values()):
            if not await self._follow(turn, self._interview):
                return

    async def _follow(self, turn: Turn, interview: Interview | None) -> bool:
        """Whether the run has ended."""
        try:
            state = await turn.follow(interview)
        except RunNotFound:
            del self._turns[turn.id]
            raise
        if state.status.ended:
            del self._turns[turn.id]
        if state.status is Status.FAILED:
            self._failed = {turn.id: turn}
            err.say(styled("The run failed: ", "bold red"), state.reason)
            _note("/retry continues it from where it failed.")
        elif state.status is Status.CANCELLED:
            _note("The run is cancelled.")
        elif state.requests and not state.status.ended:
            _note("The request stays open, and holds up this thread. Enter asks again.")
        elif not state.status.ended:
            err.say(f"Run {state.id} is {state.status}: {state.reason}")
            _note("/retry continues it, and /cancel ends it.")
        return state.status.ended


def _note(words: str) -> None:
    err.say(styled(words, "dim"))
