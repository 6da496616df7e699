"""A `Tool` of Pydantic AI's."""

import json
from collections.abc import Mapping
from copy import copy
from functools import partial
from typing import Any

from pydantic import BaseModel
from pydantic_ai import ApprovalRequired, BinaryContent, RunContext, RunUsage, Tool, ToolReturn
from pydantic_core import to_json

from perdure.agents.foreign.base import ForeignTool, attachment, before_the_call, fields_of
from perdure.agents.threads import run_in_thread
from perdure.agents.values import resolved
from perdure.kernel.core.content import File, Image, Text
from perdure.kernel.core.errors import ConfigError, NotExecuted
from perdure.kernel.tools.tool import ToolContext


class PydanticAITool(ForeignTool):
    def __init__(self, tool: Tool[Any]) -> None:
        self.name = tool.name
        self.description = tool.description or ""
        self.schema = tool.function_schema.json_schema
        self.timeout = tool.timeout
        self.blocking = not tool.function_schema.is_async
        self._tool = tool
        self._signature = copy(tool.function_schema)
        if self.blocking:  # Pydantic AI would run it in a thread that no worker knows of
            self._signature.function = self._in_thread
            self._signature.is_async = True
        if getattr(self._signature.validator, "title", "") != "any":  # as it is after `Tool.from_schema`
            self.parse = self._parse

    def check(self) -> None:
        if self._tool.sequential:
            raise ConfigError(
                f"Tool {self.name} has sequential=True, and an Agent runs a reply's calls at once. "
                "Take a lock in the tool instead, or use perdure.durable."
            )

    async def _in_thread(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self._tool.function_schema.function
        return await resolved(await run_in_thread(partial(function, *args, **kwargs)))

    def _validated(self, arguments: Mapping[str, Any]) -> Any:
        return self._signature.validator.validate_json(json.dumps(arguments))

    def _parse(self, arguments: dict[str, Any]) -> Mapping[str, Any]:
        values: dict[str, Any] = self._validated(arguments)
        if name := self._signature.single_arg_name:  # the schema is that of the function's one object
            return fields_of(values[name]) if isinstance(values[name], BaseModel) else {}
        return values

    async def needs_approval(self, arguments: Mapping[str, Any]) -> bool:
        return self._tool.requires_approval

    async def call(self, ctx: ToolContext[Any], arguments: dict[str, Any]) -> Any:
        no_model: Any = None
        context = RunContext(
            deps=ctx.deps,
            model=no_model,
            usage=RunUsage(),
            run_id=ctx.run_id,
            tool_name=self.name,
            tool_call_id=ctx.idempotency_key,
            tool_call_approved=self._tool.requires_approval,
        )
        with before_the_call():
            if await self._tool.prepare_tool_def(context) is None:
                raise NotExecuted(f"{self.name} is not available.")
            values = self._validated(arguments)
            if check := self._signature.adapt_args_validator(self._tool.args_validator):
                await resolved(check(context, **values))
        try:
            return _result(await self._signature.call(values, context))
        except ApprovalRequired:
            raise NotExecuted(
                f"{self.name} asked for approval as it ran. Give it requires_approval=True."
            ) from None


def _result(result: Any) -> Any:
    if isinstance(result, ToolReturn):
        if result.content is None:
            return _result(result.return_value)
        more = [result.content] if isinstance(result.content, str) else result.content
        return [_part(each) for each in (result.return_value, *more)]
    items = result if isinstance(result, list) else [result]
    return list(map(_part, items)) if any(isinstance(each, BinaryContent) for each in items) else result


def _part(item: Any) -> Text | Image | File:
    if isinstance(item, BinaryContent):
        return attachment(item.data, item.media_type)
    return Text(item if isinstance(item, str) else to_json(item).decode())
