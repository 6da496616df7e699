"""A guest: an agent of another framework, run as one of ours.

A guest keeps its own loop, which runs as the run's body and so is replayed. An `Adapter` hooks into that
loop, and passes whatever reaches outside to a `GuestContext`, which records it. Everything else that the
loop does is watched as a strict workflow is, so what an adapter has missed is refused and not repeated.

Adapters see only the framework's own ids for tool calls.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, cast

from perdure.agents.agent import Agent, Output
from perdure.agents.guest_tools import TOOL_CONTEXT, Arguments, GuestRules, RunTool, SubAgent
from perdure.agents.router import Model
from perdure.kernel.agent.protocol import Context
from perdure.kernel.core.content import ChatMessage
from perdure.kernel.core.errors import InvalidInput, ModelError, PerdureError, ToolFailed
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.llm.client import LLMClient, LLMRequest, LLMResponse
from perdure.kernel.tools.tool import ToolContext, ToolSpec

NO_DEFAULT: Any = object()

Screen = Callable[[LLMResponse], Awaitable[LLMResponse]]
"""Gets a reply before anybody can read it, and gives what is to be recorded. It runs as a callback does."""

_THEIR_WAYS_TO_RUN = ("run_sync", "run_stream", "iter", "invoke", "ainvoke", "stream", "astream")
_OUR_WAYS_TO_RUN = (
    "Use `perdure.run(agent, input)`, `await rt.run(agent, input)`, or in a workflow `ctx.call`."
)


@dataclass(frozen=True, slots=True)
class CallResult:
    """What came of a call, live or on replay. `value` is data: an object comes back as a dict."""

    value: Any
    note: str = ""
    """The runtime's remark for the model, such as that a person has changed the arguments."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """What the adapter kept beside the value. It is empty if a person or `reconcile` gave the result."""


@dataclass(frozen=True, slots=True)
class RunDeps:
    value: Any
    is_shared: bool
    """Whether every run of the worker gets this one object."""


class CallFailed(ToolFailed):
    """A call gave no result. Raise an error `from` this one, and a resume tries the call again."""

    raised = False
    """True if the tool's own code raised. Otherwise it was denied, say, or settled as failed."""
    extra: Mapping[str, Any] = {}


class ModelFailed(ModelError):
    """A model call has been given up. Raise an error `from` this one, and a resume makes the call again."""

    status: int | None = None
    """The HTTP status, if the adapter gave one."""


class GuestContext(Protocol):
    """A guest's only way to the world. Its methods are for the body, unless they say otherwise."""

    meta: RunMeta
    deps: Any
    """The adapter's own if it has any, or else those of `connect(deps=)`."""
    history: Sequence[ChatMessage]
    """The thread's earlier messages. Every call in them has its result."""

    def opening(self) -> ChatMessage:
        """The run's input."""

    async def infer(
        self,
        model: LLMClient,
        request: LLMRequest,
        *,
        own: Iterable[str] = (),
        patient: bool = True,
        screen: Screen | None = None,
    ) -> LLMResponse:
        """The next model call. Raises `ModelFailed`.

        `request` shows the framework's request to middleware, traces and estimates. `model` gets it without
        the tools that the caller may not know of, and as middleware has changed it, and must honour both.
        `own` names those of its tools that are the framework's own, such as for output, which stay.
        Unless it is `patient`, the call is given up at its first failure, for the framework to fall back.
        With a `screen` there is no live text.
        """

    async def call(
        self,
        name: str,
        arguments: Arguments,
        run: RunTool,
        *,
        call_id: str = "",
        validate: Callable[[Arguments], Arguments] | None = None,
        typed: Callable[[Arguments], Arguments] = dict,
        needs_approval: bool = False,
    ) -> CallResult:
        """Call a tool, under all of the runtime's rules. Raises `CallFailed`.

        `arguments` are data, and are stored. `validate` turns the stored ones, which a person may have
        edited, into those that policies and `run` get. Both functions are called on the worker's own loop,
        and never by a replay. `needs_approval` says that the framework itself wants one. If `run` takes data
        and converts it itself, `typed` does the same for policies, approval rules and `reconcile`.
        """

    async def delegate(self, name: str, input: Any, *, call_id: str = "") -> CallResult:
        """Call one of the adapter's `subagents`, as a child run. Raises `CallFailed`."""

    async def answered(self, messages: Sequence[ChatMessage]) -> None:
        """Record the results, at the end of `messages`, of calls that the framework has answered itself.

        `infer` does this for its request, so an adapter does it only with the run's last messages.
        """

    async def compute(
        self, name: str, work: Callable[[], Awaitable[Any]], returns: Any = Any, *, default: Any = NO_DEFAULT
    ) -> Any:
        """Record a callback that may read from outside, and changes nothing. An error fails the run.

        `work` runs on the worker's own loop. If a deploy has added the callback, a replay gets `default`
        for it in the steps that are over.
        """


class Adapter(Protocol):
    """Runs one agent of one framework.

    It may also have these:

    - `runs_users_code`. If that is false, the body's calls are not watched one by one.
    - `check_context()`, which raises if the calling code has set what a body would not see.
    - `deps_from(given)`, which gives the `RunDeps` that its tools get in place of those of `connect`.
    - `parameters`: by tool, the names of the arguments that a rule gets, where the schema has others.
    """

    name: str | None
    description: str
    output: Any
    """The type of what `run` returns."""
    tools: Sequence[ToolSpec]
    has_more_tools: bool
    """Whether some are found only as it runs, such as an MCP server's."""
    subagents: Mapping[str, "Adapter"]
    """The agents that it has as tools, by the tool's name."""

    async def run(self, ctx: GuestContext) -> Any:
        """The framework's loop. It is replayed."""


class Guest(Agent[Output]):
    """What `durable` makes. It goes wherever an `Agent` does, but cannot be handed off to or steered."""

    is_guest = True

    def __init__(self, name: str, adapter: Adapter, rules: GuestRules, strict: bool, **options: Any) -> None:
        """`options` are those of `Agent`."""
        self.adapter = adapter
        self.tool_rules = rules
        self.strict = strict
        self.subagents = {
            tool: SubAgent(tool, Guest(f"{name}-{tool}", each, rules, strict), rules)
            for tool, each in adapter.subagents.items()
        }
        for spec in adapter.tools:
            rules.check_functions(spec, getattr(adapter, "parameters", {}).get(spec.name))
        self.check_hosted(adapter.tools, {})
        specs = [replace(spec, hosted=False) for spec in adapter.tools if spec.name not in self.subagents]
        listed = [rules.tool(spec) for spec in specs]
        super().__init__(name, model=_its_own, tools=listed, **options)
        self._own += self.subagents.values()
        self._index()
        children = [each.agent for each in self.subagents.values() if each.agent]
        self.profile = replace(self.profile, output=adapter.output, reaches=children)

    @property
    def has_its_own_model(self) -> bool:
        """False while a test has given it another."""
        return self.model is _its_own

    def _is_repeatable(self, name: str) -> bool:
        return self.tool_rules.is_repeatable(name)

    def check_context(self) -> None:
        if check := getattr(self.adapter, "check_context", None):
            check()

    @staticmethod
    def tool_context() -> ToolContext[Any]:
        """Inside one of its tools: what a tool of ours gets as `ctx`, such as `idempotency_key`."""
        if (ctx := TOOL_CONTEXT.get()) is None:
            raise PerdureError("tool_context() was called outside a tool of a durable agent's run.")
        return ctx

    if not TYPE_CHECKING:  # or else a checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name in _THEIR_WAYS_TO_RUN:
                raise AttributeError(f"A durable agent has no {name}(). {_OUR_WAYS_TO_RUN}")
            return object.__getattribute__(self, name)

    def admit(self, input: Any) -> Any:
        self.check_context()  # nothing else of a guest's is called by whoever starts its run
        if not self.input.is_typed and _is_conversation(input):
            raise InvalidInput(
                f"Agent {self.name} got a list of messages, which its model would read as JSON. "
                "Give the new message's text, and thread= to keep the conversation. "
                "If they are data, give durable() their type as input=."
            )
        return super().admit(input)

    async def run(self, ctx: Context, input: Any = None) -> Output:
        # `input` has a default so that `agent.run("Hello")`, as the frameworks have it, gets this advice.
        if not hasattr(ctx, "delegate"):
            raise InvalidInput(f"Agent {self.name} needs a run of its own. {_OUR_WAYS_TO_RUN}")
        try:
            return cast(Output, await self.adapter.run(cast(GuestContext, ctx)))
        except Exception as error:
            failure = _model_failure(error)
            if failure is None or failure is error:
                raise
            raise ModelError(str(failure), failure.code) from error  # so that the run fails with its code


def _is_conversation(input: Any) -> bool:
    """Whether it is what LangChain's `invoke` or OpenAI Agents' `Runner.run` takes."""
    if isinstance(input, Mapping):
        return list(input) == ["messages"]
    return isinstance(input, list) and any(isinstance(each, Mapping) and "role" in each for each in input)


def _its_own(meta: RunMeta) -> Model:
    raise AssertionError("A guest's adapter brings the model.")


def _model_failure(error: BaseException) -> ModelFailed | None:
    if isinstance(error, ModelFailed):
        return error
    if isinstance(error, BaseExceptionGroup):  # each of several models has failed
        return _model_failure(error.exceptions[-1])
    return _model_failure(error.__cause__) if error.__cause__ else None
