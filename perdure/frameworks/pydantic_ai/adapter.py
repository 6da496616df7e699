"""Starts a Pydantic AI agent on a run's input and thread."""

import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property, reduce
from operator import or_
from typing import Any, NamedTuple, get_type_hints

from pydantic_ai import Agent, DeferredToolRequests, UsageLimits
from pydantic_ai.capabilities import AbstractCapability, ModelFallback
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.messages import ModelMessage, ModelRequest
from pydantic_ai.native_tools import AbstractNativeTool
from pydantic_ai.output import NativeOutput, PromptedOutput, TextOutput, ToolOutput
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    FunctionToolset,
    PrefixedToolset,
    RenamedToolset,
    WrapperToolset,
)

from perdure.agents.guest import Adapter, GuestContext, RunDeps
from perdure.frameworks.pydantic_ai import messages
from perdure.frameworks.pydantic_ai.callbacks import recorded_callbacks, with_recorded_callbacks
from perdure.frameworks.pydantic_ai.current import CURRENT, HostedRun
from perdure.frameworks.pydantic_ai.durability import Durability
from perdure.frameworks.pydantic_ai.model_calls import native_spec
from perdure.frameworks.pydantic_ai.remote_tools import is_remote
from perdure.frameworks.users_code import holds_users_code
from perdure.infrastructure.providers.pricing import Price
from perdure.kernel.core.errors import ConfigError, Stopped
from perdure.kernel.tools.tool import ToolSpec

logger = logging.getLogger("perdure")

RUN_ARGUMENTS = ("deps", "instructions", "metadata", "model", "model_settings", "usage_limits")
"""Those of `Agent.run` that `durable` passes on. The others belong to one run, or to the thread."""

_BY_OUR_BUDGET = UsageLimits(request_limit=None)
"""Its default of 50 requests would overrule `Budget(steps=)`."""


class PydanticAIAdapter:
    """The `Adapter`, which documents each member."""

    subagents: Mapping[str, Adapter] = {}

    def __init__(self, agent: Any, name: str | None, price: Price | None, arguments: dict[str, Any]) -> None:
        self._streams = bool(arguments.pop("stream", True))
        _check(agent, arguments)
        self._own_deps = RunDeps(arguments.pop("deps"), is_shared=True) if "deps" in arguments else None
        self._expects_deps = self._own_deps is None and agent.deps_type not in (object, type(None))
        self._agent: Agent[Any, Any] = agent
        self._price = price
        self._arguments = {"usage_limits": _BY_OUR_BUDGET, **arguments}
        self.name = name or agent.name
        self.description = agent.description or ""
        self.output = _output_type(agent.output_type)
        found = list(_tools_of(CombinedToolset(agent.toolsets)))
        native = agent.root_capability.get_native_tools()  # a function among them gives its tool in a run
        self.tools = [each.spec for each in found if each]
        self.tools += [native_spec(each) for each in native if isinstance(each, AbstractNativeTool)]
        self.parameters = {each.spec.name: each.parameters for each in found if each}
        self.has_more_tools = None in found or any(map(callable, native))
        self._has_fallback = any(isinstance(each, ModelFallback) for each in _capabilities(agent))

    @cached_property
    def runs_users_code(self) -> bool:
        agent = self._agent
        recorded: list[object] = [*recorded_callbacks(agent)]
        leaves: list[AbstractToolset[Any]] = []
        CombinedToolset(agent.toolsets).apply(leaves.append)
        for leaf in leaves:
            if isinstance(leaf, FunctionToolset):
                recorded += [tool.function for tool in leaf.tools.values()]
            elif is_remote(leaf):
                recorded.append(leaf)
        if type(agent.model).__module__.startswith("pydantic_ai.") and not hasattr(agent.model, "wrapped"):
            recorded.append(agent.model)
        # The deps reach the loop only through code that would be found here.
        return holds_users_code([agent, self._arguments], ["pydantic_ai", "pydantic_graph"], recorded)

    def check_context(self) -> None:
        if self._agent._override_active.get():
            raise ConfigError(
                f"A run of agent {self.name} would not see agent.override(...), and would use the real model "
                "and tools. Use perdure.testing.override(durable_agent, model=...), and connect(deps=...)."
            )

    def deps_from(self, given: RunDeps) -> RunDeps:
        return self._own_deps or given

    def _warn_once_of_no_deps(self) -> None:
        """It is no error, as the agent may never read them. If it does, its own error names only NoneType."""
        if self._expects_deps:
            self._expects_deps = False
            logger.warning(
                "Agent %s has a deps_type, but its deps are None. "
                "Give perdure.durable(agent, deps=...), or deps= to connect or your App.",
                self.name,
            )

    async def run(self, ctx: GuestContext) -> Any:
        if ctx.deps is None:
            self._warn_once_of_no_deps()
        CURRENT.set(HostedRun(ctx, self._price, self._streams, self._has_fallback))
        agent = with_recorded_callbacks(self._agent, self.output)
        arguments = {"deps": ctx.deps, **self._arguments}
        prompt = messages.prompt_of(ctx.opening())
        # With any executor, sync callbacks go to the body's loop, which runs them at once.
        with agent.using_thread_executor(Executor()):
            result = await agent.run(
                prompt,
                message_history=await _history(agent, ctx, prompt, arguments),
                capabilities=[] if Durability.from_agent(agent) else [Durability(name=self.name)],
                run_id=ctx.meta.run_id,
                conversation_id=ctx.meta.thread,
                infer_name=False,
                **arguments,
            )
        if isinstance(result.output, DeferredToolRequests):
            waiting = ", ".join(each.tool_name for each in [*result.output.calls, *result.output.approvals])
            raise Stopped(
                f"Agent {self.name} has deferred its call of {waiting}, and nothing can give it the result. "
                "Answer it with HandleDeferredToolCalls, or make it an ordinary tool.",
                "error",
            )
        await ctx.answered(messages.View(result.all_messages()[-1:]).messages)
        return result.output


async def _history(
    agent: Agent[Any, Any], ctx: GuestContext, prompt: Any, arguments: Mapping[str, Any]
) -> list[ModelMessage]:
    """Pydantic AI expects a history to begin with the system prompt, which a thread does not hold."""
    earlier = messages.native(ctx.history)
    if not earlier:
        return []
    system = await agent.system_prompt_parts(
        deps=arguments["deps"], model=arguments.get("model"), message_history=earlier, prompt=prompt
    )
    return [ModelRequest(system), *earlier] if system else earlier


def _check(agent: Any, arguments: Mapping[str, Any]) -> None:
    if not isinstance(agent, Agent):
        raise ConfigError(f"durable() was given a {type(agent).__name__}. Give the pydantic_ai.Agent itself.")
    if unknown := sorted(arguments.keys() - RUN_ARGUMENTS):
        raise ConfigError(
            f"durable() has no option {unknown[0]}. For Pydantic AI it also takes stream, "
            f"{', '.join(RUN_ARGUMENTS)}."
        )
    for each in _capabilities(agent):
        if isinstance(each, BaseDurabilityCapability) and not isinstance(each, Durability):
            raise ConfigError(f"This agent has {type(each).__name__}, and can have one engine. Remove that.")
    if getattr(agent, "_concurrency_limiter", None):
        raise ConfigError(
            "This agent has max_concurrency=, which would count the runs that wait for a person. "
            "Remove that, and give durable() concurrency=."
        )


def _capabilities(agent: Agent[Any, Any]) -> list[AbstractCapability[Any]]:
    found: list[AbstractCapability[Any]] = []
    agent.root_capability.apply(found.append)
    return found


class _Listed(NamedTuple):
    spec: ToolSpec
    parameters: list[str] | None
    """Those of its function. The schema has their aliases, or the fields of the function's one object."""


def _tools_of(toolset: AbstractToolset[Any]) -> Iterator[_Listed | None]:
    """Its tools, by the names that a model sees. None stands for those that only a run can list."""
    if isinstance(toolset, FunctionToolset):
        for name, tool in toolset.tools.items():
            schema = tool.function_schema
            parameters = [schema.single_arg_name] if schema.single_arg_name else [*schema.parameter_fields]
            yield _Listed(ToolSpec(name, tool.description or "", schema.json_schema), parameters or None)
    elif isinstance(toolset, CombinedToolset):
        for each in toolset.toolsets:
            yield from _tools_of(each)
    elif isinstance(toolset, WrapperToolset):
        for inner in _tools_of(toolset.wrapped):
            if inner is None:
                yield None
            else:
                yield inner._replace(spec=replace(inner.spec, name=_outer_name(toolset, inner.spec.name)))
    else:
        yield None


def _outer_name(wrapper: WrapperToolset[Any], name: str) -> str:
    if isinstance(wrapper, PrefixedToolset):
        return f"{wrapper.prefix}_{name}"
    if isinstance(wrapper, RenamedToolset):
        return next((new for new, old in wrapper.name_map.items() if old == name), name)
    return name


def _output_type(spec: Any) -> Any:
    """The type of the answers that an `output_type=` leads to."""
    if isinstance(spec, ToolOutput):
        return _output_type(spec.output)
    if isinstance(spec, NativeOutput | PromptedOutput):
        return _output_type(spec.outputs)
    if isinstance(spec, TextOutput):
        return _output_type(spec.output_function)
    if isinstance(spec, Sequence):
        kinds = [_output_type(each) for each in spec if each is not DeferredToolRequests]
        return Any if Any in kinds else reduce(or_, kinds)
    if inspect.isroutine(spec):
        return get_type_hints(spec).get("return", Any)
    return type(None) if spec is None else spec
