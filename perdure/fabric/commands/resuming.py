"""Queues a run again: a root for a person, and a child for its parent."""

from collections.abc import Sequence

from perdure.fabric.commands.control import ALL, check_format
from perdure.fabric.commands.restoring import hold_for_failed
from perdure.fabric.commands.rewinding import rewinds_of
from perdure.fabric.log.events import RUN_RESUMED
from perdure.fabric.states import Move, transition
from perdure.fabric.storage.store import Store
from perdure.fabric.storage.subjects import CANCEL
from perdure.kernel.core.errors import Conflict, RunEnded
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.commit import Fence, Outcome
from perdure.kernel.runtime.records import RunRecord, Status


async def resume(store: Store, tenant: str, run_id: str) -> None:
    """Queue a blocked run, or a failed root, again."""
    while (run := await store.run(tenant, run_id)).status in (Status.BLOCKED, Status.FAILED):
        if run.status is Status.FAILED and len(run.lineage) > 1:
            raise Conflict(
                f"Run {run_id} is a child, and its parent has been told of the failure. "
                f"If that failed too, resume the root, {run.lineage[0]}, which resumes this one."
            )
        hold = await hold_for_failed(store, run) if run.status is Status.FAILED else ()
        if await _queue(store, run, Move.RESUME, deliver=hold):
            return
    if run.status.ended:
        raise RunEnded(f"Run {run_id} is {run.status}. Only a blocked or failed run can resume.")


async def resume_child(
    store: Store, child: RunRecord, parent_seq: int, hold: tuple[Message, ...], *, to_stop: bool
) -> None:
    """Queue a child that has failed or been given up, unless it has moved since `child` was read.

    Its parent's cancels are taken back, up to the parent's event `parent_seq` (see `log/cancels.py`). With
    `to_stop` those that are unread stay, as the parent only wants the child's account of its calls. `hold`
    is delivered in the same commit (see `log/restore_hold.py`).
    """
    last = await store.events.last(child.tenant, child.id)
    if last is None or last.seq != child.seq or not child.status.ended:
        return
    ending = await store.data(child.tenant, child.id, last)
    if child.status is not Status.FAILED and "given_up_at" not in ending:
        return
    if ending.get("given_up_at", 0) > parent_seq:
        return
    unread = () if to_stop else await store.inbox.unread(child.tenant, child.id, 0, ALL)
    void = [
        message.id
        for message in unread
        if message.subject == CANCEL
        and 0 < store.codec.decode(message.data).get("given_up_at", 0) <= parent_seq
    ]
    await _queue(store, child, Move.RESUME if child.status is Status.FAILED else Move.TAKE_BACK, void, hold)


async def _queue(
    store: Store, run: RunRecord, move: Move, consume: Sequence[str] = (), deliver: tuple[Message, ...] = ()
) -> bool:
    """Gives False if the run has moved since it was read."""
    check_format(run)
    verdict = await store.send(
        run.tenant,
        run.id,
        run.lineage[0],
        fence=Fence(run.epoch, run.seq),
        events=(await store.next_entry(run, *RUN_RESUMED({})),),
        consume=tuple(consume),
        deliver=deliver,
        next=transition(move, run.status),
    )
    if verdict.ok:
        return True
    # A resend after a lost reply is stale if a worker has written since.
    found = await store.events.read(run.tenant, run.id, run.seq, 1)
    if found and found[0].kind == RUN_RESUMED.kind:
        return True
    if verdict.outcome is Outcome.THREAD_BUSY:
        if rewinds := await rewinds_of(store, await store.run(run.tenant, run.id)):
            raise Conflict(f"Run {run.id} cannot resume, because it was rewound. Go on with {rewinds[-1]}.")
        raise Conflict(f"Run {run.id} cannot resume, because its thread has a later run. Start a new one.")
    return False
