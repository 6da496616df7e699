"""What people write and press, turned into calls of their own sessions."""

import math
from typing import Any

from perdure.fabric.internals import Request, logger, requests_from
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.errors import (
    AlreadySettled,
    Conflict,
    InvalidInput,
    NotAllowed,
    PerdureError,
    Refused,
    RequestNotFound,
    Unavailable,
)
from perdure.kernel.runtime.records import RequestKind, Status
from perdure.serving.channels import wording
from perdure.serving.channels.protocol import ChannelError, Inbound, Press
from perdure.serving.gateway.delivery.conversations import Conversation, Conversations
from perdure.serving.gateway.params import MAX_PAGE

STRANGERS_LOGGED = 1000
"""How many unlisted senders are logged, once each. Anybody can write to a bot, so the set needs a bound."""


class InboundHandler:
    """Turns each message or button press into a call of the gateway, as the person who sent it."""

    def __init__(self, conversations: Conversations) -> None:
        self._conversations = conversations
        self._channel = conversations.channel
        self._internals = conversations.internals
        self._strangers: set[tuple[str, str]] = set()

    async def handle(self, event: Inbound | Press) -> None:
        """Act on one event.

        Only `Unavailable` is raised, so that the platform sends the event again. After any other error the
        event is dropped, or it would block all that follow.
        """
        try:
            await (self._press(event) if isinstance(event, Press) else self._message(event))
        except Unavailable:
            raise
        except Exception as error:
            foreseen = isinstance(error, PerdureError)
            logger.warning(
                "An event from %s is dropped. %s", self._channel.name, error, exc_info=not foreseen
            )
            if isinstance(event, Inbound) and self._conversations.allows(event.chat, event.user):
                (await self._conversations.outbox(Conversation.of(event))).add_notice(wording.NOT_TAKEN)

    async def _message(self, message: Inbound) -> None:
        where = message.chat, message.user
        if not self._conversations.allows(*where):
            if where not in self._strangers and len(self._strangers) < STRANGERS_LOGGED:
                self._strangers.add(where)
                logger.warning(
                    "%s ignores chat %r with user %r: one is not listed.", self._channel.name, *where
                )
            return
        outbox = await self._conversations.outbox(Conversation.of(message))
        if not (message.text or message.images):
            notice: str | None = wording.UNREADABLE
        elif message.text in ("/start", "/help"):
            notice = wording.HELP
        elif message.text == "/cancel":
            notice = await self._cancel(message)
        elif not message.images and (question := await self._conversations.question(message)):
            notice = await self._answer(message, question)
        else:
            notice = await self._start(message, wording.BEHIND if outbox.paused else None)
        if notice:
            outbox.add_notice(notice)
        self._conversations.wake_outboxes(outbox)

    async def _start(self, message: Inbound, taken: str | None) -> str | None:
        """Start a run for the message. Gives the notice for the chat, which is `taken` if all went well."""
        thread = self._conversations.thread_name(Conversation.of(message))
        try:
            await self._conversations.session(message.chat, message.user).call(
                "runs.start",
                agent=self._channel.agent,
                input=await _input(message),
                id=f"{thread}:m{message.id}",
                thread=thread,
            )
        except ChannelError as error:
            logger.warning("A photo from %s could not be fetched. %s", self._channel.name, error)
            return wording.NO_PHOTO
        except Refused as error:
            return wording.TOO_MANY.format(seconds=math.ceil(error.retry_after))
        except Conflict:  # it came before, and its run has been erased
            return None
        return taken

    async def _cancel(self, message: Inbound) -> str | None:
        thread = self._conversations.thread(Conversation.of(message))
        session = self._conversations.session(message.chat, message.user)
        unfinished = {status for status in Status if not status.ended}
        runs = await self._internals.runs(
            statuses=unfinished, agent=thread.name, thread=thread.key, limit=MAX_PAGE
        )
        for run in runs:  # newest first, so that none begins because the one ahead has gone
            await session.call("runs.cancel", id=run.id)
        return None if runs else wording.IDLE

    async def _open(self, id: str) -> Request | None:
        record = await self._internals.request(id)
        if record is None or record.outcome is not None:
            return None
        [request] = await requests_from(self._internals.store, self._channel.tenant, [record])
        return request

    async def _answer(self, message: Inbound, id: str) -> str | None:
        if not (request := await self._open(id)):
            return wording.SETTLED
        return await self._settle(message.user, request, wording.parsed(request, message.text))

    async def _press(self, press: Press) -> None:
        if press.user not in self._channel.users:
            return await press.respond(wording.NOT_YOURS, False)
        id, _, index = press.key.rpartition(":")
        if not (id.isidentifier() and (request := await self._open(id))):
            return await press.respond(wording.SETTLED, True)
        if not (
            chosen := {str(number): each for number, each in enumerate(wording.choices(request))}.get(index)
        ):
            return await press.respond(wording.NOT_YOURS, False)
        problem = await self._settle(press.user, request, chosen[1])
        self._conversations.wake_outboxes()
        return await press.respond(problem or f"{chosen[0]}: done.", problem in (None, wording.SETTLED))

    async def _settle(self, user: str, request: Request, value: Any) -> str | None:
        """Settle a request as this user, whose session decides whether they may.

        Gives a notice if that fails.
        """
        session = self._conversations.session(user, user)
        try:
            if request.kind is RequestKind.APPROVAL:
                await session.call("requests.approve" if value else "requests.deny", id=request.id)
            elif request.kind is RequestKind.DOUBT:
                await session.call("requests.resolve", id=request.id, outcome=value)
            else:
                await session.call("requests.answer", id=request.id, value=value)
        except (NotAllowed, RequestNotFound):
            return wording.NOT_YOURS
        except AlreadySettled:
            return wording.SETTLED
        except InvalidInput:
            return wording.UNFIT
        return None


async def _input(message: Inbound) -> Any:
    images = [plain(await fetch()) for fetch in message.images]
    return [*filter(None, [message.text]), *images] if images else message.text
