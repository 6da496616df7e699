"""A channel's conversations. Each is one user in one chat, with a thread and a courier of its own."""

import asyncio

from perdure.fabric.backstage import Backstage
from perdure.fabric.log.slips import Shelf
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.identity import AgentId, Caller
from perdure.serving.channels.protocol import Channel, Inbound
from perdure.serving.gateway.delivery.courier import Courier
from perdure.serving.gateway.delivery.cursor import SHELF, Cursor
from perdure.serving.gateway.delivery.post import Post
from perdure.serving.gateway.gateway import Gateway
from perdure.serving.gateway.session import Session
from perdure.serving.gateway.space import prefix_of
from perdure.serving.gateway.tokens import Identity


class Conversations:
    def __init__(self, rt: Runtime, gateway: Gateway, channel: Channel, tasks: asyncio.TaskGroup) -> None:
        self._gateway, self.channel, self._tasks = gateway, channel, tasks
        self._rt = rt.tenant(channel.tenant)
        self.backstage, self._post = Backstage(self._rt), Post(channel)
        self._prefix = f"{channel.name}:{channel.account} {channel.agent} "
        self._couriers: dict[tuple[str, str], Courier] = {}

    async def resume(self) -> None:
        """Take up every private chat, and those in groups that have begun."""
        for user in self.channel.users:
            await self.courier(user, user)
        async for slip in Shelf(self.backstage.store, self.channel.tenant, SHELF).all(self._prefix):
            chat, _, user = slip.key.removeprefix(self._prefix).partition(" ")
            if self.allows(chat, user):
                await self.courier(chat, user)

    def allows(self, chat: str, user: str) -> bool:
        return user in self.channel.users and (chat == user or chat in self.channel.groups)

    def _caller(self, user: str) -> Caller:
        return Caller(f"{self.channel.name}:{user}", self.channel.users[user])

    def session(self, user: str) -> Session:
        return self._gateway.session(Identity(self.channel.tenant, self._caller(user)), self.channel.name)

    def thread_name(self, chat: str, user: str) -> str:
        """A shared thread would put one member's words before a run that has another's trust."""
        return f"{self.channel.name}:{self.channel.account}:{chat}" + ("" if chat == user else f":{user}")

    def thread(self, chat: str, user: str) -> AgentId:
        stored = prefix_of(self._caller(user)) + self.thread_name(chat, user)
        return AgentId(self.channel.tenant, self.channel.agent, stored)

    async def courier(self, chat: str, user: str) -> Courier:
        if (chat, user) not in self._couriers:
            store = self.backstage.store
            cursor = Cursor(store, self.thread(chat, user), f"{self._prefix}{chat} {user}")
            await cursor.load()
            self._couriers[chat, user] = courier = Courier(self._rt, store, self._post, cursor, chat, user)
            self._tasks.create_task(courier.work())
        return self._couriers[chat, user]

    def stir(self, also: Courier | None = None) -> None:
        """A person has acted, so whatever waited for one may have moved."""
        for courier in self._couriers.values():
            if courier.paused or courier is also:
                courier.bell.ring()

    async def question(self, message: Inbound) -> str | None:
        """The request that this message replies to."""
        if message.reply_to is None:
            return None
        async with self._post.turns[message.chat]:
            asked = (each.cursor.question(message.chat, message.reply_to) for each in self._couriers.values())
            return next(filter(None, asked), None)
