"""Requests as interrupts, and resume entries as decisions."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ag_ui import core as ag
from pydantic import Field, StrictBool

from perdure.kernel.core.errors import AlreadySettled, InvalidInput
from perdure.kernel.runtime.records import RequestKind
from perdure.serving.gateway import Session
from perdure.serving.gateway.params import Params, Reason
from perdure.serving.gateway.table import checked
from perdure.serving.gateway.views import Json


class Verdict(Params):
    approved: StrictBool
    reason: Reason = Field("", description="What the model is told of a denial.")
    editedArgs: dict[str, Any] | None = Field(None, description="They replace those of the same names.")


class Finding(Params):
    outcome: Literal["done", "retry", "failed"]
    result: Any = None


class InterruptId(NamedTuple):
    """The parts of an interrupt's id: all that a resume needs, as the gateway remembers nothing."""

    request_id: str
    kind: RequestKind
    batch: int
    """How many interrupts were sent together. A request that opened later is not the client's to cover."""
    run_id: str

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @classmethod
    def read(cls, id: str) -> "InterruptId":
        try:
            request_id, kind, batch, run_id = id.split(":", 3)
            return cls(request_id, RequestKind(kind), int(batch), run_id)
        except ValueError:
            raise InvalidInput(f"There is no interrupt {id[:80]}. Give an id from RUN_FINISHED.") from None


def raised(run_id: str, requests: Sequence[Json], call_of: Mapping[str, str]) -> list[ag.Interrupt]:
    interrupts = []
    for request in requests:
        kind = RequestKind(request["kind"])
        call = call_of.get(request["id"])
        reason, schema = {
            RequestKind.APPROVAL: ("tool_call" if call else "confirmation", Verdict.model_json_schema()),
            RequestKind.QUESTION: ("input_required", request["schema"]),
            RequestKind.DOUBT: ("perdure:doubt", Finding.model_json_schema()),
        }[kind]
        about = {"tool": request["tool"], "arguments": request["arguments"]} if request["tool"] else {}
        interrupts.append(
            ag.Interrupt(
                id=str(InterruptId(request["id"], kind, len(requests), run_id)),
                reason=reason,
                message=request["prompt"] or f"Allow {request['tool']}?",
                tool_call_id=call,
                response_schema=schema,
                expires_at=request["expires_at"],
                metadata={"requestId": request["id"], **about},
            )
        )
    return interrupts


def interrupt_ids(entries: Sequence[ag.ResumeEntry]) -> list[InterruptId]:
    found = [InterruptId.read(each.interrupt_id) for each in entries]
    if any(each.batch != len(set(found)) or each.run_id != found[0].run_id for each in found):
        raise InvalidInput("resume must have one entry for each interrupt of the last RUN_FINISHED.")
    return found


async def settle(session: Session, run: Json, entries: Sequence[ag.ResumeEntry]) -> None:
    """Apply the entries of a resume. Sending the same decisions again is harmless.

    Every payload is validated first, so that a wrong one settles nothing.
    """
    still = {each["id"] for each in run["requests"]}
    decisions = [
        (entry.status, *_decision(interrupt_id, entry))
        for entry, interrupt_id in zip(entries, interrupt_ids(entries), strict=True)
        if entry.status == "resolved" or interrupt_id.request_id in still
    ]
    for status, method, params in decisions:
        # Cancelling is how a client gets past a request that expired, or that somebody else settled.
        try:
            await session.call(method, params)
        except AlreadySettled:
            if status != "cancelled":
                raise


def _decision(interrupt_id: InterruptId, entry: ag.ResumeEntry) -> tuple[str, Json]:
    id = interrupt_id.request_id
    if entry.status == "cancelled":
        if interrupt_id.kind is RequestKind.APPROVAL:
            return "requests.deny", {"id": id}
        return "runs.cancel", {"id": interrupt_id.run_id, "reason": f"Its {interrupt_id.kind} was cancelled."}
    if interrupt_id.kind is RequestKind.QUESTION:
        return "requests.answer", {"id": id, "value": entry.payload}
    if interrupt_id.kind is RequestKind.DOUBT:
        return "requests.resolve", {"id": id, **dict(checked(Finding, entry.payload or {}))}
    verdict = checked(Verdict, entry.payload or {})
    if verdict.approved:
        return "requests.approve", {"id": id, "arguments": verdict.editedArgs}
    return "requests.deny", {"id": id, "reason": verdict.reason}
