"""Telegram, by long polling through python-telegram-bot."""

import importlib.util
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from perdure.fabric.internals import AgentRef, agent_name
from perdure.kernel.core.content import Image
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.identity import DEFAULT_TENANT, Trust
from perdure.kernel.core.options import checked_name, choice
from perdure.serving.channels.protocol import ChannelError, Inbound, Outbound, Press

if TYPE_CHECKING:
    import telegram

POLL_SECONDS = 25
"""How long Telegram holds a poll open: under the 30 s at which some proxies drop a silent connection."""
TIMEOUT_SECONDS = 15
"""How long any other call may take. The library's default of 5 s is short for a photo."""
CONNECTIONS = 32
"""The calls that can be in flight: about the 30 messages a second that Telegram allows a bot."""
_LOGGERS = ("httpx", "telegram.Bot", "telegram.request.BaseRequest", "telegram.request.HTTPXRequest")


class _Redactor(logging.Filter):
    """Removes bot tokens from the log. A token is part of every URL, and both libraries log URLs."""

    def __init__(self) -> None:
        super().__init__()
        self.secrets: frozenset[str] = frozenset()

    def clean(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text

    def filter(self, record: logging.LogRecord) -> bool:
        if (cleaned := self.clean(text := record.getMessage())) != text:
            record.msg = cleaned
            record.args = ()
        return True


_REDACTOR = _Redactor()


class Telegram:
    """A bot through which `users`, each with a trust level, talk to `agent`: privately, or in `groups`."""

    name = "telegram"
    max_text = 4096

    def __init__(
        self,
        token: str,
        *,
        agent: AgentRef,
        users: Mapping[int, Trust | str] | Mapping[str, Trust | str],
        groups: Iterable[int | str] = (),
        tenant: str = DEFAULT_TENANT,
        base_url: str = "https://api.telegram.org",
    ) -> None:
        if importlib.util.find_spec("telegram") is None:
            raise ConfigError(
                "Telegram needs python-telegram-bot. Install Perdure with its [telegram] extra."
            )
        if not isinstance(token, str) or not re.fullmatch(r"[0-9]+:[A-Za-z0-9_-]{20,}", token):
            raise ConfigError("The Telegram token is malformed. Give all that BotFather gave: 123456:ABC...")
        if not isinstance(users, Mapping) or not users:
            raise ConfigError('Telegram(users=) names nobody. Give ids and trust levels: {123456: "owner"}.')
        if not str(base_url).startswith(("http://", "https://")):
            raise ConfigError("Telegram(base_url=) is no URL. Begin it with https:// or http://.")
        self.account, secret = token.split(":")
        self.agent = agent_name(agent)
        self.tenant = checked_name(tenant, "The tenant")
        self.users = {
            _id(user, "users", "[1-9][0-9]*", "123456"): choice(
                Trust, trust, f"The trust of user {user}", ConfigError
            )
            for user, trust in users.items()
        }
        self.groups = frozenset(_id(group, "groups", "-[1-9][0-9]*", "-100123456") for group in groups)
        self._token = token
        self._url = base_url.rstrip("/")
        _REDACTOR.secrets |= {secret}
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(_REDACTOR)

    def __repr__(self) -> str:
        return f"<Telegram bot {self.account} for {self.agent}>"

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        """Open the connections, and check the bot's token. Raises `ChannelError`."""
        from telegram import Bot
        from telegram.request import HTTPXRequest

        polling, calls = (
            HTTPXRequest(size, read_timeout=TIMEOUT_SECONDS, pool_timeout=TIMEOUT_SECONDS)
            for size in (1, CONNECTIONS)
        )
        async with polling, calls:
            self._bot = Bot(self._token, f"{self._url}/bot", f"{self._url}/file/bot", calls, polling)
            with _translated():
                await self._bot.get_me()
            yield

    async def receive(self) -> AsyncGenerator[Inbound | Press]:
        """Poll for messages and presses of buttons, and give them in order. Raises `ChannelError`."""
        offset = None
        while True:
            with _translated():
                updates = await self._bot.get_updates(
                    offset,
                    timeout=timedelta(seconds=POLL_SECONDS),
                    allowed_updates=["message", "callback_query"],
                )
            # After a quiet week the ids begin anywhere, so an offset is used once and never kept.
            offset = None
            for update in updates:
                if event := self._event(update):
                    yield event
                offset = update.update_id + 1
                if isinstance(event, Inbound) and event.text.startswith("/"):
                    break  # Confirm it now: a /cancel that came again would also hit what followed it.

    def _event(self, update: "telegram.Update") -> Inbound | Press | None:
        if query := update.callback_query:
            return Press(str(query.from_user.id), query.data or "", partial(self._respond, query))
        message = update.message
        # Whoever writes in the name of a group or channel is not the user that Telegram gives.
        if not message or not message.from_user or message.sender_chat:
            return None
        text = message.text or message.caption or ""
        replied = message.reply_to_message
        if replied and replied.forum_topic_created:  # every message in a topic seems to reply to its first
            replied = None
        mention = re.compile(rf"@{re.escape(self._bot.username)}\b", re.IGNORECASE)
        if message.chat.type != "private":
            to_us = replied and replied.from_user and replied.from_user.id == self._bot.id
            if not (to_us or mention.search(text)):
                return None
            text = mention.sub("", text).strip()
        if not (text or message.effective_attachment):
            return None
        return Inbound(
            str(message.message_id),
            str(message.chat_id),
            str(message.from_user.id),
            # A caption without its file would mislead the agent.
            text if message.text or message.photo else "",
            str(replied.message_id) if replied else None,
            [partial(self._photo, message.photo[-1].file_id)] if message.photo else (),
            # Outside a topic, this id names a chain of replies.
            str(message.message_thread_id) if message.is_topic_message else None,
        )

    async def _photo(self, file_id: str) -> Image:
        with _translated():
            file = await self._bot.get_file(file_id)
            return Image(bytes(await file.download_as_bytearray()), "image/jpeg")

    async def _respond(self, query: "telegram.CallbackQuery", text: str, settled: bool) -> None:
        with _translated():
            await query.answer(text[:200], show_alert=not settled)  # Telegram's limit
            if settled and query.message and query.message.is_accessible:
                await query.edit_message_reply_markup(None)

    async def send(self, chat: str, message: Outbound) -> str:
        """Send a message, with no preview of its links, and give its id. Raises `ChannelError`."""
        from telegram import ForceReply, InlineKeyboardButton, InlineKeyboardMarkup

        buttons = [InlineKeyboardButton(label, callback_data=key) for label, key in message.buttons]
        keyboard = InlineKeyboardMarkup.from_column(buttons) if buttons else None
        with _translated():
            sent = await self._bot.send_message(
                int(chat),
                message.text,
                message_thread_id=int(message.topic) if message.topic else None,
                reply_markup=keyboard or (ForceReply() if message.asks else None),
                # A preview fetches the link, with whatever a model was talked into putting in it.
                disable_web_page_preview=True,
            )
        return str(sent.message_id)


def _id(value: object, option: str, form: str, example: str) -> str:
    if not re.fullmatch(form, str(value)):
        raise ConfigError(f"Telegram({option}=) has {value!r}. Give numeric ids, such as {example}.")
    return str(value)


@contextmanager
def _translated() -> Iterator[None]:
    """Turn the library's errors into `ChannelError`. They may quote the token, so none is kept as a cause."""
    from telegram import error as errors

    try:
        yield
    except errors.RetryAfter as error:
        wait = error.retry_after
        seconds = wait.total_seconds() if isinstance(wait, timedelta) else wait
        raise ChannelError(f"Telegram asks for a pause of {seconds:g} s.", retry_after=seconds) from None
    except errors.InvalidToken:
        raise ChannelError("Telegram rejects the bot's token. Check it with BotFather.") from None
    except errors.Conflict:
        raise ChannelError("Another program polls this bot, or it has a webhook. Stop that one.") from None
    except errors.TelegramError as error:
        permanent = isinstance(error, errors.Forbidden | errors.BadRequest | errors.ChatMigrated)
        raise ChannelError(_REDACTOR.clean(f"Telegram: {error.message!r}."), permanent=permanent) from None
