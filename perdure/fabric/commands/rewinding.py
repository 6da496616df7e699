"""Starts a run that goes on from an event of an ended one.

One commit stores the new run with all that it keeps, and leaves the original a message that names it. So a
client that dies leaves a whole rewind or none, and the original's log is not written to.

The rewind takes the next turn of the original's thread, and only if that has no unfinished run. That settles
two races. Of two operators, one is refused. And as only a thread's last run can be resumed, either the resume
comes first and the rewind is refused, or the other way round.

The other checks here only give a person a quick answer. The worker makes its own: see `log/precedents.py`.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

from perdure.fabric.commands import control, starting, whole_log
from perdure.fabric.commands.admission import Admission
from perdure.fabric.log import kept
from perdure.fabric.log.decisions import settling_command
from perdure.fabric.log.events import (
    RUN_RESTARTED,
    RUN_REWOUND,
    RUN_STARTED,
    DecodedEvent,
    Rewind,
    RunStarted,
)
from perdure.fabric.log.first_event import start_of
from perdure.fabric.log.history import is_spoken
from perdure.fabric.log.precedents import Precedents
from perdure.fabric.storage.store import Store, new_id
from perdure.fabric.storage.subjects import REWOUND
from perdure.fabric.storage.tags import tags_of
from perdure.kernel.core.errors import Conflict, InvalidInput, ThreadBusy
from perdure.kernel.core.identity import stored_caller
from perdure.kernel.core.options import checked_name, whole
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.commit import NewRun, Outcome
from perdure.kernel.runtime.erasure import Attribution
from perdure.kernel.runtime.records import RequestKind, RunRecord

MAX_KEPT_BYTES = 32 * 2**20
"""The most of a log that a rewind copies, as that is one commit. Large events lie apart, and do not count."""

_NOT_TAKEN_OVER = ("not_before", "would_steer", "trace")


async def rewind(store: Store, admission: Admission, run_id: str, to: int, id: str | None) -> str:
    """Gives the id of the new run."""
    admission.access.require_owner("rewind a run")
    run = await store.run(admission.tenant, run_id)
    whole(to, "to", 1, 2**31 - 1)
    id = new_id("run_") if id is None else checked_name(id, "The rewind's id")
    if await _is_stored(store, run, to, id):
        return id
    start = await start_of(store, run)
    _check_can_rewind(run, start, to)
    first = await store.run(run.tenant, start["rewind"]["first"]) if "rewind" in start else run
    precedents = Precedents(store, run.tenant)
    await precedents.read(first, math.inf)
    try:
        await _check_at_rest(store, run, precedents)
    except (Conflict, ThreadBusy):
        if await _is_stored(store, run, to, id):  # by another client with this id, just now
            return id
        raise

    before = await _events_before(store, run, to)
    copies = kept.copies(run, before)
    precedents.keep(copies)
    about: Rewind = {"of": run.id, "to": to, "first": first.id}
    if run.format == 1 or start.get("rewind", about).get("flat_keys"):
        about["flat_keys"] = True
    own = {
        "rewind": about,
        "rewinds": [*(each for each in start.get("rewinds", ()) if each != run.id), id],
        "replaces": {"runs": [first.id], "turn": first.turn, "calls": precedents.left_out_calls()},
    }
    now = store.clock.now()
    log = [
        # The body's clock starts at the first event, and must show the kept effects' times as it did then.
        DecodedEvent(RUN_STARTED.kind, before[0].at if copies else now, _as_start(start, own)),
        *(_as_restart(each, own) if each.kind == RUN_RESTARTED.kind else each for each in copies),
        DecodedEvent(
            RUN_REWOUND.kind, now, {"of": run.id, "to": to, "left_behind": kept.left_behind(copies)}
        ),
    ]
    async with admission.rewinding(stored_caller(start["caller"])):
        await _write(store, run, to, id, log)
    return id


async def why_not_rewind(store: Store, run: RunRecord) -> str | None:
    """What a rewind would refuse, as far as that can be told without reading the logs of the run's tree."""
    try:
        _check_can_rewind(run, await start_of(store, run), 1)
        await _check_thread_is_idle(store, run)
    except (Conflict, InvalidInput, ThreadBusy) as error:
        return str(error)
    if await store.requests.find(run.tenant, kind=RequestKind.DOUBT, under=run.lineage, limit=1):
        return "A call of it is in doubt."
    return None


async def rewinds_of(store: Store, run: RunRecord) -> tuple[str, ...]:
    """The ids of the runs that were rewound from this one, oldest first."""
    if not (run.mail and run.status.ended and len(run.lineage) == 1):
        return ()
    unread = await store.inbox.unread(run.tenant, run.id, 0, control.ALL)
    return tuple(
        dict.fromkeys(store.codec.decode(each.data)["by"] for each in unread if each.subject == REWOUND)
    )


async def _is_stored(store: Store, run: RunRecord, to: int, id: str) -> bool:
    """Whether this very rewind has been made. Raises `Conflict` if its id has served for anything else."""
    existing = await store.runs.get(run.tenant, id)
    if existing is None:
        return False
    made = (await start_of(store, existing)).get("rewind")
    if not made or (made["of"], made["to"]) != (run.id, to):
        raise Conflict(f"Run {id} exists, and is no rewind of {run.id} to event {to}. Use a new id.")
    return True


def _check_can_rewind(run: RunRecord, start: RunStarted, to: int) -> None:
    control.check_format(run)
    if len(run.lineage) > 1:
        raise Conflict(
            f"Run {run.id} is a child, and no parent would wait for its rewind. "
            f"Rewind the root, {run.lineage[0]}, to where it started that child."
        )
    if not run.status.ended:
        raise Conflict(f"Run {run.id} is {run.status}. Wait for it to end, or cancel it, and then rewind it.")
    if "fork" in start:
        raise InvalidInput(f"Run {run.id} only holds a fork's messages, so it has nothing to run again.")
    if to > run.seq:
        raise InvalidInput(f"Run {run.id} has no event {to}. Give one from 1 to {run.seq}.")


async def _check_at_rest(store: Store, run: RunRecord, precedents: Precedents) -> None:
    await _check_thread_is_idle(store, run)
    if precedents.stopping:
        raise Conflict(
            f"Run {run.id} cannot be rewound while {precedents.stopping} has not ended. "
            "Wait for that, or cancel it by force."
        )
    for member in precedents.family:
        for doubt in await store.requests.find(
            run.tenant, kind=RequestKind.DOUBT, under=(member.id,), limit=1
        ):
            raise Conflict(
                f"Run {run.id} cannot be rewound while a call of run {doubt.lineage[-1]} is in doubt. "
                f"Check, then: {settling_command(doubt.kind, doubt.id, run.tenant)}"
            )


async def _check_thread_is_idle(store: Store, run: RunRecord) -> None:
    for other in await control.unfinished(store, run.address):
        if "rewind" in await start_of(store, other):
            raise Conflict(
                f"Run {run.id} cannot be rewound while the rewind {other.id} is unfinished. "
                "Wait for that one, or cancel it."
            )
        if other.turn:  # a delayed run has not joined the thread yet
            raise _busy(run)


def _busy(run: RunRecord) -> ThreadBusy:
    return ThreadBusy(
        f"Run {run.id} cannot be rewound while its thread has an unfinished run. Wait for that, or cancel it."
    )


async def _events_before(store: Store, run: RunRecord, to: int) -> list[DecodedEvent]:
    before = []
    size = 0
    async for entry in store.entries(run.tenant, run.id):
        if entry.seq >= to:
            break
        size += len(entry.data)
        if size > MAX_KEPT_BYTES:
            raise InvalidInput(
                f"A rewind copies at most {MAX_KEPT_BYTES // 2**20} MB of a log. "
                f"Rewind run {run.id} to event {entry.seq}, or to an earlier one."
            )
        before.append(DecodedEvent(entry.kind, entry.at, await store.data(run.tenant, run.id, entry)))
    return before


def _as_start(original: Any, own: dict[str, Any]) -> RunStarted:
    """The caller, the budget and whatever binds the original stay as they were."""
    taken_over = {name: value for name, value in original.items() if name not in _NOT_TAKEN_OVER}
    return starting.salted(cast(RunStarted, {**taken_over, **own}))


def _as_restart(copy: DecodedEvent, own: dict[str, Any]) -> DecodedEvent:
    return DecodedEvent(copy.kind, copy.at, _as_start(copy.data, own))


async def _write(store: Store, run: RunRecord, to: int, id: str, log: Sequence[DecodedEvent]) -> None:
    tenant = run.tenant
    entries = await whole_log.chained(store, tenant, id, log, is_spoken)
    start = log[0].data
    tags = tags_of(start["metadata"], store.codec)
    attribution = Attribution(start["caller"]["id"], budgets=tuple(start.get("limits", ())), tags=tags)
    new = NewRun((id,), run.agent, run.thread, entries[0], run.priority, alone=True, attribution=attribution)
    naming = store.message(run.id, REWOUND, {"by": id}, f"{REWOUND}/{id}")
    # A thread takes one message with this id, which tells its readers that it has a rewind.
    mark = Message(REWOUND, run.id, REWOUND, naming.data, naming.at)
    base = max((each.seq for each in entries if each.kind == RUN_RESTARTED.kind), default=None)
    verdict = await store.send(
        tenant, id, start=(new,), events=tuple(entries[1:]), base=base, deliver=(naming, mark)
    )
    if verdict.outcome is Outcome.APPLIED:
        return
    await whole_log.discard_unused(store, tenant, id, entries)
    if await _is_stored(store, run, to, id):
        return
    if verdict.outcome is not Outcome.THREAD_BUSY:
        raise Conflict(f"Run {id} has been erased, and its id cannot start another. Use a new id.")
    await _check_thread_is_idle(store, run)
    raise _busy(run)
