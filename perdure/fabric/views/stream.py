"""A run's events as readers get them, with and without live text.

A stream follows a run and its children. Hints say which of them to read. They may be lost, so it also polls:
the run's own log, and one listing that shows which children have moved. `place.py` keeps a reader's text
right, and `cursor.py` lets them go on in any process.
"""

import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import cast

from perdure.fabric.log.events import RUN_ENDINGS, ChildStarted
from perdure.fabric.log.live import report_in
from perdure.fabric.log.sent import without_sent
from perdure.fabric.storage.hints import DELTAS_KEPT, Wake
from perdure.fabric.storage.store import Data, Store
from perdure.fabric.views.cursor import Places
from perdure.fabric.views.place import Place
from perdure.kernel.messaging.events import Event, StreamEvent
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.hints import Hint, HintKind, TextDelta
from perdure.kernel.storage.codec import visible

CHILDREN_PER_POLL = 200
"""More open children than this are listed less often, so a stream reads a fixed number of rows a second."""

_EVERY_CHILD = 2**31 - 1
_KINDS = {kind.value: kind for kind in Kind}


async def stored(store: Store, tenant: str, run_id: str, after: int) -> AsyncIterator[Event]:
    """The events that are in the log now. Kinds from a newer version are passed over."""
    async for entry in store.entries(tenant, run_id, after):
        if kind := _KINDS.get(entry.kind):
            at = datetime.fromtimestamp(entry.at, UTC)
            data = without_sent(entry.kind, await store.data(tenant, run_id, entry))
            yield Event(run_id, entry.seq, kind, at, visible(data))


async def _ended_at(store: Store, tenant: str, run_id: str, seq: int) -> bool:
    run = await store.run(tenant, run_id)
    return run.status.ended and run.seq <= seq


async def events(store: Store, tenant: str, run_id: str, after: int) -> AsyncIterator[Event]:
    """The run's events after the number `after`, as they are stored, until the run ends."""
    with store.hints.watch(tenant, run_id, HintKind.LOG, HintKind.STATE) as watch:
        while True:
            last = None
            async for last in stored(store, tenant, run_id, after):
                after = last.seq
                yield last
            if (last is None or last.kind in RUN_ENDINGS) and await _ended_at(store, tenant, run_id, after):
                return
            await watch.wait()


class Stream:
    """The events and live text of a run and its children, from a cursor on."""

    def __init__(self, store: Store, tenant: str, run_id: str, cursor: str | None) -> None:
        self._store = store
        self._tenant = tenant
        self._run_id = run_id
        self._places = Places(store, tenant, run_id, cursor)
        self._list_children_at = 0.0

    async def _event(self, run_id: str, place: Place, kind: Kind, data: Data) -> StreamEvent:
        self._places.moved(run_id)
        agent = place.speaker or place.agent or await self._look_up_agent(run_id, place)
        return StreamEvent(await self._places.cursor(), run_id, kind, data, agent)

    async def _look_up_agent(self, run_id: str, place: Place) -> str:
        place.agent = (await self._store.run(self._tenant, run_id)).agent
        return place.agent

    async def _polled(self, lineage: tuple[str, ...]) -> list[str]:
        """The runs that may have new events: the stream's own, and the children whose rows say so."""
        places = self._places.open
        if len(places) == 1 or time.monotonic() < self._list_children_at:
            return [self._run_id]
        unfinished = await self._store.runs.beneath(self._tenant, lineage, _EVERY_CHILD)
        last = {run.id: run.seq for run in unfinished}
        self._list_children_at = time.monotonic() + self._store.hints.poll * (len(last) // CHILDREN_PER_POLL)
        return [id for id, place in places.items() if last.get(id) != place.seq]

    async def __aiter__(self) -> AsyncIterator[StreamEvent]:
        store = self._store
        tenant = self._tenant
        run_id = self._run_id
        run = await store.run(tenant, run_id)
        lineage = run.lineage
        self._places.open[run_id].agent = run.agent
        await self._places.load(lineage)
        with store.hints.watch(tenant, lineage[0], HintKind.LOG, HintKind.STATE, HintKind.TEXT) as watch:
            wake = Wake(frozenset(), should_poll=True)
            early: list[Hint] = []
            while True:
                deltas = [watch.deltas.popleft() for _ in range(len(watch.deltas))]
                ahead = [hint.run_id for hint in deltas if not self._is_due(hint)]
                polled = await self._polled(lineage) if wake.should_poll else []
                stale = dict.fromkeys([*polled, *wake.changed, *ahead])
                last = None
                for each in sorted(stale, key=lambda each: each == run_id):  # children first
                    async for last in self._read(each):
                        yield last
                seq = self._places.open[run_id].seq
                if (
                    run_id in stale
                    and (last is None or last.kind in RUN_ENDINGS)
                    and await _ended_at(store, tenant, run_id, seq)
                ):
                    return
                deltas = [*early, *deltas][-DELTAS_KEPT:]
                early = []
                for hint in deltas:
                    if not self._is_due(hint):
                        early.append(hint)
                    elif hint.delta and (place := self._places.open.get(hint.run_id)):
                        if hint.delta.step:
                            for kind, data in place.live(hint.delta):
                                yield await self._event(hint.run_id, place, kind, data)
                        elif report := await self._progress(hint.run_id, place, hint.delta):
                            yield await self._event(hint.run_id, place, Kind.TOOL_PROGRESS, report)
                wake = await watch.wait()

    async def _progress(self, run_id: str, place: Place, delta: TextDelta) -> Data | None:
        """What to show of a tool's report."""
        calls = place.calls
        if delta.after <= calls.known_after:  # the call began before the reader's cursor
            calls.known_after = delta.after - 1
            async for event in stored(self._store, self._tenant, run_id, calls.known_after):
                if event.seq <= place.seq:
                    calls.after(event)
        return calls.live(delta.after, report_in(delta))

    def _is_due(self, hint: Hint) -> bool:
        """Whether the reader has the events that lead up to this text. Those are written behind, and may
        lag.
        """
        place = self._places.open.get(hint.run_id)
        return not (place and hint.delta and hint.delta.after > place.seq)

    async def _read(self, run_id: str) -> AsyncIterator[StreamEvent]:
        """One run's new events, with each child's between its start and its outcome.

        A child that has ended leaves the cursor.
        """
        places = self._places.open
        if not (place := places.get(run_id)):
            return
        async for event in stored(self._store, self._tenant, run_id, place.seq):
            child = event.data.get("child", "")
            if event.kind in RUN_ENDINGS and run_id == self._run_id:
                first = [each for each in places if each != run_id]
            else:
                first = [child] if event.kind in (Kind.CHILD_COMPLETED, Kind.CHILD_FAILED) else []
            for each in first:
                async for inner in self._read(each):
                    yield inner
            for kind, data in place.before(event):
                yield await self._event(run_id, place, kind, data)
            place.after(event)
            follows = False
            if event.kind is Kind.CHILD_STARTED:
                started = cast(ChildStarted, event.data)
                follows = not started.get("detached") and "copied_from" not in started
                if follows:
                    places.setdefault(child, Place(started.get("after", 0)))
                    self._places.moved(child)
            done = event.kind in RUN_ENDINGS and run_id != self._run_id
            if done:
                del places[run_id]
            yield await self._event(run_id, place, event.kind, event.data)
            if done:
                return
            if follows:
                async for inner in self._read(child):
                    yield inner
