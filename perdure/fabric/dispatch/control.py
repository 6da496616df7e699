"""What clients do to runs: signal, cancel and resume them."""

from collections.abc import Sequence, Set
from typing import Any

from perdure.fabric.dispatch import ending
from perdure.fabric.dispatch.requests import WITHDRAWN
from perdure.fabric.dispatch.services import Services
from perdure.fabric.log.patience import PATIENCE
from perdure.fabric.log.recording import recording
from perdure.fabric.log.runlog import LeaseLost, RunLog
from perdure.fabric.log.store import Store
from perdure.fabric.log.subjects import CANCEL, FORCE, SIGNAL
from perdure.kernel.core.errors import Conflict, RunEnded
from perdure.kernel.core.identity import AgentId, Caller, Trust
from perdure.kernel.core.options import checked_name
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.commit import Fence, Outcome, Settlement
from perdure.kernel.runtime.records import FORMAT, RequestKind, RunRecord, Status
from perdure.kernel.storage.codec import holds_objects

ALL = 100_000
UNFINISHED = frozenset(status for status in Status if not status.ended)
_ASKED = frozenset({RequestKind.APPROVAL, RequestKind.QUESTION})


async def unfinished(store: Store, thread: AgentId) -> Sequence[RunRecord]:
    return await store.ask(
        lambda: store.backend.runs.find(
            thread.tenant, statuses=UNFINISHED, agent=thread.name, thread=thread.key, limit=ALL
        )
    )


async def signal(store: Store, tenant: str, run_id: str, name: str, value: Any, id: str | None) -> None:
    subject = SIGNAL + checked_name(name, "A signal's name")
    id = None if id is None else SIGNAL + checked_name(id, "The signal's id")
    stored = store.codec.stored(value, "The signal")
    if holds_objects(stored):  # only then does the run's format matter, which costs a read
        stored = recording((await store.run(tenant, run_id)).format, store.codec).stored(value, "The signal")
    message = store.message(run_id, subject, {"value": stored}, id, "The signal")
    if not (await store.send(tenant, run_id, unfinished=True, deliver=(message,))).ok:
        run = await store.run(tenant, run_id)
        raise RunEnded(
            f"Run {run_id} is {run.status}, so the signal {name} was not delivered. Start a new run."
        )


async def cancel(services: Services, tenant: str, run_id: str, reason: str, force: bool) -> None:
    """The whole tree is told in one commit, so none of it has to wait for the run's own worker."""
    store, beneath = services.store, list[RunRecord]()
    while not (run := await store.run(tenant, run_id)).status.ended:
        beneath = [*await store.ask(lambda: store.backend.runs.beneath(tenant, run.lineage, ALL))]
        subject = FORCE if force else CANCEL
        messages = [store.message(each.id, subject, {"reason": reason}, subject) for each in (run, *beneath)]
        if not force and (run.status is not Status.QUEUED or run.seq > 1):
            return await tell(store, run, messages, _ASKED)
        if run.status is Status.RUNNING or beneath:
            await tell(store, run, messages, _ASKED)
        if run.status is Status.RUNNING:
            # Take it from its worker, whose commits would keep moving the fence. Should this process
            # die now, the run wakes again and a worker acts on the message.
            seized = ending.transition(Status.WAITING, "its cancel", at=store.clock.now() + PATIENCE)
            await store.send(tenant, run_id, unfinished=True, next=seized)
        elif await _end_here(services, await store.run(tenant, run_id) if beneath else run, reason):
            break
    for each in beneath:
        await cancel(services, tenant, each.id, reason, force)
    return None


async def trust_of(store: Store, run: RunRecord) -> Trust:
    return Trust((await store.start_of(run))["caller"]["trust"])


async def cancel_ahead(services: Services, tenant: str, run_id: str, by: Caller) -> None:
    """Cancel the runs that hold this one up, last first, so that none is let in meanwhile.

    One with more trust than `by` stays, and this one queues behind it.
    """
    store = services.store
    run = await store.run(tenant, run_id)
    ahead = [each for each in await unfinished(store, run.address) if 0 < each.turn < run.turn]
    for each in sorted(ahead, key=lambda each: -each.turn):
        if by.trust.reaches(await trust_of(store, each)):
            await cancel(services, tenant, each.id, f"Run {run_id} interrupted it.", force=False)


async def tell(store: Store, run: RunRecord, messages: Sequence[Message], withdraw: Set[RequestKind]) -> None:
    """Deliver these, and close the tree's requests of those kinds now, so that none is granted afterwards."""
    requests = await store.ask(lambda: store.backend.requests.find(run.tenant, under=run.lineage, limit=ALL))
    withdrawals = [
        store.message(each.lineage[-1], each.id, WITHDRAWN) for each in requests if each.kind in withdraw
    ]
    await store.send(
        run.tenant,
        run.id,
        run.lineage[0],
        unfinished=True,
        close=tuple(Settlement(each.subject, each.data) for each in withdrawals),
        deliver=(*messages, *withdrawals),
    )


async def _end_here(services: Services, run: RunRecord, reason: str) -> bool:
    """End a run that no worker has, from this process. It fails if the run moves meanwhile."""
    if run.status.ended or run.status is Status.RUNNING:
        return False
    _check_format(run)
    log = RunLog(services.store, run, PATIENCE)
    try:
        await log.load()
        return bool(await ending.end(services, log, log.draft(Kind.RUN_CANCELLED, {"reason": reason})))
    except LeaseLost:
        return False
    finally:
        log.close()


def _check_format(run: RunRecord) -> None:
    if run.format > FORMAT:
        raise Conflict(f"Run {run.id} was started by a newer Perdure. Upgrade to change it.")


async def resume(store: Store, tenant: str, run_id: str, by_parent: bool = False) -> None:
    while (run := await store.run(tenant, run_id)).status in (Status.BLOCKED, Status.FAILED):
        if run.status is Status.FAILED and len(run.lineage) > 1 and not by_parent:
            raise Conflict(
                f"Run {run_id} is a child, and its parent has been told of the failure. "
                f"If that failed too, resume the root, {run.lineage[0]}, which resumes this one."
            )
        _check_format(run)
        event = await store.next_entry(run, Kind.RUN_RESUMED, {})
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
        # A resend after a lost reply is stale if a worker has written since.
        found = await store.ask(lambda: store.backend.events.read(tenant, run_id, run.seq, 1))
        if found and found[0].kind == Kind.RUN_RESUMED:
            return
        if verdict.outcome is Outcome.THREAD_BUSY:
            raise Conflict(
                f"Run {run_id} cannot resume, because its thread has a later run. Start a new one."
            )
    if run.status.ended:
        raise RunEnded(f"Run {run_id} is {run.status}. Only a blocked or failed run can resume.")
