"""What a chat is told, and how it is cut into messages."""

import json
import re
import unicodedata
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from perdure.agents.arriving import read_json
from perdure.fabric.internals import Request
from perdure.kernel.core.decimals import unrounded
from perdure.kernel.runtime.records import RequestKind
from perdure.serving.channels.protocol import Outbound

MAX_PARTS = 50
"""The most messages that one answer or request takes, so that a runaway output cannot flood a chat."""
MAX_BUTTONS = 20
"""With more choices than fit a phone's screen, the answer is typed instead."""

HELP = "Write to me, or send a photo. /cancel stops what I am doing in this chat."
UNREADABLE = "I can read only text and photos."
NO_PHOTO = "I could not fetch that photo. Please send it again."
NOT_TAKEN = "I could not take that message. If this goes on, tell whoever runs me."
TOO_MANY = "That is more than I can take just now. Please send it again in {seconds} s."
IDLE = "There is nothing to cancel."
CANCELLED = "Cancelled."
FAILED = "Something went wrong, and I could not finish. Reference: {run}"
WAITING = "I am waiting for somebody's decision, and will go on once it is made. /cancel stops this."
STUCK = "I cannot go on until whoever runs me has had a look. Reference: {run}"
BEHIND = "I will get to that once the open request is settled. /cancel stops both."
UNFIT = "That answer does not fit the question. Please reply to it again."
NOT_YOURS = "This is not yours to decide."
SETTLED = "This is no longer open."
CUT = "The rest is too long for a chat. Whoever runs me can see all of it in the console."

_CHOICES: dict[RequestKind, list[tuple[str, Any]]] = {
    RequestKind.APPROVAL: [("Approve", True), ("Deny", False)],
    RequestKind.DOUBT: [("It happened", "done"), ("Run it again", "retry"), ("It failed", "failed")],
}


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    plain = to_jsonable_python(value, fallback=str, bytes_mode="base64")
    return json.dumps(plain, ensure_ascii=False, indent=2)


def answer(output: Any) -> Outbound:
    return Outbound(("" if output is None else as_text(output).strip()) or "Done.")


def choices(request: Request) -> list[tuple[str, Any]]:
    """The label and the value of each button."""
    if request.kind is not RequestKind.QUESTION:
        return _CHOICES[request.kind]
    schema = request.schema or {}
    if schema.get("type") == "boolean":
        return [("Yes", True), ("No", False)]
    values = schema.get("enum", ())
    return [(as_text(each).strip() or '""', each) for each in values] if len(values) <= MAX_BUTTONS else []


def asking(request: Request, asker: str | None) -> Outbound:
    """The message for a request. `asker` is whose conversation it comes from, if that is not the reader's."""
    buttons = [(label, f"{request.id}:{index}") for index, (label, _) in enumerate(choices(request))]
    lines = [f"From the conversation with {asker}:" if asker else "", request.prompt]
    if request.kind is RequestKind.APPROVAL:
        lines += [f"Allow {request.tool}?", _exact(request.arguments)]
    elif request.kind is RequestKind.DOUBT:
        lines += [
            f"{request.tool} may or may not have happened. Check, then choose.",
            _exact(request.arguments),
        ]
    elif not buttons:
        schema = request.schema or {}
        form = "" if schema.get("type", "string") == "string" else f", in JSON that fits {json.dumps(schema)}"
        lines.append(f"Reply to this message to answer{form}.")
    return Outbound(
        "\n\n".join(filter(None, lines)) or "Choose.", buttons, request.kind is RequestKind.QUESTION
    )


def _exact(arguments: Any) -> str:
    """Arguments as JSON, with invisible and direction-changing characters escaped.

    Those could make one call look like another.
    """
    return "".join(
        json.dumps(each)[1:-1] if unicodedata.category(each) in ("Cf", "Zl", "Zp") else each
        for each in json.dumps(arguments, ensure_ascii=False, indent=2, default=repr)
    )


def parsed(request: Request, text: str) -> Any:
    """A typed reply, as the value that the question asks for."""
    schema = request.schema or {}
    labelled = {label.casefold(): value for label, value in choices(request)}
    if schema.get("type") == "string" and not labelled:
        return text
    try:
        if text.casefold() in labelled:
            return labelled[text.casefold()]
        return unrounded(read_json(text), schema)
    except (ValueError, RecursionError):
        return text


def split(message: Outbound, limit: int) -> list[Outbound]:
    """Messages of at most `limit` UTF-16 units. The last has the buttons, unless some text had to go."""
    text = re.sub("[\ud800-\udfff\0]", "\ufffd", message.text)
    parts = list[Outbound]()
    while text.strip():
        if len(parts) == MAX_PARTS:
            return [*parts[:-1], Outbound(CUT)]
        head = text[:limit].encode("utf-16-le")[: 2 * limit].decode("utf-16-le", "ignore")
        if head != text:
            breaks = (head.rfind(gap, len(head) // 2) + 1 for gap in ("\n\n", "\n", " "))
            head = head[: next(filter(None, breaks), len(head))]
        text = text[len(head) :]
        if head.strip():
            parts.append(Outbound(head))
    return [*parts[:-1], replace(message, text=parts[-1].text)] if parts else []
