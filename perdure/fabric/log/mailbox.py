"""A run's unread messages, by subject.

Everything that reaches a run is a message in the database: a signal, a decision, a child's outcome, a
cancel. This worker learns that there may be a new one from a hint, or from the run's mail counter, which
comes back with the verdict on every commit. Both are *announcements*.

One task fetches, and nobody else reads the inbox. If several did, a slow fetch could come back after a
quick one, and the mailbox would pass for fresh without a cancel that had been announced in between.
Everybody else awaits `sync`, which promises one thing: what was announced before the call is here.

`sync` does not wait until no more mail is coming, as that moment may never come. So it takes at most two
fetches under any flood. Only a cancel that is announced meanwhile is waited for as well.
"""

import asyncio
from collections import deque
from typing import NamedTuple

from perdure.fabric.storage.hints import WakeFlag
from perdure.fabric.storage.store import Data, Store
from perdure.fabric.storage.subjects import CANCEL, FORCE
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.records import RunRecord

PAGE = 500
"""Most runs have a message or two. This fetches a fan-out's outcomes in a few queries."""


class DecodedMessage(NamedTuple):
    id: str
    at: float
    data: Data


class Mailbox:
    def __init__(self, store: Store, run: RunRecord) -> None:
        self._store = store
        self._tenant = run.tenant
        self._run_id = run.id
        self.wake = WakeFlag()
        """Wakes whoever drives the run. It is set by each announcement, and by any other news."""
        self.seen = 0
        """The mail counter up to which everything has been fetched."""
        self.newest = 0.0
        """When the latest message that has been fetched was sent."""
        self.stale = False
        """True while an announcement has not been followed by a fetch."""
        self.has_cancel = False
        """Whether a cancel is here that the run has yet to act on."""
        self._cancels: tuple[str, ...] = (CANCEL, FORCE)
        self._unread: dict[str, deque[DecodedMessage]] = {}
        self._arrivals: list[str] = []
        self._counter = 0
        """The highest value that the run's mail counter is known to have had."""
        self._reader: asyncio.Task[None] | None = None
        # Announcements are numbered. A fetch answers all those that were made before it began.
        self._announced = 0
        self._answered = 0
        self._last_cancel = 0
        self.on_counter(run.mail)

    def on_hint(self, *, cancel: bool = False) -> None:
        """There may be a new message."""
        self._announced += 1
        if cancel:
            self._last_cancel = self._announced
        self.stale = True
        self.wake.set()

    def on_counter(self, counter: int) -> None:
        if counter > self._counter:
            self._counter = counter
            self.on_hint()

    def ignore_further_cancels(self) -> None:
        """The body has had a cancel. A second must not disturb its clean-up, unless it is by force."""
        self._cancels = (FORCE,)
        self.has_cancel = FORCE in self._unread

    @property
    def cancel_is_on_its_way(self) -> bool:
        return self._last_cancel > self._answered and not self.has_cancel

    async def sync(self) -> None:
        """Return once all that was announced before this call is here."""
        wanted = self._announced
        while self._answered < wanted or self.cancel_is_on_its_way:
            if self._reader is None or self._reader.done():
                self._reader = asyncio.create_task(self._fetch())
            await asyncio.shield(self._reader)  # others may be waiting for the same fetch

    async def refresh(self) -> None:
        """Return once all that was stored before this call is here, announced or not."""
        self.on_hint()
        await self.sync()

    async def _fetch(self) -> None:
        answers = self._announced
        counter = self._counter
        page = await self._fetch_page()
        if page == PAGE:
            # Pages may fill faster than they are read, so stop at what the inbox holds now.
            run = await self._store.runs.get(self._tenant, self._run_id)
            counter = run.mail if run else counter
            while page == PAGE and self.seen < counter:
                page = await self._fetch_page()
        # Messages that were consumed earlier are not fetched, and count as seen.
        self.seen = max(self.seen, counter)
        self._counter = max(self._counter, self.seen)
        self._answered = answers
        self.stale = self._announced > answers

    async def _fetch_page(self) -> int:
        page = await self._store.inbox.unread(self._tenant, self._run_id, self.seen, PAGE)
        for message in page:
            self._add(message)
        return len(page)

    def _add(self, message: Message) -> None:
        decoded = DecodedMessage(message.id, message.at, self._store.codec.decode(message.data))
        self._unread.setdefault(message.subject, deque()).append(decoded)
        self._arrivals.append(message.subject)
        self.seen = message.number
        self.newest = max(self.newest, message.at)
        self.has_cancel = self.has_cancel or message.subject in self._cancels

    def take_arrivals(self) -> list[str]:
        """The subjects of the messages that have been fetched since this was last called."""
        arrivals = self._arrivals
        self._arrivals = []
        return arrivals

    def subjects(self, prefix: str) -> list[str]:
        return [subject for subject in self._unread if subject.startswith(prefix)]

    def peek(self, subject: str | None) -> DecodedMessage | None:
        return self._unread[subject][0] if subject in self._unread else None

    def all(self, subject: str) -> list[DecodedMessage]:
        return list(self._unread.get(subject, ()))

    def pop(self, subject: str) -> DecodedMessage | None:
        """For `RunLog.take`, which also has the message consumed in the database."""
        if subject not in self._unread:
            return None
        message = self._unread[subject].popleft()
        if not self._unread[subject]:
            del self._unread[subject]
            self.has_cancel = self.has_cancel and any(each in self._unread for each in self._cancels)
        return message

    def close(self) -> None:
        """Stop fetching, and drop what was fetched. If the run is loaded again, its mail is fetched again."""
        if self._reader:
            self._reader.cancel()
            self._reader = None
        self._unread.clear()
        self._arrivals.clear()
        self.has_cancel = False
        self._cancels = (CANCEL, FORCE)
        if self.seen:
            self.seen = 0
            self.on_hint()
