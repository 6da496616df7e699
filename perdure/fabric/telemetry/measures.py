"""The one definition of each figure: the samples that a run's events give.

`Runtime.stats` feeds it stored events, and a worker feeds it each event that it commits.
"""

from collections.abc import Iterator

from perdure.fabric.log.events import DecodedEvent
from perdure.fabric.storage.store import Data
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.telemetry import Measure

_SHARE = (0.0,)

STEPS = Measure("steps_per_run", "{step}", "Model replies in a run", (0, 1, 2, 5, 10, 20, 50, 100, 500))
COST = Measure("cost_per_run", "{USD}", "The cost of a run's own model calls", (0, 0.001, 0.01, 0.1, 1, 10))
TOOL_ERRORS = Measure("tool_error_rate", "1", "Tool calls that failed", _SHARE)
DENIALS = Measure("policy_deny_rate", "1", "Calls that the gate denied", _SHARE)
RECOVERIES = Measure("recovery_rate", "1", "Runs that completed, of those that lost a worker", _SHARE)
DOWNTIME = Measure("time_to_recovery", "s", "From a run's last event to its takeover", (1, 5, 10, 30, 300))
CONTEXT = Measure("context_size", "{token}", "The size of a request", (1e3, 4e3, 16e3, 64e3, 256e3, 1e6))
EVIDENCE = Measure("evidence_completeness", "1", "Replies and calls with a full record", _SHARE)
INTERVENTIONS = Measure("intervention_rate", "1", "Runs that needed a person", _SHARE)

MEASURES = (STEPS, COST, TOOL_ERRORS, DENIALS, RECOVERIES, DOWNTIME, CONTEXT, EVIDENCE, INTERVENTIONS)

ENDINGS = frozenset({Kind.RUN_COMPLETED, Kind.RUN_FAILED, Kind.RUN_CANCELLED, Kind.RUN_RESTARTED})
_TOOL_ENDS = frozenset({Kind.TOOL_COMPLETED, Kind.TOOL_FAILED})
_CALL_ENDS = _TOOL_ENDS | {Kind.CHILD_COMPLETED, Kind.CHILD_FAILED, Kind.CHILD_ACKNOWLEDGED}

Sample = tuple[Measure, float]


class Tally:
    """Give it, in order, the events that follow a run's start or restart."""

    def __init__(self, started_at: float) -> None:
        self._last_at = started_at
        self._begin()

    def _begin(self) -> None:
        self._steps = 0
        self._cost: float | None = 0.0
        self._recovered = self._helped = False
        self._judged: set[str] = set()
        self._unapproved: set[str] = set()

    def add(self, event: DecodedEvent) -> list[Sample]:
        samples = list(self._samples(event.kind, event.at, event.data))
        self._last_at = event.at
        return samples

    def _samples(self, kind: str, at: float, data: Data) -> Iterator[Sample]:
        if "verdict" in data:
            self._judged.add(data["key"])
        if kind in (Kind.MODEL_COMPLETED, Kind.CONTEXT_SUMMARIZED):
            cost = data["usage"].get("cost")
            self._cost = None if cost is None or self._cost is None else self._cost + cost
            if kind == Kind.MODEL_COMPLETED:
                self._steps += 1
                yield CONTEXT, data["context"]["tokens"]
                yield EVIDENCE, bool(data["model"]) and cost is not None
        elif kind in _CALL_ENDS:
            yield from self._call(kind, data)
        elif kind in (Kind.REQUEST_OPENED, Kind.RUN_RESUMED):
            self._helped = True
        elif kind == Kind.REQUEST_CLOSED and data["outcome"] in ("denied", "expired", "withdrawn"):
            self._unapproved.add(data["key"])
        elif kind == Kind.RUN_RECOVERED:
            self._recovered = True
            yield DOWNTIME, max(0.0, at - self._last_at)
        elif kind in ENDINGS:
            yield from self._ending(kind)
            self._begin()

    def _call(self, kind: str, data: Data) -> Iterator[Sample]:
        key, denied = data["key"], data.get("verdict") == "denied"
        if key in self._judged:
            yield DENIALS, denied and key not in self._unapproved
            yield EVIDENCE, not (data.get("closed") and data["type"] in ("OutcomeUnknown", "Interrupted"))
        if kind in _TOOL_ENDS and not (denied or data.get("closed")):
            yield TOOL_ERRORS, kind == Kind.TOOL_FAILED
        self._judged.discard(key)
        self._unapproved.discard(key)

    def _ending(self, kind: str) -> Iterator[Sample]:
        yield STEPS, self._steps
        yield INTERVENTIONS, self._helped
        if self._cost is not None:
            yield COST, self._cost
        if self._recovered:
            yield RECOVERIES, kind in (Kind.RUN_COMPLETED, Kind.RUN_RESTARTED)
