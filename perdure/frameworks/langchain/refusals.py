"""What `create_agent` may be given, and a guest may not, as it would not be recorded."""

import inspect
from collections.abc import Mapping
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware

from perdure.kernel.core.errors import ConfigError

_APPROVAL = "Give approval=, with the names of the tools that a person must agree to."
_ARGUMENTS = {
    "checkpointer": "The run's log keeps its progress, and thread= its conversation.",
    "cache": "A node that is answered from it would be missing from the run's log.",
    "interrupt_before": _APPROVAL,
    "interrupt_after": _APPROVAL,
    "context": "Give connect(deps=...), which its tools get as runtime.context.",
}
_OWN_MODEL = "calls a model outside the agent's own calls, where that cannot be recorded"
_MIDDLEWARE = {
    "LLMToolSelectorMiddleware": _OWN_MODEL,
    "LLMToolEmulator": _OWN_MODEL,
    "ShellToolMiddleware": "keeps a shell open, which no restart would survive",
}


def overrides(middleware: Any, hook: str) -> bool:
    return getattr(type(middleware), hook) is not getattr(AgentMiddleware, hook)


def check_arguments(arguments: Mapping[str, Any]) -> None:
    for name, way_out in _ARGUMENTS.items():
        if arguments.get(name) is not None:
            raise ConfigError(f"durable() cannot give create_agent {name}=. {way_out}")
    try:
        inspect.signature(create_agent).bind(**arguments)
    except TypeError as error:
        raise ConfigError(f"durable() cannot call create_agent with these arguments: {error}.") from None
    for each in arguments.get("middleware", ()):
        _check_middleware(each)


def _check_middleware(middleware: Any) -> None:
    if not isinstance(middleware, AgentMiddleware):
        raise ConfigError(
            f"{middleware!r} is no AgentMiddleware. Perdure's own goes in connect(middleware=)."
        )
    what = f"The middleware {middleware.name}"
    for kind in type(middleware).__mro__:
        if kind.__name__ in _MIDDLEWARE:
            raise ConfigError(f"{what} {_MIDDLEWARE[kind.__name__]}. Leave it out.")
    for hook in ("wrap_model_call", "wrap_tool_call"):
        if overrides(middleware, hook) and not overrides(middleware, f"a{hook}"):
            raise ConfigError(f"{what} has only a sync {hook}. A durable agent is async, so make it async.")
    if getattr(middleware, "thread_limit", None) is not None:
        raise ConfigError(
            f"{what} has a thread_limit, and its count would begin again with each run. Give it a run_limit."
        )
