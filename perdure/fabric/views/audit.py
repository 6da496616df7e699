"""Checks that stored runs are as they were written (see `storage/hash_chain.py`).

Nothing that is read here is trusted, not even its type, so events are read as plain data. Damage becomes a
finding and never an exception, and the check goes on, so that one bad event hides no other.
"""

from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from perdure.fabric.commands.finding import every_run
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
"""The runs that are listed at a time, which bounds the memory of a tenant's check."""
MAX_FINDINGS = 100
"""The most that are listed for one run. A rewritten log would give one for each event."""

_BEFORE_ALL = -(2**63)
"""Where reading begins: a row that was put in ahead of event 1 would still reach the thread's history."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that is wrong with the event `seq` of a run."""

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
        """Whether nothing was found to be wrong."""
        return not self.findings


async def verify(store: Store, tenant: str, run_id: str | None, allow_unkeyed: bool) -> Verification:
    """Check a run and those beneath it, or without `run_id` all the tenant's runs."""
    tree: deque[RunRecord] = deque()
    if run_id is None:
        to_check = every_run(store, tenant, PAGE)
    else:
        tree.append(await store.run(tenant, run_id))
        to_check = _each_once(tree)
    runs = 0
    events = 0
    findings: list[Finding] = []
    async for run in to_check:
        check = _Check(store, run, allow_unkeyed)
        if await check.perform():
            runs += 1
            events += check.events
            findings += check.findings
            if run_id is not None:
                tree.extend(check.children)
    return Verification(runs, events, tuple(findings))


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
    """The check of one run, which may go on or be erased meanwhile."""

    def __init__(self, store: Store, run: RunRecord, allow_unkeyed: bool) -> None:
        self._store = store
        self._run = run
        self._needs_key = bool(store.chain.keys) and not allow_unkeyed
        self._origin = store.chain.hasher(run.tenant, run.id).origin
        self._keys_named: set[bytes] = set()
        self.events = 0
        self.findings: list[Finding] = []
        self.children: list[RunRecord] = []

    async def perform(self) -> bool:
        """Fill in `events`, `findings` and `children`. Returns whether the run still exists."""
        run = self._run
        last = 0
        before: bytes | None = b""
        async for entry in self._store.entries(run.tenant, run.id, _BEFORE_ALL):
            self.events += 1
            if entry.seq < 1:
                self._report(entry.seq, "foreign", f"Event {entry.seq} comes before the run's start.")
                continue
            if entry.seq > last + 1:
                self._removed(last + 1, entry.seq - 1)
                before = None
            before = await self._check(entry, before)
            last = entry.seq
            if last == run.seq and run.status.ended and entry.kind != f"run.{run.status}":
                self._report(last + 1, "removed", f"The run is {run.status}, and no event says so.")
        if (now := await self._get(run.id)) is None:
            return False
        if last < max(run.seq, 1):
            self._removed(last + 1, max(run.seq, 1))
        elif last > now.seq:
            self._report(last, "foreign", f"Event {last} lies beyond the run's last, which is {now.seq}.")
        return True

    async def _check(self, entry: Entry, before: bytes | None) -> bytes | None:
        """Check one entry against the link `before` it. Returns its own link, or None if that is lost."""
        seq = entry.seq
        link = Link.of(entry)
        if link is None:
            self._report(seq, "edited", f"Event {seq} has no valid link.")
        elif link.origin != self._origin:
            self._report(seq, "foreign", f"Event {seq} was written for another run or tenant.")
        elif link.seq != seq:
            self._report(seq, "reordered", f"Event {seq} was written as event {link.seq}.")
        else:
            if self._has_key(link) and before is not None and not self._matches_link(entry, link, before):
                self._report(seq, "edited", f"Event {seq} was edited, or the link before it was replaced.")
            else:
                await self._check_references(entry)
            return entry.link
        return None

    def _has_key(self, link: Link) -> bool:
        """Whether the link's key is at hand. A key that is unknown or missing is reported once."""
        known = link.key_id == UNKEYED or link.key_id in self._store.chain.keys
        if link.key_id not in self._keys_named:
            self._keys_named.add(link.key_id)
            if not known:
                advice = "Add that key to the setting audit_key."
                problem = f"Event {link.seq} is the first with the key {link.key_id.hex()}, which is unknown."
                self._report(link.seq, "unknown_key", f"{problem} {advice}")
            elif link.key_id == UNKEYED and self._needs_key:
                causes = "Its writer had no audit_key, or somebody has rewritten the chain."
                self._report(link.seq, "unkeyed", f"Event {link.seq} is the first without a key. {causes}")
        return known

    def _matches_link(self, entry: Entry, link: Link, before: bytes) -> bool:
        # SQLite lets an edit put a value of any type in any column.
        if not isinstance(entry.data, bytes) or not isinstance(entry.kind, str):
            return False
        if isinstance(entry.at, str | bytes):
            return False
        entry_after = self._store.chain.hasher(self._run.tenant, self._run.id, link.key_id).entry_after
        return (
            entry_after(before, entry.seq, entry.kind, entry.at, entry.data, entry.spoken).link == entry.link
        )

    async def _check_references(self, entry: Entry) -> None:
        store = self._store
        run = self._run
        seq = entry.seq
        data = self._decoded(seq, entry.data)
        if key := data.get("blob"):
            try:
                blob = await store.blobs.get(run.tenant, run.id, str(key))
            except Conflict:  # it is sealed, and does not open
                blob = b""
            if not isinstance(blob, bytes) or blob_reference(key, blob) != data:
                what = "is missing" if blob is None else "was edited"
                self._report(seq, "blob", f"The blob of event {seq} {what}.")
                return
            data = self._decoded(seq, blob)
        if child_id := child_of(entry.kind, data):
            if child := await self._get(str(child_id)):
                self.children.append(child)
            else:
                self._report(seq, "missing_child", f"Event {seq} started the run {child_id}, which is gone.")

    def _decoded(self, seq: int, encoded: bytes) -> Data:
        try:
            return dict(self._store.codec.decode(encoded))
        except Exception:  # forged bytes can make the codec raise anything
            self._report(seq, "edited", f"Event {seq} cannot be decoded.")
            return {}

    async def _get(self, run_id: str) -> RunRecord | None:
        return await self._store.runs.get(self._run.tenant, run_id)

    def _removed(self, first: int, last: int) -> None:
        which = f"Event {first} is" if first == last else f"Events {first} to {last} are"
        self._report(first, "removed", f"{which} missing.")

    def _report(self, seq: int, problem: Problem, message: str) -> None:
        if len(self.findings) < MAX_FINDINGS:
            self.findings.append(Finding(self._run.id, seq, problem, message))
