"""A run with what a page about it needs: what the caller can do with it, and what its log cannot say."""

from collections.abc import Mapping
from typing import Any

from perdure.fabric.internals import why_not_resume, why_not_rewind
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.identity import Trust
from perdure.kernel.runtime.records import RunRecord, Status
from perdure.serving.gateway import params
from perdure.serving.gateway.access import CallerScope
from perdure.serving.gateway.runs import outcome
from perdure.serving.gateway.service import kind_of
from perdure.serving.gateway.views import Json


async def runs_inspect(scope: CallerScope, asked: params.ById) -> Json:
    run = await scope.run(asked.id)
    shown = await outcome(scope, run)
    run = await scope.run(asked.id)  # the offers must be no older than the status
    may_change = scope.is_owner or len(run.lineage) == 1
    may_resume = may_change and scope.caller.trust.reaches(Trust.USER)
    is_troubled = run.status in (Status.FAILED, Status.BLOCKED)
    objection = await why_not_resume(scope.internals.store, run) if is_troubled else None
    return shown | {
        "kind": kind_of(scope.internals.agents.get(run.agent)),
        "can_cancel": may_change and not run.status.ended,
        "can_signal": may_resume and not run.status.ended,
        "can_resume": may_resume and is_troubled and not objection,
        "why_no_resume": objection and objection.replace(scope.prefix, ""),
        "can_rewind": await _can_rewind(scope, run),
        "can_record": scope.is_owner and run.status.ended,
        "late_decisions": await _late_decisions(scope, run),
    }


async def _can_rewind(scope: CallerScope, run: RunRecord) -> bool:
    if not (scope.is_owner and run.status.ended and run.agent in await scope.agents()):
        return False
    return not await why_not_rewind(scope.internals.store, run)


async def _late_decisions(scope: CallerScope, run: RunRecord) -> list[Json]:
    """A doubt outlives its run. Its decision then stays among the run's unread messages."""
    if not (run.status.ended and run.mail):
        return []
    return [
        {
            "id": each.subject,
            "outcome": each.data["outcome"],
            "at": plain(each.at),
            "by": each.data.get("by") if scope.is_owner else None,
            "reason": _reason(each.data) if scope.is_owner else "",
        }
        for each in await (await scope.rt.get(run.id)).unread()
        if "outcome" in each.data and await _is_decision(scope, each.subject, each.data)
    ]


def _reason(decision: Mapping[str, Any]) -> str:
    """Why a call is said to have failed is stored as its error's message."""
    failure = decision["message"] if decision["outcome"] == "failed" else ""
    return ": ".join(filter(None, [failure, decision.get("comment")]))


async def _is_decision(scope: CallerScope, request_id: str, message: Mapping[str, Any]) -> bool:
    """Whether this message settled the request. One that came second is kept too."""
    request = await scope.internals.request(request_id)
    if not (request and request.outcome):
        return False
    decision = scope.internals.codec.decode(request.outcome)
    return all(decision.get(name) == message.get(name) for name in ("outcome", "by"))
