"""Brings one conversation's answers and requests to the chat, at least once and in order."""

from collections import deque
from contextlib import nullcontext
from dataclasses import replace

from perdure.fabric.internals import Request, Store, WakeFlag, logger
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import RunNotFound
from perdure.kernel.core.identity import Trust
from perdure.kernel.runtime.records import RunRecord, Status
from perdure.serving.channels import wording
from perdure.serving.channels.protocol import Outbound
from perdure.serving.gateway.delivery.cursor import Cursor
from perdure.serving.gateway.delivery.sender import Sender, pause_after

IDLE_POLLS = 8
"""An idle conversation is polled this many times less often: every 2 s by default, as most are idle."""
MAX_NOTICES = 10
"""The unsent notices that a chat keeps. Older ones are dropped, so a flood cannot fill memory."""


class Outbox:
    """Polls one conversation's runs, and sends the chat what its cursor says it has not had."""

    def __init__(
        self,
        rt: Runtime,
        store: Store,
        sender: Sender,
        cursor: Cursor,
        chat: str,
        user: str,
        topic: str | None,
    ) -> None:
        self._rt = rt
        self._store = store
        self._sender = sender
        self._channel = sender.channel
        self.cursor = cursor
        self.chat = chat
        self.user = user
        self._topic = topic
        self.wake = WakeFlag()
        self.paused = False
        """Whether the conversation's current run needs a person."""
        self._notices: deque[str] = deque(maxlen=MAX_NOTICES)

    def add_notice(self, notice: str) -> None:
        """Queue a remark of the gateway's own. Unlike what a run says, it is not stored."""
        self._notices.append(notice)
        self.wake.set()

    async def work(self) -> None:
        """Deliver until cancelled.

        After an error the cursor is read again, as another replica may have moved it.
        """
        pause = 0.0
        while True:
            try:
                if pause:
                    await self.cursor.load()
                busy = await self._deliver_once()
                pause = 0
            except Exception as error:
                pause = pause_after(error, pause)
                logger.exception("Delivery to %s chat %s will be tried again.", self._channel.name, self.chat)
                await self.wake.wait(pause)
            else:
                await self.wake.wait(self._store.hints.poll * (1 if busy else IDLE_POLLS))

    async def _deliver_once(self) -> bool:
        """Send all that is due. Gives whether more is likely soon."""
        while self._notices:
            notice = self._notices.popleft()
            if await self._sender.send(self.chat, Outbound(notice, topic=self._topic)) is None:
                self._notices.appendleft(notice)
                break
        busy = bool(self._notices)
        paused = False
        held = False
        for run in await self.cursor.undelivered():
            try:
                if run.status.ended:
                    held = held or not await self._send_ending(run)
                elif run.admitted:
                    paused = await self._send_requests(run)
                    busy = busy or (
                        not paused and (run.status is not Status.WAITING or self._just_parked(run))
                    )
            except RunNotFound:  # erased meanwhile
                continue
        self.paused = paused
        return busy or held

    def _just_parked(self, run: RunRecord) -> bool:
        """Whether the run began to wait within a minute.

        Then it most likely waits for a child, and ends soon.
        """
        return self._store.clock.now() - run.updated_at < 60

    async def _send_ending(self, run: RunRecord) -> bool:
        """Send an ended run's answer, or that it failed. Gives False if that must be tried again."""
        if run.status is Status.COMPLETED:
            message = wording.answer(await (await self._rt.get(run.id)).result())
        else:
            failed = run.status is Status.FAILED
            message = Outbound(wording.FAILED.format(run=run.id) if failed else wording.CANCELLED)
        if done := await self._send(run, f"ending {run.seq}", self.chat, message):
            await self.cursor.finish(run)
        return done

    async def _send_requests(self, run: RunRecord) -> bool:
        """Send each open request to those who may settle it. Gives whether the run needs a person."""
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
        """Who is asked: the addressee, or else this user if they are an owner, or else all owners."""
        users = self._channel.users
        if request.to is not None:
            return [user for user in users if request.to == f"{self._channel.name}:{user}"]
        owners = [user for user, trust in users.items() if trust is Trust.OWNER]
        return [self.user] if self.user in owners else owners

    async def _send(
        self, run: RunRecord, item: str, chat: str, message: Outbound, request: Request | None = None
    ) -> bool:
        """Send the parts of `message` that the chat has not had. Gives False if some must be tried again.

        `item` names the message in the cursor.
        """
        topic = self._topic if chat == self.chat else None
        parts = [replace(part, topic=topic) for part in wording.split(message, self._channel.max_text)]
        while (sent := self.cursor.sent(run, item)) < len(parts):
            async with self._sender.question_locks[chat] if message.asks else nullcontext():
                if (id := await self._sender.send(chat, parts[sent])) is None:
                    return False
                question = (chat, id, request.id) if id and request and message.asks else None
                # With a part lost, the buttons would ask for a decision on what was not shown.
                await self.cursor.advance(run, item, sent + 1 if id else len(parts), question)
        return True
