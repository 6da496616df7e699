"""A run's events as readers get them, with and without live text."""

import base64
import json
from collections.abc import AsyncIterator, Iterator
from dataclasses import astuple, dataclass
from datetime import UTC, datetime

from perdure.fabric.hub import DELTAS_KEPT
from perdure.fabric.store import Data, Store
from perdure.kernel.core.content import Text
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.messaging.events import Event, StreamEvent
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.hints import Hint, HintKind, TextDelta

PAGE = 200
ENDINGS = frozenset({Kind.RUN_COMPLETED, Kind.RUN_FAILED, Kind.RUN_CANCELLED})
_KINDS = {kind.value: kind for kind in Kind}


async def stored(store: Store, tenant: str, run_id: str, after: int) -> AsyncIterator[Event]:
    """The events that are in the log now. Kinds from a newer version are passed over."""
    while True:
        page = await store.ask(lambda: store.backend.events.read(tenant, run_id, after, PAGE))  # noqa: B023
        for entry in page:
            if kind := _KINDS.get(entry.kind):
                at = datetime.fromtimestamp(entry.at, UTC)
                yield Event(run_id, entry.seq, kind, at, await store.data(tenant, run_id, entry))
        if len(page) < PAGE:
            return
        after = page[-1].seq


async def _ended_at(store: Store, tenant: str, run_id: str, seq: int) -> bool:
    run = await store.run(tenant, run_id)
    return run.status.ended and run.seq <= seq


async def events(store: Store, tenant: str, run_id: str, after: int) -> AsyncIterator[Event]:
    with store.hub.watch(tenant, run_id, HintKind.LOG, HintKind.STATE) as watch:
        while True:
            last = None
            async for last in stored(store, tenant, run_id, after):
                after = last.seq
                yield last
            if (last is None or last.kind in ENDINGS) and await _ended_at(store, tenant, run_id, after):
                return
            await watch.wait()


@dataclass
class Place:
    """How far a reader has got in one run."""

    seq: int = 0
    step: int = 1
    """The model call whose text comes next."""
    take: str = ""
    shown: int = 0
    """How many characters of that take the reader has."""

    def live(self, delta: TextDelta) -> Iterator[tuple[Kind, Data]]:
        if delta.step != self.step:
            return
        if delta.take != self.take and delta.offset == 0:
            yield from self._reset()
            self.take = delta.take
        if delta.take == self.take and delta.offset <= self.shown:
            yield from self._show(delta.text[self.shown - delta.offset :])

    def before(self, event: Event) -> Iterator[tuple[Kind, Data]]:
        """What makes the reader's text agree with this event. Live text may have been lost, or wrong."""
        data = event.data
        if event.kind in (Kind.MODEL_COMPLETED, Kind.MODEL_INTERRUPTED):
            if data.get("take") != self.take:
                yield from self._reset()
                self.take = data.get("take", "")
            blocks = data["blocks"] if "blocks" in data else [Text(data["text"])]
            yield from self._show(
                "".join(each.text for each in blocks if isinstance(each, Text))[self.shown :]
            )
        elif event.kind in ENDINGS or (event.kind is Kind.MODEL_RETRYING and data["take"] == self.take):
            yield from self._reset()

    def after(self, event: Event) -> None:
        self.seq = event.seq
        if event.kind in (Kind.MODEL_COMPLETED, Kind.MODEL_INTERRUPTED):
            self.take, self.shown = "", 0
            self.step += event.kind is Kind.MODEL_COMPLETED

    def _show(self, text: str) -> Iterator[tuple[Kind, Data]]:
        if text:
            self.shown += len(text)
            yield Kind.TEXT_DELTA, {"step": self.step, "text": text}

    def _reset(self) -> Iterator[tuple[Kind, Data]]:
        shown, self.take, self.shown = self.shown, "", 0
        if shown:
            yield Kind.TEXT_RESET, {"step": self.step}


class Stream:
    def __init__(self, store: Store, tenant: str, run_id: str, cursor: str | None) -> None:
        self._store, self._tenant, self._run_id = store, tenant, run_id
        self._places = {run_id: Place()} if cursor is None else self._parse(cursor)

    def _parse(self, cursor: str) -> dict[str, Place]:
        try:
            fields = json.loads(base64.urlsafe_b64decode(cursor))
            places = {id: Place(int(a), int(b), str(c), int(d)) for id, (a, b, c, d) in fields.items()}
            if next(iter(places)) == self._run_id and all(0 <= each.seq < 2**31 for each in places.values()):
                return places
        except (ValueError, TypeError, AttributeError, StopIteration, OverflowError):
            pass
        raise InvalidInput(f"That is no cursor of run {self._run_id}. Give one from its stream, or None.")

    def _event(self, run_id: str, kind: Kind, data: Data) -> StreamEvent:
        text = json.dumps({id: astuple(place) for id, place in self._places.items()}, separators=(",", ":"))
        return StreamEvent(base64.urlsafe_b64encode(text.encode()).decode(), run_id, kind, data)

    async def __aiter__(self) -> AsyncIterator[StreamEvent]:
        store, tenant, run_id = self._store, self._tenant, self._run_id
        root = (await store.run(tenant, run_id)).lineage[0]
        with store.hub.watch(tenant, root, HintKind.LOG, HintKind.STATE, HintKind.TEXT) as watch:
            changed = True
            early: list[Hint] = []
            while True:
                deltas = [watch.deltas.popleft() for _ in range(len(watch.deltas))]
                if changed or not all(map(self._is_due, deltas)):
                    last = None
                    async for last in self._read(run_id):
                        yield last
                    seq = self._places[run_id].seq
                    if (last is None or last.kind in ENDINGS) and await _ended_at(store, tenant, run_id, seq):
                        return
                deltas, early = [*early, *deltas][-DELTAS_KEPT:], []
                for hint in deltas:
                    if not self._is_due(hint):
                        early.append(hint)
                    elif hint.delta and (place := self._places.get(hint.run_id)):
                        for kind, data in place.live(hint.delta):
                            yield self._event(hint.run_id, kind, data)
                changed = await watch.wait()

    def _is_due(self, hint: Hint) -> bool:
        """Live text can be ahead of the events that lead up to it, which are written behind."""
        place = self._places.get(hint.run_id)
        return not (place and hint.delta and hint.delta.after > place.seq)

    async def _read(self, run_id: str) -> AsyncIterator[StreamEvent]:
        place = self._places[run_id]
        async for event in stored(self._store, self._tenant, run_id, place.seq):
            for kind, data in place.before(event):
                yield self._event(run_id, kind, data)
            place.after(event)
            yield self._event(run_id, event.kind, event.data)
