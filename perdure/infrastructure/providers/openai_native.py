"""The items of the tools that OpenAI defines. Each one that the client runs has its own output item."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from perdure.kernel.core.content import ToolResult, ToolUse

# The field that holds the arguments.
CALLS = {"shell_call": "action", "apply_patch_call": "operation", "custom_tool_call": "input"}
# With nothing stored at OpenAI, a later request has only what the reply included.
RESULTS = {"code_interpreter": "code_interpreter_call.outputs", "file_search": "file_search_call.results"}


def includes(types: Iterable[object]) -> list[str]:
    wanted = [RESULTS[kind] for kind in map(str, types) if kind in RESULTS]
    return ["reasoning.encrypted_content", *wanted] if wanted else []


def is_client_call(item: Mapping[str, Any], items: Iterable[Mapping[str, Any]]) -> bool:
    """Whether the item is a native call that we must run. OpenAI itself runs a shell that has a container."""
    if item["type"] not in CALLS or (item.get("environment") or {}).get("type", "local") != "local":
        return False
    output = (f"{item['type']}_output", item.get("call_id"))
    return not any((each["type"], each.get("call_id")) == output for each in items)


def read_call(item: Mapping[str, Any]) -> tuple[str, object]:
    """The tool's name and its arguments."""
    if item["type"] == "custom_tool_call":
        return item["name"], {"input": item["input"]}
    given = item[CALLS[item["type"]]]
    return item["type"].removesuffix("_call"), {
        key: value for key, value in given.items() if value is not None
    }


def call_item(kind: str, call: ToolUse) -> dict[str, Any]:
    item = {"type": kind, "call_id": call.id}
    arguments = call.arguments or {}
    if kind == "custom_tool_call":
        return item | {"name": call.name, "input": arguments.get("input", "")}
    return item | {CALLS[kind]: arguments, "status": "completed"}


def output_fields(call: Mapping[str, Any], result: ToolResult) -> dict[str, Any]:
    """Where the output item of this call differs from a function's."""
    if call["type"] == "apply_patch_call":
        return {"status": "failed" if result.is_error else "completed", "output": result.text}
    if call["type"] == "shell_call":
        limit = call["action"].get("max_output_length")
        return {"output": _shell_output(result)} | ({"max_output_length": limit} if limit else {})
    return {}


def _shell_output(result: ToolResult) -> list[dict[str, Any]]:
    if result.is_error:
        return [_command("", result.text, 1)]
    with suppress(ValueError, TypeError, RecursionError):
        if commands := [_command(**each) for each in json.loads(result.text)]:
            return commands
    return [_command(result.text, "", 0)]


def _command(stdout: object, stderr: object, exit_code: object) -> dict[str, Any]:
    if not (isinstance(stdout, str) and isinstance(stderr, str) and isinstance(exit_code, int | None)):
        raise TypeError("not the result of a command")
    outcome = {"type": "timeout"} if exit_code is None else {"type": "exit", "exit_code": exit_code}
    return {"stdout": stdout, "stderr": stderr, "outcome": outcome}
