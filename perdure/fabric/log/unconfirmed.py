"""The `once` calls that a run must not simply make again.

A `once` call can take effect without its caller getting the result: the tool raises after its payment, the
body's timeout passes first, or the child that made it fails. The caller may then try again. Nobody is asked
while it does not, so such a call is only noted here, as *unconfirmed*. A later call that would repeat it
waits until it has been settled (see `engine/effects/earlier_attempt.py`).

An event adds calls in its field `unconfirmed`, and removes them in `settles`. They also travel:

- to later runs of the thread, in the results and summaries that make up its history;
- up to the parent, in the message with a child's outcome;
- down to a new child, and across a restart, in the first event.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NotRequired, TypedDict

from perdure.agents.bindings import Binding
from perdure.fabric.storage.store import Data

CARRIED = 1000
"""The most calls that a summary, a restart or a child's outcome carries. The newest are kept."""

HANDED_DOWN = 100
"""The most that a child is given besides those of its own earlier tries. Each of its siblings stores them."""


class UnconfirmedCall(TypedDict):
    """One such call, as events store it. A *note* is one that stands for all the calls of a stopped child."""

    id: str
    tool: str
    call: str
    """The call as a person or a model is shown it."""
    fingerprints: list[str]
    idempotency_key: str
    run: str
    format: NotRequired[int]
    """That of `run`."""
    key: str
    attempt: int
    after: int
    """The attempt's intent, with its arguments, is in the log of `run` after this event."""
    cause: str
    """Why its caller has no result."""
    over_at: float | None
    """When the attempt ended. None if it may still be running."""
    done: NotRequired[bool]
    """The call did take effect."""
    result: NotRequired[Any]
    """Given by whoever settled it. Otherwise a call that is done has its result in the log of `run`."""
    superseded: NotRequired[bool]
    """Later calls may have undone it, so its result may be out of date."""
    correction: NotRequired[bool]
    """The tool objected to the arguments, so a call with other ones is no retry."""
    listed: NotRequired[bool]
    """A doubt with this id was left open."""
    child: NotRequired[str]
    child_fingerprints: NotRequired[list[str]]
    """The child through which it came, and the call that started that child."""
    stopped_child: NotRequired[bool]
    """This is a note for all the calls of the child `run`, which was stopped and has not listed them."""
    other_work: NotRequired[bool]
    """On a note: it came from a workflow that has gone on to other work, so only unknown outcomes count."""
    from_note: NotRequired[str]
    """The id of the note through which it was read."""
    inherited: NotRequired[bool]
    """The call was made outside this run and its children."""
    any_call: NotRequired[bool]
    """A model further up has seen it fail, so any call of the tool may be its retry."""


def note_of(child: str) -> str:
    """The id of the note that stands for a stopped child's calls."""
    return f"stopped:{child}"


def refusal_mark(run: str, key: str) -> str:
    """One more fingerprint for a call that took effect, which only the call refused because of it has.

    That call's caller may decide that more is to be done, and call anew. A resume decides no such thing.
    """
    return f"refused:{run}:{key}"


@dataclass(slots=True)
class _Noted:
    call: UnconfirmedCall
    step: float
    """How many replies the model had given by then."""
    completed_calls: int
    """How many `once` calls had completed by then."""


class UnconfirmedCalls:
    """A run's unconfirmed calls, indexed so that a new call quickly finds the one that it would repeat."""

    def __init__(self) -> None:
        self.step = 0
        """How many replies the model has given. In a workflow it stays 0."""
        self.completed_calls = 0
        """How many `once` calls have completed."""
        self.settled: set[str] = set()
        self.askers: dict[str, str] = {}
        """For each call that is being settled, the key of the later call that is doing so."""
        self.unread_notes: dict[str, UnconfirmedCall] = {}
        """The notes of stopped children whose calls have not been read to the end by this worker."""
        self.notes_added = 0
        self.bindings: dict[str, Binding] = {}
        """By key, what the tools of the body's unfinished and failed `once` calls were bound to."""
        self._noted: dict[str, _Noted] = {}
        # Dicts serve as ordered sets of ids. A workflow that goes on past many failures stays linear.
        self._by_fingerprint: dict[str, dict[str, None]] = {}
        self._by_child: dict[str, dict[str, None]] = {}
        self._by_tool: dict[str, dict[str, None]] = {}
        """Only those that a call with other arguments can repeat."""

    def __bool__(self) -> bool:
        return bool(self._noted)

    def __contains__(self, id: str) -> bool:
        return id in self._noted

    def fold(self, data: Data) -> None:
        """Take in an event."""
        for id in data.get("settles", ()):
            self.settle(id)
        for call in data.get("unconfirmed", ()):
            self._add(call, self.step)

    def inherit(self, calls: Iterable[UnconfirmedCall]) -> None:
        """Take in those of the thread's earlier runs, which only an equal call repeats."""
        for call in calls:
            if call["id"] not in self.settled and call["id"] not in self._noted:
                self._add({**call, "inherited": True, "superseded": True}, math.inf)

    def read_note(self, note: UnconfirmedCall, calls: Iterable[UnconfirmedCall], ended: bool) -> None:
        """Take in a stopped child's calls. One that has not `ended` may yet make more, as it cleans up."""
        if note["id"] not in self._noted:
            return
        if ended:
            self.unread_notes.pop(note["id"], None)
        origin = note.get("from_note", note["id"])
        for call in calls:
            is_known = call["id"] in self.settled or call["id"] in self._noted
            if not is_known and not (call.get("done") and note.get("other_work")):
                read: UnconfirmedCall = {**call, "from_note": origin}
                read["inherited"] = note.get("inherited", False)
                read["other_work"] = note.get("other_work", False)
                read["superseded"] = call.get("superseded", False) or note.get("superseded", False)
                self._add(read, math.inf)

    def replacing_note(self, settled: UnconfirmedCall) -> tuple[str, list[UnconfirmedCall]] | None:
        """For a call that was read through a note: that note, and the other calls that take its place."""
        note = settled.get("from_note")
        if note is None or note in self.unread_notes:
            return None
        others = [each.call for each in self._noted.values() if each.call.get("from_note") == note]
        return note, [call for call in others if call["id"] != settled["id"]]

    def _add(self, call: UnconfirmedCall, step: float) -> None:
        self.settled.discard(call["id"])
        self._noted[call["id"]] = _Noted(call, step, self.completed_calls)
        if call.get("stopped_child"):
            self.unread_notes[call["id"]] = call
            self.notes_added += 1
        for ids in self._indexes(call):
            ids[call["id"]] = None
        if call.get("any_call") or 0 < step < math.inf:
            self._by_tool.setdefault(call["tool"], {})[call["id"]] = None

    def settle(self, id: str) -> None:
        self.settled.add(id)
        self.askers.pop(id, None)
        self.unread_notes.pop(id, None)
        if noted := self._noted.pop(id, None):
            for ids in (*self._indexes(noted.call), self._by_tool.get(noted.call["tool"], {})):
                ids.pop(id, None)

    def _indexes(self, call: UnconfirmedCall) -> list[dict[str, None]]:
        children = [call["child"], *call["child_fingerprints"]] if "child" in call else []
        return [
            *(self._by_fingerprint.setdefault(each, {}) for each in call["fingerprints"]),
            *(self._by_child.setdefault(each, {}) for each in children),
        ]

    def repeated_by(
        self, tool: str, fingerprints: Sequence[str], is_other: Callable[[UnconfirmedCall], bool]
    ) -> UnconfirmedCall | None:
        """The call that a new one would try again. An equal call goes before any other.

        `is_other` tells a call with equal arguments that is known to be another.
        """
        for fingerprint in fingerprints:
            for id in self._by_fingerprint.get(fingerprint, ()):
                if not is_other(self._noted[id].call):
                    return self._current(self._noted[id])
        for id in self._by_tool.get(tool, ()):
            if self._any_call_repeats(self._noted[id]):
                return self._current(self._noted[id])
        return None

    def stopped_children(self, tool: str, fingerprints: Sequence[str]) -> list[UnconfirmedCall]:
        """The notes of those that a new call of a child would try again."""
        equal = [id for each in fingerprints for id in self._by_fingerprint.get(each, ())]
        reworded = [id for id in self._by_tool.get(tool, ()) if self._any_call_repeats(self._noted[id])]
        found = [self._noted[id] for id in dict.fromkeys([*equal, *reworded])]
        return [self._handed_down(each) for each in found if each.call.get("stopped_child")]

    def _any_call_repeats(self, noted: _Noted) -> bool:
        """Whether any call of the tool counts as a retry, as a model rewords its try after a failure."""
        if noted.call.get("correction"):
            return False
        if noted.call.get("done"):
            # It was settled during this step, so the model chose the step's other calls without knowing.
            return "result" in noted.call and 0 < noted.step == self.step
        return noted.call.get("any_call", False) or noted.step < self.step

    def _current(self, noted: _Noted) -> UnconfirmedCall:
        """The call, marked `superseded` if another `once` call has completed since it was noted."""
        return (
            {**noted.call, "superseded": True} if noted.completed_calls < self.completed_calls else noted.call
        )

    def of_child(self, child: str) -> list[str]:
        return list(self._by_child.get(child, ()))

    def carried(self) -> list[UnconfirmedCall]:
        """The calls that go on into a summary, a restart or a child's outcome."""
        return [self._current(each) for each in list(self._noted.values())[-CARRIED:]]

    def for_child(self, fingerprints: Sequence[str]) -> list[UnconfirmedCall]:
        """What a new child must know: all that its earlier tries left, and the newest of the rest."""
        own = {id: self._noted[id] for each in fingerprints for id in self._by_child.get(each, ())}
        handed = {id: self._handed_down(noted, is_retry=True) for id, noted in own.items()}
        for noted in islice(reversed(self._noted.values()), HANDED_DOWN):
            # A workflow that gives a child other input has gone on to other work. A model may have reworded.
            other_work = not (self.step or noted.call.get("inherited"))
            if noted.call["id"] not in own and not (other_work and noted.call.get("done")):
                handed[noted.call["id"]] = self._handed_down(noted)
                if other_work and noted.call.get("stopped_child"):
                    handed[noted.call["id"]]["other_work"] = True
        return list(handed.values())

    def _handed_down(self, noted: _Noted, is_retry: bool = False) -> UnconfirmedCall:
        """`is_retry` says that it goes to a new try of the child that made it, whose model may reword it."""
        any_call = (is_retry or self._any_call_repeats(noted)) and not noted.call.get("done")
        return {**self._current(noted), "inherited": True, "any_call": any_call}
