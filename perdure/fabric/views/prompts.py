"""Puts a request together again, with no agent's code. `log/sent.py` says how it is stored."""

from typing import Any

from perdure.fabric.log import deltas, history
from perdure.fabric.log.events import Sent, at_place
from perdure.fabric.log.sent import LastRequest
from perdure.fabric.storage import shared_prefixes
from perdure.fabric.storage.store import Data, Store, rebuilt
from perdure.kernel.core.content import Origin
from perdure.kernel.core.errors import Conflict, InvalidInput
from perdure.kernel.llm.client import GenerationOptions, LLMRequest
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord
from perdure.kernel.tools.tool import ToolSpec

_CHILDREN_NAMED = 3
_ENDS_A_TRY = {
    *(Kind.MODEL_COMPLETED, Kind.MODEL_RETRYING, Kind.MODEL_INTERRUPTED),
    *(Kind.RUN_FAILED, Kind.RUN_RETRYING),
}
_OLDER_RELEASE: Sent = {"missing": "A release of Perdure that did not keep requests made that call."}
_NO_PREFIX: Data = {"system": "", "tools": [], "output_schema": None}


async def read(store: Store, tenant: str, run_id: str, step: int | None) -> LLMRequest:
    run = await store.run(tenant, run_id)
    step, seq, sent = await _find(store, run, step)
    if isinstance(sent, str):  # a rewind has kept that step
        return await read(store, tenant, at_place(sent)[0], step)
    gone = f"The request of step {step} of run {run.id} is not stored."
    if "missing" in sent:
        raise Conflict(f"{gone} {sent['missing']}")
    before = await history.earlier(store, run.address, run.turn, seq)
    # The run's own text that was interrupted is shown only to later runs.
    thread = [
        each for each in before.messages if not (each.interrupted and each.id == f"{run.id}/model:{step}")
    ]
    if before.summary:
        thread.insert(0, history.message(run.id, Kind.CONTEXT_SUMMARIZED, before.summary, store.codec))
    request = LastRequest.after([*before.sent, sent], thread)
    # Steering may follow a request that had no reply.
    if request is None or (len(thread) > sent["thread"] and "step" not in sent):
        raise Conflict(f"{gone} Its thread no longer has the messages that it had then.")
    digest = request.head["prefix"]
    prefix = await shared_prefixes.read(store, tenant, digest) if digest else _NO_PREFIX
    if prefix is None:
        raise Conflict(f"{gone} The record of its instructions and tools is missing, or has been changed.")
    return _request(request, prefix)


async def _find(store: Store, run: RunRecord, step: int | None) -> tuple[int, int, Sent | str]:
    """The step, the number of the event that tells of its request, and what that tells or is a copy of."""
    found: dict[int, tuple[int, Sent | str]] = {}
    children: list[str] = []
    async for entry in store.entries(run.tenant, run.id):
        if entry.kind == Kind.CHILD_STARTED and len(children) < _CHILDREN_NAMED:
            started = await store.data(run.tenant, run.id, entry)
            children.append(f"{started['child']} ({started['tool']})")
        if entry.kind not in _ENDS_A_TRY:
            continue
        data = await store.data(run.tenant, run.id, entry)
        if entry.kind == Kind.MODEL_COMPLETED:
            found[data["step"]] = entry.seq, data.get("copied_from") or data.get("sent", _OLDER_RELEASE)
            if data["step"] == step:
                break
        elif "sent" in data:
            found[data["sent"]["step"]] = entry.seq, data["sent"]
    if not found:
        problem = f"Run {run.id} has no model call that has ended."
        if children:
            problem += f" A workflow's model calls are in its children, such as {', '.join(children)}."
        raise InvalidInput(problem)
    step = step or max(found)
    if step not in found:
        raise InvalidInput(f"Run {run.id} has no step {step}. Give one from 1 to {max(found)}.")
    return step, *found[step]


def _request(request: LastRequest, prefix: Data) -> LLMRequest:
    head = request.head
    tools = prefix["tools"] if head["tools"] is None else head["tools"]
    return LLMRequest(
        prefix["system"] if head["system"] is None else deltas.from_pieces(head["system"], prefix["system"]),
        request.messages,
        [_tool(prefix["tools"][each] if isinstance(each, int) else each) for each in tools],
        head["output_schema"][0] if head["output_schema"] else prefix["output_schema"],
        rebuilt(GenerationOptions, head["options"] or {}),
        bool(head["summarizing"]),
        head["route"],
        left_out=tuple(head["left_out"] or ()),
    )


def _tool(data: dict[str, Any]) -> ToolSpec:
    return rebuilt(ToolSpec, data | {"native": data["native"] and Origin(*data["native"])})
