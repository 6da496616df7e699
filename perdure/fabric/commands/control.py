"""What clients do to runs: signal, cancel and resume them.

A cancel is a message, which the run's worker acts on. Only a run that never began, or one that is cancelled
by force, is ended from here, with none of its code.
"""

from collections.abc import Sequence, Set
from operator import attrgetter
from typing import Any

from perdure.fabric.commands.ending import end_run
from perdure.fabric.log.decisions import WITHDRAWN
from perdure.fabric.log.events import RUN_CANCELLED, RUN_RESUMED
from perdure.fabric.log.first_event import start_of
from perdure.fabric.log.mailbox import Mailbox
from perdure.fabric.log.pipeline import LeaseLost
from perdure.fabric.log.recording import recording
from perdure.fabric.log.writer import read_journal
from perdure.fabric.services import Services
from perdure.fabric.states import UNFINISHED, Move, transition
from perdure.fabric.storage.retry import CLIENT_RETRY_SECONDS
from perdure.fabric.storage.store import Store
from perdure.fabric.storage.subjects import CANCEL, FORCE, SIGNAL
from perdure.fabric.telemetry.spans import traced_log
from perdure.kernel.core.errors import Conflict, RunEnded
from perdure.kernel.core.identity import AgentId, Caller, Trust
from perdure.kernel.core.options import checked_name
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.commit import Fence, Outcome, Settlement
from perdure.kernel.runtime.records import FORMAT, RequestKind, RunRecord, Status
from perdure.kernel.storage.codec import holds_objects

ALL = 100_000
"""As a limit: more runs or requests than one tree or thread has."""

LISTINGS = 5
"""How often a cancel lists a tree that keeps growing. After that, parents tell their new children."""

_WITHDRAWN_BY_A_CANCEL = frozenset({RequestKind.APPROVAL, RequestKind.QUESTION})
"""A doubt stays open, as its call may have happened whatever becomes of the run."""


async def unfinished(store: Store, thread: AgentId) -> Sequence[RunRecord]:
    """The thread's runs that have not ended."""
    return await store.runs.find(
        thread.tenant, statuses=UNFINISHED, agent=thread.name, thread=thread.key, limit=ALL
    )


async def signal(store: Store, tenant: str, run_id: str, name: str, value: Any, id: str | None) -> None:
    """Put a signal in the run's inbox. Raises `RunEnded`."""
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
    """Cancel a run and all beneath it.

    The whole tree is told in one commit, so none of it has to wait for the run's own worker. The loop reads
    the run again whenever another writer has come between a read and a commit.
    """
    store = services.store
    subject = FORCE if force else CANCEL
    beneath: Sequence[RunRecord] = ()
    listings = 0
    while not (run := await store.run(tenant, run_id)).status.ended:
        beneath = await store.runs.beneath(tenant, run.lineage, ALL)
        listings += 1
        never_began = run.status is Status.QUEUED and run.seq == 1
        ends_here = force or never_began
        if not ends_here or run.status is Status.RUNNING or beneath:
            messages = [
                store.message(each.id, subject, {"reason": reason}, subject) for each in (run, *beneath)
            ]
            # A child that was started since the listing would get no message, so the commit is refused then.
            unchanged = ((run.id, run.spend.children + 1),) if listings < LISTINGS else ()
            if await tell(store, run, messages, _WITHDRAWN_BY_A_CANCEL, unchanged) is Outcome.OVER_BUDGET:
                continue
        if not ends_here:
            return
        if run.status is Status.RUNNING:
            # Take it from its worker, whose commits would keep moving the fence. Should this process
            # die now, the run wakes again and a worker acts on the message.
            seized = transition(
                Move.SEIZE, run.status, "its cancel", at=store.clock.now() + CLIENT_RETRY_SECONDS
            )
            await store.send(tenant, run_id, unfinished=True, next=seized)
        elif await _end_here(services, await store.run(tenant, run_id) if beneath else run, reason):
            break
    for each in beneath:
        await cancel(services, tenant, each.id, reason, force)


async def trust_of(store: Store, run: RunRecord) -> Trust:
    return Trust((await start_of(store, run))["caller"]["trust"])


async def cancel_ahead(services: Services, tenant: str, run_id: str, by: Caller) -> None:
    """Cancel the runs that hold this one up, last first, so that none is let in meanwhile.

    One with more trust than `by` stays, and this one queues behind it.
    """
    store = services.store
    run = await store.run(tenant, run_id)
    ahead = [each for each in await unfinished(store, run.address) if 0 < each.turn < run.turn]
    for each in sorted(ahead, key=attrgetter("turn"), reverse=True):
        if by.trust.reaches(await trust_of(store, each)):
            await cancel(services, tenant, each.id, f"Run {run_id} interrupted it.", force=False)


async def tell(
    store: Store,
    run: RunRecord,
    messages: Sequence[Message],
    withdraw: Set[RequestKind],
    max_children: tuple[tuple[str, int], ...] = (),
) -> Outcome:
    """Deliver these, and close the tree's requests of those kinds now, so that none is granted afterwards."""
    requests = await store.requests.find(run.tenant, under=run.lineage, limit=ALL)
    withdrawals = [
        store.message(each.lineage[-1], each.id, WITHDRAWN) for each in requests if each.kind in withdraw
    ]
    verdict = await store.send(
        run.tenant,
        run.id,
        run.lineage[0],
        unfinished=True,
        max_children=max_children,
        close=tuple(Settlement(each.subject, each.data) for each in withdrawals),
        deliver=(*messages, *withdrawals),
    )
    return verdict.outcome


async def _end_here(services: Services, run: RunRecord, reason: str) -> bool:
    """End a run that no worker has, from this process. Returns False if the run moves meanwhile."""
    if run.status.ended or run.status is Status.RUNNING:
        return False
    _check_format(run)
    store = services.store
    log, _ = traced_log(store, run, await read_journal(store, run), Mailbox(store, run))
    try:
        await log.mailbox.sync()
        return bool(await end_run(services, log, log.encode(RUN_CANCELLED({"reason": reason}))))
    except LeaseLost:
        return False
    finally:
        log.close()


def _check_format(run: RunRecord) -> None:
    if run.format > FORMAT:
        raise Conflict(f"Run {run.id} was started by a newer Perdure. Upgrade to change it.")


async def resume(store: Store, tenant: str, run_id: str, by_parent: bool = False) -> None:
    """Queue a blocked or failed run again. A failed child is resumed only `by_parent`."""
    while (run := await store.run(tenant, run_id)).status in (Status.BLOCKED, Status.FAILED):
        if run.status is Status.FAILED and len(run.lineage) > 1 and not by_parent:
            raise Conflict(
                f"Run {run_id} is a child, and its parent has been told of the failure. "
                f"If that failed too, resume the root, {run.lineage[0]}, which resumes this one."
            )
        _check_format(run)
        event = await store.next_entry(run, *RUN_RESUMED({}))
        verdict = await store.send(
            tenant,
            run_id,
            run.lineage[0],
            fence=Fence(run.epoch, run.seq),
            events=(event,),
            next=transition(Move.RESUME, run.status),
        )
        if verdict.ok:
            return
        # A resend after a lost reply is stale if a worker has written since.
        found = await store.events.read(tenant, run_id, run.seq, 1)
        if found and found[0].kind == RUN_RESUMED.kind:
            return
        if verdict.outcome is Outcome.THREAD_BUSY:
            raise Conflict(
                f"Run {run_id} cannot resume, because its thread has a later run. Start a new one."
            )
    if run.status.ended:
        raise RunEnded(f"Run {run_id} is {run.status}. Only a blocked or failed run can resume.")
