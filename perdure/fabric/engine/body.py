"""A run's body: its agent's `run`, with the right context and the input."""

from collections.abc import Coroutine
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.evaluating import EVALUATING
from perdure.agents.guest import Guest, RunDeps
from perdure.agents.script import ScriptWorkflow
from perdure.agents.workflow import Workflow
from perdure.fabric.commands.starting import check_trust
from perdure.fabric.engine.agent_context import AgentContext
from perdure.fabric.engine.guest_context import RunGuestContext
from perdure.fabric.engine.replay import Replay
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.engine.script_context import ScriptContext
from perdure.fabric.engine.workflow_context import WorkflowContext
from perdure.kernel.core.errors import InvalidInput, NotAllowed, Stopped
from perdure.kernel.storage.codec import visible

INPUT = "input"
"""The name of the recorded value that holds an input which the worker has validated."""


async def body_of(scope: RunScope, replay: Replay) -> Coroutine[Any, Any, Any]:
    """A guest's framework wants the thread and the deps before it starts, and a body cannot fetch them."""
    if not isinstance(scope.agent, Guest):
        return _run(scope, replay, None)
    replay.loop.host_guest(scope.agent.name, getattr(scope.agent.adapter, "runs_users_code", True))
    earlier = await scope.prompt.earlier()
    try:
        scope.agent.check_context()
        given = await scope.deps()
        deps = RunDeps(given, is_shared=given is scope.services.deps)
        if deps_from := getattr(scope.agent.adapter, "deps_from", None):
            deps = deps_from(deps)
    except Exception as error:
        return _fail(error)
    return _run(scope, replay, RunGuestContext(scope, replay, earlier.messages, deps))


async def _fail(error: Exception) -> None:
    raise error


async def _run(scope: RunScope, replay: Replay, guest_context: Any) -> Any:
    agent = scope.agent
    if scope.services.recorded:
        EVALUATING.set(True)  # a body inherits no context
    try:
        check_trust(agent, scope.meta.caller)
        input = _input(scope, replay)
    except NotAllowed as error:
        raise Stopped(str(error), "denied") from None
    except InvalidInput as error:
        raise Stopped(str(error), "invalid_input") from None
    if isinstance(agent, ScriptWorkflow):
        return await agent.run(ScriptContext(scope, replay), input)
    if isinstance(agent, Agent):
        return await agent.run(guest_context or AgentContext(scope, replay), input)
    return await agent.run(WorkflowContext(scope, replay), input)


def _input(scope: RunScope, replay: Replay) -> Any:
    agent = scope.agent
    log = scope.log
    start = log.progress.start
    given = start["input"]
    if "topic" in start and isinstance(agent, Agent):
        return None  # a topic's payload may be any data, which a model is shown as JSON
    if isinstance(agent, Agent):
        # Once a model has answered it, neither a deploy nor a validator that reads the time may refuse it.
        if not log.progress.stored_results:
            agent.admit(given)
        return visible(given)
    if not (isinstance(agent, Workflow) and log.values.fixes):
        return agent.admit(visible(given))
    # If its sender lacked the workflow's type, it is validated here, unless there is nothing to check.
    is_checked = "input_digest" in start or agent.profile.input in (None, Any, type(given))
    if not is_checked or INPUT in log.progress.recorded_values:
        return agent.restore(replay.recorded_value(INPUT, lambda: agent.fix(given, log.store.codec)))
    return agent.restore(given)
