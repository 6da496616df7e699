"""The calls that a rewind must not make again on its own: its *precedents*.

They are the calls of its *family*, which is the first run and the rewinds that descend from it, with all
their children. A rewind is stored only while its thread has no unfinished run, so the family is whole by the
time that a worker reads it here. Nothing that its client saw is relied on.

The thread's other runs since the first are read too. One of them may have done the work in the meantime.
"""

import asyncio
from collections.abc import Iterable, Iterator, Sequence

from perdure.fabric.log import events
from perdure.fabric.log.events import DecodedEvent, Replaced
from perdure.fabric.log.fingerprints import normalized
from perdure.fabric.log.first_event import start_of
from perdure.fabric.log.made_calls import Account, CallReader, Fate, MadeCall
from perdure.fabric.log.outcomes import may_have_happened
from perdure.fabric.log.unconfirmed import CARRIED, UnconfirmedCall
from perdure.fabric.storage.store import Data, Store
from perdure.kernel.core.errors import RunNotFound
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.records import RunRecord
from perdure.kernel.tools.tool import Effect

ALL = 2**31 - 1
"""As a limit: every run of a thread."""


class Precedents:
    def __init__(self, store: Store, tenant: str) -> None:
        self._store = store
        self._tenant = tenant
        self.family: list[RunRecord] = []
        self.stopping: str | None = None
        """A child of the family that has not ended, and may yet make calls as it cleans up."""
        self.is_final = True
        """False while any run that was read goes on, as a detached one may."""
        self.is_erased = False
        self.used: set[str] = set()
        """The `source` of each result that the kept effects have had already."""
        self.kept_calls: list[str] = []
        """The names of the calls that the kept effects have made, for `cap_calls`."""
        self.claims: dict[str, str] = {}
        """As far as this process knows, which call of the rewind has taken which precedent."""
        self._readers: dict[str, CallReader] = {}
        self._outsiders: set[str] = set()
        """The runs that were read, and are not of the family."""
        self._kept_children: set[str] = set()
        self._by_name: dict[str, list[MadeCall]] = {}
        self._indexes: dict[str, dict[str, list[MadeCall]]] = {}

    # Reading.

    async def read_for(self, rewind_id: str) -> None:
        """Read the precedents of a rewind that is stored."""
        store = self._store
        try:
            rewind = await store.run(self._tenant, rewind_id)
            first = await store.run(self._tenant, (await start_of(store, rewind))["rewind"]["first"])
            await self.read(first, rewind.turn)
            kept = []
            async for entry in store.entries(self._tenant, rewind_id, 1):
                if entry.kind == events.RUN_REWOUND.kind:
                    break
                kept.append(
                    DecodedEvent(entry.kind, entry.at, await store.data(self._tenant, rewind_id, entry))
                )
            self.keep(kept)
        except RunNotFound:
            self.is_erased = True

    async def read(self, first: RunRecord, before_turn: float) -> None:
        runs = await self._store.runs.find(self._tenant, agent=first.agent, thread=first.thread, limit=ALL)
        later = sorted((run for run in runs if first.turn < run.turn < before_turn), key=lambda run: run.turn)
        for run in (first, *later):
            rewind = (await start_of(self._store, run)).get("rewind")
            is_family = run is first or bool(rewind and rewind["first"] == first.id)
            if is_family:
                self.family.append(run)
            await self._read_tree(run, is_family)
        await self._index()

    async def _read_tree(self, root: RunRecord, is_family: bool) -> None:
        ahead = [root]
        while ahead:
            run = ahead.pop()
            if run.id in self._readers:
                continue
            reader = self._readers[run.id] = CallReader(self._store, run)
            await reader.read()
            if not is_family:
                self._outsiders.add(run.id)
            if not run.status.ended:
                self.is_final = False
                if is_family and run.lineage[0] == root.id:
                    self.stopping = run.id
            for id in reversed(reader.account.children):
                child = None if id in self._readers else await self._store.runs.get(self._tenant, id)
                # A detached start may only have steered a run, or found one with its id.
                if child and (await start_of(self._store, child)).get("parent") == run.id:
                    ahead.append(child)

    async def _index(self) -> None:
        findings: dict[str, tuple[Fate, str]] = {}
        for reader in self._readers.values():
            for id, finding in reader.findings.items():
                if id not in findings or finding[0] is Fate.DONE:
                    findings[id] = finding
        self._by_name.clear()
        for call in (call for reader in self._readers.values() for call in reader.calls):
            if call.fate is Fate.UNSURE and call.note and call.note["id"] in findings:
                call.fate, call.source = findings[call.note["id"]]
            elif call.fate is Fate.UNSURE and call.doubt:
                await self._apply_decision(call)
            if call.fate is not Fate.VOID:
                self._by_name.setdefault(call.name, []).append(call)

    async def _apply_decision(self, call: MadeCall) -> None:
        """The call's run ended with its doubt open. That has been settled since, unless there was a race."""
        decision = await self._decision(call.doubt)
        if decision.get("outcome") == "done" and decision.get("result") is not None:
            call.fate = Fate.DONE
            call.source = call.doubt
        elif decision.get("outcome") == "retry" or (
            decision.get("outcome") == "failed" and not may_have_happened(decision)
        ):
            call.fate = Fate.VOID

    async def _decision(self, doubt_id: str) -> Data:
        doubt = await self._store.requests.get(self._tenant, doubt_id)
        return self._store.codec.decode(doubt.outcome) if doubt and doubt.outcome else {}

    def keep(self, copies: Sequence[DecodedEvent]) -> None:
        """Take in the events that a rewind begins with."""
        kept = Account()
        since_restart = Account()  # as a restart begins a new count of calls
        for event in copies:
            if event.kind == events.RUN_RESTARTED.kind:
                since_restart = Account()
            kept.add("", event)
            since_restart.add("", event)
        self.used |= kept.handed
        # A call of a child that failed will be asked for again, if the body calls that child again.
        for reader in self._beneath(kept.finished):
            self.used |= reader.account.handed
        self._kept_children |= {reader.run.id for reader in self._beneath(kept.children)}
        self.kept_calls = since_restart.judged
        for reader in self._beneath(since_restart.finished):
            self.kept_calls += reader.account.judged

    def _beneath(self, children: Iterable[str]) -> Iterator[CallReader]:
        ahead = sorted(children)
        seen = set(ahead)
        while ahead:
            if reader := self._readers.get(ahead.pop()):
                yield reader
                ahead += sorted(reader.account.children.keys() - seen)
                seen.update(reader.account.children)

    # Questions.

    def is_of_family(self, call: MadeCall) -> bool:
        return call.run.id not in self._outsiders

    def is_used(self, call: MadeCall) -> bool:
        return call.source in self.used and not call.unseen

    def calls_of(self, name: str) -> Sequence[MadeCall]:
        return self._by_name.get(name, ())

    def equal_calls(self, name: str, fingerprints: Sequence[str], schema: Data) -> list[MadeCall]:
        """Those that share most fingerprints come first, as they differ in no generated value."""
        if name not in self._indexes:
            self._indexes[name] = {}
            for call in self.calls_of(name):
                for fingerprint in self._fingerprints(call, schema):
                    self._indexes[name].setdefault(fingerprint, []).append(call)
        shared: dict[MadeCall, int] = {}
        for fingerprint in sorted(set(fingerprints)):
            for call in self._indexes[name].get(fingerprint, ()):
                shared[call] = shared.get(call, 0) + 1
        return sorted(shared, key=lambda call: -shared[call])

    def _fingerprints(self, call: MadeCall, schema: Data) -> list[str]:
        """Only today's schema says which of its arguments were defaults that its caller had spelt out."""
        if call.given is None or (plain := normalized(call.given, schema)) == call.given:
            return call.fingerprints
        return sorted({*call.fingerprints, *call.generated.fingerprints(self._store.codec, call.name, plain)})

    async def outcome(self, call: MadeCall) -> Data:
        """The fields that hold the result of a call that is done."""
        if call.source == call.doubt:
            return await self._decision(call.doubt)
        run_id, seq = events.at_place(call.source)
        entries = await self._store.events.read(self._tenant, run_id, seq - 1, 1)
        if not entries:
            raise RunNotFound(f"Run {run_id}, which has the result of {call.name}, has been erased.")
        data = await self._store.data(self._tenant, run_id, entries[0])
        # A call that was refused because of this one has its result in a note.
        return next((each for each in data.get("unconfirmed", ()) if "result" in each), data)

    def has_run(self, run_id: str) -> bool:
        return run_id in self._readers

    def replaced_on(self, thread: AgentId) -> Replaced | None:
        """The family's children that a new child of this thread must not be shown."""
        runs = [
            reader.run
            for id, reader in self._readers.items()
            if reader.run.address == thread and id not in self._outsiders and id not in self._kept_children
        ]
        return {"runs": [run.id for run in runs], "turn": min(run.turn for run in runs)} if runs else None

    def left_out_calls(self) -> list[UnconfirmedCall]:
        """The family's `once` calls that took effect, and that the thread will no longer show."""
        calls = [
            call
            for reader in self._readers.values()
            for call in reader.calls
            if call.fate is Fate.DONE and call.effect == Effect.ONCE
            if self.is_of_family(call) and not self.is_used(call)
        ]
        return [self._as_note(call) for call in calls[-CARRIED:]]

    def _as_note(self, call: MadeCall) -> UnconfirmedCall:
        return {
            "id": call.note_id,
            "tool": call.name,
            "call": call.shown,
            "fingerprints": call.fingerprints,
            "idempotency_key": call.idempotency_key,
            "run": call.run.id,
            "format": call.run.format,
            "key": call.key,
            "attempt": call.attempt,
            "after": call.seq - 1,
            "cause": "Its run was then rewound",
            "over_at": None,
            "done": True,
        }


class SharedPrecedents:
    """One reading for all the runs of a rewind's tree that a process has, or a fan-out would be quadratic."""

    def __init__(self, store: Store, tenant: str, rewinds: Sequence[str]) -> None:
        self._store = store
        self._tenant = tenant
        self._rewinds = rewinds
        self._lock = asyncio.Lock()
        self._read: Precedents | None = None

    async def get(self, *, fresh: bool) -> Precedents:
        """With `fresh` they are read again, unless they cannot have changed."""
        async with self._lock:
            if self._read is None or (fresh and not self._read.is_final):
                precedents = Precedents(self._store, self._tenant)
                for rewind in self._rewinds:
                    await precedents.read_for(rewind)
                self._read = precedents
            return self._read
