"""How the adapters for LangChain and OpenAI Agents call a tool, and what they tell a model of the call."""

import json
from contextlib import suppress
from typing import Any

from pydantic_core import to_jsonable_python

from perdure.agents.content import Part
from perdure.agents.foreign.base import ForeignTool
from perdure.agents.guest import CallFailed, CallResult, GuestContext
from perdure.agents.guest_tools import Arguments, RunTool
from perdure.kernel.core.content import Text
from perdure.kernel.core.errors import InvalidInput


async def call_tool(
    ctx: GuestContext,
    tool: ForeignTool,
    arguments: Arguments,
    run: RunTool,
    call_id: str,
    needs_approval: bool,
) -> CallResult:
    """The arguments are recorded with their defaults, so that an approver and every attempt get the same."""
    with suppress(InvalidInput):  # the call fails for that, and is recorded
        arguments = tool.signature.validate(arguments)
    return await ctx.call(
        tool.name,
        arguments,
        run,
        call_id=call_id,
        validate=tool.signature.validate,
        typed=tool.signature.typed,
        needs_approval=needs_approval,
    )


def shown(result: CallResult) -> list[Part]:
    """What a model is shown of a result: text, images and files as they are, and other values as JSON."""
    value = result.value
    parts = list(value) if isinstance(value, list | tuple) else [value]
    if not (parts and all(isinstance(each, Part) for each in parts)):
        parts = [Text(value if isinstance(value, str) else json.dumps(as_data(value), ensure_ascii=False))]
    return [*parts, Text(f"\n[{result.note}]")] if result.note else parts


def shown_failure(failure: CallFailed) -> str:
    return f"{failure.type}: {failure.message}"


def as_data(value: Any) -> Any:
    """JSON data, with a string for whatever JSON cannot hold."""
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)
