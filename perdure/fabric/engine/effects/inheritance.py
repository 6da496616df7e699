"""What a child inherits from its parent. It never has more trust or budget, or fewer policies."""

import hashlib
from dataclasses import replace
from typing import Any

from perdure.agents.delegation import AgentTool
from perdure.agents.script import ScriptWorkflow
from perdure.fabric.commands.origin import Origin
from perdure.fabric.commands.starting import Start, checked_start
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.storage.store import Data
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.agent.starting import Busy
from perdure.kernel.core.errors import InvalidInput, NotAllowed, Stopped
from perdure.kernel.core.identity import Caller, Trust
from perdure.kernel.core.options import MAX_NAME_BYTES
from perdure.kernel.runtime.records import BENEATH, RunRecord


def check_options(parent: Caller, agent: str, options: Data, detach: bool) -> None:
    """Called in the body, so that an error is raised where the mistake was made."""
    asked = checked_start(agent, None, 0, **options)
    if asked.busy in (Busy.STEER, Busy.INTERRUPT) and not detach:
        raise InvalidInput(f'busy="{asked.busy}" is for another thread. Use ctx.start(..., detach=True).')
    if (caller := options.get("caller")) and not parent.trust.reaches(caller.trust):
        raise NotAllowed(f"A child cannot have {caller.trust} trust, as its parent has {parent.trust}.")
    if caller and parent.trust is not Trust.OWNER and (gained := set(caller.roles) - set(parent.roles)):
        raise NotAllowed(f"A child cannot have the role {min(gained)}, which its parent lacks.")


async def child_start(
    parent: RunScope,
    asker: AgentProtocol[Any],
    id: str,
    tool: AgentTool,
    input: Any,
    options: Data,
    detach: bool,
) -> Start:
    """`asker` is the agent that makes the call, which after a handoff is not the parent's own."""
    run = parent.log.run
    start = parent.log.progress.start
    limit = parent.services.max_depth
    if not detach and len(run.lineage) > limit:
        raise Stopped(
            f"A child of run {run.id} would be more than {limit} levels deep, which looks like runaway "
            "recursion. If it is meant, raise the setting max_depth.",
            "too_deep",
        )
    defaults = {
        "id": id,
        "caller": parent.meta.caller,
        "metadata": parent.meta.metadata,
        "priority": run.priority,
    }
    given = {name: value for name, value in options.items() if value is not None}
    agent = tool.agent.name if tool.agent else tool.spec.name
    asked = checked_start(agent, input, parent.log.store.clock.now(), **{**defaults, **given})
    asked = asked.beneath(parent.tracer.traceparent if parent.tracer else "")

    inherited = parent.policies.for_child(asker)
    inherited["parent"] = run.id
    inherited["limits"] = await parent.budget.for_child(detach)
    if ancestors := parent.services.policy_check.ancestors_of_child(start, run.agent, asker.name):
        inherited["ancestors"] = ancestors
    if "rewinds" in start:
        inherited["rewinds"] = start["rewinds"]
    if run.format == 1:  # the child's output is copied into this run's log, and read in its format
        inherited["output_format"] = 1
    if isinstance(tool.agent, ScriptWorkflow) and tool.agent.owner_agent == asker.name:
        inherited["acts_for"] = {"agent": run.agent, "thread": run.thread}
    return replace(asked, data={**asked.data, **Origin.of(start).fields(), **inherited})


def child_thread(parent: RunRecord, asked: Start) -> str:
    """A child's thread lies beneath its parent's, so that it never queues behind one of its ancestors."""
    root = parent.thread.partition(BENEATH)[0]
    if asked.thread is None:
        return f"{root}{BENEATH}{asked.id}"
    thread = f"{parent.thread}{BENEATH}{parent.agent}/{asked.thread}"
    if len(thread.encode()) > MAX_NAME_BYTES:
        return f"{root}{BENEATH}{hashlib.sha256(thread.encode()).hexdigest()[:20]}"
    return thread
