"""What a chat platform must do. Access, de-duplication, retries and cursors are the gateway's."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence, Set
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from perdure.kernel.core.content import Image
from perdure.kernel.core.errors import PerdureError
from perdure.kernel.core.identity import Trust


class ChannelError(PerdureError):
    """The platform did not do it. The text is logged, so it must hold no secret.

    `permanent` says that trying again is of no use, as when the chat is gone.
    """

    def __init__(self, message: str, *, permanent: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.permanent = permanent
        self.retry_after = retry_after


@dataclass(frozen=True, slots=True)
class Inbound:
    """A person's message. `id` is unique in its chat, and the same if the message comes again."""

    id: str
    chat: str
    user: str
    text: str
    reply_to: str | None = None
    images: Sequence[Callable[[], Awaitable[Image]]] = ()
    """Each downloads one, so that nothing is fetched for a stranger."""
    topic: str | None = None
    """The part of the chat that it is in, if the chat has parts. Each is a conversation of its own."""


@dataclass(frozen=True, slots=True)
class Press:
    """A person pressed the button with this `key`. `respond(text, settled)` tells them what came of it."""

    user: str
    key: str
    respond: Callable[[str, bool], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Outbound:
    """Plain text, with buttons as (label, key). `asks` says that a reply to it is expected."""

    text: str
    buttons: Sequence[tuple[str, str]] = ()
    asks: bool = False
    topic: str | None = None
    """That of the `Inbound` messages which it answers."""


class Channel(Protocol):
    """A private chat has the id of its user. Methods raise `ChannelError`."""

    @property
    def name(self) -> str:
        """The platform. It is the transport, and begins each caller's id."""

    @property
    def account(self) -> str:
        """Tells this bot from others on the platform. It is stored, so it is no secret."""

    @property
    def agent(self) -> str:
        """The name of the agent that answers."""

    @property
    def tenant(self) -> str:
        """The tenant that its runs belong to."""

    @property
    def users(self) -> Mapping[str, Trust]:
        """Who may write, by their ids on the platform, each with their trust."""

    @property
    def groups(self) -> Set[str]:
        """The ids of the shared chats in which the `users` may write."""

    @property
    def max_text(self) -> int:
        """The UTF-16 units that one message holds."""

    def connect(self) -> AbstractAsyncContextManager[object]:
        """Entered while this replica serves the channel, perhaps many times."""

    def receive(self) -> AsyncGenerator[Inbound | Press]:
        """Events in order. Confirm one to the platform only once the next is asked for."""

    async def send(self, chat: str, message: Outbound) -> str:
        """Send a message to the chat with this id, and give the message's id."""
