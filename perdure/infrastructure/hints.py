"""Hints between processes, over any broadcast. They are coalesced, and dropped when it is down."""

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
from perdure.infrastructure.notifier import LocalNotifier
from perdure.kernel.messaging.hints import Hint, HintKind, TextDelta

GAP = 0.02
"""The least time between two broadcasts of one process."""

BUSY = 20
LONGEST_GAP = 0.1
"""The gap grows by `GAP` for so many hints in a broadcast, up to this, so a busy process coalesces more."""

BACKLOG = 10_000
"""Hints beyond this many unsent ones are dropped."""

MESSAGE_BYTES = 5888
"""Encrypted and in base64, that stays under the 8,000 bytes of a NOTIFY."""

TEXT_PIECE = 500

logger = logging.getLogger("perdure")


class Broadcast(Protocol):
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
        self._broadcast, self._name = broadcast, name
        self._cipher = cipher
        self._id = uuid.uuid4().hex[:12]
        self._local = LocalNotifier()
        self.listen = self._local.listen
        self._unsent: dict[object, Hint] = {}
        self._wanted = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = [asyncio.create_task(self._publish()), asyncio.create_task(self._subscribe())]

    async def stop(self) -> None:
        tasks, self._tasks = self._tasks, []
        # Before Python 3.12 a client's `wait_for` can swallow a cancel, so one may not be enough.
        while running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running, timeout=0.1)
        if self._unsent:
            with suppress(Exception):  # a short-lived client's last word, such as that there is work
                await asyncio.wait_for(self._flush(), 1)

    def send(self, hint: Hint, sender: str) -> None:
        self._local.send(hint, sender)
        if not self._tasks or len(self._unsent) >= BACKLOG:
            return
        key: object = hint.kind, hint.tenant, hint.run_id
        if delta := hint.delta:
            key = hint.tenant, hint.run_id, delta.step, delta.take
            if delta.offset and (earlier := self._unsent.get(key)) and earlier.delta:
                hint = replace(hint, delta=replace(earlier.delta, text=earlier.delta.text + delta.text))
        self._unsent[key] = hint
        self._wanted.set()

    async def _flush(self) -> None:
        hints, self._unsent = list(self._unsent.values()), {}
        await self._broadcast.publish([self._wrapped(each) for each in _packed(hints)])

    def _wrapped(self, packed: bytes) -> str:
        return self._id + base64.b64encode(self._cipher.encrypt(packed) if self._cipher else packed).decode()

    def _unwrapped(self, message: str) -> bytes:
        packed = base64.b64decode(message[len(self._id) :])
        return self._cipher.decrypt(packed) if self._cipher else packed

    async def _publish(self) -> None:
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            gap = min(GAP * (1 + len(self._unsent) / BUSY), LONGEST_GAP)
            try:
                await self._flush()
            except Exception:
                await asyncio.sleep(0.5)
            await asyncio.sleep(gap)

    async def _subscribe(self) -> None:
        loop, warned_at = asyncio.get_running_loop(), None
        while True:
            try:
                await self._broadcast.subscribe(self._hear)
            except Exception as error:
                if warned_at is None or loop.time() - warned_at > 300:
                    warned_at = loop.time()
                    kind = type(error).__name__
                    logger.warning("No hints come from %s (%s). Runs go on by polling.", self._name, kind)
            await asyncio.sleep(0.5)

    def _hear(self, message: str) -> None:
        if not message.startswith(self._id):
            with suppress(ValueError, TypeError):  # from a newer version, or not from us at all
                for kind, tenant, run_id, root, *delta in json.loads(self._unwrapped(message)):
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
    message = written(items)
    if len(message) <= MESSAGE_BYTES or len(items) == 1:
        yield message
        return
    size = max(1, len(items) * MESSAGE_BYTES * 3 // (len(message) * 4))
    for start in range(0, len(items), size):
        yield from _messages(items[start : start + size])


def _pieces(delta: TextDelta | None) -> Sequence[tuple[object, ...]]:
    if delta is None:
        return [()]
    return [
        (delta.step, delta.take, delta.offset + start, delta.text[start : start + TEXT_PIECE], delta.after)
        for start in range(0, len(delta.text), TEXT_PIECE)
    ]
