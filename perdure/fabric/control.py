"""What clients do to runs: start, cancel and resume them."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from perdure.fabric import asking, ending
from perdure.fabric.mailbox import CANCEL, FORCE
from perdure.fabric.requests import WITHDRAWN
from perdure.fabric.runlog import LeaseLost, RunLog
from perdure.fabric.services import Services
from perdure.fabric.store import PATIENCE, Data, Store, new_id
from perdure.kernel.agent.bounds import Budget
from perdure.kernel.core.errors import Conflict, InvalidInput, RunEnded, ThreadBusy
from perdure.kernel.core.identity import Caller
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.commit import Fence, NewRun, Outcome, Settlement
from perdure.kernel.runtime.records import FORMAT, RequestKind, RunRecord, Status
from perdure.kernel.storage.history import Entry

ALL = 100_000


class Busy(StrEnum):
    """What a start does when the thread has an unfinished run."""

    QUEUE = "queue"
    REJECT = "reject"


def opening(
    input: Any, caller: Caller, metadata: Mapping[str, Any] | None, budget: Budget | None
) -> dict[str, Any]:
    """The data of a run's first event."""
    for name, value, kind in [
        ("caller", caller, Caller),
        ("metadata", metadata, Mapping),
        ("budget", budget, Budget),
    ]:
        if value is not None and not isinstance(value, kind):
            raise InvalidInput(f"{name}= is a {type(value).__name__}. Give a {kind.__name__}.")
    return {"input": input, "caller": caller, "metadata": metadata or {}, "budget": budget or {}}


async def start(
    store: Store,
    tenant: str,
    run_id: str,
    agent: str,
    thread: str | None,
    data: Data,
    busy: Busy,
    priority: int,
) -> None:
    """Start the run, unless it has been started with the same input."""
    encoded = store.codec.encode(data, "The input")
    first = Entry(
        1, Kind.RUN_STARTED, store.clock.now(), await store.stow(tenant, run_id, encoded), spoken=True
    )
    new = NewRun(
        (run_id,),
        agent,
        thread or new_id("thr_"),
        first,
        priority,
        data.get("not_before"),
        busy is Busy.REJECT,
    )
    outcome = (await store.send(tenant, run_id, start=(new,))).outcome
    if outcome is Outcome.THREAD_BUSY:
        await store.discard(tenant, run_id, first.data)
        raise ThreadBusy(
            f'Thread {thread} of {agent} has an unfinished run. Wait for it, or use busy="queue".'
        )
    if outcome is Outcome.ID_USED:
        await _check_same(store, tenant, new, thread, store.codec.decode(encoded)["input"])


async def _check_same(store: Store, tenant: str, new: NewRun, thread: str | None, input: Any) -> None:
    run = await store.ask(lambda: store.backend.runs.get(tenant, new.id))
    firsts = await store.ask(lambda: store.backend.events.read(tenant, new.id, 0, 1))
    if not firsts or firsts[0].data != new.first.data:
        await store.discard(tenant, new.id, new.first.data)
    if run is None or not firsts:
        raise Conflict(f"Run {new.id} has been erased, and its id cannot start another. Use a new id.")
    stored = (await store.data(tenant, new.id, firsts[0]))["input"]
    for what, same in [
        ("agent", run.agent == new.agent),
        ("thread", thread in (None, run.thread)),
        ("input", store.codec.digest(stored) == store.codec.digest(input)),
    ]:
        if not same:
            raise Conflict(f"Run {new.id} exists with another {what}. Use a new id for new work.")


async def cancel(services: Services, tenant: str, run_id: str, reason: str, force: bool) -> None:
    store = services.store
    while not (run := await store.run(tenant, run_id)).status.ended:
        if force and run.status is Status.RUNNING:
            # Take it from its worker, whose commits would keep moving the fence. Should this process
            # die now, the run wakes again and a worker acts on the message.
            await _tell(store, run, FORCE, reason)
            seized = ending.transition(Status.WAITING, "its cancel", at=store.clock.now() + PATIENCE)
            await store.send(tenant, run_id, unfinished=True, next=seized)
        elif force or (run.status is Status.QUEUED and run.seq == 1):
            if await _end_here(services, run, reason):
                return
        else:
            await _tell(store, run, CANCEL, reason)
            return


async def _tell(store: Store, run: RunRecord, subject: str, reason: str) -> None:
    """Send the cancel. It closes the run's approvals and questions now, so that none is granted after it."""
    requests = await store.ask(lambda: store.backend.requests.find(run.tenant, under=run.lineage, limit=ALL))
    withdrawals = [
        store.message(run.id, each.id, WITHDRAWN)
        for each in requests
        if each.kind is not RequestKind.DOUBT and each.lineage == run.lineage
    ]
    await store.send(
        run.tenant,
        run.id,
        run.lineage[0],
        unfinished=True,
        close=tuple(Settlement(each.subject, each.data) for each in withdrawals),
        deliver=(
            store.message(run.id, subject, {"reason": reason}, id=subject),
            *withdrawals,
        ),
    )


async def _end_here(services: Services, run: RunRecord, reason: str) -> bool:
    """End a run that no worker has, from this process. It fails if the run moves meanwhile."""
    _check_format(run)
    log = RunLog(services.store, run, PATIENCE)
    try:
        await log.load()
        known = {trail.request["id"] for trail in log.ledger.trails.values() if trail.request}
        if not await ending.end(log, log.draft(Kind.RUN_CANCELLED, {"reason": reason})):
            return False
    except LeaseLost:
        return False
    finally:
        log.close()
    for trail in log.ledger.trails.values():
        if services.on_request and trail.request and trail.request["id"] not in known:
            await asking.announce(services, log, trail.request)
    return True


def _check_format(run: RunRecord) -> None:
    if run.format > FORMAT:
        raise Conflict(f"Run {run.id} was started by a newer Perdure. Upgrade to change it.")


async def resume(store: Store, tenant: str, run_id: str) -> None:
    while (run := await store.run(tenant, run_id)).status in (Status.BLOCKED, Status.FAILED):
        _check_format(run)
        event = Entry(run.seq + 1, Kind.RUN_RESUMED, store.clock.now(), store.codec.encode({}))
        verdict = await store.send(
            tenant,
            run_id,
            run.lineage[0],
            fence=Fence(run.epoch, run.seq),
            events=(event,),
            next=ending.transition(Status.QUEUED, ""),
        )
        if verdict.ok:
            return
        if verdict.outcome is Outcome.THREAD_BUSY:
            raise Conflict(
                f"Run {run_id} cannot resume, because its thread has a later run. Start a new one."
            )
    if run.status.ended:
        raise RunEnded(f"Run {run_id} is {run.status}. Only a blocked or failed run can resume.")
