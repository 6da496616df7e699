"""What a child inherits from its parent. It never has more trust or budget."""

import hashlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from perdure.fabric.dispatch.origin import Origin
from perdure.fabric.dispatch.starting import Start, checked_start
from perdure.fabric.log.store import Data
from perdure.kernel.agent.starting import Busy
from perdure.kernel.core.errors import InvalidInput, NotAllowed, Stopped
from perdure.kernel.core.identity import Caller, Trust
from perdure.kernel.core.options import MAX_NAME_BYTES
from perdure.kernel.runtime.records import BENEATH, RunRecord

if TYPE_CHECKING:
    from perdure.fabric.engine.execution import Execution


def check_options(parent: Caller, agent: str, options: Data, detach: bool) -> None:
    """Raise in the body, where the mistake was made."""
    asked = checked_start(agent, None, 0, **options)
    if asked.busy in (Busy.STEER, Busy.INTERRUPT) and not detach:
        raise InvalidInput(f'busy="{asked.busy}" is for another thread. Use ctx.start(..., detach=True).')
    if (caller := options.get("caller")) and not parent.trust.reaches(caller.trust):
        raise NotAllowed(f"A child cannot have {caller.trust} trust, as its parent has {parent.trust}.")
    if caller and parent.trust is not Trust.OWNER and (gained := set(caller.roles) - set(parent.roles)):
        raise NotAllowed(f"A child cannot have the role {min(gained)}, which its parent lacks.")


def child_start(parent: "Execution", id: str, agent: str, input: Any, options: Data, detach: bool) -> Start:
    run, limit = parent.log.run, parent.services.max_depth
    if not detach and len(run.lineage) > limit:
        raise Stopped(
            f"A child of run {run.id} would be more than {limit} levels deep, which looks like runaway "
            "recursion. If it is meant, raise the setting max_depth.",
            "too_deep",
        )
    inherited = {
        "id": id,
        "caller": parent.meta.caller,
        "metadata": parent.meta.metadata,
        "priority": run.priority,
    }
    given = {name: value for name, value in options.items() if value is not None}
    asked = checked_start(agent, input, parent.log.store.clock.now(), **{**inherited, **given})
    asked = asked.beneath(parent.log.observer.traceparent if parent.log.observer else "")
    asked = replace(asked, data={**asked.data, **Origin.of(parent.log.ledger.start).fields()})
    if run.format == 1:  # an older worker may be the one that reads the child's output
        asked = replace(asked, data={**asked.data, "output_format": 1})
    return replace(asked, data={**asked.data, "parent": run.id, "limits": parent.allowance.limits})


def child_thread(parent: RunRecord, asked: Start) -> str:
    """It lies beneath the parent's, so a child never queues behind one of its ancestors."""
    root = parent.thread.partition(BENEATH)[0]
    if asked.thread is None:
        return f"{root}{BENEATH}{asked.id}"
    thread = f"{parent.thread}{BENEATH}{parent.agent}/{asked.thread}"
    if len(thread.encode()) > MAX_NAME_BYTES:
        return f"{root}{BENEATH}{hashlib.sha256(thread.encode()).hexdigest()[:20]}"
    return thread
