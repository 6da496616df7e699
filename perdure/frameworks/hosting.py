"""`durable`: finds the adapter for another framework's agent, and makes a guest of it."""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from typing_extensions import TypeForm

from perdure.agents.guest import Adapter, Guest
from perdure.agents.guest_tools import GuestRules
from perdure.agents.tool import ApprovalRule
from perdure.frameworks.inner_agents import load_watchers
from perdure.kernel.agent.bounds import Budget, Retry
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.tools.policy import Policy
from perdure.kernel.tools.tool import Effect

if TYPE_CHECKING:
    from perdure.infrastructure.providers.pricing import Price

ADAPTERS = {
    "pydantic_ai": "perdure.frameworks.pydantic_ai",
    "agents": "perdure.frameworks.openai_agents",
    "langchain": "perdure.frameworks.langchain",
}
"""By a framework's package, the module that has `adapt(agent, name, price, arguments) -> Adapter`."""

_NOTHING: Mapping[str, Any] = MappingProxyType({})


def durable(
    agent: Any,
    /,
    *,
    name: str | None = None,
    effects: Mapping[str, Effect | str] = _NOTHING,
    approval: Iterable[str] | Mapping[str, ApprovalRule] = (),
    reconcile: Mapping[str, Callable[..., Any]] = _NOTHING,
    strict: bool = True,
    description: str | None = None,
    input: TypeForm[Any] = str,
    budget: Budget | None = None,
    retries: Retry = Retry(),  # noqa: B008
    policy: Policy | Iterable[Policy] = (),
    concurrency: int | None = None,
    price: "Price | None" = None,
    **arguments: Any,
) -> Guest[Any]:
    """Make an agent of another framework one of ours. It keeps its own loop, and is not changed itself.

    Each of its model calls and tool calls is recorded. A tool that was interrupted is not run again unless
    `effects` allows it. Call this once the agent has all of its tools.

    Args:
        agent: An agent of Pydantic AI or OpenAI Agents, or LangChain's function `create_agent`.
        name: Stored with each run, so keep it across deploys. By default, the agent's own.
        effects: By a tool's name, what a second execution would do: "read", "idempotent" or "once".
            A tool that the provider runs needs one of the first two, unless it is known to be harmless.
        approval: The names of the tools that need a person's approval. Or by name, what `@tool` takes.
        reconcile: By a tool's name, what `@tool` takes: a function that settles a call in doubt.
        strict: Fail a run in which anything but a tool or a recorded callback does blocking I/O, and block
            one that has lost a tool's changes to the deps.
        description: What a model is told of it as a tool. By default, the agent's own.
        input: The type that its input must fit.
        budget: For each of its runs, with their children.
        retries: How model calls are retried.
        policy: Functions of an `Action`. They judge its calls, and those of its children.
        concurrency: The most of its runs that execute at once, over all workers.
        price: Its model's, if that is not in the price list.
        arguments: For the framework: those of `create_agent`, or of the call that runs the agent.
    """
    adapter: Adapter = import_module(_adapter_for(agent)).adapt(agent, name, price, arguments)
    load_watchers()  # now, and not on a worker's event loop
    name = name or adapter.name
    if not name:
        raise ConfigError("This agent has no name, and each of its runs needs one. Give durable() a name=.")
    rules = GuestRules(f"Agent {name}", effects, approval, reconcile)
    family = _with_subagents(adapter)
    tools = {tool for each in family for tool in (*(spec.name for spec in each.tools), *each.subagents)}
    rules.check_names(tools, complete=not any(each.has_more_tools for each in family))
    return Guest(
        name,
        adapter,
        rules,
        strict,
        description=adapter.description if description is None else description,
        input=input,
        budget=budget,
        retries=retries,
        policy=policy,
        concurrency=concurrency,
    )


def _adapter_for(agent: Any) -> str:
    if isinstance(agent, type):
        raise ConfigError(
            f"durable() was given the class {agent.__name__}. Give an agent that is made from it."
        )
    homes = [*(kind.__module__ for kind in type(agent).__mro__), getattr(agent, "__module__", None)]
    packages = [str(home).partition(".")[0] for home in homes]
    if known := next((each for each in packages if each in ADAPTERS), None):
        return ADAPTERS[known]
    if "langgraph" in packages:
        raise ConfigError(
            "durable() was given a graph that is already built. Give it the function and its arguments: "
            'durable(create_agent, name="support", model=..., tools=[...]).'
        )
    raise ConfigError(
        f"durable() was given {agent!r}. Give an agent of Pydantic AI or OpenAI Agents, or LangChain's "
        "create_agent. Perdure's own agents and workflows are durable as they are."
    )


def _with_subagents(adapter: Adapter) -> list[Adapter]:
    return [adapter, *(each for child in adapter.subagents.values() for each in _with_subagents(child))]
