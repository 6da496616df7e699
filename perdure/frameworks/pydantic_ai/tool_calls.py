"""A call of any of the agent's tools as one of our tool calls.

A tool may do more than return: it can queue messages, emit events and change a capability's state. Pydantic
AI collects those for an engine, but only around the tools of a function toolset that has an id, and it then
hides the tool's error, which the runtime must see to judge whether the call is in doubt. So each call is
wrapped in a call of one such toolset, the *carrier*, whose own result holds only what was collected.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai import Agent, ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolFailed, ToolReturn
from pydantic_ai.durable_exec import DurableOperation, ToolsetCallToolParams, durable_unit_scope
from pydantic_ai.messages import FileUrl, MultiModalContent, UploadedFile
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import (
    AbstractToolset,
    FunctionToolset,
    ToolsetTool,
    WrapperToolset,
)
from pydantic_ai.usage import RunUsage
from pydantic_core import to_jsonable_python

from perdure.agents.guest import CallFailed, CallResult
from perdure.agents.guest_tools import Arguments
from perdure.agents.threads import run_in_thread
from perdure.agents.values import explain
from perdure.frameworks.pydantic_ai.current import current
from perdure.frameworks.pydantic_ai.inner_agents import charge_unless_watched
from perdure.frameworks.pydantic_ai.messages import as_binary, as_block
from perdure.frameworks.pydantic_ai.remote_tools import ANY_ARGUMENTS, RemoteToolset, is_remote
from perdure.kernel.core.errors import InvalidInput, NotExecuted

_TOOL_RETURN: TypeAdapter[ToolReturn[Any]] = TypeAdapter(ToolReturn)
_ATTACHMENT: TypeAdapter[Any] = TypeAdapter(MultiModalContent)
_USAGE: TypeAdapter[RunUsage] = TypeAdapter(RunUsage)

_NOTHING_COLLECTED = {"kind": "tool_return", "result": None}
"""The carrier's usual result, which is not worth storing. Pydantic AI promises that this stays loadable."""


def recorded(toolset: AbstractToolset[Any], carrier: AbstractToolset[Any]) -> AbstractToolset[Any]:
    """`carrier` is `CARRIER` as Pydantic AI has wrapped it."""

    def for_the_body(leaf: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return RemoteToolset(leaf) if is_remote(leaf) else leaf

    return _RecordedCalls(toolset.visit_and_replace(for_the_body), carrier)


@dataclass
class _RecordedCalls(WrapperToolset[Any]):
    carrier: AbstractToolset[Any]

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self.wrapped.get_tools(ctx)
        current().tools.update(tools)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        call = _Call(self.wrapped, name, tool_args, ctx, tool)
        await self.carrier.call_tool(name, {"call": call}, ctx, _CARRIERS_TOOL)
        return call.result()


class _Carrier(FunctionToolset[Any]):
    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> None:
        await tool_args["call"].execute(ctx)


CARRIER = _Carrier(id="perdure")
_CARRIERS_TOOL = ToolsetTool(
    toolset=CARRIER, tool_def=ToolDefinition(name="carry"), max_retries=0, args_validator=ANY_ARGUMENTS
)


async def carry(operation: DurableOperation[Any, Any, Any], params: ToolsetCallToolParams) -> Any:
    """The carrier's operation."""
    call: _Call = params.tool_args["call"]
    await call.record(operation, params)
    return operation.result_codec.load(call.outcome.extra.get("collected", _NOTHING_COLLECTED))


class _Call:
    outcome: CallResult | CallFailed

    def __init__(
        self,
        toolset: AbstractToolset[Any],
        name: str,
        arguments: dict[str, Any],
        ctx: RunContext[Any],
        tool: ToolsetTool[Any],
    ) -> None:
        self._toolset = toolset
        self._name = name
        self._valid = arguments
        self._data = to_jsonable_python(arguments, bytes_mode="base64", fallback=str)
        self._ctx = ctx
        self._tool = tool
        self._run = current()

    # In the body.

    async def record(self, operation: DurableOperation[Any, Any, Any], params: ToolsetCallToolParams) -> None:
        id = self._ctx.tool_call_id or ""
        try:
            self.outcome = await self._run.ctx.call(
                self._name,
                self._data,
                partial(self._attempt, operation, params),
                call_id=id,
                validate=self._validate,
                needs_approval=self._ctx.tool_call_approved and id in self._run.unapproved,
            )
        except CallFailed as failure:
            self.outcome = failure

    def result(self) -> Any:
        """What the tool returned, or else its error, as Pydantic AI expects them."""
        outcome = self.outcome
        if "usage" in outcome.extra:
            self._ctx.usage.incr(_USAGE.validate_python(outcome.extra["usage"]))
        if isinstance(outcome, CallResult):
            return _restored(outcome)
        match outcome.extra.get("signal"):
            case "retry":
                raise ModelRetry(outcome.message) from outcome
            case "approval":
                raise ApprovalRequired(outcome.extra["metadata"])
            case "deferred":
                raise CallDeferred(outcome.extra["metadata"], kind=outcome.extra["kind"])
            case "failed":
                raise ToolFailed(outcome.message)
        if outcome.raised:
            raise outcome
        raise ToolFailed(f"{outcome.type}: {outcome.message}")

    # On the worker's loop.

    def _validate(self, stored: Arguments) -> Arguments:
        """An argument is validated again only if a person has changed it, or a default was drawn anew."""
        if stored == self._data:
            return dict(self._valid)
        try:
            valid = self._tool.args_validator.validate_python(stored, context=self._ctx.validation_context)
        except ValidationError as error:
            raise InvalidInput(explain(error)) from None
        unchanged = [name for name in self._data if name in stored and stored[name] == self._data[name]]
        return {**valid, **{name: self._valid[name] for name in unchanged}}

    async def _attempt(
        self,
        operation: DurableOperation[Any, Any, Any],
        params: ToolsetCallToolParams,
        arguments: Arguments,
        extra: dict[str, Any],
    ) -> Any:
        self._arguments = dict(arguments)
        self._error: Exception | None = None
        self._value: Any = None
        # With a count of its own, so that what the tool's own agents use can be told from the rest.
        before = copy(params.ctx.usage)
        ctx = replace(params.ctx, usage=copy(before))
        with durable_unit_scope(), Agent.using_thread_executor(_ToolThreads()):
            collected = operation.result_codec.dump(await operation.handler(replace(params, ctx=ctx)))
        if collected != _NOTHING_COLLECTED:
            extra["collected"] = collected
        if ctx.usage != before:
            used = ctx.usage - before
            charge_unless_watched(used)
            extra["usage"] = _USAGE.dump_python(used, mode="json")
        if self._error:
            raise _noted(self._error, extra)
        return _storable(self._value, extra)

    async def execute(self, ctx: RunContext[Any]) -> None:
        try:
            self._value = await self._toolset.call_tool(self._name, self._arguments, ctx, self._tool)
        except Exception as error:
            self._error = error


class _ToolThreads(Executor):
    """Runs sync tools in the worker's own pool, which keeps track of those that outlive their call."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        work = run_in_thread(partial(fn, *args, **kwargs))
        return asyncio.run_coroutine_threadsafe(work, asyncio.get_running_loop())


def _noted(error: Exception, extra: dict[str, Any]) -> Exception:
    """Note which of Pydantic AI's signals an error is, and give the error for the runtime to judge."""
    if isinstance(error, ModelRetry | ValidationError):
        extra["signal"] = "retry"
    elif isinstance(error, ToolFailed):
        extra["signal"] = "failed"
    elif isinstance(error, CallDeferred):
        extra.update(signal="deferred", kind=error.kind, metadata=to_jsonable_python(error.metadata))
    elif isinstance(error, ApprovalRequired):
        extra.update(signal="approval", metadata=to_jsonable_python(error.metadata))
        return NotExecuted("The tool asked for approval first.")
    return error


def _storable(value: Any, extra: dict[str, Any]) -> Any:
    """What the model is to be shown. The rest of a `ToolReturn` goes in `extra`."""
    if isinstance(value, ToolReturn):
        extra["return"] = _TOOL_RETURN.dump_python(replace(value, return_value=None), mode="json")
        value = value.return_value
    items = value if isinstance(value, list) else [value]
    if links := [index for index, each in enumerate(items) if isinstance(each, FileUrl | UploadedFile)]:
        extra["links"] = links
    items = [
        _ATTACHMENT.dump_python(each, mode="json") if index in links else as_block(each)
        for index, each in enumerate(items)
    ]
    return items if isinstance(value, list) else items[0]


def _restored(result: CallResult) -> Any:
    links = result.extra.get("links", ())
    items = [
        _ATTACHMENT.validate_python(each) if index in links and isinstance(each, dict) else as_binary(each)
        for index, each in enumerate(result.value if isinstance(result.value, list) else [result.value])
    ]
    value = items if isinstance(result.value, list) else items[0]
    if result.note:
        note = f"[{result.note}]"
        value = f"{value}\n{note}" if isinstance(value, str) else [*items, note]
    if "return" in result.extra:
        return replace(_TOOL_RETURN.validate_python(result.extra["return"]), return_value=value)
    return value
