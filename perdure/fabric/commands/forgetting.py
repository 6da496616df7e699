"""Erasing a person.

Whatever a model has been shown can come up again in a later reply or a summary. So every thread that holds
the person's words is erased whole, also if others have written in it. Only the person's own runs are
cancelled: a thread on which somebody else's is unfinished stays, and the error names it.

Each step can be repeated, and a run is erased only after what is found through it. So after a crash or an
error, calling it again finishes the work.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

from perdure.fabric.commands import attribution, control, erasing, schedules, topics, undelivered
from perdure.fabric.commands.admission import forget_rate
from perdure.fabric.commands.ownership import prefix_of
from perdure.fabric.log.decisions import WITHDRAWN, decide
from perdure.fabric.log.first_event import start_of
from perdure.fabric.services import Services
from perdure.fabric.storage import artifacts
from perdure.fabric.storage.register import DELIVERY_SHELF, EVERY_TENANT, TOKEN_SHELF, RecordSet
from perdure.fabric.storage.store import Data, Store, logger
from perdure.kernel.core.errors import ConfigError, InvalidInput, RunNotFound, ThreadBusy
from perdure.kernel.core.identity import OWNER, AgentId, Caller
from perdure.kernel.runtime.erasure import Erasure
from perdure.kernel.runtime.records import RequestKind, RunRecord, Status

CLEAN_UP_SECONDS = 10
"""How long cancelled runs get to finish their calls and to clean up, before they are ended by force."""

ROUNDS = 5
"""How often the person's threads are looked for and erased. Once is not enough: a message that is on its
way can start one more run, and another caller's run may be about to end.
"""

THREADS_NAMED = 5
"""The most busy threads that an error lists, so that it stays readable."""
REASON = "Its caller is being erased."

Threads = dict[AgentId, list[RunRecord]]
"""The runs that hold a person's words, by the thread of their root."""


async def forget(services: Services, tenant: str, caller_id: str) -> int:
    """Erase all that is kept of a caller. Returns the number of threads erased."""
    store = services.store
    person = Caller(caller_id)
    if person.id == OWNER.id:
        raise InvalidInput(
            f"{OWNER.id!r} is the caller of every run that was given none, so it is not one person. "
            "Erase such threads with delete or prune."
        )
    erasure = store.need_erasure("forget")
    await attribution.fill_in(store, tenant)
    erased = 0
    for attempt in range(ROUNDS + 1):
        await _remove_sources_of_runs(store, tenant, person.id)
        threads = await _threads_of(store, erasure, tenant, person.id)
        if not threads or attempt == ROUNDS:
            break
        await asyncio.sleep(store.hints.poll if attempt else 0)
        erased += await _erase_threads(services, tenant, person.id, threads)
    await _clear_stores(services, erasure, tenant, person)
    await _remove_leftovers(services, tenant, person.id, all_erased=not threads)
    await erasure.sweep(tenant)
    if threads:
        raise _busy(list(threads))
    if not services.artifacts and [each async for each in artifacts.left_behind(store, tenant)]:
        raise ConfigError(
            "The caller is erased from the database, but erased runs have left artifacts in a folder. "
            "Name that in the setting artifacts, as the workers do, and forget again."
        )
    return erased


async def _threads_of(store: Store, erasure: Erasure, tenant: str, caller_id: str) -> Threads:
    ids = await erasure.runs_of(tenant, caller_id)
    runs = {run_id: run for run_id in ids if (run := await store.runs.get(tenant, run_id))}
    # A gateway's thread is the person's by its name, even if only an owner has written in it.
    named = await store.runs.find(tenant, prefix=prefix_of(Caller(caller_id)), limit=control.ALL)
    runs |= {run.id: run for run in named}
    threads: Threads = {}
    for run in runs.values():
        root = runs.get(run.lineage[0]) or await store.runs.get(tenant, run.lineage[0]) or run
        threads.setdefault(root.address, []).append(run)
    return threads


async def _erase_threads(services: Services, tenant: str, caller_id: str, threads: Threads) -> int:
    store = services.store
    erased = 0
    own = {run.id: run for runs in threads.values() for run in runs if run.caller == caller_id}
    await _stop(services, [run for run in own.values() if not any(id in own for id in run.lineage[:-1])])
    await _withdraw_doubts(store, tenant, set(own))
    for thread in threads:
        # A thread that others use, or that only gets the person's publications, goes on following.
        if await _is_private(store, thread, caller_id):
            await store.follows.unfollow(thread, None)
        # A model wrote these, and may have repeated the person's words in another caller's run.
        await schedules.clear(store, thread)
        if await erasing.erase(services, thread):
            erased += 1
    return erased


async def _stop(services: Services, tops: Sequence[RunRecord]) -> None:
    """Cancel these runs and all beneath them, and return once they have ended."""
    store = services.store
    busy = [run for run in tops if await _unfinished_under(store, run)]
    # The last first, so that none is let into its thread because the one ahead has gone.
    busy.sort(key=lambda run: -run.turn)
    for run in busy:
        await _cancel(services, run, force=False)
    deadline = time.monotonic() + CLEAN_UP_SECONDS
    while time.monotonic() < deadline and await _are_cleaning_up(store, busy):
        await asyncio.sleep(store.hints.poll)
    for top in busy:
        for run in await _unfinished_under(store, top):
            await _cancel(services, run, force=True)


async def _cancel(services: Services, run: RunRecord, *, force: bool) -> None:
    try:
        await control.cancel(services, run.tenant, run.id, REASON, force)
    except RunNotFound:  # another process is erasing the same person
        return


async def _unfinished_under(store: Store, top: RunRecord) -> list[RunRecord]:
    """The unfinished runs of the tree that begins at `top`, parents first."""
    if top.status.ended and not top.spend.children:
        return []
    # Children are read first: the commit that ends one also wakes its parent.
    beneath = await store.runs.beneath(top.tenant, top.lineage, control.ALL)
    now = await store.runs.get(top.tenant, top.id)
    return [now, *beneath] if now and not now.status.ended else [*beneath]


async def _are_cleaning_up(store: Store, tops: Sequence[RunRecord]) -> bool:
    """Whether a live worker is executing a run of these trees, or is about to."""
    served = {agent for worker in await store.scheduler.workers() for agent in worker.agents}
    for top in tops:
        for run in await _unfinished_under(store, top):
            if run.agent in served and (run.status is Status.RUNNING or run.rank is not None):
                return True
    return False


async def _withdraw_doubts(store: Store, tenant: str, run_ids: set[str]) -> None:
    """Close these runs' doubts, which hold their calls' arguments. A warning says what to follow up."""
    for doubt in await store.requests.find(tenant, kind=RequestKind.DOUBT, limit=control.ALL):
        if not run_ids.isdisjoint(doubt.lineage):
            tool = store.codec.decode(doubt.data)["tool"]
            logger.warning("Doubt %s is erased unsettled. Its call of %s may have happened.", doubt.id, tool)
            await decide(store, tenant, doubt.lineage, doubt.id, WITHDRAWN, required=False)


async def _is_private(store: Store, thread: AgentId, caller_id: str) -> bool:
    """Whether this caller, and no other, has written to the thread other than through a topic."""
    runs = await store.runs.find(thread.tenant, agent=thread.name, thread=thread.key, limit=control.ALL)
    try:
        # Other callers' runs come first, so the first that is no publication decides.
        for run in sorted(runs, key=lambda run: run.caller == caller_id):
            if "topic" not in await start_of(store, run):
                return run.caller == caller_id
    except RunNotFound:  # another process has erased the thread
        pass
    return False


async def _remove_sources_of_runs(store: Store, tenant: str, caller_id: str) -> None:
    """Remove the person's tokens, schedules, and publications that have not reached every follower yet."""

    def is_their_token(key: str, token: Data) -> bool:
        return (token["tenant"], token["caller"]) == (tenant, caller_id)

    def is_their_schedule(key: str, schedule: Data) -> bool:
        return bool(schedule["run"]["data"]["caller"]["id"] == caller_id)

    def is_their_publication(key: str, publication: Data) -> bool:
        return bool(publication["caller"]["id"] == caller_id)

    await _remove_slips(store, EVERY_TENANT, TOKEN_SHELF, is_their_token)
    await _remove_slips(store, tenant, schedules.SHELF, is_their_schedule)
    await _remove_slips(store, tenant, topics.SHELF, is_their_publication)


async def _clear_stores(services: Services, erasure: Erasure, tenant: str, person: Caller) -> None:
    # Loading the capabilities takes long, and most processes never need them.
    from perdure.capabilities.callers import CREDENTIALS_SHELF, FACTS, MEMORIES, credentials_prefix, scope_of

    for augment in services.augments:
        await augment.erase_caller(services.host, tenant, person)
    space = scope_of(person, MEMORIES)
    scope = scope_of(person, FACTS)
    await erasure.clear(tenant, space, scope)
    credentials = RecordSet(services.store, tenant, CREDENTIALS_SHELF)
    async for slip in credentials.all(credentials_prefix(person)):
        await credentials.remove(slip.key)


async def _remove_leftovers(services: Services, tenant: str, caller_id: str, *, all_erased: bool) -> None:
    """Remove the records that name the person, and what earlier erasures have left undone."""
    store = services.store

    def is_their_chat(key: str, cursor: Data) -> bool:
        """A key begins with the channel and ends with the user, which together make the caller's id."""
        return f"{key.partition(':')[0]}:{key.rpartition(' ')[2]}" == caller_id

    def is_their_call(key: str, record: Data) -> bool:
        return bool(record.get("run", "").startswith(prefix_of(Caller(caller_id))))

    await _remove_slips(store, tenant, undelivered.SHELF, is_their_call)
    if all_erased:  # without its cursor, a channel would send a remaining thread's last answers again
        await _remove_slips(store, tenant, DELIVERY_SHELF, is_their_chat)
    await forget_rate(store, tenant, caller_id)
    async for slip in RecordSet(store, tenant, erasing.SHELF).all():
        await erasing.finish_deletion(services, slip)
    if services.artifacts:
        await services.artifacts.sweep(tenant)


async def _remove_slips(store: Store, tenant: str, name: str, matches: Callable[[str, Data], bool]) -> None:
    records = RecordSet(store, tenant, name)
    async for slip in records.all():
        if matches(slip.key, store.codec.decode(slip.data)):
            await records.remove(slip.key)


def _busy(threads: Sequence[AgentId]) -> ThreadBusy:
    named = ", ".join(f"{thread.key} of {thread.name}" for thread in threads[:THREADS_NAMED])
    more = f", and {len(threads) - THREADS_NAMED} more" if len(threads) > THREADS_NAMED else ""
    return ThreadBusy(
        f"The caller is erased, except from the threads that still have an unfinished run or an open doubt "
        f"of another caller's: {named}{more}. Wait for that, or cancel or settle it, and forget again."
    )
