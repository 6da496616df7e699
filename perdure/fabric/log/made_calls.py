"""Reads from one run's log what it has done outside itself, and what came of each such call.

Besides calls of tools, those are its publications, its detached children and its signals to them. Whatever
the log does not rule out counts as made.
"""

from copy import copy
from dataclasses import dataclass, field
from enum import Enum, auto

from perdure.fabric.log import events
from perdure.fabric.log.events import CHILD_ENDINGS, DecodedEvent
from perdure.fabric.log.fingerprints import Generated
from perdure.fabric.log.mailbox import Mailbox
from perdure.fabric.log.outcomes import may_have_happened
from perdure.fabric.log.unconfirmed import UnconfirmedCall
from perdure.fabric.log.wording import describe_call
from perdure.fabric.log.writer import Journal, RunLog
from perdure.fabric.storage.store import Data, Store
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RequestKind, RunRecord
from perdure.kernel.storage.codec import Codec
from perdure.kernel.tools.tool import Effect


class Fate(Enum):
    RUNNING = auto()
    UNSURE = auto()
    """It ended without a result, and may have taken effect."""
    DONE = auto()
    VOID = auto()
    """It took no effect."""


@dataclass(slots=True, eq=False)
class MadeCall:
    name: str
    """Its tool's, or one that `publishing`, `detaching` or `signalling` gives."""
    shown: str
    run: RunRecord
    actor: str
    """A digest of the caller and the metadata. With others, equal arguments may mean another deed."""
    key: str
    seq: int
    """The number of the event that began it."""
    effect: str
    fate: Fate = Fate.RUNNING
    source: str = ""
    """The place of the event that has its result, or else the id of the doubt that has."""
    unseen: bool = False
    """Its caller had stopped waiting when the result came."""
    attempt: int = 0
    idempotency_key: str = ""
    doubt: str = ""
    note: UnconfirmedCall | None = None
    fingerprints: list[str] = field(default_factory=list)
    arguments: Data | None = None
    given: Data | None = None
    """A tool's arguments without its generated defaults."""
    generated: Generated = field(default_factory=Generated)

    @property
    def note_id(self) -> str:
        """The id under which its thread remembers that it took effect, once history leaves it out."""
        return f"made:{self.source}"


def publishing(topic: str) -> str:
    return f"publish to {topic}"


def detaching(agent: str) -> str:
    return f"start {agent}"


def signalling(child: str, subject: str) -> str:
    return f"send {child} the {subject}"


def actor_of(start: events.RunStarted, codec: Codec) -> str:
    return codec.digest([start["caller"]["id"], start["metadata"]])


def by_key(key: str) -> list[str]:
    """The fingerprint for an event of format 1, which has only the digest in its key to go by."""
    return [] if ":step:" in key else [key.rpartition(":")[0]]


@dataclass
class Account:
    """What some events show of the results that a body was handed, and of its children."""

    handed: set[str] = field(default_factory=set)
    """The `source` of each result."""
    children: dict[str, bool] = field(default_factory=dict)
    """With whether the child is detached."""
    finished: set[str] = field(default_factory=set)
    """The children that the body is done with: those that completed, and the detached ones."""
    judged: list[str] = field(default_factory=list)
    """The name of each call that the policies let pass."""
    _keys: set[str] = field(default_factory=set)

    def add(self, place: str, event: DecodedEvent) -> None:
        data = event.data
        if "key" in data:
            self.handed.add(data.get("recorded") or data.get("copied_from") or place)
        if started := events.CHILD_STARTED.of(event):
            self.children[started["child"]] = started.get("detached", False)
        if event.kind == Kind.CHILD_COMPLETED or data.get("detached"):
            self.finished.add(data["child"])
        if event.kind == Kind.RUN_RESTARTED:
            self._keys.clear()
        if data.get("verdict") in ("allowed", "approved") and data["key"] not in self._keys:
            self._keys.add(data["key"])
            self.judged.append(data["tool"])
        self.judged += data.get("hosted", ())


class CallReader:
    """Takes in one run's events, in order."""

    _log: RunLog
    """As it stood at the run's start or its last restart, for the ids that the run derived."""
    _actor: str

    def __init__(self, store: Store, run: RunRecord) -> None:
        self._store = store
        self.run = run
        self.calls: list[MadeCall] = []
        self.account = Account()
        self.findings: dict[str, tuple[Fate, str]] = {}
        """By id, what it found out about other calls that were unconfirmed, and the `source` of a result."""
        self._latest: dict[str, MadeCall] = {}
        self._idempotency_keys: dict[str, str] = {}
        self._settled: set[str] = set()

    async def read(self) -> None:
        run = self.run
        async for entry in self._store.entries(run.tenant, run.id):
            event = DecodedEvent(entry.kind, entry.at, await self._store.data(run.tenant, run.id, entry))
            if entry.kind in (Kind.RUN_STARTED, Kind.RUN_RESTARTED):
                self._begin_round(entry.seq, event)
            else:
                self._log.progress.fold(event.kind, event.data)
            self.account.add(events.place(run.id, entry.seq), event)
            is_own = "copied_from" not in event.data and "recorded" not in event.data
            if is_own and "key" in event.data and event.kind not in CHILD_ENDINGS:
                self._add(entry.seq, event)

    def _begin_round(self, seq: int, first: DecodedEvent) -> None:
        run = self.run.changed(base=seq)
        self._log = RunLog(self._store, run, Journal([first], b""), Mailbox(self._store, run))
        self._log.close()
        self._actor = actor_of(self._log.progress.start, self._store.codec)
        self._latest.clear()
        self._idempotency_keys.clear()

    def _add(self, seq: int, event: DecodedEvent) -> None:
        data = event.data
        latest = self._latest.get(data["key"])
        match event.kind:
            case Kind.TOOL_STARTED:
                self._tool_started(seq, data, latest)
            case Kind.TOOL_RETRYING | Kind.TOOL_COMPLETED | Kind.TOOL_FAILED:
                self._tool_ended(seq, event, latest)
            case Kind.REQUEST_OPENED if latest and data["kind"] == RequestKind.DOUBT and "about" not in data:
                latest.doubt = data["id"]
            case Kind.TOPIC_PUBLISHING if not latest:
                self._new(seq, publishing(data["topic"]), data).idempotency_key = data["id"]
            case Kind.TOPIC_PUBLISHED:
                self._done(latest or self._new(seq, publishing(data["topic"]), data), seq)
            case Kind.CHILD_MESSAGING if not latest:
                self._new(seq, data["deed"], data)
            case Kind.CHILD_STARTED if data.get("detached"):
                self._done(latest or self._new(seq, detaching(data["tool"]), data), seq)
            case Kind.CHILD_SIGNALLED if self.account.children.get(data["child"]):
                self._done(latest or self._new(seq, signalling(data["child"], data["subject"]), data), seq)

    def _new(self, seq: int, name: str, data: Data) -> MadeCall:
        key = data["key"]
        shown = data.get("shown") or data.get("call") or name
        call = MadeCall(name, shown, self.run, self._actor, key, seq, Effect.IDEMPOTENT)
        call.fingerprints = data.get("fingerprints") or by_key(key)
        self.calls.append(call)
        self._latest[key] = call
        return call

    def _done(self, call: MadeCall, seq: int) -> None:
        call.fate = Fate.DONE
        call.source = events.place(self.run.id, seq)

    def _tool_started(self, seq: int, data: Data, latest: MadeCall | None) -> None:
        is_repeated = latest and latest.effect != Effect.ONCE and latest.fate is not Fate.VOID
        if latest and is_repeated and latest.arguments == data["arguments"]:
            latest.fate = Fate.RUNNING  # one more attempt under its key
            return
        key = data["key"]
        call = self._new(seq, data["tool"], data)
        call.shown = describe_call(data["tool"], self._store.codec.plain(data["arguments"]))
        call.effect = data["effect"]
        call.attempt = data["attempt"]
        call.idempotency_key = self._idempotency_keys.get(key) or self._log.derive_id("idem_", key)
        call.arguments = data["arguments"]
        defaults = data.get("defaults", ())
        call.given = {name: value for name, value in data["arguments"].items() if name not in defaults}
        call.generated = copy(self._log.progress.generated)
        call.fingerprints = call.generated.fingerprints(
            self._store.codec, call.name, data["arguments"], call.given
        )

    def _tool_ended(self, seq: int, event: DecodedEvent, call: MadeCall | None) -> None:
        data = event.data
        if "idempotency_key" in data:
            self._idempotency_keys[data["key"]] = data["idempotency_key"]
        self._note_findings(seq, event)
        # After a resume, the doubt about an attempt that had ended may be settled under the same key.
        is_settled_now = call and call.fate is Fate.UNSURE and "by" in data and "settles" not in data
        if call is None or not (call.fate is Fate.RUNNING or is_settled_now):
            return
        notes = [each for each in data.get("unconfirmed", ()) if each["key"] == call.key]
        if event.kind == Kind.TOOL_COMPLETED:
            self._done(call, seq)
            call.unseen = any(each.get("done") for each in notes)
        else:
            call.fate = Fate.VOID if _took_no_effect(call, event) else Fate.UNSURE
            call.note = notes[0] if notes else None

    def _note_findings(self, seq: int, event: DecodedEvent) -> None:
        """The first event that names a call in `settles` says what was found. Later ones repeat the name."""
        data = event.data
        for id in set(data.get("settles", ())) - self._settled:
            self._settled.add(id)
            is_done = any(each["id"] == f"{id}.done" for each in data.get("unconfirmed", ()))
            if event.kind == Kind.TOOL_COMPLETED or is_done:
                self.findings[id] = Fate.DONE, events.place(self.run.id, seq)
            elif event.kind == Kind.TOOL_RETRYING or not may_have_happened(data):
                self.findings[id] = Fate.VOID, ""


def _took_no_effect(call: MadeCall, ending: DecodedEvent) -> bool:
    data = ending.data
    if call.effect == Effect.ONCE:
        return ending.kind == Kind.TOOL_RETRYING or not may_have_happened(data)
    if call.effect == Effect.TRANSACTION:
        return True  # it writes only in the commit that stores its result
    return bool(data["type"] == "NotExecuted" and data.get("attempt", call.attempt) == call.attempt)
