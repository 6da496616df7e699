"""What a remote agent has said, as a tool's result or as a question."""

import json
from typing import Any

from perdure.capabilities.a2a.parts import Json, value_in
from perdure.kernel.core.content import File, Image, Text

MAX_TEXT = 8000
"""The characters that are kept of a question, or of the reason for a failure: a few pages."""


def of_message(message: Json) -> Any:
    return _one_value([value_in(each) for each in message.get("parts", ())])


def of_task(task: Json) -> Any:
    """Its artifacts. An agent that makes none answers with its last message."""
    if artifacts := task.get("artifacts"):
        return _one_value([value for each in artifacts for value in _of_artifact(each)])
    last: Json = task["status"].get("message") or next(reversed(task.get("history", ())), {})
    return None if last.get("role") == "ROLE_USER" else of_message(last)


def _of_artifact(artifact: Json) -> list[Any]:
    """A server keeps streamed text as a part for each chunk, which may end in the middle of a word."""
    parts: list[Json] = []
    for part in artifact.get("parts", ()):
        if parts and _is_plain_text(part) and _is_plain_text(parts[-1]):
            parts[-1] = {"text": parts[-1]["text"] + part["text"]}
        else:
            parts.append(part)
    return [value_in(each) for each in parts]


def _is_plain_text(part: Json) -> bool:
    return "text" in part and isinstance(value_in(part), str)


def _one_value(values: list[Any]) -> Any:
    if len(values) <= 1:
        return values[0] if values else None
    if all(isinstance(each, str) for each in values):
        return "\n".join(values)
    if not any(isinstance(each, Image | File) for each in values):
        return values
    return [each if isinstance(each, Image | File) else Text(_as_text(each)) for each in values]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def text_of(message: Json) -> str:
    """A status message in words, without its files or the schema of its answer."""
    values = [value_in(each) for each in message.get("parts", ())]
    shown = [each for each in values if not (isinstance(each, Image | File) or _holds_schema(each))]
    return "\n".join(map(_as_text, shown))[:MAX_TEXT]


def schema_in(message: Json) -> Json:
    """The JSON Schema of a question's answer. A2A has no field for it, so few agents send one."""
    values = map(value_in, message.get("parts", ()))
    return next((each["schema"] for each in values if _holds_schema(each)), {"type": "string"})


def _holds_schema(value: Any) -> bool:
    """It must have the shape that the check of an answer relies on, as it comes from outside."""
    if not (isinstance(value, dict) and list(value) == ["schema"] and isinstance(value["schema"], dict)):
        return False
    choices = value["schema"].get("enum", [])
    required = value["schema"].get("required", [])
    return (
        isinstance(choices, list)
        and isinstance(required, list)
        and all(isinstance(each, str) for each in required)
    )
