"""What a run's events add up to.

A worker that has just recorded an event must behave exactly like one that loads it a week later. So there
is one fold, `RunProgress.fold`, and stored events and new ones both go through it. Nothing here does I/O or
needs the run's code, which lets a client that has neither end a run correctly.

- `effects` holds the effects that have begun and have no result. A result removes its effect.
- `stored_results` holds, in the order of the log, what a replay must hand to the body.
- A resume undoes the failures that the run died of. They are left out of `stored_results`, and their
  effects are open again. So is a cancel that the run's parent may take back (see `cancels.py`).
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, cast

from perdure.fabric.log import events
from perdure.fabric.log.children import Children
from perdure.fabric.log.effect_progress import EFFECT_FOLDS, EffectProgress, on
from perdure.fabric.log.events import CHILD_ENDINGS, RESULTS, DecodedEvent, call_key
from perdure.fabric.log.fingerprints import Generated
from perdure.fabric.log.outcomes import may_have_happened
from perdure.fabric.log.unconfirmed import CARRIED, UnconfirmedCall, UnconfirmedCalls
from perdure.fabric.storage.store import Data, rebuilt
from perdure.kernel.core.content import ToolUse
from perdure.kernel.core.usage import Usage
from perdure.kernel.runtime.records import RequestKind
from perdure.kernel.tools.tool import Effect

_ONCE = Effect.ONCE.value

SUSPECT_AFTER = 2
"""From this many deaths on, runs go one at a time, so that the guilty one does not block its neighbours."""


class CallCounts:
    """The calls that the policies have let pass. Each keeps its place, however often it is judged."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[int, int]] = {}
        self._counts: dict[str, int] = {}

    def before(self, tool: str, key: str | None) -> tuple[int, int]:
        """How many came before this call: of its tool, and of all."""
        return self._places.get(key or "") or (self._counts.get(tool, 0), len(self._places))

    def add(self, tool: str, key: str) -> None:
        if key not in self._places:
            self._places[key] = self.before(tool, None)
            self._counts[tool] = self._counts.get(tool, 0) + 1


class RunProgress:
    """The state of one run. `stored` are its events from its start, or its last restart, on."""

    def __init__(self, stored: Sequence[DecodedEvent]) -> None:
        self.start = cast(events.RunStarted, stored[0].data)
        self.started_at = stored[0].at
        self.begun = stored[0].kind == events.RUN_RESTARTED.kind
        """Whether the start hooks are behind the run."""
        self.has_copies = False
        """Whether it is a rewind that has not restarted since."""
        self.just_resumed = stored[-1].kind == events.RUN_RESUMED.kind
        self.cancel: events.Cancel | None = None
        """The cancel that the body has been handed."""
        self.ending: events.RunEnding | None = None
        self.blocked = ""
        self.crashes = 0
        """The workers that have died with this run since it last got anywhere."""
        self.is_isolated = False
        """Whether it has been let run as a suspect since the last death."""
        self.restarts = 0
        self.restart_at = 0.0
        """The end of the pause before the last restart by supervision."""

        # Effects.
        self.effects: dict[str, EffectProgress] = {}
        self.stored_results: deque[DecodedEvent] = deque()
        self.recorded_values: dict[str, Any] = {}
        self.children = Children()
        self.call_counts = CallCounts()
        self._usages: list[Data] = []
        self._child_usages: dict[str, Data] = {}
        """By child, as one that is resumed reports its total again."""

        # What keeps a `once` call from being repeated.
        self.unconfirmed = UnconfirmedCalls()
        self.generated = Generated()
        self.completed_once: deque[EffectProgress | UnconfirmedCall] = deque(maxlen=CARRIED)
        """In a child, its own and its children's `once` calls, of which its parent is told if it fails."""

        # The model loop.
        self.steps = 0
        self.resumed_at_step = 0
        self.speaker: str | None = None
        """The agent that has the conversation, once this run has an event that says so."""
        self.route: Data | None = None
        self.rejected: set[str] = set()
        self.notes: dict[int, list[events.NewEvent]] = {}
        """What the model is told before each step, besides its calls' results."""
        self.requesters = set(self.start.get("requesters", ()))
        """For whom the run acts besides its caller: its ancestors' callers, and whoever has steered it."""
        self.warned = False
        self.context: events.ContextInjected | None = None
        self.summary: events.ContextSummarized | None = None
        self.sent: list[events.Sent] = []
        """The requests that have been answered since the run's last summary."""

        retried = undone_by_resumes(stored)
        for index, event in enumerate(stored):
            if index not in retried:
                if self.fold(event.kind, event.data):
                    self.stored_results.append(event)
            elif event.kind != events.RUN_CANCELLING.kind:
                self._reopen(cast("events.ToolFailed | events.ChildFailed", event.data))

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= SUSPECT_AFTER

    def usage(self) -> Usage:
        usages = [self.start.get("usage", {}), *self._usages, *self._child_usages.values()]
        return sum((rebuilt(Usage, each) for each in usages), Usage())

    def fold(self, kind: str, data: Data) -> bool:
        """Take in one event. Gives whether the body is to be handed it."""
        key = data.get("key")
        if key is None:
            is_handed = kind == events.RUN_CANCELLING.kind
        else:
            self.blocked = ""
            self.begun = True
            self._fold_once_calls(key, kind, data)
            if data.get("closed"):
                self._close(key)
                return False
            is_handed = kind in RESULTS
            if is_handed:
                self._fold_result(key, data)
            else:
                self._fold_effect(key, kind, data)
        if fold := _RUN_FOLDS.get(kind):
            fold(self, data)
        return is_handed

    def _effect(self, key: str) -> EffectProgress:
        return self.effects.get(key) or self.effects.setdefault(key, EffectProgress(key))

    def _close(self, key: str) -> None:
        effect = self._effect(key)
        effect.closed = True
        effect.failures = 0
        effect.model_failures = None
        effect.held = None
        effect.pending = None
        if not effect.request:  # with one, the attempt stays in doubt
            effect.running = None

    def _fold_effect(self, key: str, kind: str, data: Data) -> None:
        effect = self._effect(key)
        effect.closed = False
        if "verdict" in data:
            self.call_counts.add(data["tool"], key)
        if fold := EFFECT_FOLDS.get(kind):
            fold(effect, data)

    def _fold_result(self, key: str, data: Data) -> None:
        self.effects.pop(key, None)
        self.crashes = 0
        # These fields mean the same in every kind of result that has them.
        if "call_id" not in data:  # the value goes to a workflow, which may pass it to a later call
            self.generated.receive(data.get("result", data.get("value")))
        if "usage" in data and "child" in data:
            self._child_usages[data["child"]] = data["usage"]
        elif "usage" in data:
            self._usages.append(data["usage"])
        if "speaker" in data:
            self.speaker = data["speaker"]
            self.route = None

    def _fold_once_calls(self, key: str, kind: str, data: Data) -> None:
        if kind in CHILD_ENDINGS and "child" in data:
            for_good = kind == events.CHILD_COMPLETED.kind or data.get("final", False)
            self.children.ended(data["child"], for_good=for_good, given_up=data.get("closed", False))
            if not for_good and not data.get("closed"):
                self.children.failed[data["child"]] = key
            self.completed_once.extend(data.get("completed", ()))
        elif "confirms" in data:
            self.completed_once.append(data["confirms"])
        elif kind == events.TOOL_COMPLETED.kind and (done := self.effects.get(key)) and done.running == _ONCE:
            self.unconfirmed.completed_calls += 1
            if "parent" in self.start and "unconfirmed" not in data:
                self.completed_once.append(done)
        if "unconfirmed" in data or "settles" in data:
            self.unconfirmed.fold(data)

    def _reopen(self, failure: events.ToolFailed | events.ChildFailed) -> None:
        """The run died of this failure and has been resumed, so the effect is open again."""
        key = failure["key"]
        before = self.effects.get(key) or EffectProgress(key)
        effect = EffectProgress(key, will_retry=True, idempotency_key=before.idempotency_key)
        effect.attempt = cast(events.ToolFailed, failure).get("attempt", 0)
        effect.child = cast(events.ChildFailed, failure).get("child", "")
        # Generated defaults stay as they were. Under ctx.step, mended code may give other arguments.
        if before.attempt and not key.startswith("tool:step:"):
            effect.arguments = before.arguments
        if before.running == _ONCE and "unconfirmed" not in failure and may_have_happened(failure):
            # Format 1 noted no unconfirmed calls, so the attempt itself is put in doubt.
            effect.tool = before.tool
            effect.arguments = before.arguments
            effect.running = before.running
            effect.epoch = before.epoch
            effect.doubt = {"cause": f"It raised {failure['type']} ({failure['message']})"}
        self.effects[key] = effect
        self.unconfirmed.fold(failure)

    # What each kind of event means for the run as a whole.

    def _started(self, data: events.RunStarted) -> None:
        self.generated.receive(data.get("input"))
        self.unconfirmed.fold(data)

    def _opened(self, data: events.Empty) -> None:
        self.begun = True

    def _recovered(self, data: events.Empty) -> None:
        # A suspect may be claimed many times before its turn comes, and none of its code runs until then.
        if self.is_isolated or not self.is_suspect:
            self.crashes += 1
        self.is_isolated = False

    def _isolated(self, data: events.Empty) -> None:
        self.is_isolated = True

    def _try_failed(self, data: events.ModelRetrying | events.ToolRetrying) -> None:
        """A try that has come back killed no worker, and a long outage may see many die of other causes."""
        if data.get("until") is not None:  # a tool's has no pause if its worker did die
            self.crashes = 0

    def _blocked(self, data: events.RunBlocked) -> None:
        self.blocked = data["reason"]

    def _resumed(self, data: events.Empty) -> None:
        self.crashes = 0
        self.resumed_at_step = self.steps
        self.blocked = ""

    def _rewound(self, data: events.RunRewound) -> None:
        self.has_copies = True
        self.begun = False  # it is a new run to the hooks, whatever it has kept
        self.resumed_at_step = self.steps
        self.children.left_behind = data["left_behind"]

    def _retrying(self, data: events.RunRetrying) -> None:
        self.crashes = 0
        self.resumed_at_step = self.steps
        self.restarts += 1
        self.restart_at = data["until"]
        self.children.try_ended(data["until"])

    def _cancelling(self, data: events.Cancel) -> None:
        self.cancel = data
        self.crashes = 0

    def _ending(self, data: events.RunEnding) -> None:
        self.ending = data

    def _stopped(self, data: events.RunFailed | events.RunCancelled) -> None:
        self.ending = None  # it may be resumed
        self.children.try_ended(math.inf)
        self.children.stopped_by_ending |= self.children.running

    def _value_recorded(self, data: events.ValueRecorded) -> None:
        self.recorded_values[data["mark"]] = data["value"]
        self.generated.receive(data["value"])
        if data["mark"].startswith("value:"):
            self.generated.add(data["value"])

    def _context_injected(self, data: events.ContextInjected) -> None:
        self.context = data

    def _context_summarized(self, data: events.ContextSummarized) -> None:
        self.summary = data
        self.sent = []
        self.crashes = 0
        self._usages.append(data["usage"])

    def _steered(self, data: events.RunSteered) -> None:
        self.notes.setdefault(data["step"], []).append(events.RUN_STEERED(data))
        self.requesters.add(data["caller"]["id"])

    def _budget_warned(self, data: events.BudgetWarned) -> None:
        self.notes.setdefault(data["step"], []).append(events.BUDGET_WARNED(data))
        self.warned = True

    def _output_rejected(self, data: events.Explained) -> None:
        self.rejected.add(data["key"])

    def _model_completed(self, data: events.ModelCompleted) -> None:
        self.steps = data["step"]
        self.unconfirmed.step = data["step"]
        self.route = data.get("route")
        if "thread" in data.get("sent", ()):
            self.sent.append(data["sent"])
        for index, name in enumerate(data.get("hosted", ())):
            self.call_counts.add(name, f"{data['key']}.{index}")
        # From here on each call must get a result, even if it never starts.
        calls = [block for block in data["blocks"] if isinstance(block, ToolUse)]
        for index, call in enumerate(calls):
            key = call_key(self.steps, index)
            self.effects[key] = EffectProgress(key, tool=call.name, call_id=call.id)

    def _child_started(self, data: events.ChildStarted) -> None:
        if data.get("detached") or "copied_from" in data:  # a copy's child is the original's
            return
        self.children.started(data)
        # A child that goes on answers for its own calls again.
        for id in self.unconfirmed.of_child(data["child"]):
            self.unconfirmed.settle(id)
            self.effects[data["key"]].settles += (id,)

    def _child_resuming(self, data: events.ChildResuming) -> None:
        self.children.may_be_running(data["child"], data["tool"])

    def _request_opened(self, data: events.RequestOpened) -> None:
        if "about" in data:
            self.unconfirmed.askers[data["about"]["id"]] = data["key"]

    def _request_closed(self, data: events.RequestClosed) -> None:
        self.crashes = 0
        if data["kind"] == RequestKind.DOUBT:
            self.unconfirmed.settle(data["id"])


_RUN_FOLDS = dict(
    [
        on(events.RUN_STARTED, RunProgress._started),
        on(events.RUN_RESTARTED, RunProgress._started),
        on(events.RUN_OPENED, RunProgress._opened),
        on(events.RUN_RECOVERED, RunProgress._recovered),
        on(events.RUN_ISOLATED, RunProgress._isolated),
        on(events.MODEL_RETRYING, RunProgress._try_failed),
        on(events.TOOL_RETRYING, RunProgress._try_failed),
        on(events.RUN_BLOCKED, RunProgress._blocked),
        on(events.RUN_RESUMED, RunProgress._resumed),
        on(events.RUN_REWOUND, RunProgress._rewound),
        on(events.RUN_RETRYING, RunProgress._retrying),
        on(events.RUN_CANCELLING, RunProgress._cancelling),
        on(events.RUN_ENDING, RunProgress._ending),
        on(events.RUN_FAILED, RunProgress._stopped),
        on(events.RUN_CANCELLED, RunProgress._stopped),
        on(events.VALUE_RECORDED, RunProgress._value_recorded),
        on(events.CONTEXT_INJECTED, RunProgress._context_injected),
        on(events.CONTEXT_SUMMARIZED, RunProgress._context_summarized),
        on(events.RUN_STEERED, RunProgress._steered),
        on(events.BUDGET_WARNED, RunProgress._budget_warned),
        on(events.OUTPUT_REJECTED, RunProgress._output_rejected),
        on(events.MODEL_COMPLETED, RunProgress._model_completed),
        on(events.CHILD_STARTED, RunProgress._child_started),
        on(events.CHILD_RESUMING, RunProgress._child_resuming),
        on(events.REQUEST_OPENED, RunProgress._request_opened),
        on(events.REQUEST_CLOSED, RunProgress._request_closed),
    ]
)


def undone_by_resumes(stored: Sequence[DecodedEvent]) -> set[int]:
    """The positions of the failures, and of the cancels, that a resume undoes."""
    last: dict[str, int] = {}
    retried: set[int] = set()
    for index, event in enumerate(stored):
        if event.kind in RESULTS:
            last[event.data["key"]] = index
        elif event.kind == events.RUN_CANCELLING.kind:
            last[events.THE_CANCEL] = index
        elif "retry" in event.data:
            retried.update(last[key] for key in event.data["retry"])
    return retried
