"""Requests as the forms of MCP's elicitation, and filled forms as decisions. Nothing here does I/O.

A form is flat: its fields are strings, numbers, booleans and choices. Any other value is typed as JSON.
"""

import json
from typing import Any

from perdure.agents.arriving import read_json
from perdure.capabilities.mcp import meta
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.runtime.records import RequestKind
from perdure.serving.gateway.views import Json

# `approved` is required and has no default, as some clients accept a form that asks nothing by themselves.
_VERDICT = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean", "title": "Approve"},
        "reason": {"type": "string", "title": "If not, why"},
    },
    "required": ["approved"],
}
_FINDING = {
    "type": "object",
    "properties": {
        "outcome": {"type": "string", "title": "Outcome", "enum": ["done", "retry", "failed"]},
        "result": {"type": "string", "title": "If done, its result"},
    },
    "required": ["outcome"],
}

_ANSWER = "answer"
"""The one field of a question whose type has no fields of its own."""
_SCALARS = ("string", "number", "integer", "boolean")
_FORMATS = ("date", "date-time", "email", "uri")
_KEYWORDS = (
    *("type", "title", "description", "default", "enum", "enumNames", "oneOf"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"),
)
"""Those that a form's field may have. The run checks the others, and asks again if it must."""


def form(request: Json, problem: str = "") -> Json:
    """The `elicitation/create` for a request. `problem` is what was wrong with the last reply."""
    if request["kind"] == RequestKind.QUESTION:
        message = request["prompt"]
        schema = _Question(request["schema"]).schema()
    elif request["kind"] == RequestKind.APPROVAL:
        message = f"{request['prompt']}\n{request['agent']} asks to call {_call(request)}"
        schema = _VERDICT
    else:
        message = f"{request['prompt']}\nThe call was {_call(request)}"
        schema = _FINDING
    params = {"mode": "form", "message": f"{problem}\n{message}".strip(), "requestedSchema": schema}
    marks = {} if request["to"] else {"_meta": {meta.FOR_OWNERS: True}}
    return {"method": "elicitation/create", "params": {**params, **marks}}


def fits_a_form(request: Json) -> bool:
    """MCP forbids asking for a secret in a form, as the client would see it."""
    return not _has_secret(request["schema"])


def decision(run: Json, request: Json, action: str, content: Json) -> tuple[str, Json] | None:
    """The gateway's method and parameters for a reply to a form. None leaves the request open."""
    id = request["id"]
    match request["kind"], action:
        case RequestKind.APPROVAL, "accept" if content.get("approved") is True:
            return "requests.approve", {"id": id}
        case RequestKind.APPROVAL, "accept" if content.get("approved") is not False:
            raise InvalidInput("The field approved is neither true nor false.")
        case RequestKind.APPROVAL, "accept" | "decline":
            return "requests.deny", {"id": id, "reason": content.get("reason") or ""}
        case RequestKind.QUESTION, "accept":
            return "requests.answer", {"id": id, "value": _Question(request["schema"]).answer(content)}
        case RequestKind.QUESTION, "decline":
            return "runs.cancel", {"id": run["id"], "reason": "Its question was declined."}
        case RequestKind.DOUBT, "accept":
            result = _from_text(content.get("result") or None)
            return "requests.resolve", {"id": id, "outcome": content.get("outcome"), "result": result}
    return None


def _call(request: Json) -> str:
    """A call as a person is shown it. A character that could hide or reorder others is escaped."""
    text = json.dumps(request["arguments"], ensure_ascii=False)
    shown = "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)
    return f"{request['tool']} with {shown}"


class _Question:
    """The fields of a question's form, from the JSON Schema of its answer."""

    def __init__(self, schema: Json) -> None:
        self._definitions: Json = schema.get("$defs", {})
        self._is_record = bool(schema.get("properties"))
        self._fields: Json = schema["properties"] if self._is_record else {_ANSWER: schema}
        self._needed = schema.get("required", []) if self._is_record else [_ANSWER]

    def schema(self) -> Json:
        properties = {name: self._flat(each) or self._as_json(each) for name, each in self._fields.items()}
        required = [name for name in self._needed if not _takes_null(self._fields[name])]
        return {"type": "object", "properties": properties, "required": required}

    def answer(self, content: Json) -> Any:
        answer = {}
        for name, field in self._fields.items():
            if (given := content.get(name)) is not None:
                answer[name] = given if self._flat(field) else _from_text(given)
            elif name in self._needed:
                if not _takes_null(field):
                    raise InvalidInput(f"The field {name} is empty. Fill it in.")
                answer[name] = None
        return answer if self._is_record else answer[_ANSWER]

    def _flat(self, schema: Json) -> Json | None:
        """The form's field for this type, if a form has one."""
        schema = self._plain(schema)
        field = {key: schema[key] for key in _KEYWORDS if schema.get(key) is not None}
        if schema.get("format") in _FORMATS:
            field["format"] = schema["format"]
        if schema.get("type") == "array":
            choices = self._choices(schema.get("items", {}))
            return {**field, "items": choices} if choices else None
        if "enum" in field and schema.get("type") != "string":
            return None
        if not schema:  # any value will do
            return {"type": "string"}
        return field if schema.get("type") in _SCALARS else None

    def _choices(self, items: Json) -> Json | None:
        """The items of a field in which several choices can be ticked."""
        if "anyOf" in items and all({"const", "title"} <= each.keys() for each in items["anyOf"]):
            return {"anyOf": items["anyOf"]}
        items = self._plain(items)
        is_choice = items.get("type") == "string" and "enum" in items
        return {"type": "string", "enum": items["enum"]} if is_choice else None

    def _plain(self, schema: Json) -> Json:
        """The type without its reference or its `| None`, and with a constant as a single choice."""
        options = [each for each in schema.get("anyOf", ()) if each.get("type") != "null"]
        if len(options) == 1:
            schema = {**options[0], **schema}
        if "$ref" in schema:
            schema = {**self._definitions.get(schema["$ref"].rpartition("/")[2], {}), **schema}
        return {**schema, "enum": [schema["const"]]} if "const" in schema else schema

    def _as_json(self, schema: Json) -> Json:
        whole = {**schema, "$defs": self._definitions} if self._definitions else schema
        return {"type": "string", "description": f"JSON that fits {json.dumps(whole, ensure_ascii=False)}"}


def _takes_null(schema: Json) -> bool:
    return {"type": "null"} in schema.get("anyOf", ())


def _from_text(given: Any) -> Any:
    """What a person has typed: JSON if it is JSON, or else text."""
    try:
        return read_json(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return given


def _has_secret(schema: Any) -> bool:
    if isinstance(schema, dict):
        return schema.get("writeOnly") is True or any(map(_has_secret, schema.values()))
    return isinstance(schema, list) and any(map(_has_secret, schema))
