"""A run as an A2A task, in the protocol's JSON and with no I/O.

The client is an agent, so it is asked only the questions that are put to it. An approval is shown as
`AUTH_REQUIRED`, the state for a permission that comes from elsewhere, and nothing in this package gives one.
"""

import hashlib
from typing import Any

from perdure.capabilities.a2a.parts import FOR_OWNERS, part_for, text_part
from perdure.kernel.core.identity import Caller, Trust
from perdure.kernel.runtime.records import RequestKind, Status
from perdure.serving.gateway.views import Json, is_blocked

SUBMITTED = "TASK_STATE_SUBMITTED"
WORKING = "TASK_STATE_WORKING"
INPUT_REQUIRED = "TASK_STATE_INPUT_REQUIRED"
AUTH_REQUIRED = "TASK_STATE_AUTH_REQUIRED"
ENDED = {
    Status.COMPLETED: "TASK_STATE_COMPLETED",
    Status.FAILED: "TASK_STATE_FAILED",
    Status.CANCELLED: "TASK_STATE_CANCELED",
}

OUTPUT = "output"
"""The id of a task's one artifact."""


def task(run: Json, caller: Caller) -> Json:
    return {
        "id": run["id"],
        "contextId": run["thread"],
        "status": status(run, caller),
        "artifacts": [artifact(parts)] if (parts := output_parts(run)) else [],
    }


def artifact(parts: list[Json]) -> Json:
    return {"artifactId": OUTPUT, "name": OUTPUT, "parts": parts}


def output_parts(run: Json) -> list[Json]:
    output = run.get("output")
    if output is None:
        return []
    blocks = [_block_part(each) for each in (output if isinstance(output, list) else [output])]
    if all(blocks) and any("raw" in each for each in blocks):
        return blocks
    return [part_for(output)]


def _block_part(block: Any) -> Json:
    """The part for a text, an image or a file. For other data it is empty."""
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return text_part(text)
        case {"type": "image" | "file", "data": str(encoded), "media_type": str(media_type)}:
            return {"raw": encoded, "mediaType": media_type, "filename": block.get("name", "")}
    return {}


def questions(run: Json, caller: Caller) -> list[Json]:
    """The open questions that are put to this caller, oldest first.

    An owner may settle any request, and a role may stand for a person's sign-off. Neither makes a question
    the client's.
    """
    is_owners_own = caller.trust is Trust.OWNER and run["caller"] == caller.id
    addresses = (caller.id, None) if is_owners_own else (caller.id,)
    return [
        each for each in run["requests"] if each["kind"] == RequestKind.QUESTION and each["to"] in addresses
    ]


def status(run: Json, caller: Caller) -> Json:
    if run["status"] in ENDED:
        return saying(run, ENDED[run["status"]], run["reason"])
    if asked := questions(run, caller):
        return _asking(run, asked[0])
    if tools := [each["tool"] for each in run["requests"] if each["kind"] == RequestKind.APPROVAL]:
        text = f"A person must approve a call of {tools[0]}, outside A2A. The task then goes on by itself."
        return saying(run, AUTH_REQUIRED, text)
    if run["requests"] or is_blocked(run):
        return saying(run, WORKING, "It waits for a person, and then goes on by itself.")
    # A run is also queued for a moment after each wait.
    is_new = run["status"] == Status.QUEUED and run["updated_at"] == run["created_at"]
    return saying(run, SUBMITTED if is_new else WORKING, "")


def saying(run: Json, state: str, text: str) -> Json:
    """A status, with a message if there is any `text`."""
    shown = {"state": state, "timestamp": run["updated_at"]}
    if text:
        id = "msg_" + hashlib.sha256(ascii([run["id"], text]).encode()).hexdigest()[:20]
        shown["message"] = _message(run, id, [text_part(text)])
    return shown


def _asking(run: Json, question: Json) -> Json:
    parts = [text_part(question["prompt"])]
    if question["schema"] not in (None, {}, {"type": "string"}):
        parts.append(part_for({"schema": question["schema"]}))
    message = _message(run, question["id"], parts)
    if question["to"] is None:
        message["metadata"] = {FOR_OWNERS: True}
    return saying(run, INPUT_REQUIRED, "") | {"message": message}


def _message(run: Json, id: str, parts: list[Json]) -> Json:
    return {
        "messageId": id,
        "taskId": run["id"],
        "contextId": run["thread"],
        "role": "ROLE_AGENT",
        "parts": parts,
    }
