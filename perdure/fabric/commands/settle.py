"""Approvals, questions and doubts, as people see and settle them.

A decision closes its request and reaches the run's inbox in one commit, which the backend refuses if the
request is closed already. So the first decision stands, and whoever makes another is told so.

What can be checked without the run's code is checked here, where the error reaches the person. The run's
worker checks the rest, and asks again if it must.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from perdure.agents.booleans import check_numbers
from perdure.agents.editing import Editing
from perdure.agents.values import validate
from perdure.fabric.commands import entitlement
from perdure.fabric.log.decisions import EXPIRED, decide, settling_command
from perdure.fabric.log.first_event import labels_of
from perdure.fabric.log.recording import Recording
from perdure.fabric.storage.store import Data, Store
from perdure.kernel.core.commands import command
from perdure.kernel.core.errors import AlreadySettled, InvalidInput, NotAllowed, RequestNotFound, RunNotFound
from perdure.kernel.core.identity import Caller
from perdure.kernel.core.options import checked_name
from perdure.kernel.runtime.records import RequestKind, RequestRecord
from perdure.kernel.storage.codec import StoredObject, visible
from perdure.kernel.tools.tool import Gated

_JSON_TYPES = {"string": str, "boolean": bool, "integer": int, "number": float, "array": list, "object": dict}


@dataclass(frozen=True, slots=True)
class Request:
    """Something that a person must settle. A question has no `tool` and no `arguments`."""

    id: str
    kind: RequestKind
    run_id: str
    tenant: str
    tool: str | None
    arguments: Mapping[str, Any]
    prompt: str
    to: str | None
    expires_at: datetime | None
    schema: Mapping[str, Any] | None
    """The JSON Schema of a question's answer."""
    opened_at: datetime
    agent: str
    thread: str
    caller: str
    """The id of the caller for whom the run asks."""
    root: str = ""
    """The id of the top run of the tree in which it is asked."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """That of the run that asks."""
    run_ended: bool = False
    """Whether this is a doubt that has outlived its run. Then "retry" runs nothing by itself."""
    approved_by: tuple[str, ...] = ()
    """The ids of those who have approved this call already, with these arguments."""
    excluded: tuple[str, ...] = ()
    """The ids of those who may deny it, but not approve: the run is their own, or another approval is."""

    @property
    def command(self) -> str:
        """How to settle it from a shell."""
        return settling_command(self.kind, self.id, self.tenant)


def request_from(tenant: str, lineage: Sequence[str], data: Data, metadata: Data) -> Request:
    expires_at = None if data["expires_at"] is None else datetime.fromtimestamp(data["expires_at"], UTC)
    return Request(
        data["id"],
        RequestKind(data["kind"]),
        lineage[-1],
        tenant,
        data["tool"],
        visible(data["arguments"]),
        data["prompt"],
        data["to"],
        expires_at,
        data.get("schema"),
        datetime.fromtimestamp(data["opened_at"], UTC),
        data["agent"],
        data["thread"],
        data["caller"],
        lineage[0],
        visible(metadata),
        approved_by=tuple(data.get("approved_by", ())),
        excluded=entitlement.excluded(data),
    )


async def find(store: Store, tenant: str, *, limit: int, **filters: Any) -> list[Request]:
    """The open requests that pass these filters of `RequestBook.find`, oldest first."""
    records = await store.requests.find(tenant, limit=limit, **filters)
    return await requests_from(store, tenant, records)


async def addressed_to(
    caller: Caller, store: Store, tenant: str, *, limit: int, **filters: Any
) -> list[Request]:
    """As `find`, but only the requests for this caller's id or one of their roles."""
    lookup = partial(store.requests.find, tenant, limit=limit, **filters)
    records = [each for to in caller.addresses for each in await lookup(to=to)]
    records.sort(key=lambda each: (each.opened_at, each.id))
    return await requests_from(store, tenant, records[:limit])


async def requests_from(store: Store, tenant: str, records: Sequence[RequestRecord]) -> list[Request]:
    lineages = dict.fromkeys(each.lineage for each in records)
    labels = {lineage: await labels_of(store, tenant, lineage[-1]) for lineage in lineages}
    in_doubt = {each.lineage[-1] for each in records if each.kind is RequestKind.DOUBT}
    ended = {run_id for run_id in in_doubt if await _has_ended(store, tenant, run_id)}
    requests = [
        request_from(tenant, each.lineage, store.codec.decode(each.data), labels[each.lineage].metadata)
        for each in records
    ]
    return [replace(each, run_ended=True) if each.run_id in ended else each for each in requests]


async def _has_ended(store: Store, tenant: str, run_id: str) -> bool:
    try:
        return (await store.run(tenant, run_id)).status.ended
    except RunNotFound:  # it has just been erased, which must not break a listing
        return True


async def fetch(store: Store, tenant: str, request_id: str, kind: RequestKind | None) -> RequestRecord:
    """The request, open or settled. Raises `RequestNotFound`, or `InvalidInput` if it is of another kind."""
    if isinstance(request_id, Request):
        raise InvalidInput("This takes a request's id, and not the request. Give request.id.")
    checked_name(request_id, "The request's id")
    record = await store.requests.get(tenant, request_id)
    if record is None and request_id.startswith("run_"):
        raise RequestNotFound(
            f"{request_id} looks like a run's id. Give that of one of its requests, "
            f"which `{command('requests', tenant=tenant)}` lists."
        )
    if record is None:
        raise RequestNotFound(
            f"Tenant {tenant} has no request {request_id} in this database. "
            "Check the URL (--url) and the tenant. "
            f"`{command('requests', tenant=tenant)}` lists the open ones."
        )
    if kind and record.kind is not kind:
        advice = settling_command(record.kind, request_id, tenant)
        raise InvalidInput(f"Request {request_id} is of the kind {record.kind}, not {kind}. Use: {advice}.")
    return record


def approval(
    values: Recording, request: RequestRecord, arguments: Data | None, tools: Mapping[str, Gated]
) -> Data:
    """The decision that approves a call, with any edits of its arguments.

    If the tool is not among `tools`, its worker checks an edit, and asks again if that is wrong.
    """
    if not isinstance(arguments, Mapping | None):
        raise InvalidInput(f"arguments= is a {type(arguments).__name__}. Give a dict of names and values.")
    asked = values.codec.decode(request.data)
    editing = Editing(values.codec)
    before = asked["arguments"]
    edits = {
        name: edit
        for name, edit in values.stored(dict(arguments or {}), "The arguments").items()
        if name not in before or not editing.is_unchanged(before[name], edit)
    }
    if not edits:
        return {"outcome": "approved"}
    edited = {**before, **edits}
    if tool := tools.get(asked["tool"]):
        values.fix_edit(tool, before, edited)
    return {"outcome": "approved", "arguments": edited}


def resolution(outcome: str, result: Any) -> Data:
    """The decision that settles a doubt."""
    decisions: dict[str, Data] = {
        "done": {"result": result},
        "retry": {"type": "NotExecuted", "message": "A person said that the call may run again."},
        "failed": {
            "type": "Failed",
            "message": str(visible(result) or "A person found that the call failed."),
        },
    }
    if outcome not in decisions:
        raise InvalidInput(f"The outcome is {outcome!r}. Use 'done', 'retry' or 'failed'.")
    return {"outcome": outcome, **decisions[outcome]}


def commented(decision: Data, reason: str) -> Data:
    """The decision with its reason. Under the name `reason`, that would pass for a part of an error."""
    return {**decision, "comment": str(reason)} if reason else decision


def check_result_given(store: Store, request: RequestRecord, decision: Data) -> None:
    """Refuse "done" without a result if a workflow waits for one. The worker checks the result's type."""
    doubt = store.codec.decode(request.data)
    lacks_result = decision["outcome"] == "done" and decision["result"] is None
    if lacks_result and "needs_result" in doubt and request.outcome is None:
        raise InvalidInput(
            f"A workflow waits for the result of {doubt['tool']}, which is of type {doubt['needs_result']}. "
            f"Give it for request {request.id} with --result, or result=."
        )


def checked_answer(values: Recording, request: RequestRecord, answer: Any) -> Any:
    """The answer as it is stored, checked for plain mistakes. The worker checks it against its type."""
    schema = values.codec.decode(request.data)["schema"]
    stored = values.stored(answer, "The answer")
    given = visible(stored)
    check_numbers(given, schema, "The answer")
    value = given
    kind = _JSON_TYPES.get(str(schema.get("type")))
    if kind and "format" not in schema:
        value = validate(value, kind, "The answer")
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if choices and value not in choices:
        raise InvalidInput(f"The answer must be one of: {', '.join(map(repr, choices))}.")
    # A model is stored by its fields' names, and the schema has their aliases.
    is_data = isinstance(answer, dict | StoredObject) and isinstance(value, dict)
    if is_data and (missing := [each for each in schema.get("required", ()) if each not in value]):
        raise InvalidInput(f"The answer lacks the field {missing[0]}.")
    was_read_from_text = isinstance(given, str) and not isinstance(value, str)
    return value if was_read_from_text else stored


async def settle(store: Store, tenant: str, request: RequestRecord, decision: Data, by: Caller) -> None:
    """Store a decision. The first one wins, the same again is harmless, and another raises
    `AlreadySettled`.
    """
    expires_at = store.codec.decode(request.data)["expires_at"]
    late = expires_at is not None and expires_at <= await store.database_time()
    if request.outcome is None:
        made = EXPIRED if late else {**decision, "by": by.id, "trust": str(by.trust)}
        if await decide(store, tenant, request.lineage, request.id, made, required=True) and not late:
            return
        request = await fetch(store, tenant, request.id, request.kind)
    first = store.codec.decode(request.outcome or b"{}")
    who = first.pop("by", None)
    first.pop("trust", None)
    if store.codec.digest(first) != store.codec.digest(decision):
        how = first["outcome"] + (f" by {who}" if who else "")
        raise AlreadySettled(f"Request {request.id} is already settled: {how}. That decision stands.")


def check_entitled(request: RequestRecord, by: Caller) -> None:
    if not isinstance(by, Caller):
        raise InvalidInput(f"by= is {by!r}. Give a Caller, such as Caller('alice').")
    if not entitlement.is_addressee(by, request.to):
        others = f"{request.to} or " if request.to else ""
        raise NotAllowed(f"{by.id} may not settle request {request.id}. Only {others}an owner may.")


def check_may_approve(
    store: Store, request: RequestRecord, by: Caller, decision: Data, tools: Mapping[str, Gated]
) -> None:
    asked = store.codec.decode(request.data)
    needed = tools[asked["tool"]].rules.trust if asked["tool"] in tools else None
    if objection := entitlement.objection(asked, by, "arguments" in decision, needed):
        raise NotAllowed(f"{by.id} may not approve request {request.id}. {objection}")
