"""The outside world of an evaluation: one recording, which answers whatever today's runs ask.

A runtime that has `Services.recorded` asks this wherever it would otherwise reach outside. Today's root
has the recorded root's id, and each child is given the id of the recorded child that it stands for. So a
run's id says which recorded run answers it.

Every answer is kept under its effect's key, so that a replay of today's run gets the same one.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from perdure.agents import hosted
from perdure.agents.router import Model
from perdure.fabric.log import events
from perdure.fabric.log.fingerprints import normalized
from perdure.fabric.log.history import Earlier
from perdure.fabric.log.writer import RunLog
from perdure.fabric.recordings import messages
from perdure.fabric.recordings.format import RecordedCall, RecordedRun, Recording
from perdure.fabric.recordings.reading import CallId
from perdure.fabric.recordings.values import Packer, unpacked
from perdure.fabric.storage.store import Data
from perdure.kernel.llm.client import LLMRequest
from perdure.kernel.storage.codec import ObjectCodec


@dataclass
class Answer:
    """The recorded call that answers one of today's, or None if there is none."""

    call: RecordedCall | None
    began: float
    """When today's call began to wait for its result."""
    requests: list[str] = field(default_factory=list)
    """The ids of the requests that today's call has opened."""
    is_used: bool = False
    """Whether a signal has been handed over. One of the wrong type is skipped, and does not come again."""

    def place_of(self, request_id: str) -> int:
        """How many requests the call had opened before this one."""
        if request_id not in self.requests:
            self.requests.append(request_id)
        return self.requests.index(request_id)


class RecordedAnswers:
    def __init__(self, recording: Recording, packer: Packer, codec: ObjectCodec, model: Model | None) -> None:
        """`model` takes the place of every agent's own."""
        self.model = model
        self.equal_arguments: dict[CallId, dict[str, Any]] = {}
        """For each call that is equal to a recorded one: the arguments as that one has them."""
        self.withheld: set[str] = set()
        """The hosted tools that a model was not offered."""
        self._packer = packer
        self._codec = codec
        self._runs = {run.id: run for run in recording.runs}
        self._by_name: dict[str, list[tuple[str, RecordedCall]]] = {}
        for run in recording.runs:
            for call in run.calls:
                self._by_name.setdefault(call.name, []).append((run.id, call))
        self._answers: dict[CallId, Answer] = {}
        self._used: set[int] = set()
        self._lent: set[int] = set()
        """The calls that have answered for other arguments. An equal call may still use them."""
        self._children: dict[str, CallId] = {}
        self._drawn = Counter[tuple[str, str]]()
        self._steered: set[int] = set()

    def _run(self, log: RunLog) -> RecordedRun:
        return self._runs.get(log.run.id) or RecordedRun(id="", agent="", status="unfinished")

    def value(self, data: Any) -> Any:
        return unpacked(data, self._codec)

    # Calls and waits.

    def answer(self, log: RunLog, key: str) -> Answer:
        """The answer that `choose` has given this effect."""
        return self._answers[log.run.id, log.run.base, key]

    def choose(
        self,
        log: RunLog,
        key: str,
        kind: str,
        name: str,
        arguments: Data,
        generated: Collection[str] = (),
        schema: Data | None = None,
    ) -> Answer:
        """Find the recorded call for an effect. The arguments named in `generated` are not compared."""
        call_id = log.run.id, log.run.base, key
        if call_id not in self._answers:

            def compared(given: Data) -> Data:
                return normalized({n: each for n, each in given.items() if n not in generated}, schema or {})

            wanted = compared(self._packer.arguments(arguments))
            alike = [(run, call) for run, call in self._by_name.get(name, ()) if call.kind == kind]
            own = [call for run, call in alike if run == log.run.id]
            others = [call for run, call in alike if run != log.run.id and kind != "signal"]
            call = self._equal(own, others, lambda call: compared(call.arguments) == wanted)
            if call:
                self.equal_arguments[call_id] = call.arguments
            self._answers[call_id] = Answer(call or self._similar([*own, *others]), log.store.clock.now())
        return self._answers[call_id]

    def _equal(
        self, own: list[RecordedCall], others: list[RecordedCall], fits: Callable[[RecordedCall], bool]
    ) -> RecordedCall | None:
        """The run's next equal call, or else its last again, or else that of another run."""
        for call in own:
            if id(call) not in self._used and fits(call):
                self._used.add(id(call))
                return call
        return next(
            (call for call in [*reversed(own), *others] if call.kind != "signal" and fits(call)), None
        )

    def _similar(self, calls: list[RecordedCall]) -> RecordedCall | None:
        """A live model seldom words a query twice alike, and the case should still go on."""
        for call in calls:
            if id(call) not in self._used and id(call) not in self._lent:
                self._lent.add(id(call))
                return call
        return None

    def child_id(self, log: RunLog, key: str) -> str | None:
        """The id of the recorded child that this call's child stands for."""
        call = self.answer(log, key).call
        call_id = log.run.id, log.run.base, key
        is_free = call and call.run and self._children.setdefault(call.run, call_id) == call_id
        return call.run if call and is_free else None

    def followers(self, log: RunLog, key: str, topic: str) -> int:
        call = self.choose(log, key, "publish", self._packer.text(topic), {}).call
        return call.result if call and isinstance(call.result, int) else 0

    def drawn(self, log: RunLog, name: str, make: Callable[[], Any]) -> Any:
        """The run's next recorded time, random number or UUID, or a new one if it has had them all."""
        recorded = vars(self._run(log).values).get(name, ())
        position = self._drawn[log.run.id, name]
        self._drawn[log.run.id, name] += 1
        return recorded[position] if position < len(recorded) else make()

    # What a model is shown.

    def add_earlier(self, log: RunLog, earlier: Earlier) -> None:
        """Put the thread's recorded messages before those that the evaluation has added to it."""
        run = self._run(log)
        of_agent = (each for each in self._runs.values() if each.agent == run.agent)
        first = next((each for each in of_agent if run.thread and each.thread == run.thread), run)
        if not earlier.summary:
            earlier.speaker = earlier.speaker if earlier.messages else first.speaker
            earlier.messages[:0] = messages.restored(first.earlier, self._codec)

    def memory(self, log: RunLog, agent: str) -> str:
        return self._run(log).memory.get(agent, "")

    def context(self, log: RunLog) -> str:
        return self._run(log).context

    def was_steered(self, log: RunLog) -> bool:
        return bool(self._run(log).steering)

    def steer(self, log: RunLog, step: int) -> None:
        """Log the steering of this step and the next. The loop goes on after an answer if it finds some."""
        for number, each in enumerate(self._run(log).steering):
            if each.step <= step + 1 and id(each) not in self._steered:
                self._steered.add(id(each))
                steered: events.RunSteered = {
                    "step": each.step,
                    "label": f"steering:{number}",
                    "id": f"steering-{number}",
                    "input": self.value(each.input),
                    "caller": log.progress.start["caller"],
                }
                log.record(events.RUN_STEERED(steered))

    def without_hosted_tools(self, request: LLMRequest) -> LLMRequest:
        """A provider runs these for real, inside the model call, so they are not offered."""
        self.withheld.update(hosted.names(request))
        return hosted.without_any(request)
