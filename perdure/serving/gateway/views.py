"""Runs, requests, events and messages as JSON data.

For a caller who is no owner, only what is listed here gets through, so a new field stays hidden.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from perdure.fabric.internals import Request
from perdure.fabric.run import RunState
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.content import ChatMessage, File, Image, Text, ToolResult, ToolUse
from perdure.kernel.llm.client import LLMRequest
from perdure.kernel.messaging.events import Event, StreamEvent
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import Status
from perdure.serving.gateway.access import CallerScope

Json = dict[str, Any]

FAILED = "The run failed. An owner can see why."
_REASONS = {Status.FAILED: FAILED, Status.BLOCKED: "an owner to look into it"}

_OUTLINE = frozenset(
    {"step", "tool", "call_id", "attempt", "seconds", "usage", "verdict", "code", "until", "speaker"}
    | {"child", "detached", "id", "kind", "to", "expires_at", "outcome", "fraction", "closed"}
)
_CONVERSATION = {
    Kind.RUN_STARTED: {"input"},
    Kind.RUN_STEERED: {"input"},
    Kind.RUN_COMPLETED: {"output"},
    Kind.MODEL_COMPLETED: {"blocks", "stop"},
    Kind.MODEL_INTERRUPTED: {"text"},
    Kind.TEXT_DELTA: {"text"},
    Kind.OUTPUT_PARTIAL: {"output"},
}
"""The text of a tool's progress is not here, as it often quotes the call's arguments or what it has found."""
_OWN_ERRORS = frozenset({"OutcomeUnknown", "Interrupted", "NotExecuted"})
"""These tell a call that is in doubt, or was stopped, from one that failed. Other types are the tool's."""
_ASKED = {"arguments", "prompt", "schema"}
LIVE_TEXT = (Kind.TEXT_DELTA, Kind.TEXT_RESET, Kind.OUTPUT_PARTIAL)


def page(items: Sequence[Json], limit: int, key: str = "id") -> Json:
    """One page of a listing. Fetch one item more than `limit`, which shows whether there is a next page."""
    return {"items": list(items[:limit]), "next": items[limit - 1][key] if len(items) > limit else None}


def request(scope: CallerScope, asked: Request) -> Json:
    shown: Json = plain(asked)
    del shown["tenant"]
    shown |= {name: scope.shown(shown[name]) for name in ("run_id", "thread", "root")}
    shown["can_settle"] = scope.can_settle(asked.to)
    shown["can_view_run"] = asked.thread.startswith(scope.prefix)
    # An application notes there what it knows of a caller, such as a risk score.
    is_own = asked.caller == scope.caller.id or (scope.prefix and asked.thread.startswith(scope.prefix))
    if not scope.is_owner and (is_own or not shown["can_settle"]):
        shown["metadata"] = None
    withheld: Json = {"arguments": None, "prompt": "", "schema": None, "approved_by": [], "excluded": []}
    return shown if shown["can_settle"] else shown | withheld


def run(scope: CallerScope, state: RunState) -> Json:
    shown: Json = plain(state)
    shown["requests"] = [request(scope, each) for each in state.requests]
    if not scope.is_owner:
        shown |= {
            name: shown[name] and scope.shown(shown[name]) for name in ("id", "thread", "parent", "root")
        }
        shown["rewound_from"] = state.rewound_from and scope.shown(state.rewound_from)
        shown["rewinds"] = [scope.shown(each) for each in state.rewinds]
        shown["metadata"] = None
        shown["reason"] = _reason(state)
    return shown


def _reason(state: RunState) -> str:
    """Why a run waits or failed, for a caller who is no owner. The real reason can quote arguments."""
    if state.status in _REASONS:
        return _REASONS[state.status]
    if state.requests:
        return "a person's decision"
    # What follows a semicolon is about the runs beneath it.
    return state.reason.partition(";")[0] if state.status is Status.QUEUED else ""


def event(scope: CallerScope, happened: Event | StreamEvent, readable: bool) -> Json:
    """An event as the caller may see it. `readable` says whether that includes its run's conversation."""
    data = happened.data if scope.is_owner else _disclosed(scope, happened, readable)
    shown = {"run_id": scope.shown(happened.run_id), "kind": happened.kind.value, "data": plain(data)}
    if isinstance(happened, StreamEvent):
        return {"cursor": happened.cursor, "agent": happened.agent, **shown}
    return {"seq": happened.seq, "at": plain(happened.at), **shown}


def _disclosed(scope: CallerScope, happened: Event | StreamEvent, readable: bool) -> Json:
    """The fields of an event that a caller who is no owner may see."""
    kind = happened.kind
    data = happened.data
    names = _OUTLINE | (_CONVERSATION.get(kind, set()) if readable else set())
    if kind is Kind.REQUEST_OPENED and scope.can_settle(data["to"]):
        names |= _ASKED
    if kind is Kind.SIGNAL_AWAITED and scope.can_send(data["name"]):
        names |= {"name", "schema"}
    if data.get("type") in _OWN_ERRORS:
        names |= {"type"}
    shown = {name: value for name, value in data.items() if name in names}
    if "key" in data:
        shown["key"] = scope.aliases.of(scope.tenant, happened.run_id, data["key"])
    if "blocks" in shown:
        shown["blocks"] = _blocks(shown["blocks"])
    if kind is Kind.RUN_FAILED:
        shown["message"] = FAILED
    if kind in (Kind.RUN_CANCELLED, Kind.RUN_BLOCKED):
        shown["reason"] = ""
    return shown


def failure(scope: CallerScope, data: Mapping[str, Any]) -> Json:
    """What tells the ways apart in which a call can end without a result."""
    is_shown = scope.is_owner or data["type"] in _OWN_ERRORS
    return {
        "type": data["type"] if is_shown else None,
        "verdict": data.get("verdict"),
        "closed": data.get("closed", False),
    }


def _blocks(blocks: Iterable[Any]) -> list[Any]:
    """A message's blocks without arguments, results, reasoning or providers' own parts, which quote calls."""
    kept: list[Any] = []
    for block in blocks:
        match block:
            case Text():
                kept.append(Text(block.text))
            case Image() | File():
                kept.append(block)
            case ToolUse():
                kept.append(ToolUse(block.name, None, block.id))
            case ToolResult():
                kept.append(ToolResult(block.call_id, block.name, (), block.is_error))
    return kept


def message(scope: CallerScope, said: ChatMessage) -> Json:
    if not scope.is_owner:
        said = replace(said, blocks=tuple(_blocks(said.blocks)), id=scope.shown(said.id))
    return _whole_message(said)


def _whole_message(said: ChatMessage) -> Json:
    shown: Json = plain(said)
    if said.role == "tool":
        shown["blocks"] = [{"type": "tool_result", **each} for each in shown["blocks"]]
    return shown | {"text": said.text}


def prompt(sent: LLMRequest) -> Json:
    """Only for an owner."""
    messages = [_whole_message(each) for each in sent.messages]
    for each in messages:
        del each["at"]  # a model is told no times
    return {
        "system": sent.system,
        "messages": messages,
        **{name: plain(getattr(sent, name)) for name in ("tools", "output_schema", "options", "left_out")},
    }


def is_blocked(run: Json) -> bool:
    """Whether a run, as `run` shows it, or one of its children cannot go on without an owner."""
    return bool(run["status"] == Status.BLOCKED or run["blocked_child"])
