"""A run's events as AG-UI events, with no I/O."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ag_ui import core as ag

from perdure.fabric.internals import call_key
from perdure.kernel.messaging.events import EventKind as Kind

Data = Mapping[str, Any]

WITHHELD = "[withheld]"
"""Stands for a tool's result that the caller may not see."""

_FAILURES = (Kind.TOOL_FAILED, Kind.CHILD_FAILED)
_RESULTS = (Kind.TOOL_COMPLETED, Kind.CHILD_COMPLETED, *_FAILURES)


class Transcript:
    """The messages that the client holds, and the events that bring them up to date.

    A run is always read from its start. Each message's id comes from its place in the run, so what the
    client already has is recognised and not sent again.
    """

    def __init__(self, run_id: str, messages: Sequence[ag.Message], resumed: Collection[str]) -> None:
        self._run_id = run_id
        self._messages = {each.id: each for each in messages}
        self._open: str | None = None
        self._step = 1
        self.awaited = set(resumed)
        """The resumed requests that the stream has not reached. The client has every event before them."""
        self.opened: set[str] = set()
        self._calls: dict[str, Data] = {}
        """The last reply's calls, by their keys in the log."""
        self.call_of: dict[str, str] = {}
        """The id of the tool call that each of the run's own requests is about."""

    def on_event(self, run_id: str, kind: str, data: Data) -> Iterator[ag.BaseEvent]:
        own = run_id == self._run_id
        if kind == Kind.REQUEST_OPENED:
            self.opened.add(data["id"])
            self.awaited.discard(data["id"])
            if own and (call := self._calls.get(data["key"])):
                self.call_of[data["id"]] = call["id"]
        if own and kind == Kind.MODEL_COMPLETED:
            self._step = data["step"] + 1
            self._calls = {call_key(data["step"], n): each for n, each in enumerate(_uses(data))}
        if not own or self.awaited:
            return
        if kind == Kind.TEXT_DELTA:
            yield from self._text(self._id(data["step"]), data["text"])
        elif kind == Kind.TEXT_RESET:
            yield from self._reset(self._id(data["step"]))
        elif kind == Kind.MODEL_COMPLETED:
            yield from self._reply(self._id(data["step"]), data)
        elif kind in _RESULTS and "call_id" in data:
            yield from self._result(f"{self._run_id}/{data['call_id']}", data, kind in _FAILURES)
        elif kind == Kind.RUN_COMPLETED and self._step == 1 and data.get("output") is not None:
            # A workflow has no model, so its output is all that it says.
            yield from self._reply(
                self._id(1), {"blocks": [{"type": "text", "text": _words(data["output"])}]}
            )

    def close(self) -> Iterator[ag.BaseEvent]:
        if id := self._open:
            self._open = None
            yield ag.TextMessageEndEvent(message_id=id)

    def _id(self, step: int) -> str:
        return f"{self._run_id}/model:{step}"

    def _text(self, id: str, text: str) -> Iterator[ag.BaseEvent]:
        if id not in self._messages and text:
            yield from self.close()
            self._open = id
            self._messages[id] = ag.AssistantMessage(id=id, content="")
            yield ag.TextMessageStartEvent(message_id=id, role="assistant")
        if id == self._open:
            yield ag.TextMessageContentEvent(message_id=id, delta=text)

    def _reset(self, id: str) -> Iterator[ag.BaseEvent]:
        """AG-UI has no event that takes text back, but a snapshot removes the messages that it leaves out."""
        yield from self.close()
        if self._messages.pop(id, None):
            yield self._snapshot()

    def _reply(self, id: str, data: Data) -> Iterator[ag.BaseEvent]:
        text = "".join(each["text"] for each in data["blocks"] if each["type"] == "text")
        calls = [_call(each) for each in _uses(data)]
        held = None if id == self._open else self._messages.get(id)
        if id not in self._messages:
            yield from self._text(id, text)
        yield from self.close()
        if text or calls:
            self._messages[id] = ag.AssistantMessage(id=id, content=text or None, tool_calls=calls or None)
        if held is None:
            for call in calls:
                name = call.function.name
                arguments = call.function.arguments
                yield ag.ToolCallStartEvent(tool_call_id=call.id, tool_call_name=name, parent_message_id=id)
                yield ag.ToolCallArgsEvent(tool_call_id=call.id, delta=arguments)
                yield ag.ToolCallEndEvent(tool_call_id=call.id)
        elif (held.content or "", len(getattr(held, "tool_calls", None) or ())) != (text, len(calls)):
            yield self._snapshot()  # its connection broke part-way through this message

    def _result(self, id: str, data: Data, failed: bool) -> Iterator[ag.BaseEvent]:
        if id in self._messages:
            return
        if failed:
            content = f"{data.get('type', 'Error')}: {data.get('message', WITHHELD)}"
        else:
            content = _words(data.get("result", WITHHELD))
        self._messages[id] = ag.ToolMessage(id=id, tool_call_id=data["call_id"], content=content)
        yield ag.ToolCallResultEvent(
            message_id=id, tool_call_id=data["call_id"], content=content, role="tool"
        )

    def _snapshot(self) -> ag.BaseEvent:
        return ag.MessagesSnapshotEvent(messages=list(self._messages.values()))


def _uses(data: Data) -> list[Data]:
    return [each for each in data["blocks"] if each["type"] == "tool_use"]


def _call(use: Data) -> ag.ToolCall:
    arguments = json.dumps(use.get("arguments") or {})
    return ag.ToolCall(id=use["id"], function=ag.FunctionCall(name=use["name"], arguments=arguments))


def _words(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
