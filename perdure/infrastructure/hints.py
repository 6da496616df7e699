"""Hints: notices that a run has work, mail, new events or live text, so that nobody waits for a poll.

A hint is never the only record of anything. Whatever it announces is in the database, or, for live text, will
be when the reply is committed. So hints may be merged or dropped, and sending one never blocks or raises.
While they are lost, runs go on by polling.

`LocalNotifier` reaches the runtimes that share one backend object. `Relay` adds other processes, over
PostgreSQL's NOTIFY or Redis's pub/sub.
"""

import asyncio
import base64
import json
import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from perdure.infrastructure.codec import written
from perdure.kernel.messaging.hints import Hint, HintKind, TextDelta

MIN_GAP = 0.02
"""The least seconds between two broadcasts of one process. Nobody sees this delay in live text."""

HINTS_PER_GAP = 20
"""The gap grows by `MIN_GAP` for each so many hints in a broadcast, so a busy process merges more."""
MAX_GAP = 0.03
"""The most that the gap grows to. Live text is gathered for 0.04 s first, and must arrive within 0.1."""

MAX_UNSENT = 10_000
"""Hints beyond this many are dropped, so that a broadcast that hangs cannot fill the memory."""

MESSAGE_BYTES = 5888
"""Encrypted and in base64, that stays under the 8,000 bytes of a NOTIFY."""

TEXT_PIECE = 500
"""The most characters of live text in one hint. Even if JSON escapes each one, it fits in a message."""

RETRY_SECONDS = 0.5
"""The pause after the broadcast has failed, so that a server that is down is not asked in a tight loop."""

WARN_EVERY_SECONDS = 300
"""A long outage stays visible in the log, without a line for each retry."""

LAST_FLUSH_SECONDS = 1
"""How long a broadcast that is down may delay the end of a process."""

logger = logging.getLogger("perdure")


class LocalNotifier:
    """A `Notifier` for the runtimes that share one backend object. Each hears on its own event loop."""

    def __init__(self) -> None:
        self._listeners: dict[str, tuple[asyncio.AbstractEventLoop, Callable[[Hint], None]]] = {}

    def send(self, hint: Hint, sender: str) -> None:
        for listener, (loop, hear) in list(self._listeners.items()):
            if listener != sender:
                with suppress(RuntimeError):  # its loop has closed
                    loop.call_soon_threadsafe(hear, hint)

    def listen(self, listener: str, hear: Callable[[Hint], None]) -> Callable[[], None]:
        self._listeners[listener] = asyncio.get_running_loop(), hear

        def stop() -> None:
            del self._listeners[listener]

        return stop


class Broadcast(Protocol):
    """A channel on which every process of one database hears every message."""

    async def publish(self, messages: Sequence[str]) -> None: ...

    async def subscribe(self, hear: Callable[[str], None]) -> None:
        """Call `hear` with each message, until the connection fails."""


class Cipher(Protocol):
    """For a broadcast that strangers can hear and send to."""

    def encrypt(self, message: bytes) -> bytes: ...

    def decrypt(self, message: bytes) -> bytes:
        """Raises `ValueError` for a message that is not to be believed."""


class Relay:
    """A `Notifier` for every runtime on the database. It works between `start` and `stop`."""

    def __init__(self, broadcast: Broadcast, name: str, cipher: Cipher | None = None) -> None:
        self._broadcast = broadcast
        self._name = name
        self._cipher = cipher
        self._id = uuid.uuid4().hex[:12]
        self._local = LocalNotifier()
        self._unsent: dict[object, Hint] = {}
        self._has_unsent = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = [asyncio.create_task(self._publish()), asyncio.create_task(self._subscribe())]

    async def stop(self) -> None:
        tasks = self._tasks
        self._tasks = []
        # Before Python 3.12 a client's `wait_for` can swallow a cancel, so one may not be enough.
        while running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running, timeout=0.1)
        if self._unsent:
            # A client that starts a run and exits at once must still wake a worker.
            with suppress(Exception):
                await asyncio.wait_for(self._flush(), LAST_FLUSH_SECONDS)

    def listen(self, listener: str, hear: Callable[[Hint], None]) -> Callable[[], None]:
        return self._local.listen(listener, hear)

    def send(self, hint: Hint, sender: str) -> None:
        """Queue a hint. Equal hints merge into one, and the pieces of one reply's text are joined."""
        self._local.send(hint, sender)
        if not self._tasks or len(self._unsent) >= MAX_UNSENT:
            return
        key: object = hint.kind, hint.tenant, hint.run_id
        if delta := hint.delta:
            key = hint.tenant, hint.run_id, delta.step, delta.take
            if delta.offset and (earlier := self._unsent.get(key)) and earlier.delta:
                hint = replace(hint, delta=replace(earlier.delta, text=earlier.delta.text + delta.text))
        self._unsent[key] = hint
        self._has_unsent.set()

    async def _flush(self) -> None:
        hints = list(self._unsent.values())
        self._unsent = {}
        await self._broadcast.publish([self._encode(each) for each in _packed(hints)])

    def _encode(self, packed: bytes) -> str:
        return self._id + base64.b64encode(self._cipher.encrypt(packed) if self._cipher else packed).decode()

    def _decode(self, message: str) -> bytes:
        packed = base64.b64decode(message[len(self._id) :])
        return self._cipher.decrypt(packed) if self._cipher else packed

    async def _publish(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            gap = min(MIN_GAP * (1 + len(self._unsent) / HINTS_PER_GAP), MAX_GAP)
            try:
                await self._flush()
            except Exception:
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(gap)

    async def _subscribe(self) -> None:
        loop = asyncio.get_running_loop()
        warned_at = None
        while True:
            try:
                await self._broadcast.subscribe(self._on_message)
            except Exception as error:
                if warned_at is None or loop.time() - warned_at > WARN_EVERY_SECONDS:
                    warned_at = loop.time()
                    kind = type(error).__name__
                    logger.warning("No hints come from %s (%s). Runs go on by polling.", self._name, kind)
            await asyncio.sleep(RETRY_SECONDS)

    def _on_message(self, message: str) -> None:
        if not message.startswith(self._id):
            with suppress(ValueError, TypeError):  # from a newer version, or not from us at all
                for kind, tenant, run_id, root, *delta in json.loads(self._decode(message)):
                    self._local.send(
                        Hint(HintKind(kind), tenant, run_id, root, TextDelta(*delta) if delta else None), ""
                    )


def _packed(hints: Sequence[Hint]) -> Iterator[bytes]:
    items = [
        (str(hint.kind), hint.tenant, hint.run_id, hint.root, *delta)
        for hint in hints
        for delta in _pieces(hint.delta)
    ]
    return _messages(items)


def _messages(items: Sequence[object]) -> Iterator[bytes]:
    """The items as JSON arrays of at most `MESSAGE_BYTES` each."""
    message = written(items)
    if len(message) <= MESSAGE_BYTES or len(items) == 1:
        yield message
        return
    # Items differ in size, so aim at three quarters of a message. A part that is still too big splits again.
    size = max(1, len(items) * MESSAGE_BYTES * 3 // (len(message) * 4))
    for start in range(0, len(items), size):
        yield from _messages(items[start : start + size])


def _pieces(delta: TextDelta | None) -> Sequence[tuple[object, ...]]:
    """The fields that each piece of a delta adds to its hint. A hint without text has one empty piece."""
    if delta is None:
        return [()]
    return [
        (delta.step, delta.take, delta.offset + start, delta.text[start : start + TEXT_PIECE], delta.after)
        for start in range(0, len(delta.text), TEXT_PIECE)
    ]
