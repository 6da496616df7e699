"""Followers, small versioned records and counters, in dicts. No method awaits, so each is a transaction."""

import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from functools import partial
from heapq import heappop, heappush, nsmallest
from itertools import islice, takewhile

from perdure.infrastructure.in_memory.sealing import InMemorySealing
from perdure.infrastructure.in_memory.tables import MemoryTables
from perdure.infrastructure.storage.counters import Counter, charged
from perdure.kernel.core.identity import AgentId, TopicId
from perdure.kernel.runtime.meter import Backlog, Charge, Excess
from perdure.kernel.runtime.register import Slip


class InMemoryFollowGraph:
    def __init__(self) -> None:
        self._topics: dict[AgentId, set[str]] = {}
        self._followers: dict[TopicId, list[AgentId]] = {}

    async def follow(self, follower: AgentId, topic: str) -> None:
        topics = self._topics.setdefault(follower, set())
        if topic not in topics:
            topics.add(topic)
            insort(self._followers.setdefault(TopicId(follower.tenant, topic), []), follower)

    async def unfollow(self, follower: AgentId, topic: str | None) -> None:
        topics = self._topics.pop(follower, set())
        left = topics if topic is None else topics & {topic}
        for name in left:
            key = TopicId(follower.tenant, name)
            del self._followers[key][bisect_left(self._followers[key], follower)]
            if not self._followers[key]:
                del self._followers[key]
        if kept := topics - left:
            self._topics[follower] = kept

    async def followers(self, topic: TopicId, after: AgentId | None, limit: int) -> Sequence[AgentId]:
        followers = self._followers.get(topic, [])
        first = bisect_right(followers, AgentId(topic.tenant, after.name, after.key)) if after else 0
        return followers[first : first + limit]


class InMemoryRegister:
    def __init__(self, tables: MemoryTables, sealing: InMemorySealing) -> None:
        self._sealing = sealing
        self._shelves = tables.shelves
        # Workers ask what is due at every poll, which must not cost a look at each slip.
        self._timers: list[tuple[float, str, str, str]] = []

    async def get(self, tenant: str, shelf: str, key: str) -> Slip | None:
        return self._shelves.get((tenant, shelf), {}).get(key)

    async def find(self, tenant: str, shelf: str, after: str, limit: int) -> Sequence[Slip]:
        slips = self._shelves.get((tenant, shelf), {})
        return [slips[key] for key in nsmallest(limit, (key for key in slips if key > after))]

    async def due(self, now: float, limit: int) -> Sequence[Slip]:
        timers = takewhile(lambda timer: timer[0] <= now, self._timers)
        return [self._shelves[tenant, shelf][key] for _, tenant, shelf, key in islice(timers, limit)]

    async def now(self) -> float:
        return time.time()

    async def upcoming(self, after: tuple[float, str, str, str], limit: int) -> Sequence[Slip]:
        first = bisect_right(self._timers, after)
        timers = self._timers[first : first + limit]
        return [self._shelves[tenant, shelf][key] for _, tenant, shelf, key in timers]

    async def put(self, slip: Slip, replacing: str | None) -> bool:
        self._sealing.admit([slip.data])
        stored = self._shelves.get((slip.tenant, slip.shelf), {}).get(slip.key)
        stamp = stored.stamp if stored else None
        if stamp != replacing:
            return stamp == slip.stamp
        if stored:
            self._drop(stored)
        self._shelves.setdefault((slip.tenant, slip.shelf), {})[slip.key] = slip
        if slip.due is not None:
            insort(self._timers, (slip.due, slip.tenant, slip.shelf, slip.key))
        return True

    async def remove(self, tenant: str, shelf: str, key: str, stamp: str | None) -> bool:
        stored = self._shelves.get((tenant, shelf), {}).get(key)
        if stored is None or stamp not in (None, stored.stamp):
            return False
        self._drop(stored)
        return True

    def _drop(self, slip: Slip) -> None:
        del self._shelves[slip.tenant, slip.shelf][slip.key]
        if slip.due is not None:
            del self._timers[bisect_left(self._timers, (slip.due, slip.tenant, slip.shelf, slip.key))]


class InMemoryMeter:
    def __init__(self, tables: MemoryTables) -> None:
        self._tables = tables
        self._counters: dict[tuple[str, str], Counter] = {}
        self._expiries: list[tuple[float, str, str]] = []

    async def add(self, tenant: str, charges: Sequence[Charge], now: float) -> Excess | None:
        after = charged(charges, partial(self._live, now, tenant), partial(self._length, tenant))
        if isinstance(after, Excess):
            return after
        for key, counter in after.items():
            before = self._counters.pop((tenant, key), None)
            if counter.total > 0:
                self._counters[tenant, key] = counter
                if not before or before.expires != counter.expires:
                    heappush(self._expiries, (counter.expires, tenant, key))
        while self._expiries and self._expiries[0][0] <= now:
            place = heappop(self._expiries)[1:]
            if not self._live(now, *place):
                self._counters.pop(place, None)
        return None

    async def read(self, tenant: str, keys: Sequence[str], now: float) -> Sequence[float]:
        return [counter.total if (counter := self._live(now, tenant, key)) else 0 for key in keys]

    async def length(self, tenant: str, backlog: Backlog, limit: int) -> int:
        return self._length(tenant, backlog, limit)

    def _live(self, now: float, tenant: str, key: str) -> Counter | None:
        counter = self._counters.get((tenant, key))
        return counter if counter and counter.expires > now else None

    def _length(self, tenant: str, backlog: Backlog, limit: int) -> int:
        if backlog.run_id is not None:
            unread = self._tables.unread.get((tenant, backlog.run_id), ())
            return min(limit, sum(each.subject.startswith(backlog.prefixes) for each in unread))
        owner = tenant if backlog.thread is None else AgentId(tenant, backlog.agent or "", backlog.thread)
        return min(limit, len(self._tables.backlogs.get(owner, ())))
