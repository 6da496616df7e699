"""Recurring runs, each of which starts once however many workers see it come due.

A schedule is one record, and any worker may fire it:

1. The worker writes the ids of the runs that are due into the record's `pending`. The write is a
compare-and-set, so one worker wins.
2. The winner starts those runs. Each id holds its due time, so starting it again starts nothing.
3. The winner clears `pending`. If it dies first, the record comes due again after `GRACE`, and another
worker goes on from step 2.

All times are the database's (see `storage/database_clock.py`).
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, cast

from perdure.fabric.commands import control, ownership, starting
from perdure.fabric.commands.cron import Cron
from perdure.fabric.commands.origin import Origin, renewed
from perdure.fabric.commands.ownership import PRIVACY, Privacy
from perdure.fabric.commands.starting import Start
from perdure.fabric.log.events import RunStarted
from perdure.fabric.log.wording import moment
from perdure.fabric.services import Services
from perdure.fabric.storage.register import GRACE, RecordSet
from perdure.fabric.storage.store import Data, Store, logger
from perdure.kernel.agent.starting import Busy
from perdure.kernel.core.commands import in_tenant
from perdure.kernel.core.errors import Conflict, InvalidInput, NotAllowed, ThreadBusy
from perdure.kernel.core.identity import OWNER, AgentId, Caller, stored_caller
from perdure.kernel.runtime.register import Slip
from perdure.kernel.storage.codec import Form, StoredObject, holds_objects, visible

SHELF = "schedule"
MAX_NAME_BYTES = 300
"""A schedule's name begins the ids of its runs, which need room for the due time too."""

OWN = "~thread/"
"""How the names begin of the schedules that agents make for their own threads."""

CATCH_UP = 1000
"""The most missed times that are made up for. Their ids are all stored in the schedule's record."""

CLOCK_SLACK = 60
"""The seconds by which a clock may have been ahead before what it has written is taken for wrong."""


class Overlap(StrEnum):
    """What a due time does while the schedule's last run is unfinished."""

    SKIP = "skip"
    QUEUE = "queue"
    """The runs share a thread, so it waits its turn."""
    ALLOW = "allow"


@dataclass(frozen=True, slots=True)
class Schedule:
    """A stored schedule, as `Runtime.schedules` lists it."""

    name: str
    agent: str
    input: Any
    thread: str | None
    cron: str | None
    """None if an agent has scheduled a single run."""
    tz: str
    overlap: Overlap
    catch_up: bool
    next_at: datetime | None
    last_run_id: str | None
    caller: str = OWNER.id
    """The id of the caller as whom its runs start."""


def prefix(thread: AgentId) -> str:
    """How the names begin of the schedules that this thread has made for itself."""
    digest = hashlib.sha256(f"{thread.name}\n{thread.key}".encode()).hexdigest()
    return f"{OWN}{digest[:32]}/"


async def clear(store: Store, thread: AgentId) -> None:
    """Remove the schedules that the thread made for itself."""
    records = RecordSet(store, thread.tenant, SHELF)
    async for slip in records.all(prefix(thread)):
        await records.remove(slip.key)


def first_time(cron: str, tz: str, now: float) -> float:
    first = Cron(cron, tz).next(now)
    if first is None:
        raise InvalidInput(f"cron= is {cron!r}, which never comes due. Check its day and month.")
    return first


async def upsert(
    store: Store,
    tenant: str,
    name: str,
    asked: Start,
    cron: str,
    tz: str,
    overlap: Overlap,
    catch_up: bool,
    replace: bool,
) -> None:
    """Store a schedule. `asked` is the pattern of its runs. Without `replace`, its name must be free."""
    if len(name.encode()) > MAX_NAME_BYTES:
        raise InvalidInput(f"The schedule's name is over {MAX_NAME_BYTES} bytes. Shorten it.")
    if name.startswith(OWN):
        raise InvalidInput(f"Names that begin with {OWN} are for agents' own schedules. Choose another.")
    records = RecordSet(store, tenant, SHELF)
    first_time(cron, tz, await store.database_time())  # a bad line is refused before anything else
    thread = asked.thread or (f"schedule:{name}" if overlap is Overlap.QUEUE else None)
    run = {
        "agent": asked.agent,
        "thread": thread,
        "data": asked.data,
        "busy": asked.busy,
        "priority": asked.priority,
    }
    user = asked.data["caller"] if PRIVACY in asked.data else None
    if user:
        ownership.check_prefix(name, user)
    if user and thread:
        address = AgentId(tenant, asked.agent, thread)
        await ownership.check_thread(store, address, user, Privacy(asked.data[PRIVACY]))
    while True:
        slip = await records.get(name)
        old = store.codec.decode(slip.data) if slip else {"pending": [], "last": None}
        if user and slip and not _is_users(store, slip, user):
            raise NotAllowed(f"The schedule {name} is another caller's. Give each caller names of their own.")
        if slip and not replace:
            raise Conflict(f"There is a schedule {name} already. Choose another name, or edit that one.")
        # An application that declares its schedules at each start must not lose the times that it missed.
        same = (old.get("cron"), old.get("tz")) == (cron, tz)
        data = {**old, "run": run, "cron": cron, "tz": tz, "overlap": overlap, "catch_up": catch_up}
        now = await store.database_time()
        data["next"] = _sound_next(old, now) if same else first_time(cron, tz, now)
        if await records.put(name, data, slip, now if data["pending"] else data["next"]):
            return


async def get(store: Store, tenant: str, name: str) -> Schedule | None:
    slip = await RecordSet(store, tenant, SHELF).get(name)
    return _schedule(name, store.codec.decode(slip.data)) if slip else None


async def edit(store: Store, tenant: str, name: str, changes: Data) -> None:
    """Change any of `cron`, `tz`, `overlap`, `catch_up` and the stored `input`.

    All else stays, so its runs keep their caller, and with that their trust, budget and metadata.
    """
    if name.startswith(OWN):
        raise InvalidInput("An agent made this schedule for its own thread. Ask the agent, or remove it.")
    records = RecordSet(store, tenant, SHELF)
    while slip := await records.get(name):
        old = store.codec.decode(slip.data)
        data = {**old, **{key: value for key, value in changes.items() if key != "input"}}
        data["run"] = _edited_run(name, old["run"], Overlap(data["overlap"]), changes)
        now = await store.database_time()
        if (data["cron"], data["tz"]) != (old["cron"], old["tz"]):
            data["next"] = first_time(data["cron"], data["tz"], now)
        if await records.put(name, data, slip, now if data["pending"] else data["next"]):
            return
    raise Conflict(f"The schedule {name} has just been removed. Add it again.")


def _edited_run(name: str, run: Data, overlap: Overlap, changes: Data) -> Data:
    edited = dict(run)
    queue = f"schedule:{name}"
    if run["thread"] in (None, queue):
        edited["thread"] = queue if overlap is Overlap.QUEUE else None
    if "input" in changes:
        old = run["data"]["input"]
        came_as_json = isinstance(old, StoredObject) and old.form is Form.JSON
        if holds_objects(old) and not came_as_json:
            # Its secrets and excluded fields are not shown, so an edit of what is shown would lose them.
            raise InvalidInput(f"The input of {name} is a Python object. Change it where it is scheduled.")
        edited["data"] = {**run["data"], "input": changes["input"]}
    return edited


def _sound_next(data: Data, now: float) -> float | None:
    """The schedule's next time, unless that is later than a right clock could have made it."""
    stored: float | None = data["next"]
    if data["cron"] is None:
        return stored
    cron = Cron(data["cron"], data["tz"])
    latest = cron.next(now + data.get("interval", 0) + CLOCK_SLACK)
    if latest is not None and (stored is None or stored > latest):
        return cron.next(now)
    return stored


async def bring_back(store: Store, slip: Slip) -> None:
    """Have a schedule go on from now, if a clock that was ahead has put it off."""
    data = store.codec.decode(slip.data)
    now = await store.database_time()
    following = _sound_next(data, now)
    due = now if data["pending"] else following
    if due is None or slip.due is None or slip.due <= max(due, now + CLOCK_SLACK):
        return
    if await RecordSet(store, slip.tenant, SHELF).put(slip.key, {**data, "next": following}, slip, due):
        logger.warning(
            "Schedule %s of tenant %s goes on from now. A clock that was ahead had put it off until %s.",
            *(slip.key, slip.tenant, moment(slip.due)),
        )


async def find(store: Store, tenant: str, prefix: str = "", user: Caller | None = None) -> list[Schedule]:
    """The schedules whose names begin with `prefix`. With `user`, only theirs."""
    return [
        _schedule(slip.key, store.codec.decode(slip.data))
        async for slip in RecordSet(store, tenant, SHELF).all(prefix)
        if user is None or _is_users(store, slip, user)
    ]


async def remove(store: Store, tenant: str, name: str, user: Caller | None) -> bool:
    """Remove a schedule, and return whether there was one. With `user`, only if it is theirs."""
    records = RecordSet(store, tenant, SHELF)
    if user and not ((slip := await records.get(name)) and _is_users(store, slip, user)):
        return False
    return await records.remove(name)


def _is_users(store: Store, slip: Slip, user: Caller) -> bool:
    return ownership.is_callers(store.codec.decode(slip.data)["run"]["data"], user)


async def make_revocable(store: Store, tenant: str, choose: Callable[[Caller, str], Origin | None]) -> None:
    """Give an origin to schedules that the application or format 1 stored, by their caller and thread."""
    records = RecordSet(store, tenant, SHELF)
    async for listed in records.all():
        slip: Slip | None = listed
        while slip:
            data = store.codec.decode(slip.data)
            start = data["run"]["data"]
            origin = choose(stored_caller(start["caller"]), data["run"]["thread"] or "")
            if origin is None or Origin.of(start).is_revocable:
                break
            if await records.put(slip.key, _with_origin(data, origin), slip, slip.due):
                break
            slip = await records.get(slip.key)


def _with_origin(data: Data, origin: Origin) -> Data:
    run = data["run"]
    return {**data, "run": {**run, "data": {**run["data"], **origin.fields()}}}


def _schedule(name: str, data: Data) -> Schedule:
    run = data["run"]
    start: RunStarted = run["data"]
    return Schedule(
        name=name,
        agent=run["agent"],
        input=visible(start["input"]),
        thread=run["thread"],
        cron=data["cron"],
        tz=data["tz"],
        overlap=Overlap(data["overlap"]),
        catch_up=data["catch_up"],
        next_at=None if data["next"] is None else datetime.fromtimestamp(data["next"], UTC),
        last_run_id=data["last"],
        caller=start["caller"]["id"],
    )


async def fire(services: Services, slip: Slip) -> None:
    """Start the runs of a schedule that has come due."""
    store = services.store
    name = slip.key
    records = RecordSet(store, slip.tenant, SHELF)
    data = store.codec.decode(slip.data)
    if not (origin := await renewed(store, slip.tenant, data["run"]["data"])):
        if await store.register.remove(slip.tenant, SHELF, name, slip.stamp):
            logger.warning(
                "Schedule %s is removed, because its caller has lost the access that made it.",
                in_tenant(name, slip.tenant),
            )
        return
    data = _with_origin(data, origin)
    now = await store.database_time()
    if not data["pending"]:
        data = await _with_due_runs(store, slip, data, now)
    mine = await records.put(name, data, slip, now + GRACE if data["pending"] else data["next"])
    if mine and data["pending"]:
        run = data["run"]
        last = data["last"]
        if data["overlap"] == Overlap.SKIP and len(data["pending"]) > 1 and not run["thread"]:
            # Runs that make up for missed times must not overlap either.
            run = {**run, "thread": f"schedule:{data['pending'][0]}", "busy": Busy.QUEUE}
        for id in data["pending"]:
            last = await _start(services, slip.tenant, id, run) or last
        if data["cron"] is None and data["next"] is None:
            await store.register.remove(slip.tenant, SHELF, name, mine.stamp)
        else:
            await records.put(name, {**data, "pending": [], "last": last}, mine, data["next"])


async def _with_due_runs(store: Store, slip: Slip, data: Data, now: float) -> Data:
    """The schedule with the ids of the runs that are due now, and with its next time."""
    if data["cron"] is None:
        return {**data, "pending": [data["once_id"]], "next": None}
    cron = Cron(data["cron"], data["tz"])
    times = cron.latest(CATCH_UP if data["catch_up"] else 1, data["next"], now)
    if data["overlap"] == Overlap.SKIP and data["last"]:
        last = await store.runs.get(slip.tenant, data["last"])
        if last and not last.status.ended:
            logger.warning(
                "Schedule %s skips a time, because run %s is unfinished.",
                in_tenant(slip.key, slip.tenant),
                last.id,
            )
            times = []
    ids = [f"{slip.key}@{datetime.fromtimestamp(each, UTC):%Y-%m-%dT%H:%M:%SZ}" for each in times]
    # An agent's schedule leaves `interval` between runs. A second less admits a time just that far off.
    too_soon = times[-1] + data.get("interval", 0) - 1 if times else now
    return {**data, "pending": ids, "next": cron.next(max(now, too_soon))}


async def _start(services: Services, tenant: str, id: str, run: Data) -> str | None:
    """Start one due run. Returns the id of the run that has the input, or None if it was refused."""
    data = {**run["data"], "caller": stored_caller(run["data"]["caller"])}
    asked = Start(id, run["agent"], run["thread"], cast(RunStarted, data), Busy(run["busy"]), run["priority"])
    try:
        started = await starting.start(services.store, tenant, asked)
    except Conflict:  # that time has had its run, from the schedule as it was before
        return id
    except (ThreadBusy, NotAllowed) as error:
        logger.warning("The scheduled run %s is skipped: %s", in_tenant(id, tenant), error)
        return None
    if asked.busy is Busy.INTERRUPT:
        await control.cancel_ahead(services, tenant, id, data["caller"])
    return started.id
