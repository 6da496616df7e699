"""Builds the graph, and runs it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import is_dataclass
from functools import partial
from typing import Any, NamedTuple

from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    SummarizationMiddleware,
)
from langchain_core.messages import messages_from_dict, messages_to_dict
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as make_tool
from langsmith import tracing_context
from pydantic import BaseModel

from perdure.agents.foreign.langchain import LangChainTool
from perdure.agents.guest import Adapter, GuestContext, RunDeps
from perdure.frameworks.foreign_calls import as_data
from perdure.frameworks.langchain import refusals
from perdure.frameworks.langchain.conversation import Conversation
from perdure.frameworks.langchain.inner_agents import watched_config
from perdure.frameworks.langchain.messages import to_ours
from perdure.frameworks.langchain.model import ModelCall, spec_of
from perdure.frameworks.langchain.tools import INTERRUPT, ToolCall
from perdure.frameworks.unanswered import without_unanswered
from perdure.infrastructure.providers.pricing import Price
from perdure.kernel.core.errors import ConfigError, Stopped
from perdure.kernel.tools.tool import ToolSpec


class _Run(NamedTuple):
    ctx: GuestContext
    conversation: Conversation


_RUN: ContextVar[_Run] = ContextVar("perdure_langchain_run")


def adapt(agent: Any, name: str | None, price: Price | None, arguments: dict[str, Any]) -> Adapter:
    if agent is not create_agent:
        raise ConfigError(f"durable() was given {agent!r}. Of LangChain's, give the function create_agent.")
    refusals.check_arguments(arguments)
    return LangChain(name, price, arguments)


class LangChain:
    """The `Adapter`."""

    description = ""

    def __init__(self, name: str | None, price: Price | None, arguments: Mapping[str, Any]) -> None:
        self.name = name
        self.subagents: Mapping[str, Adapter] = {}
        theirs = list(arguments.get("middleware", ()))
        given = [
            each if isinstance(each, BaseTool | dict) else make_tool(each)
            for each in arguments.get("tools") or ()
        ]
        tools = [*given, *(tool for each in theirs for tool in getattr(each, "tools", ()))]
        recorder = _Recorder(tools, theirs, price)
        self.tools: Sequence[ToolSpec] = list(recorder.specs.values())
        # Middleware may add tools as the agent runs.
        self.has_more_tools = any(
            refusals.overrides(each, "awrap_tool_call") for each in theirs if not _is_review(each)
        )
        self._is_typed = arguments.get("response_format") is not None
        self.output = _output_type(arguments["response_format"]) if self._is_typed else str
        hooks = ("before_agent", "abefore_agent", "before_model", "abefore_model")
        self._is_guarded = any(refusals.overrides(each, hook) for each in theirs for hook in hooks)
        middleware = [*(_recorded(each) for each in theirs if not _is_review(each)), recorder]
        self._graph = create_agent(**{**arguments, "tools": given, "middleware": middleware})

    def deps_from(self, given: RunDeps) -> RunDeps:
        """LangGraph would make this object of a dict itself, and tools' changes to it would go unseen."""
        schema: Any = self._graph.context_schema
        is_class = isinstance(schema, type) and (issubclass(schema, BaseModel) or is_dataclass(schema))
        if is_class and isinstance(given.value, dict):
            return RunDeps(schema(**given.value), is_shared=False)
        return given

    async def run(self, ctx: GuestContext) -> Any:
        history = without_unanswered(ctx.history) if self._is_guarded else ctx.history
        conversation = Conversation([*history, ctx.opening()])
        _RUN.set(_Run(ctx, conversation))
        input: Any = {"messages": conversation.messages}
        with tracing_context(enabled=False):  # every replay would send its spans again
            state = await self._graph.ainvoke(
                input, {"configurable": {"thread_id": ctx.meta.thread}}, context=ctx.deps
            )
        if "__interrupt__" in state:
            raise ConfigError(f"Middleware of agent {self.name} called interrupt(), which {INTERRUPT}")
        await ctx.answered([to_ours(each) for each in state["messages"]])
        last = state["messages"][-1]
        if not self._is_typed:
            return str(last.text)
        if state.get("structured_response") is None:
            raise Stopped(f"Agent {self.name} ended without its structured response.", "invalid_output")
        return state["structured_response"]


class _Recorder(AgentMiddleware[Any, Any, Any]):
    def __init__(self, tools: Sequence[Any], theirs: Sequence[Any], price: Price | None) -> None:
        self.specs = {id(tool): spec_of(tool) for tool in tools}
        self._known = tools  # so that their ids stay theirs
        self._adapters = {id(tool): LangChainTool(tool) for tool in tools if isinstance(tool, BaseTool)}
        self._reviews = [each.interrupt_on for each in theirs if _is_review(each)]
        self._price = price
        self._has_fallback = any(isinstance(each, ModelFallbackMiddleware) for each in theirs)

    async def awrap_model_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        ctx, conversation = _RUN.get()
        changes = conversation.changes(request.state["messages"])
        call = ModelCall(ctx, request, self.specs, self._price, not self._has_fallback, changes)
        return await handler(request.override(model=call.stand_in()))

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        if request.tool is None:  # LangChain tells the model that there is no such tool
            return await handler(request)
        ctx, conversation = _RUN.get()
        rules = [each[request.tool.name] for each in self._reviews if request.tool.name in each]
        needs_approval = any(rule.get("when") is None or rule["when"](request) for rule in rules)
        tool = self._adapters.get(id(request.tool)) or LangChainTool(request.tool)
        call = ToolCall(ctx, request, tool, needs_approval)
        output = await handler(request.override(tool=call.stand_in()))
        conversation.note([call.message] if call.message else [])
        return output


def _is_review(middleware: Any) -> bool:
    """Its interrupts become approvals. A subclass may decide otherwise, so it is left as it is."""
    return type(middleware) is HumanInTheLoopMiddleware


def _recorded(middleware: Any) -> Any:
    """The middleware, or a copy of one that calls a model of its own to summarize."""
    if not isinstance(middleware, SummarizationMiddleware):
        return middleware

    async def abefore_model(state: Any, runtime: Any) -> Any:
        ctx = _RUN.get().ctx

        async def summarize() -> Any:
            hook = RunnableLambda(partial(middleware.abefore_model, runtime=runtime))
            update: Any = await hook.ainvoke(state, watched_config({}))
            return update and as_data(messages_to_dict(update["messages"]))

        messages = await ctx.compute("summary", summarize, default=None)
        return messages and {"messages": messages_from_dict(messages)}

    copied = copy(middleware)
    vars(copied)["abefore_model"] = abefore_model
    return copied


def _output_type(response_format: Any) -> Any:
    is_strategy = type(response_format).__name__.endswith("Strategy")
    schema = response_format.schema if is_strategy else response_format
    return dict if isinstance(schema, dict) else schema
