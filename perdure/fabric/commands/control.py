"""What clients do to runs: signal, cancel and interrupt them.

A cancel is a message, which the run's worker acts on. Only a run that never began, or one that is cancelled
by force, is ended from here, with none of its code.
"""

import math
from collections.abc import Sequence, Set
from operator import attrgetter
from typing import Any

from perdure.fabric.commands.ending import end_run
from perdure.fabric.log.changes import Changes, merged
from perdure.fabric.log.decisions import WITHDRAWN
from perdure.fabric.log.events import RUN_CANCELLED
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
from perdure.fabric.storage.weight import FULL_COMMIT, ROW
from perdure.fabric.telemetry.spans import traced_log
from perdure.kernel.core.errors import Conflict, RunEnded
from perdure.kernel.core.identity import AgentId, Caller, Trust
from perdure.kernel.core.options import checked_name
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.commit import Outcome, Settlement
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

    The whole tree is told from here, so none of it has to wait for the run's own worker. The loop reads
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


async def interruption(store: Store, thread: AgentId, run_id: str, by: Caller) -> Changes:
    """What cancels the thread's runs, for the commit that starts the run which interrupts them."""
    reason = {"reason": _interrupted_by(run_id)}
    changes = []
    for run in await _ahead(store, thread, math.inf, by):
        tree = (run, *await store.runs.beneath(run.tenant, run.lineage, ALL))
        cancels = [store.message(each.id, CANCEL, reason, CANCEL) for each in tree]
        telling = await _telling(store, run, cancels, _WITHDRAWN_BY_A_CANCEL)
        fits = len(_in_batches(telling.deliver)) == 1
        changes.append(telling if fits else Changes(deliver=(cancels[0],)))  # the run then tells its children
    return merged(changes)


async def cancel_ahead(services: Services, tenant: str, run_id: str, by: Caller) -> None:
    """After an interrupt: end the runs that never began, and cancel any that joined as it was prepared.

    The last goes first, so that none is let in meanwhile.
    """
    run = await services.store.run(tenant, run_id)
    for each in reversed(await _ahead(services.store, run.address, run.turn, by)):
        await cancel(services, tenant, each.id, _interrupted_by(run_id), force=False)


def _interrupted_by(run_id: str) -> str:
    return f"Run {run_id} interrupted it."


async def _ahead(store: Store, thread: AgentId, turn: float, by: Caller) -> list[RunRecord]:
    """The runs before that turn, in order. One with more trust than `by` is left out, and so stays."""
    runs = sorted(await unfinished(store, thread), key=attrgetter("turn"))
    return [run for run in runs if 0 < run.turn < turn and by.trust.reaches(await trust_of(store, run))]


async def tell(
    store: Store,
    run: RunRecord,
    messages: Sequence[Message],
    withdraw: Set[RequestKind],
    max_children: tuple[tuple[str, int], ...] = (),
) -> Outcome:
    changes = await _telling(store, run, messages, withdraw)
    withdrawn = {each.id for each in changes.deliver[len(messages) :]}
    batches = _in_batches(changes.deliver)
    for batch in batches:
        verdict = await store.send(
            run.tenant,
            run.id,
            run.lineage[0],
            # Once the run has been told, it may end before the rest have.
            unfinished=batch is batches[0],
            max_children=max_children if batch is batches[-1] else (),
            close=tuple(Settlement(each.subject, each.data) for each in batch if each.id in withdrawn),
            deliver=tuple(batch),
        )
        if not verdict.ok:
            break
    return verdict.outcome


async def _telling(
    store: Store, run: RunRecord, messages: Sequence[Message], withdraw: Set[RequestKind]
) -> Changes:
    """Deliver these, and close the tree's requests of those kinds now, so that none is granted afterwards."""
    requests = await store.requests.find(run.tenant, under=run.lineage, limit=ALL)
    withdrawals = [
        store.message(each.lineage[-1], each.id, WITHDRAWN) for each in requests if each.kind in withdraw
    ]
    return Changes(
        close=tuple(Settlement(each.subject, each.data) for each in withdrawals),
        deliver=(*messages, *withdrawals),
    )


def _in_batches(messages: Sequence[Message]) -> list[list[Message]]:
    """One batch if they fit a commit. If not, the first message, which is the run's own, goes by itself.

    Should this process die after that, the run tells its children. And a backend skips a commit whose first
    message the run has had, which must not keep the others from a second try.
    """
    batches: list[list[Message]] = [[]]
    room = FULL_COMMIT
    for message in messages:
        if room <= 0:
            batches.append([])
            room = FULL_COMMIT
        batches[-1].append(message)
        room -= ROW + len(message.data)
    if len(batches) > 1 and len(batches[0]) > 1:
        batches.insert(0, [batches[0].pop(0)])
    return batches


async def _end_here(services: Services, run: RunRecord, reason: str) -> bool:
    """End a run that no worker has, from this process. Returns False if the run moves meanwhile."""
    if run.status.ended or run.status is Status.RUNNING:
        return False
    check_format(run)
    store = services.store
    log, _ = traced_log(store, run, await read_journal(store, run), Mailbox(store, run))
    try:
        await log.mailbox.sync()
        return bool(await end_run(services, log, log.encode(RUN_CANCELLED({"reason": reason}))))
    except LeaseLost:
        return False
    finally:
        log.close()


def check_format(run: RunRecord) -> None:
    if run.format > FORMAT:
        raise Conflict(f"Run {run.id} was started by a newer Perdure. Upgrade to change it.")
