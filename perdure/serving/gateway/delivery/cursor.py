"""How far a thread's runs have been delivered to its chat. It holds ids and counts, and no text."""

from functools import partial
from typing import Any

from perdure.fabric.internals import DELIVERY_SHELF, RecordSet, Store
from perdure.kernel.core.errors import Conflict
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.records import RunRecord, Status
from perdure.kernel.runtime.register import Slip

PAGE = 10
"""The runs that are read at once. A conversation seldom has more than one or two that are new."""
CLOCK_SLACK = 600
"""The seconds by which a run may be stored later than its starter's clock says: far above any usual skew."""
MAX_QUESTIONS = 100
"""The latest questions that a reply can answer. They are in one stored record, which must stay small."""


class Cursor:
    """The stored record of what one conversation's chat has been sent.

    - `floor`: every run that was created before this time is delivered, unless it is in `runs`.
    - `runs`: for each run, how many parts of each message were sent, or the event at which its ending was.
    - `questions`: the messages that ask a request, so that a reply to one can be matched with it.
    """

    def __init__(self, store: Store, thread: AgentId, key: str) -> None:
        self._store = store
        self._thread = thread
        self._key = key
        self._records = RecordSet(store, thread.tenant, DELIVERY_SHELF)
        self._slip: Slip | None = None
        self._data: dict[str, Any] = {"floor": store.clock.now() - CLOCK_SLACK, "runs": {}, "questions": []}

    async def load(self) -> None:
        self._slip = await self._records.get(self._key)
        if self._slip:
            self._data = self._store.codec.decode(self._slip.data)
        else:
            await self._save()

    async def _save(self) -> None:
        if not (slip := await self._records.put(self._key, self._data, self._slip)):
            raise Conflict("Another replica has moved the cursor.")
        self._slip = slip

    async def undelivered(self) -> list[RunRecord]:
        """The runs whose ending the chat has not had, in the thread's order."""
        store = self._store
        known = self._data["runs"]
        floor = max(store.clock.now() - CLOCK_SLACK, self._data["floor"])
        runs = await self._recent()
        newest = next(iter(runs), None)
        for id in known.keys() - runs.keys():
            if run := await store.runs.get(self._thread.tenant, id):
                runs[id] = run
        # A failed run that was resumed has a later ending.
        undelivered = {id: run for id, run in runs.items() if known.get(id, {}).get("ended") != run.seq}
        kept = {
            id: known.get(id, {})
            for id, run in runs.items()
            if id in undelivered
            or run.created_at >= floor
            or (run.status is Status.FAILED and newest in (id, None))
        }
        if kept != known:
            self._data.update(runs=kept, floor=floor)
            await self._save()
        return sorted(undelivered.values(), key=lambda run: run.turn)

    async def _recent(self) -> dict[str, RunRecord]:
        """The thread's runs since `floor`, newest first."""
        store = self._store
        thread = self._thread
        runs = dict[str, RunRecord]()
        find = partial(store.backend.runs.find, thread.tenant, agent=thread.name, thread=thread.key)
        while True:
            page = await store.retrying(partial(find, after=next(reversed(runs), None), limit=PAGE))
            recent = {run.id: run for run in page if run.created_at >= self._data["floor"]}
            runs |= recent
            if len(recent) < PAGE:
                return runs

    def sent(self, run: RunRecord, item: str) -> int:
        """How many of the item's messages have gone."""
        return int(self._data["runs"][run.id].get(item, 0))

    async def advance(
        self, run: RunRecord, item: str, sent: int, question: tuple[str, str, str] | None
    ) -> None:
        """Store that `sent` parts of the item have gone.

        `question` is the chat, the id of the message that has just gone there, and the request that it asks.
        """
        self._data["runs"][run.id][item] = sent
        if question:
            self._data["questions"] = [*self._data["questions"], list(question)][-MAX_QUESTIONS:]
        await self._save()

    async def finish(self, run: RunRecord) -> None:
        self._data["runs"][run.id] = {"ended": run.seq}
        await self._save()

    def question(self, chat: str, message: str) -> str | None:
        return next((each[2] for each in self._data["questions"] if each[:2] == [chat, message]), None)
