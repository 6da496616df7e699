"""Stands in for whoever settles a run's requests."""

from dataclasses import dataclass
from typing import Any

from perdure.agents.values import as_data, resolved
from perdure.fabric.commands.settle import Request
from perdure.fabric.engine.risk import is_lost_reply
from perdure.fabric.log.requests import REFUSED_RESULT
from perdure.fabric.log.results import idempotency_key
from perdure.fabric.log.writer import RunLog
from perdure.fabric.runtime import Runtime
from perdure.fabric.storage.store import Data
from perdure.kernel.core.errors import ConfigError, NotExecuted
from perdure.kernel.runtime.records import RequestKind
from perdure.testing.crashes.crash_points import CrashPoints

__tracebackhide__ = True


@dataclass(frozen=True)
class SimulatedPerson:
    """Settles a trial's requests.

    Each field is a decision, or a function of the request that gives one. None leaves the request open.
    """

    approve: Any
    answer: Any
    resolve: Any

    def __post_init__(self) -> None:
        if not callable(self.approve):
            _check_approval(self.approve)

    async def decide(
        self, rt: Runtime, request: Request, crash_points: CrashPoints, guesses: list[str]
    ) -> bool:
        """Settle a request if there is a decision, and give whether there was.

        A "done" for a call that never ran is noted in `guesses`, to explain a failure later.
        """
        rule = {RequestKind.APPROVAL: self.approve, RequestKind.QUESTION: self.answer}.get(
            request.kind, self.resolve
        )
        decision = await resolved(rule(request)) if callable(rule) else rule
        if decision is not None and request.prompt.startswith(REFUSED_RESULT):
            raise ConfigError(f"resolve= gave a result of the wrong type. {request.prompt}")
        if decision is None and request.kind is RequestKind.DOUBT:
            decision = await _truth(rt, request, crash_points)
        if decision is None:
            return False
        if request.kind is RequestKind.APPROVAL:
            _check_approval(decision)
            await (rt.approve(request.id) if decision else rt.deny(request.id))
        elif request.kind is RequestKind.QUESTION:
            await rt.answer(request.id, decision)
        else:
            outcome, result = decision if isinstance(decision, tuple) else (decision, None)
            if outcome == "done" and await _truth(rt, request, crash_points) == ("retry", None):
                guesses.append(
                    f'resolve= said "done" for a call of {request.tool} that never ran. '
                    "Leave resolve= out, and each doubt is settled as the call really went."
                )
            await rt.resolve(request.id, outcome, result=result)
        return True


def _check_approval(decision: Any) -> None:
    if not isinstance(decision, bool | None):
        raise ConfigError(f"approve= gave {decision!r}. Give True, False to deny, or None to let it expire.")


def _returned(rt: Runtime, doubt: Data, result: Any) -> Any:
    """The tool's real result, in a form that the doubt accepts even if the tool's annotation is wrong."""
    is_refused = doubt.get("reopened") or (result is None and "needs_result" in doubt)
    return as_data(rt._store.codec.stored(result)) if is_refused else result


async def _truth(rt: Runtime, doubt: Request, crash_points: CrashPoints) -> tuple[str, Any] | None:
    """What became of the call in doubt, unless the tool itself could not tell."""
    log = await RunLog.load(rt._store, await rt._store.run(doubt.tenant, doubt.run_id))
    for effect in log.progress.effects.values():
        if effect.request and effect.request["id"] == doubt.id:
            earlier = effect.request.get("about")
            attempt = (
                earlier["idempotency_key"] if earlier else idempotency_key(log, effect),
                effect.request["attempt"],
            )
            if attempt in crash_points.hidden:
                return "done", _returned(rt, effect.request, crash_points.hidden[attempt])
            call = crash_points.calls.get(attempt)
            if call is None or isinstance(call.error, NotExecuted):
                return "retry", None
            if call.error:
                return None if is_lost_reply(call.error) else ("failed", str(call.error))
            return ("done", _returned(rt, effect.request, call.result)) if call.ended else None
    return None
