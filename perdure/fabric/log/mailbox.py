"""A run's unread messages, by subject."""

import math
from collections import deque
from typing import NamedTuple

from perdure.fabric.log.store import Data, Store
from perdure.fabric.log.subjects import CANCEL, FORCE
from perdure.kernel.runtime.records import RunRecord

PAGE = 500


class Mail(NamedTuple):
    id: str
    at: float
    data: Data


class Mailbox:
    def __init__(self, store: Store, run: RunRecord) -> None:
        self._store, self._tenant, self._run_id = store, run.tenant, run.id
        self._mail: dict[str, deque[Mail]] = {}
        self.seen = 0
        """The mail counter up to which everything has been read."""
        self.newest = 0.0
        """When the latest message that has been read was sent."""
        self._known = run.mail
        self._hints = self._hints_read = self._cancel_hint = 0
        """A hint stands until a read that began after it has finished."""
        self.arrived: list[str] = []
        """The subjects of new mail, until somebody has looked."""
        self.behind = run.mail > 0
        """Whether there may be mail that it has not read."""
        self.has_cancel = False

    @property
    def hinted(self) -> bool:
        return self._hints > self._hints_read

    def hear(self, counter: int | None = None, *, cancel: bool = False) -> None:
        """The counter has reached this value, or may have moved."""
        if counter is None:
            self._hints += 1
            if cancel:
                self._cancel_hint = self._hints
        else:
            self._known = max(self._known, counter)
        self._review()

    def _review(self) -> None:
        self.behind = self._hints > self._hints_read or self._known > self.seen
        self.has_cancel = CANCEL in self._mail or FORCE in self._mail

    async def read(self, patience: float = math.inf) -> None:
        """Catch up. Several tasks may do so at once.

        Of what is announced meanwhile only a cancel is fetched too, as other mail might never pause.
        """
        await self._fetch(patience)
        while self._cancel_hint > self._hints_read and not self.has_cancel:
            await self._fetch(patience)

    async def _fetch(self, patience: float) -> None:
        known, hints = self._known, self._hints
        inbox = self._store.backend.inbox
        while True:
            page = await self._store.ask(
                lambda: inbox.unread(self._tenant, self._run_id, self.seen, PAGE), patience
            )
            for message in page:
                if message.number > self.seen:
                    self.seen, self.newest = message.number, max(self.newest, message.at)
                    mail = Mail(message.id, message.at, self._store.codec.decode(message.data))
                    self._mail.setdefault(message.subject, deque()).append(mail)
                    self.arrived.append(message.subject)
            self._review()
            if len(page) < PAGE:
                break
        self.seen, self._hints_read = max(self.seen, known), max(self._hints_read, hints)
        self._review()

    def subjects(self, prefix: str) -> list[str]:
        return [subject for subject in self._mail if subject.startswith(prefix)]

    def peek(self, subject: str | None) -> Mail | None:
        return self._mail[subject][0] if subject in self._mail else None

    def pop(self, subject: str) -> Mail | None:
        if subject not in self._mail:
            return None
        mail = self._mail[subject].popleft()
        if not self._mail[subject]:
            del self._mail[subject]
            self._review()
        return mail
