"""Watches the agents that a guest's tools and callbacks run. See `perdure.agents.recorded_work`."""

from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.usage import RequestUsage, RunUsage

from perdure.agents.recorded_work import RECORDED_WORK, RecordedWork
from perdure.frameworks.models import with_listed_cost
from perdure.frameworks.pydantic_ai.messages import usage_of
from perdure.frameworks.pydantic_ai.model_calls import native_spec


@dataclass
class _Watcher(AbstractCapability[Any]):
    work: RecordedWork

    async def before_model_request(self, ctx: Any, request_context: Any) -> Any:
        for spec in map(native_spec, request_context.model_request_parameters.native_tools):
            if not spec.repeatable:  # the provider would run it, so there is no later chance
                self.work.check_inner_tool(spec.name)
        return request_context

    async def before_tool_execute(self, ctx: Any, *, call: Any, tool_def: Any, args: Any) -> Any:
        self.work.check_inner_tool(call.tool_name)
        return args

    async def after_model_request(self, ctx: Any, *, request_context: Any, response: Any) -> Any:
        self.work.used.append(with_listed_cost(usage_of(response.usage), response.model_name or ""))
        return response


@cache
def watch() -> None:
    """Pydantic AI has no hook for all agents, so this wraps `Agent.iter`, which every run goes through.

    Outside a guest's tools and callbacks, the wrapper does nothing.
    """
    begin: Any = Agent.iter

    @wraps(begin)
    def watched(agent: Any, /, *arguments: Any, **options: Any) -> Any:
        if work := RECORDED_WORK.get():
            options["capabilities"] = [*(options.get("capabilities") or ()), _Watcher(work)]
        return begin(agent, *arguments, **options)

    Agent.iter = watched  # type: ignore[assignment, method-assign]


def charge_unless_watched(used: RequestUsage | RunUsage) -> None:
    """Charge what Pydantic AI has counted for the present work, unless a `_Watcher` has seen it."""
    if (work := RECORDED_WORK.get()) and not work.used:
        work.used.append(usage_of(used))
