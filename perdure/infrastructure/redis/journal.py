"""The hot journal: pages of committed events, kept for the next worker that replays the run."""

import struct
import time
from binascii import unhexlify
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from redis.asyncio import Redis

from perdure.infrastructure.journal import read_span
from perdure.kernel.runtime.backend import EventLog
from perdure.kernel.runtime.erasure import TOMBSTONE_BYTES, tombstone
from perdure.kernel.runtime.records import RunRecord
from perdure.kernel.storage.history import Entry

KEPT_SECONDS = 3600
SHORTEST = 4
"""For fewer events than this, Redis would only add a round trip."""
REST_SECONDS = 5
"""How long Redis is left alone after it has failed."""
KEYS_AT_ONCE = 1000
"""Redis serves nobody else during a command, so one command takes no more than this."""

_HEAD = struct.Struct("<Qd?HHI")


class RedisJournal:
    def __init__(self, redis: Redis, prefix: str, log: EventLog) -> None:
        self._redis, self._prefix, self._log = redis, prefix, log
        self._rest_until = 0.0

    def _key(self, digest: bytes) -> str:
        """A key ends in what will be its run's tombstone, so the pages of erased runs can be told."""
        return f"{self._prefix}:journal:{digest.hex()}"

    async def _tried(self, call: Awaitable[Any]) -> Any:
        try:
            return await call
        except Exception:  # an option in the URL can make the client raise anything
            self._rest_until = time.monotonic() + REST_SECONDS
            return None

    async def load(self, run: RunRecord) -> Sequence[Entry]:
        if run.seq - run.base + 1 < SHORTEST or time.monotonic() < self._rest_until:
            return await read_span(self._log, run, run.base - 1)
        key = self._key(tombstone(run.tenant, run.id))
        pages = await self._tried(self._redis.hgetall(key)) or {}
        hot = _assembled(pages, run)
        # The tail overlaps the copy by one event. If that differs, the database went back to a backup.
        tail = await read_span(self._log, run, hot[-1].seq - 1) if hot else []
        if hot and tail[:1] == hot[-1:]:
            cold = tail[1:]
        else:
            hot, cold = [], await read_span(self._log, run, run.base - 1)
        if len(cold) >= SHORTEST:
            writes = self._redis.pipeline(transaction=False)
            if pages and not hot:
                writes.delete(key)
            writes.hset(key, str(cold[0].seq), b"".join(map(_packed, cold)))
            writes.expire(key, KEPT_SECONDS)
            await self._tried(writes.execute())
        return hot + cold

    async def clear(self) -> None:
        async for key in self._redis.scan_iter(f"{self._prefix}:journal:*", count=1000):
            await self._redis.delete(key)

    async def forget(self, tenant: str, run_ids: Sequence[str]) -> None:
        await self._tried(self.drop(tombstone(tenant, run_id) for run_id in run_ids))

    async def drop(self, digests: Iterable[bytes]) -> None:
        keys = map(self._key, digests)
        while some := list(islice(keys, KEYS_AT_ONCE)):
            await self._redis.delete(*some)

    async def cached(self) -> AsyncIterator[list[bytes]]:
        """The digests of the runs that have pages, some at a time."""
        cursor, pattern = 0, self._key(b"") + "*"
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
