"""The OpenAPI document, made from the table."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from perdure.serving.gateway import METHODS, results
from perdure.serving.gateway.errors import CODES
from perdure.serving.gateway.table import STREAM, Method
from perdure.serving.http.routes import PREFIX, WITH_BODY

Json = dict[str, Any]


def document(app: FastAPI) -> Json:
    """Describe the table's methods. Routes that others have added to the app are described by FastAPI."""
    whole = get_openapi(title="Perdure", version=version("perdure"), routes=app.routes)
    methods = [*METHODS.values(), STREAM]
    kinds: dict[Any, None] = dict.fromkeys(
        [results.Failure, *(each.params for each in methods), *(each.result for each in methods)]
    )
    refs, found = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {kind: refs[kind, "validation"] for kind in kinds}
    for method in methods:
        taken = found["$defs"][schemas[method.params]["$ref"].rpartition("/")[2]]
        operation = _operation(method, taken, schemas[method.result], schemas[results.Failure])
        whole.setdefault("paths", {}).setdefault(PREFIX + method.path, {})[method.verb.lower()] = operation
    components = whole.setdefault("components", {})
    components.setdefault("schemas", {}).update(found["$defs"])
    components.setdefault("securitySchemes", {})["token"] = {"type": "http", "scheme": "bearer"}
    return whole


def _operation(method: Method, taken: Json, result: Json, failure: Json) -> Json:
    fields = taken.get("properties", {})
    required = taken.get("required", [])
    in_path = [name for name in fields if f"{{{name}}}" in method.path]
    rest = {name: schema for name, schema in fields.items() if name not in in_path}
    parameters = [{"name": name, "in": "path", "required": True, "schema": fields[name]} for name in in_path]
    media = "application/json"
    if method is STREAM:
        data = {"type": "string", "contentMediaType": media, "contentSchema": {"anyOf": [result, failure]}}
        frame = {"id": {"type": "string"}, "event": {"type": "string"}, "data": data}
        media = "text/event-stream"
        result = {"type": "object", "properties": frame}
    operation: Json = {
        "operationId": method.name,
        "summary": method.summary,
        "description": f"It needs {method.trust} trust.",
        "tags": [method.name.partition(".")[0]],
        "security": [{"token": []}],
        "parameters": parameters,
        "responses": {
            "200": {"description": "Done.", "content": {media: {"schema": result}}},
            **{
                str(status): {
                    "description": "An error.",
                    "content": {"application/json": {"schema": failure}},
                }
                for status, _ in CODES.values()
            },
        },
    }
    if method.verb in WITH_BODY:
        needed = [name for name in required if name in rest]
        body = {"type": "object", "properties": rest, "required": needed, "additionalProperties": False}
        operation["requestBody"] = {
            "required": bool(needed),
            "content": {"application/json": {"schema": body}},
        }
    else:
        parameters += [
            {"name": name, "in": "query", "schema": _never_null(each)} for name, each in rest.items()
        ]
    return operation


def _never_null(schema: Json) -> Json:
    """The schema of a query parameter. A URL has no null: the parameter is left out instead."""
    if "anyOf" not in schema:
        return schema
    return {**schema["anyOf"][0], **{key: schema[key] for key in schema if key not in ("anyOf", "default")}}
