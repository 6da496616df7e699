"""A server's elicitation as a question, and a person's answer as its response."""

from collections.abc import Mapping
from typing import Any

from perdure.agents.json_schema import validated, validator
from perdure.capabilities.mcp import meta
from perdure.capabilities.mcp.server import Server
from perdure.kernel.core.errors import InvalidInput, PerdureError
from perdure.kernel.tools.pending import Resumed

MAX_MESSAGE = 4000
"""The characters of a server's message that a person is shown."""

Question = Mapping[str, Any]
"""An elicitation as the log keeps it: its `key`, its `message`, and a `url` or the `schema` of a form.

It has `for_owners` if it is not the caller's to answer.
"""


def question_from(server: Server, key: str, params: Any) -> Question:
    """`params` are an elicitation's, as a model of the SDK's or as data. Raises if they cannot be used."""
    if hasattr(params, "model_dump"):
        params = params.model_dump(by_alias=True, mode="json", exclude_none=True)
    if not isinstance(params, dict) or not isinstance(params.get("message"), str):
        raise PerdureError("The server asked for something other than a person's answer.")
    question: dict[str, Any] = {"key": key, "message": server.masked(params["message"])[:MAX_MESSAGE]}
    if params.get("_meta", {}).get(meta.FOR_OWNERS):
        question["for_owners"] = True
    if params.get("mode") == "url":
        url = str(params.get("url"))
        if not url.lower().startswith(("https://", "http://")) or not url.isprintable():
            raise PerdureError("The server asked for a visit to something other than a web page.")
        return {**question, "url": server.masked(url)}
    try:
        validator(params["requestedSchema"])
    except Exception as error:
        raise PerdureError(f"The server's form is unusable: {server.explain(error)[:200]}") from None
    return {**question, "schema": params["requestedSchema"]}


def wording(asker: str, question: Question) -> tuple[str, dict[str, Any]]:
    """The prompt, and the schema of the answer. The prompt says whose words these are."""
    prompt = f"{asker} asks: {question['message']}"
    if "url" in question:
        return f"{prompt}\nOpen {question['url']}\nHave you finished there? No declines.", {"type": "boolean"}
    form = question["schema"]
    required = [name for name in form.get("required", ()) if name not in _defaults(form)]
    return f"{prompt}\nAnswer null to decline.", {**form, "type": ["object", "null"], "required": required}


def response_to(question: Question, resumed: Resumed) -> dict[str, Any]:
    """What the server is told. Raises `InvalidInput` if the answer does not fit."""
    answer = resumed.answer
    if not resumed.answered:
        return {"action": "cancel"}
    if answer is None or answer is False:
        return {"action": "decline"}
    if "url" in question:
        return {"action": "accept"}
    if not isinstance(answer, dict):
        raise InvalidInput("Give a JSON object with the form's fields.")
    form = question["schema"]
    fields = form.get("properties", {})
    if unknown := [name for name in answer if name not in fields]:
        raise InvalidInput(f"The form has no field {unknown[0]!r}.")
    return {"action": "accept", "content": validated({**_defaults(form), **answer}, validator(form))}


def _defaults(form: Mapping[str, Any]) -> dict[str, Any]:
    fields = form.get("properties", {})
    return {
        name: field["default"]
        for name, field in fields.items()
        if isinstance(field, dict) and field.get("default") is not None
    }
