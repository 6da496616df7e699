"""Sending to a channel's chats, each of which may be paused by itself."""

import asyncio
import time
from collections import defaultdict

from perdure.fabric.internals import logger
from perdure.serving.channels.protocol import Channel, ChannelError, Outbound

MAX_PAUSE = 60
"""The longest backoff in seconds, so that delivery is back within a minute of the platform."""


def pause_after(error: BaseException, last: float) -> float:
    """The next pause: what the platform asks for, or else double the last, from half a second."""
    asked = error.retry_after if isinstance(error, ChannelError) else None
    return asked or min(max(last * 2, 0.5), MAX_PAUSE)


class Sender:
    """Sends messages, and backs off from each chat by itself, so that one chat's limit holds up no other."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.question_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """For each chat, held from sending a question until its id is stored, so that a quick reply finds it.
        """
        self._paused: dict[str, tuple[float, float]] = {}

    async def send(self, chat: str, message: Outbound) -> str | None:
        """The message's id; "" if it can never arrive; or None if it is to be tried later."""
        until, pause = self._paused.get(chat, (0, 0))
        if time.monotonic() < until:
            return None
        try:
            id = await self.channel.send(chat, message)
        except ChannelError as error:
            fate = "is dropped" if error.permanent else "will be tried again"
            logger.warning("A message to %s chat %s %s. %s", self.channel.name, chat, fate, error)
            if error.permanent:
                return ""
            pause = pause_after(error, pause)
            self._paused[chat] = time.monotonic() + pause, pause
            return None
        self._paused.pop(chat, None)
        return id
