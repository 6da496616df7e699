"""A run's events as readers get them, with and without live text.

Stored events are the truth. Live text comes as hints, which may be lost, may come early, or may be of a try
of the model call that then fails. So each reader's `Place` counts the text that they have been shown. When
the reply is stored they get the rest of it, after a `text.reset` if what they have is void.

A cursor holds the reader's place in the run and in each unfinished child, so a stream can go on in any
process.
"""

import base64
import json
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import cast

from perdure.fabric.log.events import ChildStarted, ModelCompleted, ModelInterrupted, ModelRetrying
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
    """The run's events after the number `after`, as they are stored, until the run ends."""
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
        """What to show of this live text: nothing if the reader has it, or has missed the text before it."""
        if delta.step != self.step:
            return
        if delta.take != self.take and delta.offset == 0:
            yield from self._reset()
            self.take = delta.take
        if delta.take == self.take and delta.offset <= self.shown:
            yield from self._show(delta.text[self.shown - delta.offset :])

    def before(self, event: Event) -> Iterator[tuple[Kind, Data]]:
        """What makes the reader's text agree with this event. Live text may have been lost, or wrong."""
        if event.kind is Kind.MODEL_COMPLETED:
            reply = cast(ModelCompleted, event.data)
            text = "".join(each.text for each in reply["blocks"] if isinstance(each, Text))
            yield from self._complete(reply.get("take"), text)
        elif event.kind is Kind.MODEL_INTERRUPTED:
            interrupted = cast(ModelInterrupted, event.data)
            yield from self._complete(interrupted.get("take"), interrupted["text"])
        elif event.kind is Kind.MODEL_RETRYING:
            if cast(ModelRetrying, event.data)["take"] == self.take:
                yield from self._reset()
        elif event.kind in ENDINGS:
            yield from self._reset()

    def _complete(self, take: str | None, text: str) -> Iterator[tuple[Kind, Data]]:
        if take != self.take:
            yield from self._reset()
            self.take = take or ""
        yield from self._show(text[self.shown :])

    def after(self, event: Event) -> None:
        """Move past this event."""
        self.seq = event.seq
        if event.kind in (Kind.MODEL_COMPLETED, Kind.MODEL_INTERRUPTED):
            self.take = ""
            self.shown = 0
            if event.kind is Kind.MODEL_COMPLETED:
                self.step = cast(ModelCompleted, event.data)["step"] + 1

    def _show(self, text: str) -> Iterator[tuple[Kind, Data]]:
        if text:
            self.shown += len(text)
            yield Kind.TEXT_DELTA, {"step": self.step, "text": text}

    def _reset(self) -> Iterator[tuple[Kind, Data]]:
        shown = self.shown
        self.take = ""
        self.shown = 0
        if shown:
            yield Kind.TEXT_RESET, {"step": self.step}


class Stream:
    """The events and live text of a run and its children, from a cursor on."""

    def __init__(self, store: Store, tenant: str, run_id: str, cursor: str | None) -> None:
        self._store = store
        self._tenant = tenant
        self._run_id = run_id
        self._places = {run_id: Place()} if cursor is None else self._parse(cursor)

    def _parse(self, cursor: str) -> dict[str, Place]:
        try:
            fields = json.loads(base64.urlsafe_b64decode(cursor))
            places = {
                id: Place(int(seq), int(step), str(take), int(shown))
                for id, (seq, step, take, shown) in fields.items()
            }
            # The stream's own run comes first, and an event's number fits the database's integers.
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
        store = self._store
        tenant = self._tenant
        run_id = self._run_id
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
                for each in sorted(stale, key=lambda each: each == run_id):  # children first
                    async for last in self._read(each):
                        yield last
                seq = self._places[run_id].seq
                if (
                    run_id in stale
                    and (last is None or last.kind in ENDINGS)
                    and await _ended_at(store, tenant, run_id, seq)
                ):
                    return
                deltas = [*early, *deltas][-DELTAS_KEPT:]
                early = []
                for hint in deltas:
                    if not self._is_due(hint):
                        early.append(hint)
                    elif hint.delta and (place := self._places.get(hint.run_id)):
                        for kind, data in place.live(hint.delta):
                            yield self._event(hint.run_id, kind, data)
                changed = await watch.wait()

    def _is_due(self, hint: Hint) -> bool:
        """Whether the reader has the events that lead up to this text. Those are written behind, and may
        lag.
        """
        place = self._places.get(hint.run_id)
        return not (place and hint.delta and hint.delta.after > place.seq)

    async def _read(self, run_id: str) -> AsyncIterator[StreamEvent]:
        """One run's new events, with each child's between its start and its outcome.

        A child that has ended leaves the cursor.
        """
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
            follows = False
            if event.kind is Kind.CHILD_STARTED:
                started = cast(ChildStarted, event.data)
                follows = not started.get("detached")
                if follows:
                    self._places.setdefault(child, Place(started.get("after", 0)))
            done = event.kind in ENDINGS and run_id != self._run_id
            if done:
                del self._places[run_id]
            yield self._event(run_id, event.kind, event.data)
            if done:
                return
            if follows:
                async for inner in self._read(child):
                    yield inner
