"""A cache of committed events, for the next worker that replays a run.

Committed events never change, so a cached page can be short but not out of date, and the rest is read from
the database. The exception is a database restored from a backup, whose log may since have gone another way.
`load` detects that by comparing the last cached event with the database's. If Redis fails in any way, the
database is read instead.
"""

import struct
import time
from binascii import unhexlify
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from redis.asyncio import Redis

from perdure.infrastructure.storage.rows import read_span
from perdure.kernel.runtime.backend import EventLog
from perdure.kernel.runtime.erasure import TOMBSTONE_BYTES, tombstone
from perdure.kernel.runtime.records import RunRecord
from perdure.kernel.storage.history import Entry

KEPT_SECONDS = 3600
"""A run that parks for longer than this can spare one read of the database, and Redis gets the room back."""
MIN_EVENTS = 4
"""For fewer events than this, Redis would only add a round trip."""
BACKOFF_SECONDS = 5
"""How long Redis is skipped after a failure, so that not every replay waits for its timeout."""
KEYS_AT_ONCE = 1000
"""Redis serves nobody else during a command, so one command takes no more than this."""

_HEAD = struct.Struct("<Qd?HHI")
"""An event's seq, time and `spoken`, and the lengths of its kind, link and data, which follow."""


class RedisJournal:
    def __init__(self, redis: Redis, prefix: str, log: EventLog) -> None:
        self._redis = redis
        self._prefix = prefix
        self._log = log
        self._skip_until = 0.0

    def _key(self, digest: bytes) -> str:
        """The key of a run's pages.

        It ends in the digest of the run's tombstone, so a sweep can match the two.
        """
        return f"{self._prefix}:journal:{digest.hex()}"

    async def _unless_failing(self, call: Awaitable[Any]) -> Any:
        try:
            return await call
        except Exception:  # an option in the URL can make the client raise anything
            self._skip_until = time.monotonic() + BACKOFF_SECONDS
            return None

    async def load(self, run: RunRecord) -> Sequence[Entry]:
        if run.seq - run.base + 1 < MIN_EVENTS or time.monotonic() < self._skip_until:
            return await read_span(self._log, run, run.base - 1)
        key = self._key(tombstone(run.tenant, run.id))
        pages = await self._unless_failing(self._redis.hgetall(key)) or {}
        hot = _assembled(pages, run)
        # The tail overlaps the copy by one event. If that differs, the database went back to a backup.
        tail = await read_span(self._log, run, hot[-1].seq - 1) if hot else []
        if hot and tail[:1] == hot[-1:]:
            cold = tail[1:]
        else:
            hot = []
            cold = await read_span(self._log, run, run.base - 1)
        if len(cold) >= MIN_EVENTS:
            writes = self._redis.pipeline(transaction=False)
            if pages and not hot:
                writes.delete(key)
            writes.hset(key, str(cold[0].seq), b"".join(map(_packed, cold)))
            writes.expire(key, KEPT_SECONDS)
            await self._unless_failing(writes.execute())
        return hot + cold

    async def clear(self) -> None:
        async for key in self._redis.scan_iter(f"{self._prefix}:journal:*", count=KEYS_AT_ONCE):
            await self._redis.delete(key)

    async def forget(self, tenant: str, run_ids: Sequence[str]) -> None:
        await self._unless_failing(self.drop(tombstone(tenant, run_id) for run_id in run_ids))

    async def drop(self, digests: Iterable[bytes]) -> None:
        keys = map(self._key, digests)
        while some := list(islice(keys, KEYS_AT_ONCE)):
            await self._redis.delete(*some)

    async def cached(self) -> AsyncIterator[list[bytes]]:
        """The digests of the runs that have pages, some at a time."""
        cursor = 0
        pattern = self._key(b"") + "*"
        while True:
            cursor, keys = await self._redis.scan(cursor, pattern, KEYS_AT_ONCE)
            if keys:
                yield [unhexlify(key[-2 * TOMBSTONE_BYTES :]) for key in keys]
            if not cursor:
                return


def _assembled(pages: dict[bytes, bytes], run: RunRecord) -> list[Entry]:
    """The copied events that follow one another from `run.base`. A page is named for its first."""
    entries: list[Entry] = []
    try:
        while page := pages.get(b"%d" % (run.base + len(entries))):
            entries += _unpacked(page)
    except (struct.error, ValueError):
        return []
    return entries[: run.seq - run.base + 1]


def _packed(entry: Entry) -> bytes:
    kind = entry.kind.encode()
    head = _HEAD.pack(entry.seq, entry.at, entry.spoken, len(kind), len(entry.link), len(entry.data))
    return head + kind + entry.link + entry.data


def _unpacked(page: bytes) -> Iterator[Entry]:
    position = 0
    while position < len(page):
        seq, at, spoken, kind_size, link_size, data_size = _HEAD.unpack_from(page, position)
        link_at = position + _HEAD.size + kind_size
        data_at = link_at + link_size
        position = data_at + data_size
        kind = page[link_at - kind_size : link_at].decode()
        yield Entry(seq, kind, at, page[data_at:position], spoken, page[link_at:data_at])
