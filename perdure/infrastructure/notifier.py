"""Hints between the runtimes that share one backend object."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from perdure.kernel.messaging.hints import Hint


class LocalNotifier:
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
