"""One small record that all workers read and change, many times a second.

A change is a read and a compare-and-set. If each of a worker's runs made its own, they would mostly defeat
each other. So changes that come while one is under way share the next read and the next write.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from perdure.fabric.storage.register import EVERY_TENANT, RecordSet
from perdure.fabric.storage.store import Store

T = TypeVar("T")
Fields = dict[str, Any]


@dataclass(slots=True, eq=False)
class _Change:
    apply: Callable[[Fields], Any]
    result: Any = None
    is_stored: bool = False


class SharedRecord:
    def __init__(self, store: Store, shelf: str, key: str) -> None:
        self._records = RecordSet(store.forever, EVERY_TENANT, shelf)
        self._codec = store.codec
        self._key = key
        self._pending: dict[_Change, None] = {}
        """In the order in which they came."""
        self._storing = asyncio.Lock()

    async def change(self, apply: Callable[[Fields], T]) -> T:
        """Call `apply` with the record's fields, store what it leaves there, and give its result.

        If another worker writes first, `apply` is called again. It replaces values, and alters none in place.
        """
        change = _Change(apply)
        self._pending[change] = None
        try:
            async with self._storing:
                while not change.is_stored:
                    await self._store_pending()
        finally:
            self._pending.pop(change, None)
        return cast(T, change.result)

    async def read(self) -> Fields:
        return await self.change(dict)

    async def _store_pending(self) -> None:
        batch = list(self._pending)  # before the read, so that nobody is told of a state older than its call
        slip = await self._records.get(self._key)
        stored: Fields = self._codec.decode(slip.data) if slip else {}
        fields = dict(stored)
        for change in batch:
            change.result = change.apply(fields)
        if fields == stored or await self._records.put(self._key, fields, slip):
            for change in batch:
                change.is_stored = True
                self._pending.pop(change, None)
