"""Checking that stored runs are as they were written."""

from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from perdure.fabric.storage.hash_chain import UNKEYED, Link, blob_reference
from perdure.fabric.storage.store import Data, Store
from perdure.kernel.core.errors import Conflict
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord
from perdure.kernel.storage.history import Entry

Problem = Literal[
    "edited", "removed", "reordered", "foreign", "blob", "missing_child", "unkeyed", "unknown_key"
]

PAGE = 500
MAX_FINDINGS = 100
"""The most that are listed for one run."""

_BEFORE_ALL = -(2**63)
"""A row that was slipped in ahead of event 1 would still reach the thread's history."""


@dataclass(frozen=True, slots=True)
class Finding:
    run_id: str
    seq: int
    problem: Problem
    message: str


@dataclass(frozen=True, slots=True)
class Verification:
    """How many runs and events were checked, and what is wrong with them."""

    runs: int
    events: int
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return not self.findings


async def verify(store: Store, tenant: str, run_id: str | None, allow_unkeyed: bool) -> Verification:
    runs, events, findings = 0, 0, list[Finding]()
    beneath = deque([] if run_id is None else [await store.run(tenant, run_id)])
    async for run in _every(store, tenant) if run_id is None else _each_once(beneath):
        check = _Check(store, run, allow_unkeyed)
        if await check.perform():
            runs, events = runs + 1, events + check.events
            findings += check.findings
            beneath.extend(() if run_id is None else check.children)
    return Verification(runs, events, tuple(findings))


async def _every(store: Store, tenant: str) -> AsyncIterator[RunRecord]:
    after = None
    while page := await store.runs.find(tenant, after=after, limit=PAGE):
        for run in page:
            yield run
        after = page[-1].id


async def _each_once(queue: deque[RunRecord]) -> AsyncIterator[RunRecord]:
    seen = set()
    while queue:
        if (run := queue.popleft()).id not in seen:
            seen.add(run.id)
            yield run


def child_of(kind: str, data: Data) -> str | None:
    """The run that this event starts beneath its own. A detached one is the root of another tree."""
    return data.get("child") if kind == Kind.CHILD_STARTED and not data.get("detached") else None


class _Check:
    """One run's, which may go on or be erased meanwhile."""

    def __init__(self, store: Store, run: RunRecord, allow_unkeyed: bool) -> None:
        self._store, self._run = store, run
        self._needs_key = bool(store.chain.keys) and not allow_unkeyed
        self._origin = store.chain.hasher(run.tenant, run.id).origin
        self._keys_named: set[bytes] = set()
        self.events, self.findings, self.children = 0, list[Finding](), list[RunRecord]()

    async def perform(self) -> bool:
        """Gives whether the run still exists."""
        run, last = self._run, 0
        before: bytes | None = b""
        async for entry in self._store.entries(run.tenant, run.id, _BEFORE_ALL):
            self.events += 1
            if entry.seq < 1:
                self._find(entry.seq, "foreign", f"Event {entry.seq} comes before the run's start.")
                continue
            if entry.seq > last + 1:
                self._removed(last + 1, entry.seq - 1)
                before = None
            before, last = await self._check(entry, before), entry.seq
            if last == run.seq and run.status.ended and entry.kind != f"run.{run.status}":
                self._find(last + 1, "removed", f"The run is {run.status}, and no event says so.")
        if (now := await self._get(run.id)) is None:
            return False
        if last < max(run.seq, 1):
            self._removed(last + 1, max(run.seq, 1))
        elif last > now.seq:
            self._find(last, "foreign", f"Event {last} lies beyond the run's last, which is {now.seq}.")
        return True

    async def _check(self, entry: Entry, before: bytes | None) -> bytes | None:
        """Gives the link that the next event was chained to. None means that it is lost."""
        seq, link = entry.seq, Link.of(entry)
        if link is None:
            self._find(seq, "edited", f"Event {seq} has no valid link.")
        elif link.origin != self._origin:
            self._find(seq, "foreign", f"Event {seq} was written for another run or tenant.")
        elif link.seq != seq:
            self._find(seq, "reordered", f"Event {seq} was written as event {link.seq}.")
        else:
            if self._has_key(link) and before is not None and not self._holds(entry, link, before):
                self._find(seq, "edited", f"Event {seq} was edited, or the link before it was replaced.")
            else:
                await self._check_references(entry)
            return entry.link
        return None

    def _has_key(self, link: Link) -> bool:
        known = link.key_id == UNKEYED or link.key_id in self._store.chain.keys
        if link.key_id not in self._keys_named:
            self._keys_named.add(link.key_id)
            if not known:
                advice = "Add that key to the setting audit_key."
                problem = f"Event {link.seq} is the first with the key {link.key_id.hex()}, which is unknown."
                self._find(link.seq, "unknown_key", f"{problem} {advice}")
            elif link.key_id == UNKEYED and self._needs_key:
                causes = "Its writer had no audit_key, or somebody has rewritten the chain."
                self._find(link.seq, "unkeyed", f"Event {link.seq} is the first without a key. {causes}")
        return known

    def _holds(self, entry: Entry, link: Link, before: bytes) -> bool:
        # SQLite lets an edit put a value of any type in any column.
        if not (isinstance(entry.data, bytes) and isinstance(entry.kind, str)) or isinstance(
            entry.at, str | bytes
        ):
            return False
        entry_after = self._store.chain.hasher(self._run.tenant, self._run.id, link.key_id).entry_after
        return (
            entry_after(before, entry.seq, entry.kind, entry.at, entry.data, entry.spoken).link == entry.link
        )

    async def _check_references(self, entry: Entry) -> None:
        store, run, seq = self._store, self._run, entry.seq
        data = self._decoded(seq, entry.data)
        if key := data.get("blob"):
            try:
                blob = await store.blobs.get(run.tenant, run.id, str(key))
            except Conflict:  # it is sealed, and does not open
                blob = b""
            if not isinstance(blob, bytes) or blob_reference(key, blob) != data:
                what = "is missing" if blob is None else "was edited"
                self._find(seq, "blob", f"The blob of event {seq} {what}.")
                return
            data = self._decoded(seq, blob)
        if child_id := child_of(entry.kind, data):
            if child := await self._get(str(child_id)):
                self.children.append(child)
            else:
                self._find(seq, "missing_child", f"Event {seq} started the run {child_id}, which is gone.")

    def _decoded(self, seq: int, encoded: bytes) -> Data:
        try:
            return dict(self._store.codec.decode(encoded))
        except Exception:  # forged bytes can make the codec raise anything
            self._find(seq, "edited", f"Event {seq} cannot be decoded.")
            return {}

    async def _get(self, run_id: str) -> RunRecord | None:
        return await self._store.runs.get(self._run.tenant, run_id)

    def _removed(self, first: int, last: int) -> None:
        which = f"Event {first} is" if first == last else f"Events {first} to {last} are"
        self._find(first, "removed", f"{which} missing.")

    def _find(self, seq: int, problem: Problem, message: str) -> None:
        if len(self.findings) < MAX_FINDINGS:
            self.findings.append(Finding(self._run.id, seq, problem, message))
