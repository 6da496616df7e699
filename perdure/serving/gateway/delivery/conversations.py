"""A channel's conversations. Each is one user in one chat or topic, with its own thread and courier."""

import asyncio
from typing import NamedTuple

from perdure.fabric.commands.ownership import prefix_of
from perdure.fabric.internals import RuntimeInternals
from perdure.fabric.runtime import Runtime
from perdure.fabric.storage.register import RecordSet
from perdure.kernel.core.identity import AgentId, Caller
from perdure.serving.channels.protocol import Channel, Inbound
from perdure.serving.gateway.delivery.courier import Courier
from perdure.serving.gateway.delivery.cursor import SHELF, Cursor
from perdure.serving.gateway.delivery.members import origin_of
from perdure.serving.gateway.delivery.post import Post
from perdure.serving.gateway.gateway import Gateway
from perdure.serving.gateway.session import Session
from perdure.serving.gateway.tokens import Identity

_TOPIC = "#topic="
"""What parts a chat from its topic in a cursor's key."""


class Conversation(NamedTuple):
    chat: str
    user: str
    topic: str | None = None

    @classmethod
    def of(cls, message: Inbound) -> "Conversation":
        return cls(message.chat, message.user, message.topic)


class Conversations:
    def __init__(self, rt: Runtime, gateway: Gateway, channel: Channel, tasks: asyncio.TaskGroup) -> None:
        self._gateway, self.channel, self._tasks = gateway, channel, tasks
        self._rt = rt.tenant(channel.tenant)
        self.internals, self._post = RuntimeInternals(self._rt), Post(channel)
        self._prefix = f"{channel.name}:{channel.account} {channel.agent} "
        self._couriers: dict[Conversation, Courier] = {}

    async def resume(self) -> None:
        """Take up every private chat, and those in groups that have begun."""
        for user in self.channel.users:
            await self.courier(Conversation(user, user))
        async for slip in RecordSet(self.internals.store, self.channel.tenant, SHELF).all(self._prefix):
            place, _, user = slip.key.removeprefix(self._prefix).partition(" ")
            chat, _, topic = place.partition(_TOPIC)
            if self.allows(chat, user):
                await self.courier(Conversation(chat, user, topic or None))

    def allows(self, chat: str, user: str) -> bool:
        return user in self.channel.users and (chat == user or chat in self.channel.groups)

    def _caller(self, user: str) -> Caller:
        return Caller(f"{self.channel.name}:{user}", self.channel.users[user])

    def session(self, chat: str, user: str) -> Session:
        channel, identity = self.channel, Identity(self.channel.tenant, self._caller(user))
        origin = origin_of(channel, chat, user)
        return self._gateway._channel_session(identity, channel.name, origin, channel.agent)

    def thread_name(self, conversation: Conversation) -> str:
        """A shared thread would put one member's words before a run that has another's trust."""
        chat, user, topic = conversation
        place = f"{chat}/{topic}" if topic else chat
        return f"{self.channel.name}:{self.channel.account}:{place}" + ("" if chat == user else f":{user}")

    def thread(self, conversation: Conversation) -> AgentId:
        stored = prefix_of(self._caller(conversation.user)) + self.thread_name(conversation)
        return AgentId(self.channel.tenant, self.channel.agent, stored)

    async def courier(self, conversation: Conversation) -> Courier:
        if conversation not in self._couriers:
            store, (chat, user, topic) = self.internals.store, conversation
            place = f"{chat}{_TOPIC}{topic}" if topic else chat
            cursor = Cursor(store, self.thread(conversation), f"{self._prefix}{place} {user}")
            await cursor.load()
            courier = Courier(self._rt, store, self._post, cursor, chat, user, topic)
            self._couriers[conversation] = courier
            self._tasks.create_task(courier.work())
        return self._couriers[conversation]

    def stir(self, also: Courier | None = None) -> None:
        """A person has acted, so whatever waited for one may have moved."""
        for courier in self._couriers.values():
            if courier.paused or courier is also:
                courier.bell.set()

    async def question(self, message: Inbound) -> str | None:
        """The request that this message replies to."""
        if message.reply_to is None:
            return None
        async with self._post.turns[message.chat]:
            asked = (each.cursor.question(message.chat, message.reply_to) for each in self._couriers.values())
            return next(filter(None, asked), None)
