"""Where a stream's reader is, as a short text from which any process can go on.

A reader has a `Place` in the run and in each unfinished child. A cursor that listed them all would make a
wide fan-out's stream quadratic. So it lists only the few that have changed since a *checkpoint*, and names
that. A checkpoint is a blob of the run, and is erased with it. It is stored before any cursor names it, and
its key is its digest, so it never changes. A stream with few open children stores none.

Live text must not cause writes, so a checkpoint says only whether the reader has some. A reader that comes
back to such a place gets a `text.reset`, and that model call's text again.
"""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from perdure.fabric.storage.store import Store
from perdure.fabric.views.place import Place, PlaceFields
from perdure.kernel.core.errors import InvalidInput

MAX_LISTED = 16
"""The most children in a cursor. That keeps it under 1 KB with generated ids, and few trees have more."""

_CHECKPOINT = ""
"""The field that names a checkpoint. The others are named by runs' ids, and no id is empty."""

_dumps = json.JSONEncoder(separators=(",", ":")).encode

_KEY = re.compile("stream-[0-9a-f]{32}")


class Places:
    """One reader's places. Call `load` first, and `moved` after each change of a place."""

    def __init__(self, store: Store, tenant: str, run_id: str, cursor: str | None) -> None:
        self._store = store
        self._tenant = tenant
        self._run_id = run_id
        self.open = {run_id: Place()}
        """The stream's own run, and then the children whose ending the reader has yet to get."""
        self._listed: dict[str, Place | None] = {}
        """The children whose places the checkpoint does not give. None stands for one that has ended."""
        self._checkpoint: str | None = None
        self._saved: dict[str, PlaceFields] = {}
        """The places that the checkpoint gives, with the earlier ones that it builds on."""
        self._changes_saved = 0
        """How many places those checkpoints list, apart from the first, which is whole."""
        if cursor is not None:
            try:
                self._parse(cursor)
            except (ValueError, TypeError, AttributeError, StopIteration, OverflowError, RecursionError):
                raise self._not_ours() from None

    def _not_ours(self) -> InvalidInput:
        return InvalidInput(f"That is no cursor of run {self._run_id}. Give one from its stream, or None.")

    def _parse(self, cursor: str) -> None:
        fields = json.loads(base64.urlsafe_b64decode(cursor))
        self._checkpoint = fields.pop(_CHECKPOINT, None)
        if next(iter(fields.keys())) != self._run_id:
            raise ValueError("A cursor begins with the stream's own run.")
        if self._checkpoint is not None and not _KEY.fullmatch(self._checkpoint):
            raise ValueError("That is no key of a checkpoint.")
        self.open[self._run_id] = Place.parse(fields.pop(self._run_id))
        self._listed = {id: None if each is None else Place.parse(each) for id, each in fields.items()}

    async def load(self, lineage: tuple[str, ...]) -> None:
        """Read the cursor's checkpoints. `lineage` is that of the stream's run."""
        for id, place in self._listed.items():  # a cursor comes from outside, and must not open other runs
            if place and (await self._store.run(self._tenant, id)).lineage[: len(lineage)] != lineage:
                raise self._not_ours()
        chain = []
        key = self._checkpoint
        while key is not None:
            blob = await self._store.blobs.get(self._tenant, self._run_id, key)
            if blob is None or _key_of(blob) != key:
                raise self._not_ours()
            key, changes = json.loads(blob)
            chain.append(changes)
        for changes in reversed(chain):
            self._add_saved(changes)
        self._changes_saved = sum(map(len, chain[:-1]))
        places = {**{id: Place(*fields) for id, fields in self._saved.items()}, **self._listed}
        self.open.update((id, place) for id, place in places.items() if place)
        # Only a child that the checkpoint has can have ended since. Any other name would be stored unchecked.
        self._listed = {id: place for id, place in self._listed.items() if place or id in self._saved}

    def moved(self, run_id: str) -> None:
        """Note that this run's place has been changed, opened or removed."""
        if run_id == self._run_id:
            return
        place = self.open.get(run_id)
        if (place.saved() if place else None) == self._saved.get(run_id):
            self._listed.pop(run_id, None)
        else:
            self._listed[run_id] = place

    async def cursor(self) -> str:
        if len(self._listed) > MAX_LISTED:
            await self._store_checkpoint()
        fields: dict[str, Any] = {self._run_id: self.open[self._run_id].fields()}
        if self._listed:
            fields.update((id, place.fields() if place else None) for id, place in self._listed.items())
        if self._checkpoint:
            fields[_CHECKPOINT] = self._checkpoint
        return base64.urlsafe_b64encode(_json(fields)).decode()

    async def _store_checkpoint(self) -> None:
        changes = {id: place.saved() if place else None for id, place in self._listed.items()}
        self._add_saved(changes)
        self._changes_saved += len(changes)
        # A whole one, once the changes outnumber the places, bounds what is stored and what `load` reads.
        if self._checkpoint is None or self._changes_saved >= len(self._saved):
            blob = _json([None, self._saved])
            self._changes_saved = 0
        else:
            blob = _json([self._checkpoint, changes])
        self._checkpoint = _key_of(blob)
        self._listed = {}
        await self._store.blobs.put(self._tenant, self._run_id, self._checkpoint, blob)

    def _add_saved(self, changes: Mapping[str, PlaceFields | None]) -> None:
        for id, fields in changes.items():
            if fields is None:
                self._saved.pop(id, None)
            else:
                self._saved[id] = (*fields,)  # JSON gives a list


def _json(value: Any) -> bytes:
    return _dumps(value).encode()


def _key_of(checkpoint: bytes) -> str:
    return "stream-" + hashlib.sha256(checkpoint).hexdigest()[:32]
