"""What a run's effects are waiting for: a message on a subject, a time, or the earlier of the two."""

import asyncio
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import count

from perdure.fabric.log.mailbox import Mailbox
from perdure.kernel.runtime.records import Status


@dataclass(slots=True, eq=False)
class Wait:
    key: str
    subject: str | None
    until: float | None
    reason: str
    blocks: bool
    """Whether the run shows as blocked while it waits for this."""
    over: asyncio.Future[None]
    after: str | None = None
    """The key of another effect, whose end ends this wait."""


class Waits:
    """Waits end one at a time, in the order of what ended them, however long no worker was there."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._waits: dict[str, Wait] = {}
        self._blocking: dict[str, Wait] = {}
        self._by_subject: dict[str, dict[Wait, None]] = {}
        self._by_effect: dict[str, list[Wait]] = {}
        self._due: list[tuple[float, int, Wait]] = []
        self._numbers = count()

    def __bool__(self) -> bool:
        return bool(self._waits)

    def add(self, wait: Wait) -> None:
        self._waits[wait.key] = wait
        if wait.blocks:
            self._blocking[wait.key] = wait
        if wait.after is not None:
            self._by_effect.setdefault(wait.after, []).append(wait)
        if wait.until is not None:
            heappush(self._due, (wait.until, next(self._numbers), wait))
        if wait.subject is not None:
            self._by_subject.setdefault(wait.subject, {})[wait] = None
            self._mailbox.arrived.append(wait.subject)

    def release(self, key: str) -> bool:
        """The effect with this key has ended. Gives whether anything waited for that."""
        waits = self._by_effect.pop(key, ())
        for wait in waits:
            heappush(self._due, (0, next(self._numbers), wait))
        return bool(waits)

    def remove(self, key: str) -> None:
        wait = self._waits.pop(key, None)
        self._blocking.pop(key, None)
        if wait and wait.subject is not None:
            del self._by_subject[wait.subject][wait]
            if self._by_subject[wait.subject]:
                self._mailbox.arrived.append(wait.subject)  # the next in line may have mail too
            else:
                del self._by_subject[wait.subject]
        if len(self._due) > 100 + 4 * len(self._waits):
            self._due = [item for item in self._due if self._waits.get(item[2].key) is item[2]]
            heapify(self._due)

    def next_time(self, now: float) -> float | None:
        """When the next wait ends. Mail that is here is never due later than `now`."""
        while self._mailbox.arrived:
            subject = self._mailbox.arrived.pop()
            if subject in self._by_subject and (mail := self._mailbox.peek(subject)):
                first = next(iter(self._by_subject[subject]))
                heappush(self._due, (min(mail.at, now), next(self._numbers), first))
        while self._due and self._waits.get(self._due[0][2].key) is not self._due[0][2]:
            heappop(self._due)
        return self._due[0][0] if self._due else None

    def end_next(self, now: float) -> Wait | None:
        due = self.next_time(now)
        if due is None or due > now:
            return None
        wait = heappop(self._due)[2]
        self.remove(wait.key)
        wait.over.set_result(None)
        return wait

    def status(self) -> tuple[Status, str]:
        waits = self._blocking or self._waits
        others = f" (and {len(waits) - 1} more)" if len(waits) > 1 else ""
        return Status.BLOCKED if self._blocking else Status.WAITING, next(
            iter(waits.values())
        ).reason + others
