"""Signs that a run which replays on this worker was made for other code, and would do better on another."""

from perdure.fabric.engine.effects.call import Call
from perdure.fabric.engine.replay import Replay
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.engine.workflow_context import PATCH
from perdure.kernel.core.errors import Stopped, ToolFailed


def find(scope: RunScope, replay: Replay) -> set[str]:
    """What the run needs and this worker lacks, once the replay has caught up."""
    # Going on without a patch would take the old branch, which the patched code could never replay.
    missing = {name for name in replay.unused_values if name.startswith(PATCH)}
    for effect in scope.in_flight.effects.values():
        if (
            isinstance(effect, Call)
            and isinstance(effect.tool, ToolFailed)
            and effect.tool.type == "UnknownTool"
        ):
            missing.add(f"tool:{effect.name}")
    for key, progress in scope.log.progress.effects.items():
        if progress.pending and progress.pending.get("worker") not in (None, scope.log.run.worker):
            missing.add(f"the connection of {key}")
    speaker = scope.log.progress.speaker
    if speaker and speaker not in scope.services.agents:
        missing.add(f"agent:{speaker}")
    if (body := replay.finished) and not body.cancelled():
        error = body.exception()
        if isinstance(error, Stopped) and error.code == "invalid_input":
            missing.add("the type of its input")
    return missing
