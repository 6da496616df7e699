"""Runs as the results of tools, and as tasks. Nothing here does I/O.

A model reads these. So they never hold a request's id, or a waiting run's `reason`, which gives an owner
the command that settles it: the model may have a shell.
"""

import base64
import json
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from perdure.capabilities.mcp import meta
from perdure.kernel.runtime.records import Status
from perdure.serving.gateway.views import Json, is_blocked
from perdure.serving.mcp.tools import WAIT

POLL_MILLISECONDS = 1000
"""How often a client is asked to look at a task. A look costs a few reads of the database."""


def sendable(data: Any) -> Any:
    """The data with `?` for each lone surrogate. A model can produce one, and the SDK cannot send it."""
    return json.loads(json.dumps(data, ensure_ascii=False).encode(errors="replace"))


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def error(words: str) -> Json:
    return {"content": [text(words)], "isError": True}


def has_ended(run: Json) -> bool:
    return Status(run["status"]).ended


def has_outcome(run: Json) -> bool:
    """A failed run has no error if it was resumed while it was being read."""
    return "output" in run or "error" in run or run["status"] == Status.CANCELLED


def standing(run: Json) -> str:
    """Where a run stands, as a sentence."""
    if has_ended(run):
        return f"Run {run['id']} has ended: it is {run['status']}."
    if run["requests"]:
        return f"Run {run['id']} waits for a person's decision."
    if is_blocked(run):
        return f"Run {run['id']} is blocked until an owner looks into it."
    return f"Run {run['id']} is under way."


def result(run: Json) -> Json:
    """What a call gives: the run's outcome, or else how to pick the run up."""
    if "output" in run:
        return _output(run["output"])
    if run["status"] == Status.CANCELLED:
        return _failed(run["id"], "was cancelled.")
    if problem := run.get("error"):
        return _failed(run["id"], f"failed ({problem['code']}): {problem['message']}")
    return unfinished(run["id"], standing(run))


def _failed(run_id: str, how: str) -> Json:
    words = f"Run {run_id} {how}\nWhat it had done by then stays done."
    return {**error(words), "_meta": {meta.FAILED: run_id}}


def unfinished(run_id: str, why: str) -> Json:
    """How to pick a run up. It is an error, or a client would take it for the answer."""
    advice = (
        f'The run goes on. For its result, call {WAIT} with {{"run": "{run_id}"}}, or make exactly the same '
        "call again. A call with other arguments would do the work a second time."
    )
    return {**error(f"There is no result yet. {why} {advice}"), "_meta": {meta.UNFINISHED: run_id}}


def of_earlier_call(run: Json) -> Json:
    """An ended run's result, for an equal call that may have been meant as new work."""
    remark = (
        f"(Nothing was run now. This is the result of an equal call of {run['created_at']}, which may not "
        "have reached you. To do the work again, call once more.)"
    )
    given = result(run)
    return {**given, "content": [*given["content"], text(remark)]}


def task(run: Json) -> Json:
    """The fields that every task has. It lasts as long as its run is kept."""
    return {
        "taskId": run["id"],
        "status": "working",
        "statusMessage": standing(run),
        "createdAt": run["created_at"],
        "lastUpdatedAt": run["updated_at"],
        "ttlMs": None,
        "pollIntervalMs": POLL_MILLISECONDS,
    }


def detailed_task(run: Json, forms: Json) -> Json:
    """What `tasks/get` gives. A failed run is `completed`, as MCP keeps `failed` for its own errors."""
    if run["status"] == Status.CANCELLED:
        return task(run) | {"status": "cancelled"}
    if has_outcome(run):
        return task(run) | {"status": "completed", "result": {**result(run), "resultType": "complete"}}
    return task(run) | ({"status": "input_required", "inputRequests": forms} if forms else {})


def _output(output: Any) -> Json:
    if isinstance(output, str):
        return {"content": [text(output)]}
    parts = output if isinstance(output, list) else [output]
    blocks = [text(part) if isinstance(part, str) else _block(part) for part in parts]
    if all(blocks) and not all(isinstance(part, str) for part in parts):
        return {"content": blocks}
    as_text = {"content": [text(json.dumps(output, ensure_ascii=False))]}
    return {**as_text, "structuredContent": output} if isinstance(output, dict) else as_text


def _block(part: Any) -> Json | None:
    """A `Text`, `Image` or `File` as MCP's content. Other data gives None."""
    match part:
        case {"type": "text", "text": str(words), "origin": _} if len(part) == 3:
            return text(words)
        case {"type": "image", "data": str(data), "media_type": str(media_type), "name": _} if len(part) == 4:
            return {"type": "image", "data": data, "mimeType": media_type}
        case {"type": "file", "data": str(), "media_type": str(), "name": str()} if len(part) == 4:
            return _file(part["data"], part["media_type"], part["name"])
    return None


def _file(data: str, media_type: str, name: str) -> Json:
    if media_type.startswith("audio/"):
        return {"type": "audio", "data": data, "mimeType": media_type}
    body = {"blob": data}
    if media_type.startswith("text/") or media_type == "application/json":
        with suppress(ValueError):  # it is not UTF-8
            body = {"text": base64.b64decode(data).decode()}
    uri = f"perdure://output/{quote(name, safe='', errors='replace')}"
    return {"type": "resource", "resource": {"uri": uri, "mimeType": media_type, **body}}
