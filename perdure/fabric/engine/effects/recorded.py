"""How effects end in an evaluation: with what the recording says, after as long as that took.

The evaluation's clock jumps from one wait to the next. So these waits cost nothing, and timeouts and races
still come out as they did.
"""

from dataclasses import replace

from perdure.fabric.engine.effects.base import BaseEffect
from perdure.fabric.engine.wait_queue import Wait
from perdure.fabric.log.decisions import EXPIRED, WITHDRAWN
from perdure.fabric.log.events import RequestOpened, is_call_key
from perdure.fabric.log.outcomes import Done, Failed
from perdure.fabric.recordings.answers import RecordedAnswers
from perdure.fabric.storage.store import Data
from perdure.kernel.core.identity import OWNER
from perdure.kernel.runtime.records import RequestKind

NOT_RECORDED = "NotRecorded"
_AS_OWNER = {"by": OWNER.id, "trust": OWNER.trust.value}


async def tool_outcome(effect: BaseEffect, recorded: RecordedAnswers) -> Done | Failed:
    answer = recorded.answer(effect.log, effect.key)
    call = answer.call
    if call is None or call.refused:
        return Failed({"type": NOT_RECORDED, "message": "The recording has no result for this call."})
    if not call.answered:
        await effect.wait(Wait(f"{call.name}, which the recorded run stopped waiting for"))
    if call.seconds:
        await effect.wait(Wait(call.name, until=answer.began + call.seconds))
    if call.error:
        return Failed({"type": call.error.type, "message": call.error.message})
    return Done(recorded.value(call.result))


async def signal(effect: BaseEffect, recorded: RecordedAnswers, name: str, wait: Wait) -> Data | None:
    """As `effect.wait(wait)`, in which the recorded signal comes too."""
    answer = recorded.choose(effect.log, effect.key, "signal", name, {})
    call = answer.call
    if call is None or not call.answered or answer.is_used:
        return await effect.wait(wait)
    due = answer.began + call.seconds
    if wait.until is not None and wait.until < due:
        return await effect.wait(wait)
    if sent := await effect.wait(replace(wait, until=due)):
        return sent
    answer.is_used = True
    return {"value": recorded.value(call.result)}


async def decision(effect: BaseEffect, recorded: RecordedAnswers, request: RequestOpened) -> Data:
    """The decision on an open request, or its expiry if that comes first."""
    is_question = request["kind"] == RequestKind.QUESTION
    decided, seconds = (_answer if is_question else _approval)(effect, recorded, request)
    until = request["expires_at"]
    if decided and (until is None or request["opened_at"] + seconds <= until):
        until = request["opened_at"] + seconds
    else:
        decided = EXPIRED
    about = request["prompt"] if is_question else request["tool"]
    await effect.wait(Wait(f"a person, who never settled this in the recording: {about}", until=until))
    if not is_question:
        recorded.answer(effect.log, effect.key).began = effect.now()
    return decided


def _answer(
    effect: BaseEffect, recorded: RecordedAnswers, request: RequestOpened
) -> tuple[Data | None, float]:
    answer = recorded.choose(effect.log, effect.key, "question", "ask", {"question": request["prompt"]})
    call = answer.call
    # It is asked again only if the recorded answer no longer fits its type.
    if answer.place_of(request["id"]) or call is None or not call.answered:
        return None, 0
    return {"outcome": "answered", "value": recorded.value(call.result), **_AS_OWNER}, call.seconds


def _approval(
    effect: BaseEffect, recorded: RecordedAnswers, request: RequestOpened
) -> tuple[Data | None, float]:
    answer = recorded.answer(effect.log, effect.key)
    place = answer.place_of(request["id"])
    if answer.call is None or place >= len(answer.call.approvals):
        return {"outcome": "approved", **_AS_OWNER}, 0  # nothing real follows, and the report shows it
    given = answer.call.approvals[place]
    if given.outcome == "withdrawn":
        # Steering withdraws a model's call. Otherwise the body gave the call up, and must do so again.
        by_steering = is_call_key(effect.key) and recorded.was_steered(effect.log)
        return WITHDRAWN if by_steering else None, given.seconds
    decided = {"outcome": given.outcome, "reason": given.reason, **_AS_OWNER}
    if given.arguments is not None:
        decided["arguments"] = recorded.value(given.arguments)
    return decided, given.seconds
