"""What a run's log shows of how it was governed, as JSON data."""

from collections import deque
from datetime import UTC, datetime
from typing import Any

from perdure.fabric.log.events import MODEL_COMPLETED, REQUEST_CLOSED, REQUEST_OPENED, DecodedEvent
from perdure.fabric.storage.hash_chain import UNKEYED, Link
from perdure.fabric.storage.store import Data, Store
from perdure.fabric.views.audit import child_of
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord
from perdure.kernel.storage.history import Entry

_EFFECT_STATES: dict[str, str] = {
    **dict.fromkeys([Kind.TOOL_STARTED, Kind.CHILD_STARTED], "started"),
    **dict.fromkeys([Kind.TOOL_COMPLETED, Kind.CHILD_COMPLETED, Kind.TOPIC_PUBLISHED], "completed"),
    **dict.fromkeys([Kind.TOOL_FAILED, Kind.CHILD_FAILED], "failed"),
    Kind.TOOL_RETRYING: "retrying",
}
_EFFECT_FIELDS = ("tool", "effect", "child", "detached", "topic", "arguments", "attempt", "seconds", "by")


async def of_tree(store: Store, tenant: str, run_id: str) -> list[dict[str, Any]]:
    """A document for the run and for each beneath it. The list is flat, so that a deep tree is easy to
    read.
    """
    queue = deque([await store.run(tenant, run_id)])
    seen = {run_id}
    documents = []
    while queue:
        run = queue.popleft()
        evidence = _Evidence(run)
        async for entry in store.entries(tenant, run.id):
            data = await store.data(tenant, run.id, entry)
            evidence.add(entry, data)
            if (child := child_of(entry.kind, data)) and child not in seen:
                seen.add(child)
                if found := await store.runs.get(tenant, child):
                    queue.append(found)
        documents.append(store.codec.plain(evidence.document()))
    return documents


class _Evidence:
    """Sorts one run's events, given in order, into the sections of its document."""

    def __init__(self, run: RunRecord) -> None:
        self._run = run
        self._last: Entry | None = None
        self._context: list[Data] = []
        self._inferences: list[Data] = []
        self._verdicts: list[Data] = []
        self._invalid: list[Data] = []
        self._effects: list[dict[str, Any]] = []
        self._open: dict[str, dict[str, Any]] = {}
        """The items of `_effects` that later events may add to, by key or by child."""
        self._approval_tools: dict[str, str | None] = {}
        """The tool of each open approval, by the request's id."""

    def add(self, entry: Entry, data: Data) -> None:
        self._last = entry
        where = {"seq": entry.seq, "kind": entry.kind, "at": _moment(entry.at)}
        self._add_inference(where, data)
        self._add_verdict(where, DecodedEvent(entry.kind, entry.at, data))
        if entry.kind in (Kind.OUTPUT_REJECTED, Kind.SIGNAL_SKIPPED) or (
            data.get("type") == "InvalidArguments" and "tool" in data
        ):
            self._invalid.append({**where, **_pick(data, "tool", "name", "message")})
        elif data.get("invalid"):
            self._invalid.append({**where, "message": data["invalid"]})
        if state := _EFFECT_STATES.get(entry.kind):
            self._add_effect(entry, state, data)
        elif entry.kind == Kind.RUN_RESTARTED:  # keys begin again
            self._open.clear()

    def _add_inference(self, where: Data, data: Data) -> None:
        match where["kind"]:
            case Kind.MODEL_COMPLETED:
                self._context.append({**where, **data.get("context", {})})
                fields = _pick(
                    data,
                    "step",
                    "model",
                    "stop",
                    "usage",
                    "seconds",
                    "route",
                    "hosted",
                    "left_out",
                    "speaker",
                )
                self._inferences.append({**where, **fields})
            case Kind.MODEL_RETRYING:
                self._inferences.append({**where, **_pick(data, "step", "code", "message")})
            case Kind.CONTEXT_SUMMARIZED:
                self._context.append({**where, **_pick(data, "messages", "tokens")})
                self._inferences.append({**where, **_pick(data, "model", "usage", "speaker")})
            case Kind.CONTEXT_INJECTED:
                self._context.append({**where, **_pick(data, "kept", "dropped", "failed")})

    def _add_verdict(self, where: Data, event: DecodedEvent) -> None:
        if "verdict" in event.data:
            self._verdicts.append({**where, **_pick(event.data, "key", "tool", "verdict", "reason")})
        if reply := MODEL_COMPLETED.of(event):
            for tool, reason in reply.get("context", {}).get("hidden", {}).items():
                self._verdicts.append({**where, "tool": tool, "verdict": "hidden", "reason": reason})
        elif (opened := REQUEST_OPENED.of(event)) and "verdict" in opened:
            self._approval_tools[opened["id"]] = opened["tool"]
        elif (closed := REQUEST_CLOSED.of(event)) and (tool := self._approval_tools.pop(closed["id"], None)):
            decision = _pick(closed, "key", "outcome", "by", "reason", "arguments")
            self._verdicts.append({**where, "tool": tool, "verdict": "decided", **decision})

    def _add_effect(self, entry: Entry, state: str, data: Data) -> None:
        # A handle's result has a key of its own, so a child goes by its id.
        name = data.get("child") or data["key"]
        if name not in self._open:
            if state == "failed" and "child" not in data:
                return  # it was refused before it began
            self._open[name] = {"seq": entry.seq, "started_at": _moment(entry.at)}
            self._effects.append(self._open[name])
        effect = self._open[name]
        effect.update(_pick(data, *_EFFECT_FIELDS), state=state)
        effect["error"] = _pick(data, "type", "message") or None
        effect["ended_at"] = _moment(entry.at) if state in ("completed", "failed") else None

    def document(self) -> dict[str, Any]:
        run = self._run
        last = self._last
        link = Link.of(last) if last else None
        return {
            "run_id": run.id,
            "agent": run.agent,
            "parent": run.lineage[-2] if len(run.lineage) > 1 else None,
            "status": run.status,
            "context": self._context,
            "inferences": self._inferences,
            "verdicts": self._verdicts,
            "effects": self._effects,
            "validation_failures": self._invalid,
            "timing": {
                "started_at": _moment(run.created_at),
                "ended_at": _moment(last.at) if last and run.status.ended else None,
                "model_seconds": round(sum(each.get("seconds", 0) for each in self._inferences), 3),
                "tool_seconds": round(sum(each.get("seconds", 0) for each in self._effects), 3),
            },
            "usage": run.spend.usage,
            "head": link and {"seq": link.seq, "digest": link.digest.hex(), "keyed": link.key_id != UNKEYED},
        }


def _pick(data: Data, *names: str) -> dict[str, Any]:
    return {name: data[name] for name in names if name in data}


def _moment(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC)
