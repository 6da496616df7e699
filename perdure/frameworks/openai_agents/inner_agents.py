"""Watches the agents that a guest's tools and callbacks run. See `perdure.agents.recorded_work`."""

from functools import cache
from typing import Any, cast

from agents import RunConfig, RunHooks
from agents.models import get_default_model
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from perdure.agents.recorded_work import RECORDED_WORK, RecordedWork
from perdure.frameworks.models import with_listed_cost
from perdure.frameworks.openai_agents.model import usage_of
from perdure.frameworks.openai_agents.refusals import is_harmless


@cache
def watch() -> None:
    set_default_agent_runner(cast(AgentRunner, _Runner(get_default_agent_runner())))


class _Runner:
    """Every call of `Runner` comes here. Outside a guest's tools and callbacks, it is only passed on."""

    def __init__(self, runner: AgentRunner) -> None:
        self._runner = runner

    async def run(self, *arguments: Any, **options: Any) -> Any:
        return await self._runner.run(*arguments, **_watched(options))

    def run_sync(self, *arguments: Any, **options: Any) -> Any:
        return self._runner.run_sync(*arguments, **_watched(options))

    def run_streamed(self, *arguments: Any, **options: Any) -> Any:
        return self._runner.run_streamed(*arguments, **_watched(options))


def _watched(options: dict[str, Any]) -> dict[str, Any]:
    if work := RECORDED_WORK.get():
        return {
            **options,
            "hooks": _hooks(work, options.get("hooks") or RunHooks(), options.get("run_config")),
        }
    return options


def _hooks(work: RecordedWork, theirs: Any, config: RunConfig | None) -> Any:
    async def on_agent_start(context: Any, agent: Any) -> None:
        # Before its first model call, as a provider may run a tool itself.
        for tool in await agent.get_all_tools(context):
            if not is_harmless(tool):
                work.check_inner_tool(tool.name)
        await theirs.on_agent_start(context, agent)

    async def on_tool_start(context: Any, agent: Any, tool: Any) -> None:
        work.check_inner_tool(tool.name)  # one that has been enabled since
        await theirs.on_tool_start(context, agent, tool)

    async def on_llm_end(context: Any, agent: Any, response: Any) -> None:
        model = getattr(config, "model", None) or agent.model or get_default_model()
        name = str(getattr(model, "model", model)).rpartition("/")[2]
        work.used.append(with_listed_cost(usage_of(response.usage), name))
        await theirs.on_llm_end(context, agent, response)

    hooks: Any = RunHooks()
    vars(hooks).update({name: getattr(theirs, name) for name in dir(hooks) if name.startswith("on_")})
    vars(hooks).update(on_agent_start=on_agent_start, on_tool_start=on_tool_start, on_llm_end=on_llm_end)
    return hooks
