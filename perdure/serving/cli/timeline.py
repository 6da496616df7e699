"""A run's log as rows that a person can read."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from perdure.fabric.internals import SIGNAL
from perdure.fabric.run import UnreadMessage
from perdure.kernel.core.content import File, Image, Text, ToolUse
from perdure.kernel.core.usage import Usage
from perdure.kernel.messaging.events import Event
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.serving.cli import wording
from perdure.serving.cli.terminal import Part, joined, styled

Data = Mapping[str, Any]

_COLOURS = {
    **dict.fromkeys([Kind.RUN_COMPLETED, Kind.TOOL_COMPLETED, Kind.CHILD_COMPLETED], "green"),
    **dict.fromkeys([Kind.RUN_FAILED, Kind.RUN_BLOCKED, Kind.TOOL_FAILED, Kind.CHILD_FAILED], "red"),
    **dict.fromkeys(
        [Kind.REQUEST_OPENED, Kind.REQUEST_CLOSED, Kind.SIGNAL_SKIPPED, Kind.BUDGET_WARNED], "yellow"
    ),
    **dict.fromkeys(
        [Kind.RUN_RECOVERED, Kind.RUN_RETRYING, Kind.MODEL_RETRYING, Kind.TOOL_RETRYING], "magenta"
    ),
}
_BOOKKEEPING = frozenset({"key", "take", "epoch", "closed", "call_id", "extra"})
_HIDDEN = frozenset(
    {
        Kind.REQUEST_ANNOUNCED,
        Kind.RUN_ENDING,
        Kind.CHILD_RESUMING,
        Kind.CHILD_MESSAGING,
        Kind.TOPIC_PUBLISHING,
        Kind.CHILD_ACKNOWLEDGED,
        Kind.VALUE_RECORDED,
        Kind.VALUE_COMPUTED,
        Kind.QUESTION_ANSWERED,
    }
)
"""Replay needs these. They tell a reader nothing, or repeat the row before."""
_TROUBLE = frozenset(
    {
        Kind.RUN_FAILED,
        Kind.RUN_BLOCKED,
        Kind.RUN_RETRYING,
        Kind.MODEL_RETRYING,
        Kind.TOOL_FAILED,
        Kind.TOOL_RETRYING,
        Kind.CHILD_FAILED,
        Kind.TIMER_STARTED,
    }
)
"""These can say why a run waits or has stopped."""

MAX_ROWS = 200
"""A longer timeline, of more than a few screens, keeps only its head and its tail."""
HEAD = 20
"""The first rows that are kept: enough to show what the run was asked and how it began."""
TAIL = 80
"""The last rows that are kept. They get more room, as trouble is usually at the end."""


def rows(events: Sequence[Event], *, full: bool = False) -> list[list[Part]]:
    """A row for each event: its number and the time since the start, its kind, and what happened."""
    opened = {each.data["id"]: each.at for each in events if each.kind is Kind.REQUEST_OPENED}
    shown = [each for each in events if full or each.kind not in _HIDDEN]

    def drawn(part: Sequence[Event]) -> list[list[Part]]:
        return [_row(each, events[0].at, opened, full) for each in part]

    if full or len(shown) <= MAX_ROWS:
        return drawn(shown)
    gap = f"{len(shown) - HEAD - TAIL:,} more events; --full lists them"
    return [*drawn(shown[:HEAD]), ["", "...", styled(gap, "dim")], *drawn(shown[-TAIL:])]


def _row(event: Event, start: datetime, opened: Mapping[str, datetime], full: bool) -> list[Part]:
    # A restart carries the usage so far, which would read as its own.
    noted = event.kind in _DESCRIPTIONS and event.kind is not Kind.RUN_RESTARTED
    notes = _notes(event.data) if noted else []
    if event.kind is Kind.REQUEST_CLOSED and (since := opened.get(event.data["id"])):
        notes.append(f"after {wording.duration((event.at - since).total_seconds())}")
    said = describe(event.kind, event.data)
    return [
        styled(f"#{event.seq} +{wording.duration((event.at - start).total_seconds())}", "dim"),
        styled(event.kind, _COLOURS.get(event.kind, "")),
        joined(
            said if full else shortened(event.kind, said),
            styled(f"  [{', '.join(notes)}]" if notes else "", "dim"),
        ),
    ]


def shortened(kind: str, words: str) -> str:
    """Words about an event of this kind, as one line."""
    return wording.brief(words, wording.EXPLAINED if kind in _TROUBLE else wording.BRIEF)


def unread_rows(messages: Sequence[UnreadMessage], *, full: bool = False) -> list[list[Part]]:
    table: list[list[Part]] = []
    for message in messages:
        said = _decision(message.data) if "outcome" in message.data else _fields(message.data)
        table.append(
            [
                styled(wording.moment(message.at), "dim"),
                message.subject,
                said if full else wording.brief(said),
            ]
        )
    return table


def describe(kind: str, data: Data) -> str:
    """An event in words. A kind that `_DESCRIPTIONS` lacks is shown as its fields."""
    return _DESCRIPTIONS.get(kind, _fields)(data)


def _notes(data: Data) -> list[str]:
    """The facts, such as the attempt and the cost, that stay visible when the description is cut."""
    notes = []
    if "copied_from" in data:
        notes.append("kept")
    if "recorded" in data:
        notes.append(f"not repeated: the result is from {data['recorded']}")
    if data.get("attempt", 1) > 1:
        notes.append(f"attempt {data['attempt']}")
    if "by" in data and "outcome" not in data:
        notes.append(f"settled by {data['by']}")
    if data.get("model"):
        notes.append(data["model"])
    if route := data.get("route"):
        notes.append(_route(route))
    if data.get("verdict") and (data["verdict"] != "allowed" or data.get("reason")):
        notes.append(": ".join(filter(None, [data["verdict"], wording.brief(data.get("reason") or "")])))
    if "seconds" in data:
        notes.append(wording.duration(data["seconds"]))
    if (usage := Usage(**data.get("usage", {}))) != Usage():
        notes.append(wording.usage(usage))
    return notes


def _route(route: Data) -> str:
    """Any model may report a route, so no field is certain."""
    return "route " + wording.brief(wording.pairs({name: each for name, each in route.items() if each}))


def _injected(data: Data) -> str:
    parts = [f"{what} {', '.join(data[what])}" for what in ("kept", "dropped") if data[what]]
    parts += [f"{name} failed with {error}" for name, error in data["failed"].items()]
    if data.get("memory"):
        parts.append("start-up memory was read")
    return "; ".join(parts) or "there was nothing to add"


def _summarized(data: Data) -> str:
    covered = f"{wording.count(data['messages'], 'message')} of {wording.count(data['tokens'], 'token')}"
    return f"a summary stands for {covered}: {data['message']}"


def _fields(data: Data) -> str:
    return wording.pairs({name: value for name, value in data.items() if name not in _BOOKKEEPING})


def _content(value: Any) -> str:
    match value:
        case Text():
            return value.text
        case Image() | File():
            return f"<{value.media_type}, {wording.count(len(value.data), 'byte')}>"
        case list() | tuple() if any(isinstance(part, Text | Image | File) for part in value):
            return " ".join(map(_content, value))
    return wording.text(value)


def _reply(data: Data) -> str:
    text = "".join(block.text for block in data["blocks"] if isinstance(block, Text))
    calls = ", ".join(block.name for block in data["blocks"] if isinstance(block, ToolUse))
    parts = [data["stop"] != "end" and f"stopped ({data['stop']})", calls and f"calls {calls}", text]
    notes = "".join(f"[{note}] " for note in left_out(data))
    return notes + ": ".join(part for part in parts if part)


def left_out(reply: Data) -> list[str]:
    """A sentence for each attachment that the model was not shown."""
    return [f"{each['attachment']} is left out: {each['reason']}." for each in reply.get("left_out", ())]


def _failure(data: Data) -> str:
    place = f" (at {data['at']})" if data.get("at") else ""
    return f"{data.get('code') or data['type']}: {data['message']}{place}"


def _retry(data: Data) -> str:
    when = f" at {wording.moment(data['until'])}" if data.get("until") else ""
    return f"will be tried again{when}, after {_failure(data)}"


def as_past(kind: str, data: Data) -> str:
    """A retry or a timer in words, once its time has passed."""
    if kind == Kind.TIMER_STARTED:
        return _timer(data)
    tool = f"{data['tool']} " if "tool" in data else ""
    return f"{tool}failed earlier, with {_failure(data)}"


def _progress(data: Data) -> str:
    """The percentage comes first, so that a long text does not push it off the line."""
    percent = "" if data["fraction"] is None else f" {data['fraction']:.0%}"
    return f"{data['tool']}{percent}: {data.get('text', '')}".removesuffix(": ")


def _timer(data: Data) -> str:
    why = f", as {data['reason']}" if "reason" in data else ""
    return f"until {wording.moment(max(data['until'], 0))}{why}"


def _request(data: Data) -> str:
    addressee = f" for {data['to']}" if data["to"] else ""
    call = data["tool"] and wording.call(data["tool"], data["arguments"])
    return f"{data['kind']} {data['id']}{addressee}: {' '.join(filter(None, [call, data['prompt']]))}"


def _decision(data: Data) -> str:
    who = f" by {data['by']}" if "by" in data else ""
    details = [
        "arguments" in data and f"edited to {wording.pairs(data['arguments'])}",
        data.get("result") is not None and _content(data["result"]),
        "value" in data and wording.literal(data["value"]),
        *(data.get(name) for name in ("reason", "message", "comment", "invalid")),
    ]
    return ": ".join([data["outcome"] + who, *(str(each) for each in details if each)])


def _input(data: Data) -> str:
    return "" if data["input"] is None else _content(data["input"])


def _child(data: Data) -> str:
    """The child's agent and id. A child that was refused has no id."""
    return " ".join(filter(None, [data.get("tool"), data.get("child")]))


def _child_started(data: Data) -> str:
    how = "resumed" if "after" in data else "detached" if data.get("detached") else "started"
    return f"{_child(data)} {how}" + (f": {data['call']}" if "call" in data else "")


def _awaited(data: Data) -> str:
    until = "" if data["until"] is None else f", until {wording.moment(data['until'])}"
    return f"waits for the signal {data['name']}{until}"


_DESCRIPTIONS: dict[str, Callable[[Data], str]] = {
    Kind.RUN_STARTED: _input,
    Kind.RUN_OPENED: lambda data: "the hooks for the start of its turn have run",
    Kind.CONTEXT_INJECTED: _injected,
    Kind.CONTEXT_SUMMARIZED: _summarized,
    Kind.RUN_RESTARTED: _input,
    Kind.RUN_STEERED: _input,
    Kind.RUN_RETRYING: _retry,
    Kind.RUN_RESUMED: lambda data: "it goes on from where it stopped",
    Kind.RUN_REWOUND: lambda data: f"it goes on from event {data['to']} of {data['of']}",
    Kind.CHILD_MESSAGING: lambda data: data["shown"],
    Kind.TOPIC_PUBLISHING: lambda data: data["shown"],
    Kind.RUN_ISOLATED: lambda data: "workers have died with it, so it goes on apart from other such runs",
    Kind.RUN_RECOVERED: lambda data: "its worker was lost, and another took over",
    Kind.RUN_BLOCKED: lambda data: data["reason"],
    Kind.RUN_CANCELLING: lambda data: data["reason"],
    Kind.RUN_CANCELLED: lambda data: data["reason"],
    Kind.RUN_COMPLETED: lambda data: _content(data["output"]),
    Kind.RUN_FAILED: _failure,
    Kind.MODEL_COMPLETED: _reply,
    Kind.MODEL_RETRYING: _retry,
    Kind.MODEL_INTERRUPTED: lambda data: data["text"],
    Kind.OUTPUT_REJECTED: lambda data: data["message"],
    Kind.TOOL_STARTED: lambda data: wording.call(data["tool"], data["arguments"]),
    Kind.TOOL_PROGRESS: _progress,
    Kind.TOOL_RETRYING: lambda data: f"{data['tool']} {_retry(data)}",
    Kind.TOOL_COMPLETED: lambda data: f"{data['tool']} -> {_content(data['result'])}",
    Kind.TOOL_FAILED: lambda data: f"{data['tool']} -> {_failure(data)}",
    Kind.REQUEST_OPENED: _request,
    Kind.REQUEST_CLOSED: lambda data: f"{data['kind']} {data['id']}: {_decision(data)}",
    Kind.TIMER_STARTED: _timer,
    Kind.TIMER_FIRED: lambda data: "the time has come",
    Kind.TIMER_CANCELLED: lambda data: "the timer is no longer needed",
    Kind.REQUEST_ANNOUNCED: lambda data: f"on_request was told of {data['id']}",
    Kind.CHILD_STARTED: _child_started,
    Kind.RUN_ENDING: lambda data: "it has decided how it ends, and the hooks for that are called",
    Kind.CHILD_RESUMING: lambda data: f"{data['child']} is about to be resumed",
    Kind.CHILD_ACKNOWLEDGED: lambda data: f"the workflow has a handle on {data['child']}",
    Kind.CHILD_SIGNALLED: lambda data: (
        f"{data['child']} is sent the signal {data['subject'].removeprefix(SIGNAL)}"
    ),
    Kind.CHILD_CANCELLING: lambda data: f"{data['child']} is told to stop",
    Kind.CHILD_COMPLETED: lambda data: f"{_child(data)} -> {_content(data['result'])}",
    Kind.CHILD_FAILED: lambda data: f"{_child(data)} -> {_failure(data)}",
    Kind.SIGNAL_AWAITED: _awaited,
    Kind.SIGNAL_RECEIVED: lambda data: f"got the signal {data['name']}: {wording.literal(data['value'])}",
    Kind.SIGNAL_SKIPPED: lambda data: f"skipped a signal {data['name']}. {data['message']}",
    Kind.QUESTION_ANSWERED: lambda data: wording.literal(data["value"]),
    Kind.WAIT_EXPIRED: lambda data: data["message"],
    Kind.WAIT_CANCELLED: lambda data: "the wait is no longer needed",
    Kind.TOPIC_PUBLISHED: lambda data: (
        f"published {data['topic']} to {wording.count(data['followers'], 'follower')}"
    ),
    Kind.VALUE_COMPUTED: lambda data: wording.literal(data["value"]),
    Kind.VALUE_RECORDED: lambda data: f"{data['mark']} = {wording.literal(data['value'])}",
    Kind.BUDGET_WARNED: lambda data: f"the model is told that the {data['budget']} budget is nearly spent",
    Kind.MESSAGE_COPIED: lambda data: f"a copy of a {data['copy_of']} from the thread that was forked",
}
