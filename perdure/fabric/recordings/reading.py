"""From the logs of a tree of runs to a `Recording`.

A call is recorded with its last outcome. Retries, doubts and resumes are how it got there, and no part of
what the agent chose. An evaluation's own runs are read by the same code, so that like is compared with like.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal, cast

from perdure.agents.allocator import READ_ON
from perdure.fabric.log import events, history
from perdure.fabric.log.events import DecodedEvent, call_key, is_call_key
from perdure.fabric.recordings import messages
from perdure.fabric.recordings.format import (
    RecordedApproval,
    RecordedCall,
    RecordedCaller,
    RecordedError,
    RecordedRun,
    RecordedSteering,
    RecordedUsage,
    Recording,
)
from perdure.fabric.recordings.values import Packer
from perdure.fabric.storage.store import Data, Store
from perdure.fabric.storage.subjects import SIGNAL
from perdure.kernel.core.content import ToolUse
from perdure.kernel.core.errors import Conflict, InvalidInput
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RequestKind, RunRecord, Status

MAX_EVENTS = 100_000
"""The events of one tree, which are read in one go. That is some 30,000 steps."""

CallId = tuple[str, int, str]
"""A run's id, the event at which its body last began, and an effect's key."""


async def of_ended_run(store: Store, tenant: str, run_id: str, packer: Packer) -> Recording:
    run = await store.run(tenant, run_id)
    if not run.status.ended:
        raise Conflict(f"Run {run_id} is {run.status}. Only an ended run can be recorded, so wait for it.")
    return await of_tree(store, run, packer, {})


async def of_tree(
    store: Store, root: RunRecord, packer: Packer, arguments: Mapping[CallId, dict[str, Any]]
) -> Recording:
    """`arguments` are shown in place of some calls' own."""
    readers = {root.id: _RunReader(root, packer, arguments)}
    queue = [readers[root.id]]
    threads = set()
    count = 0
    for reader in queue:
        run = reader.record
        if (count := count + run.seq) > MAX_EVENTS:
            raise InvalidInput(f"Run {root.id} has over {MAX_EVENTS:,} events. Record one of its children.")
        async for entry in store.entries(run.tenant, run.id):
            data = await store.data(run.tenant, run.id, entry)
            reader.add(entry.seq, DecodedEvent(entry.kind, entry.at, data))
            await asyncio.sleep(0)  # redacting takes time, and a gateway has others to serve
        if reader.run.steps or not reader.run.calls:  # a workflow is shown no messages
            if run.address not in threads:  # a later run of the tree gets them through this one
                reader.add_earlier(await history.earlier(store, run.address, run.turn or 1), store)
            threads.add(run.address)
        for id, calls in reader.children.items():
            if id not in readers and (child := await store.runs.get(run.tenant, id)):
                readers[id] = _RunReader(child, packer, arguments, calls, reader.signalled.get(id))
                queue.append(readers[id])
    return _recording(queue, packer)


def _recording(readers: list["_RunReader"], packer: Packer) -> Recording:
    root, *children = readers
    start = root.start
    caller = start["caller"]
    return Recording(
        **vars(root.run),
        format=1,
        started_at=datetime.fromtimestamp(root.began, UTC),
        cancelled_after=root.cancelled_after if root.record.status is Status.CANCELLED else None,
        tenant=root.record.tenant,
        caller=RecordedCaller(id=packer.text(caller["id"]), trust=caller["trust"], roles=caller["roles"]),
        metadata=packer.arguments(start["metadata"], generated=True),
        budget={name: limit for name, limit in start["budget"].items() if limit is not None},
        in_group=bool(start.get("origin", {}).get("group")),
        topic=packer.text(start["topic"]) if "topic" in start else None,
        children=[each.run for each in children],
    )


def _check_is_whole(run: RunRecord, start: Data) -> None:
    """The log of a fork or a rewind begins with copies, which leave out what was asked and decided."""
    if "fork" in start:
        raise InvalidInput(f"Run {run.id} is a fork's copy of messages. Record a run that follows it.")
    if "rewind" in start:
        raise InvalidInput(
            f"Run {run.id} is a rewind, whose log has only part of the case. Record {start['rewind']['of']}."
        )


def _between(began: float, ended: float, deadline: float | None = None) -> float:
    """What a run took up had come by its deadline, however late a worker looked."""
    return round(max(0, min(ended, math.inf if deadline is None else deadline - 0.002) - began), 3)


class _RunReader:
    """Folds one run's events, given in order, into `run`."""

    start: Data
    began: float

    def __init__(
        self,
        record: RunRecord,
        packer: Packer,
        arguments: Mapping[CallId, dict[str, Any]],
        started_by: list[tuple[RecordedCall, CallId]] | None = None,
        signalled: Counter[str] | None = None,
    ) -> None:
        """`started_by` are its parent's calls of it, and `signalled` counts that one's signals to it."""
        self.record = record
        used = record.spend.usage
        self.run = RecordedRun(
            id=packer.name(record.id),
            agent=record.agent,
            thread=packer.name(record.thread),
            status=cast(Any, record.status.value if record.status.ended else "unfinished"),
            usage=RecordedUsage(
                input_tokens=used.input_tokens, output_tokens=used.output_tokens, cost=used.cost
            ),
        )
        self.children: dict[str, list[tuple[RecordedCall, CallId]]] = {}
        self.signalled: dict[str, Counter[str]] = {}
        self.cancelled_after: float | None = None
        self._packer = packer
        self._arguments = arguments
        self._started_by = started_by or []
        self._from_parent = signalled or Counter()
        self._base = 1
        self._calls: dict[str, RecordedCall] = {}
        self._open: set[str] = set()
        self._step = 0
        self._asked: dict[str, Data] = {}
        """The arguments of a model's calls as it gave them, by key."""
        self._waits: dict[str, tuple[float, float | None]] = {}
        """When each call's latest wait began, and its deadline."""

    def add_earlier(self, earlier: history.Earlier, store: Store) -> None:
        summary = [earlier.summary] if earlier.summary else []
        said = [history.message("", Kind.CONTEXT_SUMMARIZED, each, store.codec) for each in summary]
        self.run.earlier = [messages.packed(each, self._packer) for each in [*said, *earlier.messages]]
        self.run.speaker = earlier.speaker
        self._remember(earlier.memory)

    def _remember(self, memory: Data) -> None:
        for agent, text in memory.items():
            self.run.memory.setdefault(agent, self._packer.text(text))

    def add(self, seq: int, event: DecodedEvent) -> None:
        if "key" in event.data:
            self._add_to_effect(event.data["key"], event)
        else:
            self._add_to_run(seq, event)

    def _add_to_run(self, seq: int, event: DecodedEvent) -> None:
        run = self.run
        data = event.data
        packer = self._packer
        match event.kind:
            case Kind.RUN_STARTED:
                _check_is_whole(self.record, data)
                self.start = data
                self.began = max(event.at, data.get("not_before", 0))
                run.input = packer.value(data["input"])
                for call, id in self._started_by:
                    call.arguments = self._arguments.get(id) or packer.arguments({"input": data["input"]})
            case Kind.RUN_RESTARTED:
                self._base = seq
                self._calls = {}
                self._open = set()
            case Kind.RUN_STEERED:
                run.steering.append(RecordedSteering(step=data["step"], input=packer.value(data["input"])))
            case Kind.CONTEXT_INJECTED:
                run.context = packer.text(data["message"])
                self._remember(data.get("memory", {}))
            case Kind.VALUE_RECORDED if data["mark"] == "input" and self._base == 1:
                run.input = packer.value(data["value"])  # as the worker validated it
            case Kind.VALUE_RECORDED if data["mark"].startswith("value:"):
                if (drawn := vars(run.values).get(data["mark"].split(":")[1])) is not None:
                    drawn.append(data["value"])
            case Kind.RUN_COMPLETED:
                run.output = packer.value(data["output"])
            case Kind.RUN_RESUMED:
                run.error = None
                self.cancelled_after = None
            case Kind.RUN_FAILED:
                run.error = RecordedError(type=data["code"], message=packer.text(data["message"]))
            case Kind.RUN_CANCELLING | Kind.RUN_CANCELLED if self.cancelled_after is None:
                self.cancelled_after = _between(self.began, event.at)

    def _add_to_effect(self, key: str, event: DecodedEvent) -> None:
        data = event.data
        packer = self._packer
        if data.get("tool") == READ_ON or "duplicate_of" in data:
            return  # the runtime answers these itself
        match event.kind:
            case Kind.MODEL_COMPLETED:
                self.run.steps += 1
                self._remember(data.get("memory", {}))
                calls = [each for each in data["blocks"] if isinstance(each, ToolUse)]
                self._asked |= {
                    call_key(data["step"], n): each.arguments or {} for n, each in enumerate(calls)
                }
            # A tool's own question is part of its call, whose result is recorded.
            case Kind.REQUEST_OPENED if data["kind"] != RequestKind.DOUBT and "pending" not in data:
                if data["kind"] == RequestKind.QUESTION:
                    self._call(key, "question", "ask", {"question": data["prompt"]})
                else:
                    self._call(key, "tool", data["tool"], data["arguments"]).refused = True
                self._waits[key] = event.at, data["expires_at"]
            case Kind.REQUEST_CLOSED if data["kind"] == RequestKind.APPROVAL and not data.get("invalid"):
                self._calls[key].approvals.append(self._approval(key, event))
            case Kind.TOOL_STARTED:
                self._call(key, "tool", data["tool"], data["arguments"]).refused = False
                if data["attempt"] == 1 or key not in self._waits:
                    self._waits[key] = event.at, None
            case Kind.TOOL_COMPLETED | Kind.TOOL_FAILED:
                self._end_tool_call(key, event)
            case Kind.SIGNAL_AWAITED:
                self._call(key, "signal", data["name"], {})
                self._waits[key] = event.at, data["until"]
            case Kind.SIGNAL_RECEIVED if self._from_parent[SIGNAL + data["name"]]:
                self._from_parent[SIGNAL + data["name"]] -= 1  # today's parent sends its own
                self._open.discard(key)
            case Kind.SIGNAL_RECEIVED | Kind.QUESTION_ANSWERED:
                self._end(key, event).result = packer.value(data["value"])
            case Kind.WAIT_EXPIRED | Kind.WAIT_CANCELLED:
                self._open.discard(key)
            case Kind.TOPIC_PUBLISHED:
                self._call(key, "publish", packer.text(data["topic"]), {})
                self._end(key, event).result = data["followers"]
            case _:
                self._add_to_child(key, event)

    def _add_to_child(self, key: str, event: DecodedEvent) -> None:
        data = event.data
        if started := events.CHILD_STARTED.of(event):
            if key.startswith("result:"):
                return  # a resume, of a child that another call has started
            call = self._call(key, "child", started["tool"], {})
            call.kind = "child"
            call.refused = False
            call.answered = True
            call.run = self._packer.name(started["child"])
            if started.get("detached"):  # it is another tree, and this log has only a line about its input
                call.arguments = self._packer.arguments({"detached": started.get("call", "")})
            else:
                self.children.setdefault(started["child"], []).append((call, self._id(key)))
        elif event.kind == Kind.CHILD_SIGNALLED:
            self.signalled.setdefault(data["child"], Counter())[data["subject"]] += 1
        elif event.kind == Kind.CHILD_FAILED and "child" not in data:
            self._end_tool_call(key, event)
            self._calls[key].kind = "child"
        elif event.kind in (Kind.CHILD_ACKNOWLEDGED, Kind.CHILD_COMPLETED, Kind.CHILD_FAILED):
            self._open.discard(key)

    def _id(self, key: str) -> CallId:
        return self.record.id, self._base, key

    def _call(
        self,
        key: str,
        kind: Literal["tool", "child", "question", "signal", "publish"],
        name: str,
        given: Data,
    ) -> RecordedCall:
        """The call with this key, which its first event makes."""
        if key not in self._calls:
            if is_call_key(key):
                self._step = int(key.removeprefix("call:").partition(".")[0])
            elif not self._open:
                self._step += 1
            arguments = self._arguments.get(self._id(key))
            call = RecordedCall(
                kind=kind,
                name=name or "?",  # a model may call a tool with no name
                arguments=self._packer.arguments(given) if arguments is None else arguments,
                step=self._step,
                answered=False,
            )
            self._calls[key] = call
            self._open.add(key)
            self.run.calls.append(call)
        return self._calls[key]

    def _seconds(self, key: str, event: DecodedEvent) -> float:
        began, deadline = self._waits.get(key, (event.at, None))
        return _between(began, event.at, deadline)

    def _end(self, key: str, event: DecodedEvent) -> RecordedCall:
        call = self._calls[key]
        call.answered = True
        call.seconds = self._seconds(key, event)
        self._open.discard(key)
        return call

    def _end_tool_call(self, key: str, event: DecodedEvent) -> None:
        data = event.data
        failed = event.kind != Kind.TOOL_COMPLETED
        if key not in self._calls or not failed:
            given = data.get("arguments", self._asked.get(key, {}))
            self._call(key, "tool", data["tool"], given).refused = failed
        if failed and data.get("closed"):
            self._open.discard(key)
            return
        call = self._end(key, event)
        call.seconds = 0 if call.refused else call.seconds
        call.result = None if failed else self._packer.value(data["result"])
        message = self._packer.text(data["message"]) if failed else ""
        call.error = RecordedError(type=data["type"], message=message) if failed else None

    def _approval(self, key: str, event: DecodedEvent) -> RecordedApproval:
        data = event.data
        edit = data.get("arguments")
        return RecordedApproval(
            outcome=data["outcome"],
            by=self._packer.text(data.get("by", "owner")),
            reason=self._packer.text(data.get("reason", "")),
            arguments=None if edit is None else self._packer.arguments(edit, generated=True),
            seconds=self._seconds(key, event),
        )
