"""A channel's conversations. Each is one user in one chat or topic, with its own thread and outbox."""

import asyncio
from typing import NamedTuple

from perdure.fabric.internals import DELIVERY_SHELF, RecordSet, RuntimeInternals, prefix_of
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.identity import AgentId, Caller
from perdure.serving.channels.protocol import Channel, Inbound
from perdure.serving.gateway.delivery.cursor import Cursor
from perdure.serving.gateway.delivery.members import origin_of
from perdure.serving.gateway.delivery.outbound import Outbox
from perdure.serving.gateway.delivery.sender import Sender
from perdure.serving.gateway.gateway import Gateway
from perdure.serving.gateway.session import Session
from perdure.serving.gateway.tokens import Identity

_TOPIC = "#topic="
"""Separates a chat from its topic in a cursor's key."""


class Conversation(NamedTuple):
    chat: str
    user: str
    topic: str | None = None

    @classmethod
    def of(cls, message: Inbound) -> "Conversation":
        return cls(message.chat, message.user, message.topic)


class Conversations:
    """Gives each conversation of one channel its thread, its session and its running `Outbox`."""

    def __init__(self, rt: Runtime, gateway: Gateway, channel: Channel, tasks: asyncio.TaskGroup) -> None:
        self._gateway = gateway
        self.channel = channel
        self._tasks = tasks
        self._rt = rt.tenant(channel.tenant)
        self.internals = RuntimeInternals(self._rt)
        self._sender = Sender(channel)
        self._prefix = f"{channel.name}:{channel.account} {channel.agent} "
        self._outboxes: dict[Conversation, Outbox] = {}

    async def resume(self) -> None:
        """Take up every private chat, and those in groups that have begun."""
        for user in self.channel.users:
            await self.outbox(Conversation(user, user))
        cursors = RecordSet(self.internals.store, self.channel.tenant, DELIVERY_SHELF)
        async for slip in cursors.all(self._prefix):
            place, _, user = slip.key.removeprefix(self._prefix).partition(" ")
            chat, _, topic = place.partition(_TOPIC)
            if self.allows(chat, user):
                await self.outbox(Conversation(chat, user, topic or None))

    def allows(self, chat: str, user: str) -> bool:
        return user in self.channel.users and (chat == user or chat in self.channel.groups)

    def _caller(self, user: str) -> Caller:
        return Caller(f"{self.channel.name}:{user}", self.channel.users[user])

    def session(self, chat: str, user: str) -> Session:
        channel = self.channel
        identity = Identity(self.channel.tenant, self._caller(user))
        origin = origin_of(channel, chat, user)
        return self._gateway._channel_session(identity, channel.name, origin, channel.agent)

    def thread_name(self, conversation: Conversation) -> str:
        """The name of the conversation's thread.

        Each member of a group has their own. A shared thread would put one member's words before a run that
        has another's trust.
        """
        chat, user, topic = conversation
        place = f"{chat}/{topic}" if topic else chat
        return f"{self.channel.name}:{self.channel.account}:{place}" + ("" if chat == user else f":{user}")

    def thread(self, conversation: Conversation) -> AgentId:
        stored = prefix_of(self._caller(conversation.user)) + self.thread_name(conversation)
        return AgentId(self.channel.tenant, self.channel.agent, stored)

    async def outbox(self, conversation: Conversation) -> Outbox:
        if conversation not in self._outboxes:
            store = self.internals.store
            (chat, user, topic) = conversation
            place = f"{chat}{_TOPIC}{topic}" if topic else chat
            cursor = Cursor(store, self.thread(conversation), f"{self._prefix}{place} {user}")
            await cursor.load()
            outbox = Outbox(self._rt, store, self._sender, cursor, chat, user, topic)
            self._outboxes[conversation] = outbox
            self._tasks.create_task(outbox.work())
        return self._outboxes[conversation]

    def wake_outboxes(self, also: Outbox | None = None) -> None:
        """Wake `also`, and every outbox whose run waits for a person, as somebody has just acted."""
        for outbox in self._outboxes.values():
            if outbox.paused or outbox is also:
                outbox.wake.set()

    async def question(self, message: Inbound) -> str | None:
        """The request that this message replies to."""
        if message.reply_to is None:
            return None
        async with self._sender.question_locks[message.chat]:
            asked = (each.cursor.question(message.chat, message.reply_to) for each in self._outboxes.values())
            return next(filter(None, asked), None)
