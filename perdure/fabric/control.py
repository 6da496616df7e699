"""What clients do to runs: cancel and resume them."""

from perdure.fabric import ending
from perdure.fabric.mailbox import CANCEL, FORCE
from perdure.fabric.requests import WITHDRAWN
from perdure.fabric.runlog import LeaseLost, RunLog
from perdure.fabric.services import Services
from perdure.fabric.store import PATIENCE, Store
from perdure.kernel.core.errors import Conflict, RunEnded
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.commit import Fence, Outcome, Settlement
from perdure.kernel.runtime.records import FORMAT, RequestKind, RunRecord, Status
from perdure.kernel.storage.history import Entry

ALL = 100_000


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
        return bool(await ending.end(services, log, log.draft(Kind.RUN_CANCELLED, {"reason": reason})))
    except LeaseLost:
        return False
    finally:
        log.close()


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
