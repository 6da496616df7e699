"""The loop of `perdure chat`, whether the agent is here or behind a gateway.

The loop has two inputs: typed lines, and signals from the receiver's queue. A signal takes effect only in
`_wait`, where it becomes `_CtrlC` or `_Terminated`. Reading a line and showing a run go through `_wait`.
Storing a cancel does not, so a double tap on Ctrl-C cannot undo the first.
"""

import asyncio
import signal
import uuid
from collections.abc import Coroutine
from typing import Any, TypeVar

from prompt_toolkit.history import InMemoryHistory

from perdure.fabric.workers.shutdown import SignalReceiver
from perdure.kernel.core.errors import InvalidInput, PerdureError, RunNotFound, Unavailable
from perdure.kernel.runtime.records import Status
from perdure.serving.cli import exits
from perdure.serving.cli.chat.markdown import drawn
from perdure.serving.cli.chat.run_display import RunDisplay
from perdure.serving.cli.chat.thread_client import ThreadClient
from perdure.serving.cli.exits import Exit
from perdure.serving.cli.keyboard import Keyboard
from perdure.serving.cli.request_prompt import RequestPrompt
from perdure.serving.cli.terminal import err, out, styled

T = TypeVar("T")

MESSAGES_SHOWN = 10
"""The messages that are shown when a thread is picked up: about a screenful. Tool calls do not count."""
PAGE = 100
"""The last messages and runs that are read. It is well above `MESSAGES_SHOWN`, as many are tool calls."""
GRACE_SECONDS = 5
"""How long a signal waits for a write on its way: enough to reconnect, but a silent gateway holds nobody."""
HELP = """/retry   Continue a failed or blocked run.
/cancel  Cancel an unfinished run. Ctrl-C cancels the one on the screen.
/quit    End the chat, as Ctrl-D does."""


class _CtrlC(Exception):
    """SIGINT was taken from the queue."""


class _Terminated(Exception):
    """SIGTERM was taken from the queue."""


class Conversation:
    """Reads messages and commands, and shows the thread's runs one after another."""

    def __init__(self, client: ThreadClient, signals: SignalReceiver) -> None:
        self._client = client
        self._signals = signals
        self._keyboard = Keyboard()
        self._typed = InMemoryHistory()
        self._request_prompt = RequestPrompt(client.request_client, self._keyboard)
        self._unfinished: dict[str, RunDisplay] = {}
        """The runs whose end has not been shown, in the order of the thread."""
        self._failed: dict[str, RunDisplay] = {}
        """The last run that failed, which keeps its place on the screen for /retry."""
        self._slow_cancels: set[asyncio.Task[None]] = set()
        """Cancels that the chat has stopped waiting for. The event loop alone would not keep them alive."""

    async def run(self) -> Exit:
        """Chat until Ctrl-D, /quit or SIGTERM."""
        try:
            await self._wait(self._recall())
            await self._perform(self._show_unfinished())
            while True:
                await self._exchange()
        except EOFError:
            return Exit.OK
        except _CtrlC:  # before the thread was read
            return Exit.INTERRUPTED
        except _Terminated:
            return Exit.TERMINATED

    async def _exchange(self) -> None:
        err.say()
        try:
            typed = await self._wait(self._keyboard.ask(">", self._typed))
        except _CtrlC:
            _note("Ctrl-D or /quit ends the chat.")
            return
        match typed:
            case "/quit":
                raise EOFError
            case "/help":
                for line in HELP.splitlines():
                    _note(line)
            case "/retry":
                await self._perform(self._retry())
            case "/cancel":
                await self._perform(self._cancel())
            case _:
                await self._perform(self._send(typed))

    async def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Do work that a signal may cut short."""
        outcome = await self._signals.interruptible(work)
        if isinstance(outcome, signal.Signals):
            raise _interruption(outcome)
        return outcome

    async def _wait_for_write(self, write: asyncio.Task[None]) -> bool:
        """Wait for a write, but only `GRACE_SECONDS` once a signal is queued. Gives whether it has ended."""
        await self._signals.wait(write)
        await asyncio.wait([write], timeout=GRACE_SECONDS)
        return write.done()

    async def _perform(self, action: Coroutine[Any, Any, None]) -> None:
        """Carry out a message or command. Ctrl-C cancels the run on the screen. No error ends the chat."""
        try:
            try:
                await action
            except _CtrlC:
                if self._unfinished:
                    await self._cancel(by_ctrl_c=True)
            return
        except _CtrlC:  # a second one, which only stops the waiting
            err.say()
        except PerdureError as error:
            exits.report(error)
        if self._unfinished:
            _note("Enter takes up the unfinished run again.")

    async def _recall(self) -> None:
        await self._find_unfinished()
        said = []
        for message in await self._client.history(PAGE):
            text = "".join(each["text"] for each in message["blocks"] if each.get("type") == "text")
            # An unfinished run is shown from its own events.
            if text and message["id"].rpartition("/")[0] not in self._unfinished:
                said.append((message["role"], text))
        for role, text in said[-MESSAGES_SHOWN:]:
            if role == "user":
                err.say(styled("\n> ", "bold"), text)
            else:
                for line in drawn(text):
                    out.say(line)

    async def _find_unfinished(self) -> None:
        for state in reversed(await self._client.runs(PAGE)):
            if not state.status.ended and state.id not in self._unfinished:
                self._unfinished[state.id] = RunDisplay(self._client, state.id, typed_here=False)

    async def _send(self, text: str) -> None:
        await self._wait(self._find_unfinished())
        if text:
            await self._start(text)
            if len(self._unfinished) > 1:
                _note("Your message is queued behind an earlier run.")
        await self._show_unfinished()

    async def _start(self, text: str) -> None:
        id = f"chat-{uuid.uuid4().hex[:16]}"
        # Noted first, because a reply may be lost when the run is already stored.
        self._unfinished[id] = RunDisplay(self._client, id, typed_here=True)
        # Ctrl-C waits for the start. Otherwise its cancel could arrive first, and find no run.
        starting = asyncio.create_task(self._client.start(id, text))
        if not await self._wait_for_write(starting):
            starting.cancel()
            raise _interruption(self._signals.take())
        try:
            starting.result()
        except PerdureError as error:
            if not isinstance(error, Unavailable):
                del self._unfinished[id]
            raise

    async def _retry(self) -> None:
        ids = list(self._unfinished) or [each.id for each in await self._wait(self._client.runs(1))]
        if not ids:
            raise InvalidInput("This thread has no run to try again.")
        id = ids[0]
        await self._wait(self._client.resume(id))
        if id not in self._unfinished:
            self._unfinished[id] = self._failed.get(id) or RunDisplay(self._client, id, typed_here=False)
        await self._show_unfinished()

    async def _cancel(self, *, by_ctrl_c: bool = False) -> None:
        if not (display := next(iter(self._unfinished.values()), None)):
            raise InvalidInput("This thread has no run to cancel.")
        try:
            await self._store_cancel(display.id)
        except RunNotFound:
            del self._unfinished[display.id]
            return
        if by_ctrl_c:
            # Not before the cancel is stored: whoever reads this may stop waiting at once.
            _note("\nCancelling. A `once` tool in flight finishes first. Ctrl-C again stops waiting.")
        await self._show(display, None)
        if self._unfinished:
            _note("A message is still queued. Enter shows its run.")

    async def _store_cancel(self, run_id: str) -> None:
        """The task that stores the cancel is never cancelled. If the chat stops waiting, it goes on."""
        storing = asyncio.create_task(self._client.cancel(run_id))
        if await self._wait_for_write(storing):
            storing.result()
            return
        self._slow_cancels.add(storing)
        storing.add_done_callback(self._forget_slow_cancel)
        _note("\nThe run may not be cancelled. /cancel tries again.")
        raise _interruption(self._signals.take())

    def _forget_slow_cancel(self, storing: asyncio.Task[None]) -> None:
        self._slow_cancels.remove(storing)
        if not storing.cancelled():
            storing.exception()  # marks it as seen: the person has been told that it may fail

    async def _show_unfinished(self) -> None:
        for display in list(self._unfinished.values()):
            if not await self._show(display, self._request_prompt):
                return

    async def _show(self, display: RunDisplay, request_prompt: RequestPrompt | None) -> bool:
        """Show a run until it ends or pauses, and say which. Gives whether it has ended."""
        try:
            state = await self._wait(display.follow(request_prompt))
        except RunNotFound:
            del self._unfinished[display.id]
            raise
        if state.status.ended:
            del self._unfinished[display.id]
        if state.status is Status.FAILED:
            self._failed = {display.id: display}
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


def _interruption(received: signal.Signals | None) -> Exception:
    return _Terminated() if received is signal.SIGTERM else _CtrlC()


def _note(words: str) -> None:
    err.say(styled(words, "dim"))
