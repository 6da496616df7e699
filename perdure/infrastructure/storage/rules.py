"""The rules by which runs change: commit, claim, take over and erase. The reference for every backend.

Workers and clients share nothing but the database, and any of them can stall, die, or lose the reply to a
write. So whatever must hold between them is checked here, in the same transaction as the write. The in-memory
and SQLite backends run this code over their own `Tables`, one transaction at a time.

Invariants:

- A commit applies whole or not at all. `_judge` checks every precondition before anything is written.
- A run has one writer. Each claim, takeover and transition raises the run's `epoch`, and a worker's commit
  carries the epoch and the last event that it knows, as its `Fence`.
- A commit whose reply was lost can be sent again. The answer is then `REPEATED`, and nothing changes.
- A thread runs one run at a time, in the order of `turn`. Only its first unfinished run is `admitted`.
- A run can be claimed exactly when it has a `rank`. Within a tenant, the lowest rank goes first.
- A run's id is used once. Erasing the run leaves a tombstone, which goes on refusing the id.

Two races shape this. A worker that was paused past its lease wakes and commits, while another has taken its
run over: the takeover raised the epoch, so the commit is `STALE`. And a message arrives while a worker is
deciding to park its run: either the message comes first, and the park is refused with `MAIL` because the
run's counter has moved, or the park comes first, and delivering the message wakes the run.

PostgreSQL has the same rules as SQL functions, so that a batch takes one round trip, and
`tests/backends/test_differential.py` holds the two to the same answers. Where its released migrations say
`perdure/infrastructure/tables.py`, they mean this file.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import islice
from typing import Any, Protocol

from perdure.infrastructure.storage.links import Link, links_of
from perdure.kernel.core.identity import AgentId
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.backend import Claim, Lease
from perdure.kernel.runtime.commit import Commit, NewRun, Outcome, Transition, Verdict
from perdure.kernel.runtime.erasure import STEER, Attribution
from perdure.kernel.runtime.outbox import Notice
from perdure.kernel.runtime.records import SECONDS_PER_PRIORITY, RequestRecord, RunRecord, Status
from perdure.kernel.runtime.register import Slip
from perdure.kernel.storage.history import Entry

TIMERS_PER_ROUND = 250
"""Bounds a claim's transaction, which has two rounds, when many timers are due. The next claim goes on."""


class Tables(Protocol):
    """The row operations that the rules need. The caller holds a transaction round each rule."""

    def run(self, tenant: str, run_id: str) -> RunRecord | None: ...
    def insert(self, run: RunRecord) -> None: ...
    def update(self, run: RunRecord, **changes: Any) -> RunRecord: ...
    def append(self, run: RunRecord, entries: Sequence[Entry]) -> None: ...
    def event(self, run: RunRecord, seq: int) -> Entry: ...

    def last_turn(self, thread: AgentId) -> int:
        """The highest turn that a run of the thread has, or 0."""

    def first_unfinished(self, thread: AgentId) -> RunRecord | None:
        """The unfinished run with the lowest turn. A delayed run has no turn yet, and does not count."""

    def delivered(self, run: RunRecord, message_id: str) -> bool:
        """Whether any run of this run's thread has been given the message, read or not."""

    def deliver(self, run: RunRecord, message: Message, number: int) -> None: ...
    def consume(self, run: RunRecord, message_ids: Sequence[str]) -> None: ...
    def subjects(self, run: RunRecord, after: int) -> Iterable[str]:
        """The subjects of the run's unconsumed messages whose number is above `after`."""

    def is_open(self, tenant: str, request_id: str) -> bool: ...
    def open(self, tenant: str, request: RequestRecord) -> None:
        """Store a request, unless one with its id exists."""

    def close(self, tenant: str, request_id: str, outcome: bytes) -> None:
        """Store a request's outcome, unless it already has one."""

    def keep(self, notice: Notice) -> None:
        """Store a notice, unless its run has one with that id for that audience."""

    def due(self, now: float, limit: int) -> Sequence[RunRecord]:
        """The runs whose `wake_at` has come, earliest first."""

    def due_of(self, tenant: str, now: float, limit: int) -> Sequence[RunRecord]:
        """As `due`, for one tenant."""

    def next_timer(self, after_tenant: str) -> tuple[str, float] | None:
        """The next tenant that has a run with a `wake_at`, and the earliest of those times."""

    def next_ready(self, agent: str, after_tenant: str, claim: Claim) -> RunRecord | None:
        """The agent's first run that this claim may take, by tenant, rank and id."""

    def running(self, agent: str) -> int: ...
    def held(self, worker: str) -> Sequence[RunRecord]: ...
    def awaiting_start(self) -> Sequence[RunRecord]:
        """The runs that are parked until a worker for their agent starts."""

    def passed_on(self, agent: str) -> Sequence[RunRecord]:
        """The agent's claimable runs that have a `passed_by`."""

    def trees(self, thread: AgentId) -> Sequence[RunRecord]:
        """The thread's runs, and those whose root is one of them."""

    def has_open_request(self, run: RunRecord) -> bool:
        """Whether the run is waiting for an approval, an answer or a decision on a doubt."""

    def link(self, run: RunRecord, links: Sequence[Link]) -> None: ...
    def charged_to(self, run: RunRecord) -> Sequence[RunRecord]:
        """The runs outside this run's tree whose spending counts against its budget."""

    def share(self, run_id: str, slip: Slip) -> None:
        """Link the run to the slip, and store that unless one with its key exists."""

    def shared_by(self, run: RunRecord) -> Iterable[str]:
        """The names of the run's links to slips."""

    def drop_unless_shared(self, tenant: str, name: str) -> None:
        """Delete the slip that a link of this name leads to, unless some run has such a link."""

    def erase(self, run: RunRecord) -> None:
        """Delete the run with its events, blobs, links and requests. Its messages go by `erase_messages`."""

    def erase_messages(self, thread: AgentId, run_ids: Set[str]) -> Sequence[tuple[str, str]]:
        """Delete the messages that these runs of the thread got. Returns the id and subject of each."""

    def add_tombstones(self, tenant: str, ids: Sequence[str]) -> None: ...
    def has_tombstone(self, tenant: str, run_id: str) -> bool: ...


def apply(tables: Tables, commit: Commit) -> Verdict:
    """Check a commit's preconditions and, if all of them hold, make its changes."""
    run = tables.run(commit.tenant, commit.run_id)
    outcome = _judge(tables, commit, run)
    if outcome is not Outcome.APPLIED:
        return Verdict(outcome, run.mail if run else 0)

    woke = False
    for new in commit.start:
        woke |= _start(tables, commit, new)
    run = run or tables.run(commit.tenant, commit.run_id)
    assert run is not None
    run = _write(tables, commit, run)
    if commit.next:
        woke |= _transition(tables, run, commit.next, commit.at)
    for message in commit.deliver:
        woke |= _deliver(tables, commit, message)
    if commit.deliver:
        run = tables.run(commit.tenant, commit.run_id) or run
    return Verdict(Outcome.APPLIED, run.mail, woke)


def _judge(tables: Tables, commit: Commit, run: RunRecord | None) -> Outcome:
    """`APPLIED` if the commit may go ahead, and otherwise the first reason why not. Writes nothing."""
    if run is None:
        if commit.fence or all(new.id != commit.run_id for new in commit.start):
            return Outcome.NO_RUN
    elif refusal := _judge_run(tables, commit, run):
        return refusal
    ids = {new.id for new in commit.start}
    if len(ids) < len(commit.start) or any(
        tables.run(commit.tenant, id) or tables.has_tombstone(commit.tenant, id) for id in ids
    ):
        return Outcome.ID_USED
    for new in commit.start:
        if new.alone and tables.first_unfinished(AgentId(commit.tenant, new.agent, new.thread)):
            return Outcome.THREAD_BUSY
    if any(each.required and not tables.is_open(commit.tenant, each.request_id) for each in commit.close):
        return Outcome.SETTLED
    for run_id, most in commit.max_children:
        if (payer := tables.run(commit.tenant, run_id)) and payer.spend.children >= most:
            return Outcome.OVER_BUDGET
    return Outcome.APPLIED


def _judge_run(tables: Tables, commit: Commit, run: RunRecord) -> Outcome | None:
    """The reason, if any, why the present state of the run refuses the commit."""
    if commit.fence:
        if run.last_commit == commit.id:
            return Outcome.REPEATED
        if (run.epoch, run.seq) != (commit.fence.epoch, commit.fence.seq):
            return Outcome.STALE
    elif commit.deliver and tables.delivered(run, commit.deliver[0].id):
        return Outcome.REPEATED
    if commit.epoch not in (None, run.epoch):
        return Outcome.STALE
    if commit.unfinished and run.status.ended:
        return Outcome.ENDED
    if commit.mail is not None and commit.mail != run.mail and not _overlooks(tables, commit, run):
        return Outcome.MAIL
    # An ended run can be resumed only while it is the last of its thread, or turns would run out of order.
    if commit.next and run.status.ended and tables.last_turn(run.address) != run.turn:
        return Outcome.THREAD_BUSY
    return None


def _overlooks(tables: Tables, commit: Commit, run: RunRecord) -> bool:
    """Whether all the mail that the writer has not seen is of a kind that its commit may ignore."""
    if commit.overlooked is None or commit.mail is None or commit.mail > run.mail:
        return False
    return all(map(commit.overlooked.covers, tables.subjects(run, commit.mail)))


def _start(tables: Tables, commit: Commit, new: NewRun) -> bool:
    """Insert a run with its first event. Returns whether it can be claimed at once."""
    thread = AgentId(commit.tenant, new.agent, new.thread)
    joins = new.not_before is None
    admitted = joins and tables.first_unfinished(thread) is None
    run = RunRecord(
        commit.tenant,
        new.id,
        new.agent,
        new.thread,
        new.lineage,
        new.format,
        new.priority,
        created_at=commit.at,
        updated_at=commit.at,
        turn=tables.last_turn(thread) + 1 if joins else 0,
        admitted=admitted,
        rank=_rank(new.priority, commit.at) if admitted else None,
        wake_at=new.not_before,
        caller=new.attribution.caller if new.attribution else None,
    )
    tables.insert(run)
    if links := links_of(new.attribution, new.lineage):
        tables.link(run, links)
    tables.append(run, [new.first])
    return admitted


def _write(tables: Tables, commit: Commit, run: RunRecord) -> RunRecord:
    """Make the commit's changes to the run's log, spending, mail and requests. Returns the updated run."""
    changes: dict[str, Any] = {}
    if commit.fence:
        changes.update(last_commit=commit.id, updated_at=commit.at)
    if commit.events:
        tables.append(run, commit.events)
        changes["seq"] = commit.events[-1].seq
    if commit.base is not None:
        changes["base"] = commit.base
    if commit.spend:
        changes["spend"] = run.spend + commit.spend
        for run_id in commit.charge:
            if payer := tables.run(commit.tenant, run_id):
                tables.update(payer, spend=payer.spend + commit.spend)
    if commit.consume:
        tables.consume(run, commit.consume)
    for request in commit.open:
        tables.open(commit.tenant, request)
    for settlement in commit.close:
        tables.close(commit.tenant, settlement.request_id, settlement.outcome)
    for notice in commit.notices:
        tables.keep(notice)
    for slip in commit.shared:
        tables.share(run.id, slip)
    return tables.update(run, **changes) if changes else run


def _transition(tables: Tables, run: RunRecord, to: Transition, now: float) -> bool:
    """Take the run from its worker and set its status. Returns whether some run became claimable."""
    waits_for_turn = run.turn and not run.admitted
    ready = to.status is Status.QUEUED and to.wakeup.at is None and not waits_for_turn
    tables.update(
        run,
        status=to.status,
        reason=to.reason,
        epoch=run.epoch + 1,
        worker=None,
        rank=_rank(run.priority, now) if ready else None,
        wake_at=to.wakeup.at,
        wake_on_start=to.wakeup.on_start,
        passed_by=to.passed_by,
        code=to.code,
    )
    return ready or (to.status.ended and _admit_next(tables, run.address, now))


def _admit_next(tables: Tables, thread: AgentId, now: float) -> bool:
    """Make the thread's first unfinished run claimable. Returns False if there is none, or it already was."""
    first = tables.first_unfinished(thread)
    if first is None or first.admitted:
        return False
    tables.update(first, admitted=True, rank=_rank(first.priority, now))
    return True


def _deliver(tables: Tables, commit: Commit, message: Message) -> bool:
    """Put a message in its run's inbox, unless it is a duplicate. Returns whether that woke the run."""
    run = tables.run(commit.tenant, message.run_id)
    if run is None or tables.delivered(run, message.id):
        return False
    tables.deliver(run, message, run.mail + 1)
    run = tables.update(run, mail=run.mail + 1)
    parked = run.status in (Status.WAITING, Status.BLOCKED) or run.wake_at is not None
    if parked:
        _wake(tables, run, commit.at)
    return parked


def _rank(priority: int, since: float) -> float:
    """A run's place in the queue: the time since when it has waited, moved earlier by its priority."""
    return since - priority * SECONDS_PER_PRIORITY


def _wake(tables: Tables, run: RunRecord, since: float) -> RunRecord:
    rank = _rank(run.priority, since)
    return tables.update(
        run, status=Status.QUEUED, reason="", code="", rank=rank, wake_at=None, wake_on_start=False
    )


def _fire_timer(tables: Tables, due: RunRecord) -> None:
    if due.turn:
        _wake(tables, due, due.wake_at or 0)
    else:  # a delayed start joins its thread's queue only now
        turn = tables.last_turn(due.address) + 1
        tables.update(due, status=Status.QUEUED, turn=turn, rank=None, wake_at=None)
        _admit_next(tables, due.address, due.wake_at or 0)


def _tenants_with_due_runs(tables: Tables, claim: Claim) -> Iterator[str]:
    """In turn, from the one after `claim.after_tenant`."""
    tenant = claim.after_tenant
    seen = set()
    while (timer := tables.next_timer(tenant) or tables.next_timer("")) and timer[0] not in seen:
        tenant, earliest = timer
        seen.add(tenant)
        if earliest <= claim.now:
            yield tenant


def _wake_due(tables: Tables, claim: Claim) -> None:
    """Wake the runs that have been due longest. If that may leave some, tenants share a second round.

    So one tenant's backlog keeps no other's runs asleep, and without a backlog no tenant is looked up.
    """
    oldest = tables.due(claim.now, TIMERS_PER_ROUND)
    for due in oldest:
        _fire_timer(tables, due)
    if len(oldest) < TIMERS_PER_ROUND:
        return
    tenants = list(islice(_tenants_with_due_runs(tables, claim), TIMERS_PER_ROUND))
    for tenant in tenants:
        for due in tables.due_of(tenant, claim.now, TIMERS_PER_ROUND // len(tenants)):
            _fire_timer(tables, due)


def claim(tables: Tables, claim: Claim) -> list[Lease]:
    """Fire the timers that are due, and then lease ready runs.

    Tenants take turns, one run each, so that a tenant with a long queue cannot starve the others.
    """
    _wake_due(tables, claim)
    room = {
        agent: claim.limit if cap is None else cap - tables.running(agent)
        for agent, cap in claim.agents.items()
    }

    def next_after(tenant: str) -> RunRecord | None:
        firsts = (tables.next_ready(agent, tenant, claim) for agent, free in room.items() if free > 0)
        return min(filter(None, firsts), key=lambda run: (run.tenant, run.rank, run.id), default=None)

    leases: list[Lease] = []
    tenant = claim.after_tenant
    while len(leases) < claim.limit and (run := next_after(tenant) or next_after("")):
        room[run.agent] -= 1
        tenant = run.tenant
        held = tables.update(run, status=Status.RUNNING, rank=None, epoch=run.epoch + 1, worker=claim.worker)
        # A log of one event comes with the lease, which saves the worker a read.
        only = tables.event(run, run.seq) if run.seq == run.base else None
        leases.append(Lease(held, run.worker is not None, only))
    return leases


def may_take(claim: Claim, tenant: str, thread: str, passed_by: Sequence[str]) -> bool:
    """Whether a claim may lease a claimable run of this thread."""
    if passed_by:  # a script's worker is offered these too, as the others wait for its answer
        return claim.worker not in passed_by
    return claim.families is None or Claim.family(tenant, thread) in claim.families


def readmit(tables: Tables, worker: str, agent: str, others: Set[str]) -> None:
    """Let a worker claim the runs again that it has passed on, if all those others have done so too."""
    for run in tables.passed_on(agent):
        if {worker, *others}.issubset(run.passed_by):
            tables.update(run, passed_by=tuple(each for each in run.passed_by if each != worker))


def reap(tables: Tables, dead: Iterable[str], now: float) -> int:
    """Queue the runs of dead workers again, and fence those workers out. Returns the number of runs."""
    runs = [run for worker in dead for run in tables.held(worker)]
    for run in runs:
        # Ranked by its creation, so that it goes ahead of the runs that have queued since it began.
        _wake(tables, tables.update(run, epoch=run.epoch + 1), min(run.created_at, now))
    return len(runs)


def started(tables: Tables, agents: Set[str], now: float) -> None:
    """Wake the runs that were parked until a worker for one of these agents started."""
    for run in tables.awaiting_start():
        if run.agent in agents:
            _wake(tables, run, now)


def attribute(tables: Tables, tenant: str, attributions: Mapping[str, Attribution]) -> None:
    """Record the callers and links of runs that were stored without them. A known caller is kept."""
    for run_id, attribution in attributions.items():
        if run := tables.run(tenant, run_id):
            tables.update(run, caller=run.caller or attribution.caller)
            tables.link(run, links_of(attribution))


def erase(tables: Tables, thread: AgentId, before: float | None, limit: int) -> list[str] | None:
    """Erase up to `limit` runs of a thread and its children, and return their ids.

    Returns None, and erases nothing, if one of them is unfinished, has changed since `before`, has an open
    request, or holds the budget of a run that is still active.
    """

    def is_active(run: RunRecord) -> bool:
        return not run.status.ended or (before is not None and run.updated_at >= before)

    runs = tables.trees(thread)
    if any(
        is_active(run) or tables.has_open_request(run) or any(map(is_active, tables.charged_to(run)))
        for run in runs
    ):
        return None
    # Children go first. If `limit` cuts this short, the next call finds the rest through their roots.
    to_erase = sorted(runs, key=lambda run: (-len(run.lineage), run.turn, run.id))[:limit]
    shared = {name for run in to_erase for name in tables.shared_by(run)}
    by_thread: dict[AgentId, set[str]] = {}
    for run in to_erase:
        tables.erase(run)
        by_thread.setdefault(run.address, set()).add(run.id)
    for name in shared:
        tables.drop_unless_shared(thread.tenant, name)
    messages = [each for address, ids in by_thread.items() for each in tables.erase_messages(address, ids)]
    # A start that steered a run left its id on a message. That id too must never start anything again.
    steering = [id.removeprefix(f"{STEER}/") for id, subject in messages if subject == STEER]
    erased = [run.id for run in to_erase]
    tables.add_tombstones(thread.tenant, erased + steering)
    return erased
