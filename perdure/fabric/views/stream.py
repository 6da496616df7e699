"""A run's events as readers get them, with and without live text."""

import base64
import json
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from perdure.fabric.storage.hints import DELTAS_KEPT
from perdure.fabric.storage.store import Data, Store
from perdure.kernel.core.content import Text
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.messaging.events import Event, StreamEvent
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.hints import Hint, HintKind, TextDelta
from perdure.kernel.storage.codec import visible

ENDINGS = frozenset({Kind.RUN_COMPLETED, Kind.RUN_FAILED, Kind.RUN_CANCELLED})
_KINDS = {kind.value: kind for kind in Kind}


async def stored(store: Store, tenant: str, run_id: str, after: int) -> AsyncIterator[Event]:
    """The events that are in the log now. Kinds from a newer version are passed over."""
    async for entry in store.entries(tenant, run_id, after):
        if kind := _KINDS.get(entry.kind):
            at = datetime.fromtimestamp(entry.at, UTC)
            yield Event(run_id, entry.seq, kind, at, visible(await store.data(tenant, run_id, entry)))


async def _ended_at(store: Store, tenant: str, run_id: str, seq: int) -> bool:
    run = await store.run(tenant, run_id)
    return run.status.ended and run.seq <= seq


async def events(store: Store, tenant: str, run_id: str, after: int) -> AsyncIterator[Event]:
    with store.hints.watch(tenant, run_id, HintKind.LOG, HintKind.STATE) as watch:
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
            self.step = event.data["step"] + 1 if event.kind is Kind.MODEL_COMPLETED else self.step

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
        except (ValueError, TypeError, AttributeError, StopIteration, OverflowError, RecursionError):
            pass
        raise InvalidInput(f"That is no cursor of run {self._run_id}. Give one from its stream, or None.")

    def _event(self, run_id: str, kind: Kind, data: Data) -> StreamEvent:
        places = {id: (each.seq, each.step, each.take, each.shown) for id, each in self._places.items()}
        text = json.dumps(places, separators=(",", ":"))
        return StreamEvent(base64.urlsafe_b64encode(text.encode()).decode(), run_id, kind, data)

    async def __aiter__(self) -> AsyncIterator[StreamEvent]:
        store, tenant, run_id = self._store, self._tenant, self._run_id
        lineage = (await store.run(tenant, run_id)).lineage
        for each in list(self._places)[1:]:  # a cursor comes from outside, and must not open other runs
            if (await store.run(tenant, each)).lineage[: len(lineage)] != lineage:
                raise InvalidInput(f"That is no cursor of run {run_id}. Give one from its stream, or None.")
        with store.hints.watch(tenant, lineage[0], HintKind.LOG, HintKind.STATE, HintKind.TEXT) as watch:
            changed: Collection[str] | None = None
            early: list[Hint] = []
            while True:
                deltas = [watch.deltas.popleft() for _ in range(len(watch.deltas))]
                ahead = {hint.run_id for hint in deltas if not self._is_due(hint)}
                stale = list(self._places) if changed is None else [*changed, *ahead]
                last = None
                for each in sorted(stale, key=lambda each: each == run_id):
                    async for last in self._read(each):
                        yield last
                seq = self._places[run_id].seq
                if (
                    run_id in stale
                    and (last is None or last.kind in ENDINGS)
                    and await _ended_at(store, tenant, run_id, seq)
                ):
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
        """A child's events come after its start, and before its outcome. An ended child leaves the cursor."""
        if not (place := self._places.get(run_id)):
            return
        async for event in stored(self._store, self._tenant, run_id, place.seq):
            child = event.data.get("child", "")
            if event.kind in ENDINGS and run_id == self._run_id:
                first = [each for each in self._places if each != run_id]
            else:
                first = [child] if event.kind in (Kind.CHILD_COMPLETED, Kind.CHILD_FAILED) else []
            for each in first:
                async for inner in self._read(each):
                    yield inner
            for kind, data in place.before(event):
                yield self._event(run_id, kind, data)
            place.after(event)
            if follows := event.kind is Kind.CHILD_STARTED and not event.data.get("detached"):
                self._places.setdefault(child, Place(event.data.get("after", 0)))
            if done := event.kind in ENDINGS and run_id != self._run_id:
                del self._places[run_id]
            yield self._event(run_id, event.kind, event.data)
            if done:
                return
            if follows:
                async for inner in self._read(child):
                    yield inner
