"""`Agent`: a model, its instructions and its tools."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Generic, cast

from typing_extensions import TypeForm, TypeVar

from perdure.agents.content import is_content
from perdure.agents.delegation import AgentTool, Handoff
from perdure.agents.gate import visible
from perdure.agents.loop import TurnContext, converse
from perdure.agents.output import OutputFormat
from perdure.agents.signature import checked_identifier
from perdure.agents.tool import as_tool
from perdure.agents.values import resolved
from perdure.kernel.agent.bounds import Budget, Retry
from perdure.kernel.agent.protocol import AgentProtocol, Context, Profile
from perdure.kernel.core.content import ChatMessage
from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.llm.client import GenerationOptions, LLMClient, LLMRequest
from perdure.kernel.tools.tool import Tool

Output = TypeVar("Output", default=str, covariant=True)

Model = LLMClient | str


class Agent(Generic[Output]):
    """
    Args:
        name: Stored with each run, so keep it across deploys.
        model: An `LLMClient`, "provider:name", or a function of the `RunMeta` that returns one.
        instructions: The system prompt, or a function of the `RunMeta` that returns it.
        tools: Tools, plain functions, which get `@tool`'s defaults, agents and workflows.
        output: The type of the answer: anything that pydantic can validate.
        retries: How model calls are retried. Its pauses also space a tool's retries.
        handoffs: The agents, or their names, to which the model may pass the conversation.
        concurrency: The most of its runs that execute at once, over all workers.
    """

    def __init__(
        self,
        name: str,
        *,
        model: Model | Callable[[RunMeta], Model | Awaitable[Model]],
        instructions: str | Callable[[RunMeta], str | Awaitable[str]] = "",
        description: str = "",
        tools: Iterable[Any] = (),
        output: TypeForm[Output] = str,  # type: ignore[assignment]
        budget: Budget | None = None,
        retries: Retry = Retry(),  # noqa: B008
        handoffs: Iterable["Agent[Any] | str"] = (),
        options: GenerationOptions | None = None,
        concurrency: int | None = None,
    ) -> None:
        self.name = checked_identifier(name, "An agent")
        what = f"Agent {name}"
        if not ((isinstance(model, str) and ":" in model) or callable(model) or hasattr(model, "generate")):
            raise ConfigError(f'{what} has model={model!r}. Give "provider:name" or an LLMClient.')
        for option, value, kind in [
            ("budget", budget, Budget),
            ("retries", retries, Retry),
            ("options", options, GenerationOptions),
        ]:
            if value is not None and not isinstance(value, kind):
                raise ConfigError(f"{what} has {option}={value!r}. Give a {kind.__name__}(...).")
        if not (isinstance(instructions, str) or callable(instructions)):
            raise ConfigError(f"{what} has instructions={instructions!r}. Give a string or a function.")
        tools, handoffs = _listed(tools, what, "tools"), _listed(handoffs, what, "handoffs")
        if odd := [each for each in handoffs if not isinstance(each, Agent | str)]:
            raise ConfigError(
                f"{what} has {odd[0]!r} in handoffs=. Give Agents or their names. A workflow goes in tools=."
            )
        self.model, self.instructions, self.description = model, instructions, description
        self.retries, self.options = retries or Retry(), options or GenerationOptions()
        self.format = OutputFormat(output, what)
        self.tools: dict[str, Tool | AgentTool] = {}
        for tool in [*map(_callable, tools), *map(Handoff, handoffs)]:
            if self.tools.setdefault(tool.spec.name, tool) is not tool:
                raise ConfigError(
                    f"{what} has two tools named {tool.spec.name}. Rename one with @tool(name=)."
                )
        self.profile = Profile(
            input=str,
            output=output,
            description=description,
            budget=budget or Budget(),
            models=[model] if isinstance(model, str) else [],
            reaches=[*(each for each in tools if isinstance(each, AgentProtocol)), *handoffs],
            concurrency=concurrency,
        )

    def __repr__(self) -> str:
        return f"<agent {self.name}>"

    def admit(self, input: Any) -> Any:
        if input is not None and not is_content(input):
            raise InvalidInput(
                f"Agent {self.name} got a {type(input).__name__} as input. Give a string, "
                "or a list of strings and blocks such as Image(data, media_type)."
            )
        return input

    async def run(self, ctx: Context, input: Any) -> Output:
        if not hasattr(ctx, "infer"):
            raise InvalidInput(
                f"Agent {self.name} needs a run of its own. Use `await ctx.call(agent, input)`."
            )
        return cast(Output, await converse(cast(TurnContext, ctx)))

    def offered(self, meta: RunMeta) -> list[Tool | AgentTool]:
        return [tool for tool in self.tools.values() if visible(tool, meta)]

    async def choose_model(self, meta: RunMeta) -> Model:
        if callable(self.model) and not hasattr(self.model, "generate"):
            return cast(Model, await resolved(self.model(meta)))
        return cast(Model, self.model)

    async def prompt(self, meta: RunMeta, messages: Sequence[ChatMessage]) -> LLMRequest:
        instructions = self.instructions
        system = instructions if isinstance(instructions, str) else await resolved(instructions(meta))
        return LLMRequest(
            system="\n\n".join(filter(None, [system, self.format.instructions])),
            messages=messages,
            tools=[tool.spec for tool in self.offered(meta)],
            output_schema=self.format.schema,
            options=self.options,
        )


def _listed(items: Any, what: str, option: str) -> list[Any]:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise ConfigError(f"{what} has {items!r} as {option}=. Put it in a list.")
    return list(items)


def _callable(candidate: Any) -> Tool | AgentTool:
    return AgentTool.for_model(candidate) if isinstance(candidate, AgentProtocol) else as_tool(candidate)
