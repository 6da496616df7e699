"""Runs an agent, and those to which it hands off, with the SDK's own `Runner`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any

from agents import (
    Agent,
    AgentOutputSchemaBase,
    FunctionTool,
    GuardrailFunctionOutput,
    Handoff,
    InputGuardrail,
    OutputGuardrail,
    RunConfig,
    RunContextWrapper,
    Runner,
    handoff,
)

from perdure.agents.foreign.openai_agents import OpenAIAgentsTool
from perdure.agents.guest import GuestContext
from perdure.agents.values import resolved
from perdure.frameworks.foreign_calls import as_data
from perdure.frameworks.openai_agents import mcp, refusals, tools
from perdure.frameworks.openai_agents.answers import AnswerCheck
from perdure.frameworks.openai_agents.items import to_items, to_messages
from perdure.frameworks.openai_agents.model import RecordedModel, spec_of
from perdure.frameworks.unanswered import without_unanswered
from perdure.infrastructure.providers.pricing import Price
from perdure.kernel.core.errors import ConfigError


def adapt(agent: Any, name: str | None, price: Price | None, arguments: dict[str, Any]) -> "OpenAIAgents":
    if not isinstance(agent, Agent):
        raise ConfigError(f"durable() was given a {type(agent).__name__}. Give an Agent of OpenAI Agents.")
    adapter = OpenAIAgents(agent, price, arguments)
    adapter.name = name or "-".join(agent.name.split())  # its names are often words, such as "Triage agent"
    return adapter


class OpenAIAgents:
    """The `Adapter`. `parents` are the agents of which this one is a sub-agent."""

    def __init__(
        self,
        agent: Agent[Any],
        price: Price | None,
        options: Mapping[str, Any],
        parents: tuple[Agent[Any], ...] = (),
    ) -> None:
        if any(agent is each for each in parents):
            raise ConfigError(f"Agent {agent.name} is a sub-agent of itself. Hand off to it instead.")
        self._options = dict(options)
        self._extract_output = self._options.pop("custom_output_extractor", None) if parents else None
        refusals.check_options(agent, self._options)
        config = self._options.pop("run_config", None) or RunConfig()
        self.config: RunConfig = RunConfig(**config) if isinstance(config, dict) else config
        self.name: str | None = None
        self.description = agent.handoff_description or ""
        self.price = price
        self._agent = agent
        family, is_whole = _family(agent)
        for each in family:
            refusals.check_agent(each)
        self.output = reduce(or_, map(_output_type, family)) if is_whole and not self._extract_output else Any
        self.has_more_tools = not is_whole or any(each.mcp_servers for each in family)
        listed = [tool for each in family for tool in each.tools]
        functions = [tool for tool in listed if isinstance(tool, FunctionTool)]
        self.tools = list({tool.name: spec_of(tool) for tool in listed}.values())
        self.functions = {id(tool): OpenAIAgentsTool(tool) for tool in functions if not _subagent(tool)}
        self.subagents: dict[str, OpenAIAgents] = {}
        for tool in filter(_subagent, functions):
            inherited = {"run_config": self.config, **refusals.subagent_options(tool)}
            child = OpenAIAgents(_subagent(tool), price, inherited, (*parents, agent))
            if self.subagents.setdefault(tool.name, child)._agent is not child._agent:
                raise ConfigError(f"Agent {agent.name} reaches two sub-agents named {tool.name}. Rename one.")

    async def run(self, ctx: GuestContext) -> Any:
        copies = _Copies(self, ctx)
        config = replace(
            self.config,
            model=None,
            model_settings=None,
            input_guardrails=[
                copies.input_guardrail(self._agent, each) for each in self.config.input_guardrails or ()
            ],
            output_guardrails=[
                copies.output_guardrail(self._agent, each) for each in self.config.output_guardrails or ()
            ],
            tracing_disabled=True,  # every replay would send its spans again
        )
        is_guarded = self._agent.input_guardrails or config.input_guardrails
        history = without_unanswered(ctx.history) if is_guarded else ctx.history
        input = [*to_items(history), *to_items([ctx.opening()])] if history else _opening(ctx)
        result = await Runner.run(
            copies.of(self._agent), input, context=copies.context, run_config=config, **self._options
        )
        await ctx.answered(to_messages(result.to_input_list()))
        return await self._extract_output(result) if self._extract_output else result.final_output


class _Copies:
    """The agents' copies for one run. Callbacks are given the user's own agent."""

    def __init__(self, adapter: OpenAIAgents, ctx: GuestContext) -> None:
        self._adapter = adapter
        self._ctx = ctx
        self.context = RunContextWrapper(ctx.deps)
        self._passed: list[str] = []
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}

    def of(self, agent: Agent[Any]) -> Agent[Any]:
        if id(agent) not in self._copies:
            self._copies[id(agent)] = (agent, self._copy(agent))
        return self._copies[id(agent)][1]

    def _copy(self, agent: Agent[Any]) -> Agent[Any]:
        refusals.check_agent(agent)
        config = self._adapter.config
        settings = agent.model_settings.resolve(config.model_settings)
        model = config.model or agent.model
        guardrails = [*agent.output_guardrails, *(config.output_guardrails or ())]
        check = AnswerCheck(agent, guardrails, self.context, self._passed)
        copied = agent.clone(
            model=RecordedModel(
                self._ctx, model, config.model_provider, self._adapter.price, settings.timeout, check
            ),
            # The runtime retries, and a timer here would go on counting while no worker has the run.
            model_settings=replace(settings, retry=None, timeout=None),
            tools=[self._tool(agent, each) for each in agent.tools],
            mcp_servers=[],
            handoffs=[self._handoff(each) for each in agent.handoffs],
            instructions=partial(self._instructions, agent)
            if callable(agent.instructions)
            else agent.instructions,
            input_guardrails=[self.input_guardrail(agent, each) for each in agent.input_guardrails],
            output_guardrails=[self.output_guardrail(agent, each) for each in agent.output_guardrails],
        )
        if agent.mcp_servers:
            vars(copied)["get_mcp_tools"] = partial(self._mcp_tools, agent, [])
        return copied

    def _tool(self, agent: Agent[Any], tool: Any) -> Any:
        if not isinstance(tool, FunctionTool):
            return tool
        if child := _subagent(tool):
            if getattr(self._adapter.subagents.get(tool.name), "_agent", None) is not child:
                raise ConfigError(f"The sub-agent {tool.name} was out of reach when durable() was called.")
            return tools.subagent_tool(self._ctx, agent, tool)
        ours = self._adapter.functions.get(id(tool)) or OpenAIAgentsTool(tool)
        return tools.function_tool(self._ctx, agent, tool, ours)

    async def _mcp_tools(self, agent: Agent[Any], found: list[Any], context: RunContextWrapper[Any]) -> Any:
        if not found:  # the SDK asks at every turn, and the log need hold the list only once
            found += await mcp.mcp_tools(self._ctx, agent, context)
        return list(found)

    def _handoff(self, target: Any) -> Handoff[Any, Any]:
        theirs = target if isinstance(target, Handoff) else handoff(target)

        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.of(await theirs.on_invoke_handoff(context, arguments))

        return replace(theirs, on_invoke_handoff=invoke)

    async def _instructions(self, agent: Agent[Any], context: RunContextWrapper[Any], _: Any) -> Any:
        work = partial(agent.get_system_prompt, context)
        return await self._ctx.compute(f"instructions:{agent.name}", work, default="")

    def input_guardrail(self, agent: Agent[Any], guardrail: InputGuardrail[Any]) -> InputGuardrail[Any]:
        async def check(context: RunContextWrapper[Any], _: Any, history: Any) -> GuardrailFunctionOutput:
            return await self._verdict(agent, guardrail, context, _opening(self._ctx))

        # Beside the first model call, it could object after a tool has run.
        return InputGuardrail(check, guardrail.get_name(), run_in_parallel=False)

    def output_guardrail(self, agent: Agent[Any], guardrail: OutputGuardrail[Any]) -> OutputGuardrail[Any]:
        async def check(context: RunContextWrapper[Any], _: Any, output: Any) -> GuardrailFunctionOutput:
            if guardrail.get_name() in self._passed:
                return GuardrailFunctionOutput(None, False)
            # The answer is not a reply's text, but a tool's result, say.
            return await self._verdict(agent, guardrail, context, output)

        return OutputGuardrail(check, guardrail.get_name())

    async def _verdict(
        self, agent: Agent[Any], guardrail: Any, context: RunContextWrapper[Any], subject: Any
    ) -> GuardrailFunctionOutput:
        async def work() -> list[Any]:
            verdict = await resolved(guardrail.guardrail_function(context, agent, subject))
            return [as_data(verdict.output_info), bool(verdict.tripwire_triggered)]

        info, is_tripped = await self._ctx.compute(
            f"guardrail:{guardrail.get_name()}", work, default=[None, False]
        )
        return GuardrailFunctionOutput(info, is_tripped)


def _opening(ctx: GuestContext) -> Any:
    """The run's input as `Runner.run` is given it: a string, unless it has images or files."""
    [item] = to_items([ctx.opening()])
    return item["content"] if isinstance(item["content"], str) else [item]


def _subagent(tool: FunctionTool) -> Any:
    """The agent behind `as_tool`, or None."""
    return tool._agent_instance


def _family(first: Agent[Any]) -> tuple[list[Agent[Any]], bool]:
    """The agents that handoffs reach, and whether those are all. A `Handoff` made by hand names no agent."""
    family = [first]
    is_whole = True
    for agent in family:
        for each in agent.handoffs:
            target: Any = each._agent_ref and each._agent_ref() if isinstance(each, Handoff) else each
            if target is None:
                is_whole = False
            elif not any(target is known for known in family):
                family.append(target)
    return family, is_whole


def _output_type(agent: Agent[Any]) -> Any:
    kind = agent.output_type
    return getattr(kind, "output_type", Any) if isinstance(kind, AgentOutputSchemaBase) else kind or str
