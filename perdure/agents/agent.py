"""`Agent`: a model, its instructions and its tools."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, cast

from typing_extensions import TypeForm, TypeVar

from perdure.agents import hosted, native
from perdure.agents.delegation import AgentTool, Handoff
from perdure.agents.extensions import collect, listed
from perdure.agents.input import InputFormat
from perdure.agents.loop import Callee, TurnContext, converse
from perdure.agents.output import OutputFormat
from perdure.agents.prompt import Part, Prompt, PromptText
from perdure.agents.router import Model, is_model, names_in
from perdure.agents.script import ScriptWorkflow
from perdure.agents.signature import checked_identifier
from perdure.agents.tool import as_tool
from perdure.agents.values import resolved
from perdure.kernel.agent.bounds import Budget, ContextLimits, Retry
from perdure.kernel.agent.extensions import Augment, Middleware
from perdure.kernel.agent.protocol import AgentProtocol, Context, Profile
from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.llm.client import GenerationOptions
from perdure.kernel.tools.native import HostedTool
from perdure.kernel.tools.policy import Policy
from perdure.kernel.tools.tool import ToolSpec

Output = TypeVar("Output", default=str, covariant=True)

logger = logging.getLogger("perdure")


class Agent(Generic[Output]):
    """A model that works towards an answer with tools, durably.

    Args:
        name: Stored with each run, so keep it across deploys.
        model: An `LLMClient`, "provider:name", a model of Pydantic AI's, or a function of the `RunMeta`
            that returns one.
        instructions: What it is to do. This, `persona` and `memory` may be functions of the `RunMeta`.
        description: What it is for, as it and other agents are told.
        tools: Tools, plain functions, which get `@tool`'s defaults, agents and workflows.
        input: The type that its input must fit, and which a model that calls it as a tool is asked for.
        output: The type of the answer: anything that pydantic can validate.
        retries: How model calls are retried. Its pauses also space a tool's retries.
        policy: Functions of an `Action`. They judge its calls, and those of its children.
        handoffs: The agents, or their names, to which the model may pass the conversation.
        persona: How it is to speak.
        memory: What it is to know. This is read when a thread begins, and again at each summary.
        omit: Parts to leave out of the prompt: identity, persona, instructions, guidance, memory, context.
        concurrency: The most of its runs that execute at once, over all workers.
    """

    is_guest = False
    """True for what `durable` makes, which has another framework's loop in place of ours."""

    def __init__(
        self,
        name: str,
        *,
        model: Model | Callable[[RunMeta], Model | Awaitable[Model]],
        instructions: PromptText = "",
        description: str = "",
        tools: Iterable[Any] = (),
        input: TypeForm[Any] = str,
        output: TypeForm[Output] = str,  # type: ignore[assignment]
        budget: Budget | None = None,
        retries: Retry = Retry(),  # noqa: B008
        policy: Policy | Iterable[Policy] = (),
        middleware: Iterable[Middleware] = (),
        augments: Iterable[Augment] = (),
        handoffs: Iterable["Agent[Any] | str"] = (),
        options: GenerationOptions | None = None,
        persona: PromptText = "",
        memory: PromptText = "",
        omit: Iterable[str] = (),
        context: ContextLimits | None = None,
        concurrency: int | None = None,
    ) -> None:
        self.name = checked_identifier(name, "An agent")
        what = f"Agent {name}"
        if isinstance(model, type) and any(hasattr(model, name) for name in ("generate", "request")):
            raise ConfigError(f"{what} has a class as its model. Give an instance: {model.__name__}(...).")
        if not (is_model(model) or callable(model)):
            raise ConfigError(f'{what} has model={model!r}. Give "provider:name" or an LLMClient.')
        for option, value, kind in [
            ("budget", budget, Budget),
            ("retries", retries, Retry),
            ("options", options, GenerationOptions),
            ("context", context, ContextLimits),
        ]:
            if value is not None and not isinstance(value, kind):
                raise ConfigError(f"{what} has {option}={value!r}. Give a {kind.__name__}(...).")
        tools = listed(tools, what, "tools")
        handoffs = listed(handoffs, what, "handoffs")
        if odd := [each for each in handoffs if not isinstance(each, Agent | str)]:
            raise ConfigError(
                f"{what} has {odd[0]!r} in handoffs=. Give Agents or their names. A workflow goes in tools=."
            )
        if guests := [each.name for each in handoffs if isinstance(each, Agent) and each.is_guest]:
            raise ConfigError(
                f"{what} cannot hand off to {guests[0]}, which has its own loop. Put it in tools=."
            )
        extensions = collect(what, policy, middleware, augments)
        self.model = model
        self.description = description
        self.retries = retries or Retry()
        self.options = options or GenerationOptions()
        self.input = InputFormat(input, name)
        self.format = OutputFormat(output, what)
        self.limits = context or ContextLimits()
        words = {
            Part.IDENTITY: f"You are {name}. {description}".strip(),
            Part.PERSONA: persona,
            Part.INSTRUCTIONS: instructions,
            Part.MEMORY: memory,
        }
        self.prompt = Prompt(what, words, extensions.augments, listed(omit, what, "omit"))
        self._own = [*(_callee(each, name) for each in tools), *map(Handoff, handoffs)]
        self._augments = extensions.augments
        self.tools_version = 0
        self._index()
        callees = [each.agent for each in self.tools.values() if isinstance(each, AgentTool) and each.agent]
        self.profile = Profile(
            input=input,
            output=output,
            description=description,
            budget=budget or Budget(),
            extensions=extensions,
            models=names_in(model),
            reaches=[*callees, *handoffs],
            concurrency=concurrency,
        )

    def __repr__(self) -> str:
        return f"<agent {self.name}>"

    @property
    def tools(self) -> dict[str, Callee]:
        """The agent's own tools, and those that its augments have now, by name."""
        if self._augments and self._added != [list(each.tools) for each in self._augments]:
            self._index()
        return self._tools

    def _index(self) -> None:
        added = [list(each.tools) for each in self._augments]
        tools = dict[str, Callee]()
        every = [*self._own, *(_callee(each, self.name) for some in added for each in some)]
        counts = Counter(tool.spec.name for tool in every)
        for tool in every:
            native.check(tool.spec)
            # A server that adds a tool must neither take another's place nor stop the agent.
            if getattr(tool, "is_late", False) and counts[tool.spec.name] > 1:
                logger.warning("Agent %s has a tool %s, so a new one is left out.", self.name, tool.spec.name)
                continue
            if tools.setdefault(tool.spec.name, tool) is not tool:
                raise ConfigError(
                    f"Agent {self.name} has two tools named {tool.spec.name}. Rename one with @tool(name=), "
                    "or give Knowledge a name= or an MCP server a prefix=."
                )
        self._tools = tools
        self.check_hosted([each.spec for each in tools.values()], self.options.extra)
        self._added = added
        self.tools_version += 1
        self.is_constant = self.prompt.is_constant and not any(each.spec.hosted for each in tools.values())
        """True if the system prompt and the offered tools stay the same throughout a run."""

    def _is_repeatable(self, name: str) -> bool:
        """Whether the user has declared the hosted tool with this label safe to repeat."""
        return any(hosted.declares(each.spec, name) for each in self._tools.values())

    def check_hosted(self, tools: Sequence[ToolSpec], extra: Mapping[str, Any]) -> None:
        """Raises `ConfigError` if a request with these would have a hosted tool that is unsafe to repeat."""
        hosted.check(tools, extra, self._is_repeatable)

    def admit(self, input: Any) -> Any:
        """The input as `run` takes it. Raises `InvalidInput` if it does not fit the agent's `input`."""
        return self.input.admit(input)

    async def run(self, ctx: Context, input: Any) -> Output:
        """The body that a worker executes. To run an agent, use `perdure.run`, `rt.run` or `ctx.call`."""
        if not hasattr(ctx, "infer"):
            raise InvalidInput(
                f"Agent {self.name} needs a run of its own. Use `await ctx.call(agent, input)`."
            )
        return cast(Output, await converse(cast(TurnContext, ctx)))

    async def choose_model(self, meta: RunMeta) -> Model:
        """The model for this run: `model` itself, or what it returns if it is a function."""
        if callable(self.model) and not hasattr(self.model, "generate"):
            return cast(Model, await resolved(self.model(meta)))
        return cast(Model, self.model)


def _callee(candidate: Any, agent: str) -> Callee:
    if isinstance(candidate, ScriptWorkflow):
        return AgentTool.for_script(candidate, agent)
    if isinstance(candidate, HostedTool):
        return candidate
    return AgentTool.for_model(candidate) if isinstance(candidate, AgentProtocol) else as_tool(candidate)
