"""Brings one conversation's answers and requests to the chat, at least once and in order."""

from collections import deque
from contextlib import nullcontext
from dataclasses import replace

from perdure.fabric.commands.settle import Request
from perdure.fabric.runtime import Runtime
from perdure.fabric.storage.hints import WakeFlag
from perdure.fabric.storage.store import Store, logger
from perdure.kernel.core.errors import RunNotFound
from perdure.kernel.core.identity import Trust
from perdure.kernel.runtime.records import RunRecord, Status
from perdure.serving.channels import wording
from perdure.serving.channels.protocol import Outbound
from perdure.serving.gateway.delivery.cursor import Cursor
from perdure.serving.gateway.delivery.post import Post, pause_after

IDLE_POLLS = 8
"""A conversation in which nothing runs is looked at this many times less often."""
NOTICES = 10


class Courier:
    def __init__(
        self, rt: Runtime, store: Store, post: Post, cursor: Cursor, chat: str, user: str, topic: str | None
    ) -> None:
        self._rt, self._store, self._post, self._channel = rt, store, post, post.channel
        self.cursor, self.chat, self.user = cursor, chat, user
        self._topic = topic
        self.bell, self.paused = WakeFlag(), False
        self._notices: deque[str] = deque(maxlen=NOTICES)

    def tell(self, notice: str) -> None:
        """Unlike what a run says, a notice is not stored."""
        self._notices.append(notice)
        self.bell.set()

    async def work(self) -> None:
        pause = 0.0
        while True:
            try:
                if pause:
                    await self.cursor.load()
                busy, pause = await self._round(), 0
            except Exception as error:
                pause = pause_after(error, pause)
                logger.exception("Delivery to %s chat %s will be tried again.", self._channel.name, self.chat)
                await self.bell.wait(pause)
            else:
                await self.bell.wait(self._store.hints.poll * (1 if busy else IDLE_POLLS))

    async def _round(self) -> bool:
        """Gives whether more is likely soon."""
        while self._notices:
            notice = self._notices.popleft()
            if await self._post.send(self.chat, Outbound(notice, topic=self._topic)) is None:
                self._notices.appendleft(notice)
                break
        busy, paused, held = bool(self._notices), False, False
        for run in await self.cursor.owed():
            try:
                if run.status.ended:
                    held = held or not await self._conclude(run)
                elif run.admitted:
                    paused = await self._attend(run)
                    busy = busy or (not paused and (run.status is not Status.WAITING or self._fresh(run)))
            except RunNotFound:  # erased meanwhile
                continue
        self.paused = paused
        return busy or held

    def _fresh(self, run: RunRecord) -> bool:
        """A run that has just begun to wait is most likely waiting for a child."""
        return self._store.clock.now() - run.updated_at < 60

    async def _conclude(self, run: RunRecord) -> bool:
        if run.status is Status.COMPLETED:
            message = wording.answer(await (await self._rt.get(run.id)).result())
        else:
            failed = run.status is Status.FAILED
            message = Outbound(wording.FAILED.format(run=run.id) if failed else wording.CANCELLED)
        if done := await self._send(run, f"ending {run.seq}", self.chat, message):
            await self.cursor.finish(run)
        return done

    async def _attend(self, run: RunRecord) -> bool:
        """Gives whether the run needs a person."""
        state = await (await self._rt.get(run.id)).state()
        for request in state.requests:
            readers = self._readers(request)
            # Arguments are for the entitled alone, so they go to private chats, whose ids are their users'.
            for reader in readers:
                asker = None if reader == self.user else f"{self._channel.name}:{self.user}"
                await self._send(
                    run, f"{request.id} {reader}", reader, wording.asking(request, asker), request
                )
            if self.chat not in readers:
                await self._send(run, "waiting", self.chat, Outbound(wording.WAITING))
        if state.paused and not state.requests:
            await self._send(run, "stuck", self.chat, Outbound(wording.STUCK.format(run=run.id)))
        return state.paused

    def _readers(self, request: Request) -> list[str]:
        users = self._channel.users
        if request.to is not None:
            return [user for user in users if request.to == f"{self._channel.name}:{user}"]
        owners = [user for user, trust in users.items() if trust is Trust.OWNER]
        return [self.user] if self.user in owners else owners

    async def _send(
        self, run: RunRecord, item: str, chat: str, message: Outbound, request: Request | None = None
    ) -> bool:
        """Send what the chat has not had of the item. Gives whether that is done with."""
        topic = self._topic if chat == self.chat else None
        parts = [replace(part, topic=topic) for part in wording.split(message, self._channel.max_text)]
        while (sent := self.cursor.sent(run, item)) < len(parts):
            async with self._post.turns[chat] if message.asks else nullcontext():
                if (id := await self._post.send(chat, parts[sent])) is None:
                    return False
                question = (chat, id, request.id) if id and request and message.asks else None
                # With a part lost, the buttons would ask for a decision on what was not shown.
                await self.cursor.advance(run, item, sent + 1 if id else len(parts), question)
        return True
