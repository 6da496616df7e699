"""The backend contract, written over plain table operations.

The in-memory and SQLite backends both run this code, each inside one transaction at a time.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, Protocol

from perdure.infrastructure.storage.links import Link, links_of
from perdure.kernel.core.identity import AgentId
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.backend import Claim, Lease
from perdure.kernel.runtime.commit import Commit, NewRun, Outcome, Transition, Verdict
from perdure.kernel.runtime.erasure import STEER, Attribution
from perdure.kernel.runtime.records import SECONDS_PER_PRIORITY, RequestRecord, RunRecord, Status
from perdure.kernel.storage.history import Entry

TIMERS_PER_CLAIM = 500


class Tables(Protocol):
    def run(self, tenant: str, run_id: str) -> RunRecord | None: ...
    def insert(self, run: RunRecord) -> None: ...
    def update(self, run: RunRecord, **changes: Any) -> RunRecord: ...
    def append(self, run: RunRecord, entries: Sequence[Entry]) -> None: ...
    def event(self, run: RunRecord, seq: int) -> Entry: ...

    def last_turn(self, thread: AgentId) -> int: ...
    def first_unfinished(self, thread: AgentId) -> RunRecord | None:
        """Among the runs that have a turn."""

    def delivered(self, run: RunRecord, message_id: str) -> bool: ...
    def deliver(self, run: RunRecord, message: Message, number: int) -> None: ...
    def consume(self, run: RunRecord, message_ids: Sequence[str]) -> None: ...
    def subjects(self, run: RunRecord, after: int) -> Iterable[str]:
        """Those of the unconsumed messages whose number is above `after`."""

    def is_open(self, tenant: str, request_id: str) -> bool: ...
    def open(self, tenant: str, request: RequestRecord) -> None:
        """Unless its id is known."""

    def close(self, tenant: str, request_id: str, outcome: bytes) -> None:
        """Unless it is closed."""

    def due(self, now: float, limit: int) -> Sequence[RunRecord]: ...
    def next_ready(self, agent: str, after_tenant: str, claim: Claim) -> RunRecord | None:
        """The agent's first run that this claim may take, by tenant, rank and id."""

    def running(self, agent: str) -> int: ...
    def held(self, worker: str) -> Sequence[RunRecord]: ...
    def awaiting_start(self) -> Sequence[RunRecord]: ...

    def trees(self, thread: AgentId) -> Sequence[RunRecord]:
        """The thread's runs, and those whose root is one of them."""

    def asks(self, run: RunRecord) -> bool:
        """Whether it has an open request."""

    def link(self, run: RunRecord, links: Sequence[Link]) -> None: ...
    def bound_by(self, run: RunRecord) -> Sequence[RunRecord]:
        """The runs that have a link to its budget."""

    def erase(self, run: RunRecord) -> None:
        """With all that it has but its messages."""

    def erase_messages(self, thread: AgentId, run_ids: Set[str]) -> Sequence[tuple[str, str]]:
        """Those that these runs of the thread got. Gives the id and subject of each."""

    def add_tombstones(self, tenant: str, ids: Sequence[str]) -> None: ...
    def erased(self, tenant: str, run_id: str) -> bool: ...


def apply(tables: Tables, commit: Commit) -> Verdict:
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
        woke |= _move(tables, run, commit.next, commit.at)
    for message in commit.deliver:
        woke |= _deliver(tables, commit, message)
    if commit.deliver:
        run = tables.run(commit.tenant, commit.run_id) or run
    return Verdict(Outcome.APPLIED, run.mail, woke)


def _judge(tables: Tables, commit: Commit, run: RunRecord | None) -> Outcome:
    if run is None:
        if commit.fence or all(new.id != commit.run_id for new in commit.start):
            return Outcome.NO_RUN
    elif refusal := _judge_run(tables, commit, run):
        return refusal
    ids = {new.id for new in commit.start}
    if len(ids) < len(commit.start) or any(
        tables.run(commit.tenant, id) or tables.erased(commit.tenant, id) for id in ids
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
    if commit.next and run.status.ended and tables.last_turn(run.address) != run.turn:
        return Outcome.THREAD_BUSY
    return None


def _overlooks(tables: Tables, commit: Commit, run: RunRecord) -> bool:
    if commit.overlooked is None or commit.mail is None or commit.mail > run.mail:
        return False
    return all(map(commit.overlooked.covers, tables.subjects(run, commit.mail)))


def _start(tables: Tables, commit: Commit, new: NewRun) -> bool:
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
    return tables.update(run, **changes) if changes else run


def _move(tables: Tables, run: RunRecord, to: Transition, now: float) -> bool:
    in_line = run.turn and not run.admitted
    ready = to.status is Status.QUEUED and to.wakeup.at is None and not in_line
    tables.update(
        run,
        status=to.status,
        reason=to.reason,
        epoch=run.epoch + 1,
        worker=None,
        rank=_rank(run.priority, now) if ready else None,
        wake_at=to.wakeup.at,
        wake_on_start=to.wakeup.on_start,
    )
    return ready or (to.status.ended and _admit_next(tables, run.address, now))


def _admit_next(tables: Tables, thread: AgentId, now: float) -> bool:
    first = tables.first_unfinished(thread)
    if first is None or first.admitted:
        return False
    tables.update(first, admitted=True, rank=_rank(first.priority, now))
    return True


def _deliver(tables: Tables, commit: Commit, message: Message) -> bool:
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
    return since - priority * SECONDS_PER_PRIORITY


def _wake(tables: Tables, run: RunRecord, since: float) -> RunRecord:
    rank = _rank(run.priority, since)
    return tables.update(run, status=Status.QUEUED, reason="", rank=rank, wake_at=None, wake_on_start=False)


def claim(tables: Tables, claim: Claim) -> list[Lease]:
    for due in tables.due(claim.now, TIMERS_PER_CLAIM):
        if due.turn:
            _wake(tables, due, due.wake_at or 0)
        else:
            turn = tables.last_turn(due.address) + 1
            tables.update(due, status=Status.QUEUED, turn=turn, rank=None, wake_at=None)
            _admit_next(tables, due.address, due.wake_at or 0)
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
        only = tables.event(run, run.seq) if run.seq == run.base else None
        leases.append(Lease(held, run.worker is not None, only))
    return leases


def reap(tables: Tables, dead: Iterable[str], now: float) -> int:
    runs = [run for worker in dead for run in tables.held(worker)]
    for run in runs:
        # Its age counts in its favour: it was under way before the runs that now queue with it.
        _wake(tables, tables.update(run, epoch=run.epoch + 1), min(run.created_at, now))
    return len(runs)


def started(tables: Tables, agents: Set[str], now: float) -> None:
    for run in tables.awaiting_start():
        if run.agent in agents:
            _wake(tables, run, now)


def attribute(tables: Tables, tenant: str, attributions: Mapping[str, Attribution]) -> None:
    for run_id, attribution in attributions.items():
        if run := tables.run(tenant, run_id):
            tables.update(run, caller=run.caller or attribution.caller)
            tables.link(run, links_of(attribution))


def erase(tables: Tables, thread: AgentId, before: float | None, limit: int) -> list[str] | None:
    def is_active(run: RunRecord) -> bool:
        return not run.status.ended or (before is not None and run.updated_at >= before)

    runs = tables.trees(thread)
    if any(is_active(run) or tables.asks(run) or any(map(is_active, tables.bound_by(run))) for run in runs):
        return None
    doomed = sorted(runs, key=lambda run: (-len(run.lineage), run.turn, run.id))[:limit]
    by_thread: dict[AgentId, set[str]] = {}
    for run in doomed:
        tables.erase(run)
        by_thread.setdefault(run.address, set()).add(run.id)
    messages = [each for address, ids in by_thread.items() for each in tables.erase_messages(address, ids)]
    steering = [id.removeprefix(f"{STEER}/") for id, subject in messages if subject == STEER]
    erased = [run.id for run in doomed]
    tables.add_tombstones(thread.tenant, erased + steering)
    return erased
