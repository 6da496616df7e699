"""How far a thread's runs have been delivered to its chat. It holds ids and counts, and no text."""

from functools import partial
from typing import Any

from perdure.fabric.storage.register import DELIVERY_SHELF, RecordSet
from perdure.fabric.storage.store import Store
from perdure.kernel.core.errors import Conflict
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.records import RunRecord, Status
from perdure.kernel.runtime.register import Slip

SHELF = DELIVERY_SHELF
PAGE = 10
SLACK = 600
"""The seconds by which a run may be stored later than its starter's clock says."""
QUESTIONS = 100
"""The latest questions of a conversation that a reply can answer."""


class Cursor:
    """Runs from before `floor` are delivered, but for those in `runs`."""

    def __init__(self, store: Store, thread: AgentId, key: str) -> None:
        self._store, self._thread, self._key = store, thread, key
        self._shelf = RecordSet(store, thread.tenant, SHELF)
        self._slip: Slip | None = None
        self._data: dict[str, Any] = {"floor": store.clock.now() - SLACK, "runs": {}, "questions": []}

    async def load(self) -> None:
        self._slip = await self._shelf.get(self._key)
        if self._slip:
            self._data = self._store.codec.decode(self._slip.data)
        else:
            await self._save()

    async def _save(self) -> None:
        if not (slip := await self._shelf.put(self._key, self._data, self._slip)):
            raise Conflict("Another replica has moved the cursor.")
        self._slip = slip

    async def owed(self) -> list[RunRecord]:
        """The runs whose ending the chat has not had, in the thread's order."""
        store, known = self._store, self._data["runs"]
        floor = max(store.clock.now() - SLACK, self._data["floor"])
        runs = await self._recent()
        newest = next(iter(runs), None)
        for id in known.keys() - runs.keys():
            if run := await store.runs.get(self._thread.tenant, id):
                runs[id] = run
        # A failed run that was resumed has a later ending.
        owed = {id: run for id, run in runs.items() if known.get(id, {}).get("ended") != run.seq}
        kept = {
            id: known.get(id, {})
            for id, run in runs.items()
            if id in owed or run.created_at >= floor or (run.status is Status.FAILED and newest in (id, None))
        }
        if kept != known:
            self._data.update(runs=kept, floor=floor)
            await self._save()
        return sorted(owed.values(), key=lambda run: run.turn)

    async def _recent(self) -> dict[str, RunRecord]:
        """Newest first."""
        store, thread, runs = self._store, self._thread, dict[str, RunRecord]()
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
        """`question` is the chat, the message that has just gone there, and the request that it asks."""
        self._data["runs"][run.id][item] = sent
        if question:
            self._data["questions"] = [*self._data["questions"], list(question)][-QUESTIONS:]
        await self._save()

    async def finish(self, run: RunRecord) -> None:
        self._data["runs"][run.id] = {"ended": run.seq}
        await self._save()

    def question(self, chat: str, message: str) -> str | None:
        return next((each[2] for each in self._data["questions"] if each[:2] == [chat, message]), None)
