"""A tool of LangChain's."""

import base64
import json
from functools import partial
from typing import Any, get_args, get_origin, get_type_hints

from langchain_core.messages import ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, Tool
from langchain_core.tools.base import TOOL_MESSAGE_BLOCK_TYPES, get_all_basemodel_annotations
from langchain_core.utils.function_calling import convert_to_openai_function
from pydantic import BaseModel

from perdure.agents.foreign.base import ForeignTool, attachment, fields_of, inline_attachment
from perdure.agents.middleware import Withheld
from perdure.agents.threads import run_in_thread
from perdure.kernel.core.content import File, Image, Text
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.tools.tool import ToolContext


class ToolError(Exception):
    """The tool returned a `ToolMessage` whose status is "error"."""


class LangChainTool(ForeignTool):
    def __init__(self, tool: BaseTool) -> None:
        self.name = tool.name
        self.description = tool.description
        self.schema = convert_to_openai_function(tool)["parameters"]
        self.tool = tool.model_copy(update={"handle_tool_error": False, "handle_validation_error": False})
        if isinstance(tool, StructuredTool | Tool):
            self.blocking = tool.coroutine is None
        else:
            self.blocking = type(tool)._arun is BaseTool._arun
        self.injected = {name: kind for name, kind in _hints(tool).items() if _is_runtime(kind)}
        """The parameters that a model is not asked for, with their annotations."""
        shown = tool.tool_call_schema
        if isinstance(shown, dict) or (isinstance(tool, Tool) and not tool.args_schema):
            return
        whole = tool.get_input_schema()
        asked = get_all_basemodel_annotations(shown)
        self.injected |= {
            name: kind for name, kind in get_all_basemodel_annotations(whole).items() if name not in asked
        }
        # Only the whole model has the tool's validators, but it would miss what is injected.
        model = shown if self.injected else whole
        if issubclass(model, BaseModel):
            self.parse = lambda arguments: fields_of(model.model_validate(arguments))

    def check(self) -> None:
        for name, kind in self.injected.items():
            if not (_is_runtime(kind) or _is_call_id(kind)):
                raise ConfigError(
                    f"Tool {self.name} has the injected parameter {name}, for which an Agent has no value. "
                    "Take a ToolRuntime, whose context is connect(deps=...), or use perdure.durable."
                )

    async def call(self, ctx: ToolContext[Any], arguments: dict[str, Any]) -> Any:
        injected = {
            name: ctx.idempotency_key if _is_call_id(kind) else _runtime(ctx)
            for name, kind in self.injected.items()
        }
        # With a call's id, LangChain would make text of the result.
        call_id = ctx.idempotency_key if any(map(_is_call_id, self.injected.values())) else None
        config = {"configurable": {"thread_id": ctx.thread}}
        return _result(await self.run({**arguments, **injected}, call_id, config))

    async def run(self, arguments: dict[str, Any], call_id: str | None, config: Any) -> Any:
        """Call the tool, with its injected arguments among the others."""
        given = arguments
        if call_id:
            given = {"type": "tool_call", "name": self.name, "args": arguments, "id": call_id}
        if self.blocking:
            result = await run_in_thread(partial(self.tool.invoke, given, config))
        else:
            result = await self.tool.ainvoke(given, config)
        if isinstance(result, ToolMessage) and result.status == "error":
            raise ToolError(result.text)
        return result


def _hints(tool: BaseTool) -> dict[str, Any]:
    """The annotations of the tool's function, which may take more than its `args_schema` lists."""
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
    try:
        return get_type_hints(function)
    except (NameError, TypeError):
        return {}


def _is_runtime(kind: Any) -> bool:
    return getattr(get_origin(kind) or kind, "__name__", "") == "ToolRuntime"


def _is_call_id(kind: Any) -> bool:
    return any(each is InjectedToolCallId or isinstance(each, InjectedToolCallId) for each in get_args(kind))


def _runtime(ctx: ToolContext[Any]) -> Any:
    from langgraph.prebuilt import ToolRuntime

    def write(update: Any) -> None:
        ctx.progress(update if isinstance(update, str) else json.dumps(update, default=str))

    return ToolRuntime(
        state={},
        context=ctx.deps,
        config={"configurable": {"thread_id": ctx.thread}},
        stream_writer=write,
        tool_call_id=ctx.idempotency_key,
        store=None,
    )


def _result(result: Any) -> Any:
    if isinstance(result, ToolMessage):
        result = result.content
    items = result if isinstance(result, list) else [result]
    if any(isinstance(each, ToolOutputMixin) for each in items):
        raise Withheld(
            "The call ran, so do not repeat it. It returned a Command, and an Agent has no graph for that."
        )
    if not (result and isinstance(result, list) and all(map(_is_block, result))):
        return result
    return [part(block) for block in result]


def _is_block(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in TOOL_MESSAGE_BLOCK_TYPES


def part(block: Any) -> Text | Image | File:
    """One of LangChain's content blocks as ours. One that we have no block for becomes its JSON."""
    match block:
        case str():
            return Text(block)
        case {"type": "text", "text": str(text)}:
            return Text(text)
        case {"base64": str(encoded), "mime_type": str(media_type)}:
            return attachment(base64.b64decode(encoded), media_type)
        case {"image_url": {"url": url}} if found := inline_attachment(url):
            return found
    return Text(json.dumps(block, ensure_ascii=False, default=str))
