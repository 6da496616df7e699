"""Tables as dicts and sorted lists."""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence, Set
from dataclasses import replace
from itertools import islice, takewhile
from operator import attrgetter, itemgetter
from typing import Any

from perdure.infrastructure.storage.links import BUDGET, SHARED, Link, shared_name, shared_place
from perdure.infrastructure.storage.rules import may_take
from perdure.kernel.core.identity import AgentId
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.backend import Claim
from perdure.kernel.runtime.erasure import tombstone
from perdure.kernel.runtime.outbox import Notice
from perdure.kernel.runtime.records import RequestRecord, RunRecord, Status
from perdure.kernel.runtime.register import Slip
from perdure.kernel.storage.history import Entry

Key = tuple[str, str]
"""A tenant and an id."""

NUMBER = attrgetter("number")


class MemoryTables:
    """The `Tables` of `storage/rules.py`, indexed so that claims and commits need not scan all runs."""

    def __init__(self) -> None:
        self.runs: dict[Key, RunRecord] = {}
        self.logs: dict[Key, list[Entry]] = {}
        self.unread: dict[Key, list[Message]] = {}
        self.message_ids: dict[AgentId, dict[str, tuple[str, int, str]]] = {}
        """The run that got each message, its number there, and its subject."""
        self.tombstones: set[tuple[str, bytes]] = set()
        self._links: dict[Key, set[Link]] = {}
        self.linked: dict[tuple[str, str, str], set[str]] = {}
        """The runs of a tenant that have each link."""
        self._requests_of: dict[Key, list[Key]] = {}
        self.requests: dict[Key, RequestRecord] = {}
        self.open_requests: set[Key] = set()
        self.blobs: dict[Key, dict[str, bytes]] = {}
        self.notices: dict[Key, dict[tuple[str, str], Notice]] = {}
        """Each run's, by id and audience."""
        self.shelves: dict[tuple[str, str], dict[str, Slip]] = {}
        """The slips of each tenant and shelf, by key."""
        # Indexes of `runs`.
        self.by_caller: dict[tuple[str, str | None], set[str]] = {}
        self._by_thread: dict[AgentId, set[str]] = {}
        self._by_root: dict[Key, set[str]] = {}
        self.turns: dict[AgentId, list[tuple[int, str]]] = {}
        self.leased: dict[Key, RunRecord] = {}
        self.backlogs: dict[str | AgentId, list[str]] = {}
        """The unfinished runs of each tenant and thread, delayed ones included."""
        self._unfinished: dict[AgentId, list[tuple[int, str]]] = {}
        self._ready: dict[str, list[tuple[str, float, str]]] = {}
        self._timers: list[tuple[float, Key]] = []
        self._timers_by_tenant: list[tuple[str, float, str]] = []

    def run(self, tenant: str, run_id: str) -> RunRecord | None:
        return self.runs.get((tenant, run_id))

    def insert(self, run: RunRecord) -> None:
        self.runs[run.tenant, run.id] = run
        self.logs[run.tenant, run.id] = []
        for index, key in self._sets(run):
            index.setdefault(key, set()).add(run.id)
        self._index(run)

    def update(self, run: RunRecord, **changes: Any) -> RunRecord:
        changed = run.changed(**changes)
        self.runs[run.tenant, run.id] = changed
        # Every rule that changes a run's status, turn or timer also sets its rank.
        if "rank" in changes:
            self._unindex(run)
            self._index(changed)
        if "caller" in changes:
            _discard(self.by_caller, (run.tenant, run.caller), run.id)
            self.by_caller.setdefault((run.tenant, changed.caller), set()).add(run.id)
        return changed

    def _sets(self, run: RunRecord) -> list[tuple[dict[Any, set[str]], Any]]:
        """The sets that hold this run's id: each one's index, and its key there."""
        return [
            (self.by_caller, (run.tenant, run.caller)),
            (self._by_thread, run.address),
            (self._by_root, (run.tenant, run.lineage[0])),
        ]

    def _lists(self, run: RunRecord) -> list[tuple[dict[Any, list[Any]], Any, Any]]:
        """The sorted lists that hold this run: each one's index, its key there, and the run's item."""
        lists: list[tuple[dict[Any, list[Any]], Any, Any]] = []
        if run.turn:
            lists.append((self.turns, run.address, (run.turn, run.id)))
            if not run.status.ended:
                lists.append((self._unfinished, run.address, (run.turn, run.id)))
        if not run.status.ended:
            lists += [(self.backlogs, run.tenant, run.id), (self.backlogs, run.address, run.id)]
        if run.rank is not None:
            lists.append((self._ready, run.agent, (run.tenant, run.rank, run.id)))
        return lists

    def _index(self, run: RunRecord) -> None:
        for index, key, item in self._lists(run):
            insort(index.setdefault(key, []), item)
        if run.wake_at is not None:
            insort(self._timers, (run.wake_at, (run.tenant, run.id)))
            insort(self._timers_by_tenant, (run.tenant, run.wake_at, run.id))
        if run.status is Status.RUNNING:
            self.leased[run.tenant, run.id] = run

    def _unindex(self, run: RunRecord) -> None:
        for index, key, item in self._lists(run):
            del index[key][bisect_left(index[key], item)]
            if not index[key]:
                del index[key]
        if run.wake_at is not None:
            del self._timers[bisect_left(self._timers, (run.wake_at, (run.tenant, run.id)))]
            del self._timers_by_tenant[bisect_left(self._timers_by_tenant, (run.tenant, run.wake_at, run.id))]
        self.leased.pop((run.tenant, run.id), None)

    def append(self, run: RunRecord, entries: Sequence[Entry]) -> None:
        self.logs[run.tenant, run.id] += entries

    def event(self, run: RunRecord, seq: int) -> Entry:
        return self.logs[run.tenant, run.id][seq - 1]

    def last_turn(self, thread: AgentId) -> int:
        return self.turns[thread][-1][0] if thread in self.turns else 0

    def first_unfinished(self, thread: AgentId) -> RunRecord | None:
        queue = self._unfinished.get(thread)
        return self.runs[thread.tenant, queue[0][1]] if queue else None

    def delivered(self, run: RunRecord, message_id: str) -> bool:
        return message_id in self.message_ids.get(run.address, ())

    def deliver(self, run: RunRecord, message: Message, number: int) -> None:
        self.message_ids.setdefault(run.address, {})[message.id] = run.id, number, message.subject
        self.unread.setdefault((run.tenant, run.id), []).append(replace(message, number=number))

    def consume(self, run: RunRecord, message_ids: Sequence[str]) -> None:
        known = self.message_ids.get(run.address, {})
        unread = self.unread.get((run.tenant, run.id), [])
        for message_id in filter(known.__contains__, message_ids):
            index = bisect_left(unread, known[message_id][1], key=NUMBER)
            if index < len(unread) and unread[index].id == message_id:
                del unread[index]

    def subjects(self, run: RunRecord, after: int) -> list[str]:
        unread = self.unread.get((run.tenant, run.id), [])
        return [message.subject for message in unread[bisect_left(unread, after + 1, key=NUMBER) :]]

    def is_open(self, tenant: str, request_id: str) -> bool:
        return (tenant, request_id) in self.open_requests

    def open(self, tenant: str, request: RequestRecord) -> None:
        if (tenant, request.id) not in self.requests:
            self.requests[tenant, request.id] = request
            self.open_requests.add((tenant, request.id))
            self._requests_of.setdefault((tenant, request.lineage[-1]), []).append((tenant, request.id))

    def close(self, tenant: str, request_id: str, outcome: bytes) -> None:
        if self.is_open(tenant, request_id):
            self.requests[tenant, request_id] = replace(self.requests[tenant, request_id], outcome=outcome)
            self.open_requests.remove((tenant, request_id))

    def keep(self, notice: Notice) -> None:
        of_run = self.notices.setdefault((notice.tenant, notice.run_id), {})
        of_run.setdefault((notice.id, notice.audience), notice)

    def due(self, now: float, limit: int) -> Sequence[RunRecord]:
        timers = takewhile(lambda timer: timer[0] <= now, self._timers)
        return [self.runs[key] for _, key in islice(timers, limit)]

    def due_of(self, tenant: str, now: float, limit: int) -> Sequence[RunRecord]:
        first = bisect_left(self._timers_by_tenant, (tenant, -math.inf, ""))
        timers = self._timers_by_tenant[first : first + limit]
        return [self.runs[tenant, id] for owner, at, id in timers if owner == tenant and at <= now]

    def next_timer(self, after_tenant: str) -> tuple[str, float] | None:
        timers = self._timers_by_tenant
        index = bisect_right(timers, after_tenant, key=itemgetter(0))
        return timers[index][:2] if index < len(timers) else None

    def next_ready(self, agent: str, after_tenant: str, claim: Claim) -> RunRecord | None:
        queue = self._ready.get(agent, [])
        for index in range(bisect_left(queue, (after_tenant, math.inf, "")), len(queue)):
            tenant, _, run_id = queue[index]
            run = self.runs[tenant, run_id]
            if run.format <= claim.format and may_take(claim, tenant, run.thread, run.passed_by):
                return run
        return None

    def running(self, agent: str) -> int:
        return sum(run.agent == agent for run in self.leased.values())

    def held(self, worker: str) -> Sequence[RunRecord]:
        return [self.runs[key] for key, run in self.leased.items() if run.worker == worker]

    def awaiting_start(self) -> Sequence[RunRecord]:
        return [run for run in self.runs.values() if run.wake_on_start]

    def passed_on(self, agent: str) -> Sequence[RunRecord]:
        ready = (self.runs[tenant, run_id] for tenant, _, run_id in self._ready.get(agent, ()))
        return [run for run in ready if run.passed_by]

    def of_thread(self, thread: AgentId) -> Sequence[RunRecord]:
        return [self.runs[thread.tenant, id] for id in self._by_thread.get(thread, ())]

    def of_root(self, tenant: str, root: str) -> Sequence[RunRecord]:
        return [self.runs[tenant, id] for id in self._by_root.get((tenant, root), ())]

    def trees(self, thread: AgentId) -> Sequence[RunRecord]:
        own = self._by_thread.get(thread, set())
        beneath = {id for root in own for id in self._by_root.get((thread.tenant, root), ())}
        return [self.runs[thread.tenant, id] for id in own | beneath]

    def has_open_request(self, run: RunRecord) -> bool:
        return not self.open_requests.isdisjoint(self._requests_of.get((run.tenant, run.id), ()))

    def link(self, run: RunRecord, links: Sequence[Link]) -> None:
        for link in links:
            self._links.setdefault((run.tenant, run.id), set()).add(link)
            self.linked.setdefault((run.tenant, *link), set()).add(run.id)

    def charged_to(self, run: RunRecord) -> Sequence[RunRecord]:
        return [self.runs[run.tenant, id] for id in self.linked.get((run.tenant, BUDGET, run.id), ())]

    def share(self, run_id: str, slip: Slip) -> None:
        self.link(self.runs[slip.tenant, run_id], [(SHARED, shared_name(slip))])
        self.shelves.setdefault((slip.tenant, slip.shelf), {}).setdefault(slip.key, slip)

    def shared_by(self, run: RunRecord) -> list[str]:
        return [name for kind, name in self._links.get((run.tenant, run.id), ()) if kind == SHARED]

    def drop_unless_shared(self, tenant: str, name: str) -> None:
        if (tenant, SHARED, name) not in self.linked:
            shelf, key = shared_place(name)
            self.shelves[tenant, shelf].pop(key, None)

    def erase(self, run: RunRecord) -> None:
        key = run.tenant, run.id
        self._unindex(run)
        for index, place in self._sets(run):
            _discard(index, place, run.id)
        for link in self._links.pop(key, ()):
            _discard(self.linked, (run.tenant, *link), run.id)
        for table in (self.runs, self.logs, self.notices, self.blobs):
            table.pop(key, None)
        for request in self._requests_of.pop(key, ()):
            del self.requests[request]

    def erase_messages(self, thread: AgentId, run_ids: Set[str]) -> Sequence[tuple[str, str]]:
        for run_id in run_ids:
            self.unread.pop((thread.tenant, run_id), None)
        known = self.message_ids.pop(thread, {})
        if others := {id: place for id, place in known.items() if place[0] not in run_ids}:
            self.message_ids[thread] = others
        return [(id, subject) for id, (run_id, _, subject) in known.items() if run_id in run_ids]

    def add_tombstones(self, tenant: str, ids: Sequence[str]) -> None:
        self.tombstones.update((tenant, tombstone(tenant, id)) for id in ids)

    def has_tombstone(self, tenant: str, run_id: str) -> bool:
        return (tenant, tombstone(tenant, run_id)) in self.tombstones


def _discard(index: dict[Any, set[str]], key: Any, run_id: str) -> None:
    """Remove an id from an index. A set that becomes empty goes too, since its key may be a person's id."""
    index[key].discard(run_id)
    if not index[key]:
        del index[key]
