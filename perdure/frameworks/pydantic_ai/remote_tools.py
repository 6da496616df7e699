"""Toolsets that may reach outside even to list their tools: MCP servers, factories and users' own classes.

The body never touches one. It gets a recorded list, and each listing or call opens the toolset anew.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai import ApprovalRequired, ModelRetry, RunContext, ToolFailed
from pydantic_ai.messages import InstructionPart
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ExternalToolset, FunctionToolset, ToolsetTool

from perdure.agents.values import explain, resolved
from perdure.capabilities.mcp.failures import reported_failure
from perdure.frameworks.pydantic_ai.current import current
from perdure.kernel.core.errors import NotExecuted, OutcomeUnknown

ANY_ARGUMENTS: Any = TypeAdapter(dict[str, Any]).validator


@dataclass
class _Listing:
    tools: list[tuple[ToolDefinition, int]]
    """Each with its `max_retries`."""
    instructions: list[str | InstructionPart]


_LISTING = TypeAdapter(_Listing)


def is_remote(leaf: AbstractToolset[Any]) -> bool:
    return not isinstance(leaf, FunctionToolset | ExternalToolset)


class RemoteToolset(AbstractToolset[Any]):
    def __init__(self, toolset: AbstractToolset[Any]) -> None:
        self._toolset = toolset
        self._listing = _Listing([], [])

    @property
    def id(self) -> str | None:
        return self._toolset.id

    @property
    def label(self) -> str:
        return self._toolset.label

    @asynccontextmanager
    async def _opened(self, ctx: RunContext[Any]) -> AsyncIterator[AbstractToolset[Any]]:
        async with await self._toolset.for_run(ctx) as toolset:
            yield await toolset.for_run_step(ctx)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        # By its class, as an id may be made from a URL, which a deploy can change.
        name = type(self._toolset).__name__
        listed = await current().ctx.compute(name, partial(self._list, ctx), default=None)
        self._listing = _LISTING.validate_python(listed) if listed else _Listing([], [])
        return {
            each.name: ToolsetTool(
                toolset=self, tool_def=each, max_retries=retries, args_validator=ANY_ARGUMENTS
            )
            for each, retries in self._listing.tools
        }

    async def _list(self, ctx: RunContext[Any]) -> Any:
        async with self._opened(ctx) as toolset:
            tools = await toolset.get_tools(ctx)
            said = await toolset.get_instructions(ctx) or []
        instructions = [said] if isinstance(said, str | InstructionPart) else list(said)
        listing = _Listing([(each.tool_def, each.max_retries) for each in tools.values()], instructions)
        return _LISTING.dump_python(listing, mode="json", exclude_defaults=True)

    async def get_instructions(self, ctx: RunContext[Any]) -> list[str | InstructionPart] | None:
        return self._listing.instructions or None

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        """This runs inside a recorded call."""
        async with AsyncExitStack() as stack:
            try:
                toolset = await stack.enter_async_context(self._opened(ctx))
                real = await toolset.get_tool_for_tool_def(tool.tool_def, ctx)
            except Exception as error:
                raise NotExecuted(f"{name} could not be reached. {type(error).__name__}: {error}") from None
            arguments = await _validated(real, tool_args, ctx)
            try:
                return await toolset.call_tool(name, arguments, ctx, replace(real, tool_def=tool.tool_def))
            except (ModelRetry, ToolFailed) as error:
                # An MCP server reports in words that it has lost the system behind it.
                if isinstance(unknown := reported_failure(error.message), OutcomeUnknown):
                    raise unknown from error
                raise


async def _validated(tool: ToolsetTool[Any], arguments: dict[str, Any], ctx: RunContext[Any]) -> Any:
    try:
        valid = tool.args_validator.validate_python(arguments, context=ctx.validation_context)
    except ValidationError as error:
        raise NotExecuted(f"The arguments are not valid: {explain(error)}") from None
    if tool.args_validator_func:
        await resolved(tool.args_validator_func(ctx, **valid))
    if tool.tool_def.kind == "unapproved" and not ctx.tool_call_approved:  # it was listed without that
        raise ApprovalRequired
    return valid
