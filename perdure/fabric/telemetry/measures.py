"""The one definition of each figure: the samples that a run's events give.

`Runtime.stats` feeds it stored events, and a worker feeds it each event that it commits.
"""

from collections.abc import Iterator

from perdure.fabric.log.events import CONTEXT_SUMMARIZED, MODEL_COMPLETED, REQUEST_CLOSED, DecodedEvent
from perdure.fabric.storage.store import Data
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.telemetry import Measure

_SHARE = (0.0,)
"""The buckets of a rate, whose samples are 0 or 1: a single bound parts the two."""

STEPS = Measure("steps_per_run", "{step}", "Model replies in a run", (0, 1, 2, 5, 10, 20, 50, 100, 500))
COST = Measure("cost_per_run", "{USD}", "The cost of a run's own model calls", (0, 0.001, 0.01, 0.1, 1, 10))
TOOL_ERRORS = Measure("tool_error_rate", "1", "Tool calls that failed", _SHARE)
DENIALS = Measure("policy_deny_rate", "1", "Calls that the gate denied", _SHARE)
RECOVERIES = Measure("recovery_rate", "1", "Runs that completed, of those that lost a worker", _SHARE)
DOWNTIME = Measure("time_to_recovery", "s", "From a run's last event to its takeover", (1, 5, 10, 30, 300))
CONTEXT = Measure("context_size", "{token}", "The size of a request", (1e3, 4e3, 16e3, 64e3, 256e3, 1e6))
EVIDENCE = Measure("evidence_completeness", "1", "Replies and calls with a full record", _SHARE)
INTERVENTIONS = Measure("intervention_rate", "1", "Runs that needed a person", _SHARE)
FAILURES = Measure("failure_rate", "1", "Runs that failed, of those that ended", _SHARE)

_COSINES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_SCORES = (0.1, 0.5, 1, 2, 5, 10, 20)
_RETRIEVAL = (
    ("miss_rate", "1", "Searches that found nothing", _SHARE),
    ("best_similarity", "{score}", "The cosine of a search's best match", _COSINES),
    ("best_keyword_score", "{score}", "The keyword score of a search's best match", _SCORES),
)
RETRIEVAL = {
    f"{source}_{name}": Measure(f"{source}_{name}", unit, meaning, bounds)
    for source in ("memory", "knowledge")
    for name, unit, meaning, bounds in _RETRIEVAL
}

MEASURES = (
    *(FAILURES, STEPS, COST, TOOL_ERRORS, DENIALS, RECOVERIES, DOWNTIME, CONTEXT, EVIDENCE, INTERVENTIONS),
    *RETRIEVAL.values(),
)

ENDINGS = frozenset({Kind.RUN_COMPLETED, Kind.RUN_FAILED, Kind.RUN_CANCELLED, Kind.RUN_RESTARTED})
_TOOL_ENDS = frozenset({Kind.TOOL_COMPLETED, Kind.TOOL_FAILED})
_CALL_ENDS = _TOOL_ENDS | {Kind.CHILD_COMPLETED, Kind.CHILD_FAILED, Kind.CHILD_ACKNOWLEDGED}

Sample = tuple[Measure, float]


class Tally:
    """Turns one run's events into samples. Give it, in order, those after the run's start or restart."""

    def __init__(self, started_at: float) -> None:
        self._last_at = started_at
        self._begin()

    def _begin(self) -> None:
        self._steps = 0
        self._cost: float | None = 0.0
        self._recovered = False
        self._helped = False
        self._judged: set[str] = set()
        """The keys of the open calls on which the policies have given a verdict."""
        self._unapproved: set[str] = set()
        """The keys of the open calls that lack a person's approval, which is no denial by a policy."""

    def add(self, event: DecodedEvent) -> list[Sample]:
        samples = list(self._samples(event))
        self._last_at = event.at
        return samples

    def _samples(self, event: DecodedEvent) -> Iterator[Sample]:
        kind = event.kind
        if "verdict" in event.data:
            self._judged.add(event.data["key"])
        for search in event.data.get("searches", ()):
            yield RETRIEVAL[f"{search['source']}_miss_rate"], not search["found"]
            for score, value in search["best"].items():
                yield RETRIEVAL[f"{search['source']}_best_{score}"], value
        if reply := MODEL_COMPLETED.of(event):
            cost = reply["usage"].get("cost")
            self._add_cost(cost)
            self._steps += 1
            yield CONTEXT, reply["context"]["tokens"]
            yield EVIDENCE, bool(reply["model"]) and cost is not None
        elif kind in _CALL_ENDS:
            yield from self._call(kind, event.data)
        elif summary := CONTEXT_SUMMARIZED.of(event):
            self._add_cost(summary["usage"].get("cost"))
        elif kind in (Kind.REQUEST_OPENED, Kind.RUN_RESUMED):
            self._helped = True
        elif closed := REQUEST_CLOSED.of(event):
            if closed["outcome"] in ("denied", "expired", "withdrawn"):
                self._unapproved.add(closed["key"])
        elif kind == Kind.RUN_RECOVERED:
            self._recovered = True
            yield DOWNTIME, max(0.0, event.at - self._last_at)
        elif kind in ENDINGS:
            yield from self._ending(kind)
            self._begin()

    def _add_cost(self, cost: float | None) -> None:
        """Add a call's cost. One call of unknown cost makes the run's unknown."""
        self._cost = None if cost is None or self._cost is None else self._cost + cost

    def _call(self, kind: str, data: Data) -> Iterator[Sample]:
        key = data["key"]
        denied = data.get("verdict") == "denied"
        if key in self._judged:
            yield DENIALS, denied and key not in self._unapproved
            yield EVIDENCE, not (data.get("closed") and data["type"] in ("OutcomeUnknown", "Interrupted"))
        if kind in _TOOL_ENDS and not (denied or data.get("closed")):
            yield TOOL_ERRORS, kind == Kind.TOOL_FAILED
        self._judged.discard(key)
        self._unapproved.discard(key)

    def _ending(self, kind: str) -> Iterator[Sample]:
        yield FAILURES, kind == Kind.RUN_FAILED
        yield STEPS, self._steps
        yield INTERVENTIONS, self._helped
        if self._cost is not None:
            yield COST, self._cost
        if self._recovered:
            yield RECOVERIES, kind in (Kind.RUN_COMPLETED, Kind.RUN_RESTARTED)
