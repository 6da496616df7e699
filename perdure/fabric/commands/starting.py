"""Starting a run: its options, and what a second start with the same id means.

A client that gets no answer cannot know whether its start was stored, and sends it again. So nothing is
looked up first: the commit is tried, and the backend refuses an id that is in use. The stored first event
then shows whether this is a repeat, which gives the same run, or other work, which is a `Conflict`.

With `busy="steer"` the input goes as a message to the run that has the thread. That run may end at any
moment, so the two ways are tried in turn until one of them has stored the input.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from perdure.agents.agent import Agent
from perdure.agents.arriving import has_digits, with_digits
from perdure.agents.foreign.unwrapped import unwrapped
from perdure.agents.signature import checked_identifier
from perdure.agents.values import schema_of
from perdure.agents.workflow import Workflow
from perdure.fabric.commands import control, ownership, steering
from perdure.fabric.commands.ownership import PRIVACY, Privacy
from perdure.fabric.log.changes import Changes
from perdure.fabric.log.events import RunStarted, Steering
from perdure.fabric.storage.store import Store, new_id
from perdure.fabric.storage.subjects import STEER
from perdure.fabric.storage.tags import tags_of
from perdure.kernel.agent.bounds import Budget, Supervision
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.agent.starting import Busy, StartOptions
from perdure.kernel.core.errors import Conflict, InvalidInput, NotAllowed, ThreadBusy
from perdure.kernel.core.identity import OWNER, AgentId, Caller
from perdure.kernel.core.options import Duration, checked_name, choice, seconds, whole
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.commit import NewRun, Outcome
from perdure.kernel.runtime.erasure import Attribution
from perdure.kernel.runtime.records import RequestKind, RunRecord
from perdure.kernel.storage.codec import ObjectCodec, holds_objects, visible
from perdure.kernel.storage.history import Entry

AgentRef = AgentProtocol[Any] | str

MAX_PRIORITY = 10_000
"""A point of priority counts as a minute of waiting, so this is about a week."""


@dataclass(frozen=True)
class Start:
    """A checked request to start a run. `thread` is None if any will do."""

    id: str
    agent: str
    thread: str | None
    data: RunStarted
    """The run's first event, but for its salt."""
    busy: Busy
    priority: int
    given: Any = None
    """The input as a client gave it."""

    def beneath(self, traceparent: str) -> "Start":
        """The same start, with the span that its run's span is to be a child of."""
        return replace(self, data={**self.data, "trace": traceparent}) if traceparent else self

    def validated(self, fixed: Any, digest: str) -> "Start":
        """The same start with its input fixed. `digest` is that of the input as it was given."""
        return replace(self, data={**self.data, "input": fixed, "input_digest": digest})

    def admitted(self, agent: AgentProtocol[Any] | None, codec: ObjectCodec) -> "Start":
        """The same start with its input as it is stored, and validated if the agent is at hand."""
        given = self.data["input"]
        stored = codec.stored(given, "The input")  # first, so that nothing walks a value that is too large
        if agent and not isinstance(agent, Workflow):
            agent.admit(given)
            if has_digits(given):
                stored = with_digits(stored, schema_of(agent.profile.input))
        asked = replace(self, data={**self.data, "input": stored}, given=given)
        if isinstance(agent, Workflow):
            return asked.validated(agent.fix(stored, codec), codec.digest(stored))
        return asked

    def new_run(self, first: Entry, codec: ObjectCodec) -> NewRun:
        thread = self.thread or new_id("thr_")
        budgets = tuple(self.data.get("limits", ()))
        tags = tags_of(self.data["metadata"], codec)
        return NewRun(
            (self.id,),
            self.agent,
            thread,
            first,
            self.priority,
            not_before=self.data.get("not_before"),
            alone=self.busy in (Busy.REJECT, Busy.STEER),
            fresh=self.thread is None,
            attribution=Attribution(self.data["caller"].id, budgets=budgets, tags=tags),
        )

    def check_repeats(
        self, codec: ObjectCodec, agent: str | None, thread: str | None, first: RunStarted | Steering | None
    ) -> None:
        """Raise `Conflict` unless this start repeats the one that has used its id.

        The arguments describe that one. `first` is its first event or its steering, and None if it has been
        erased.
        """
        if first is None:
            raise _erased(self.id)
        # This comes first, as the errors below would tell a stranger whether they had guessed the input.
        if PRIVACY in self.data and not ownership.is_callers(first, self.data["caller"]):
            raise NotAllowed(f"The id {self.id} is another caller's. Give each caller ids of their own.")
        for what, same in [
            ("agent", agent == self.agent),
            ("thread", self.thread in (None, thread)),
            ("input", self._has_input_of(first, codec)),
        ]:
            if not same:
                raise Conflict(f"Run {self.id} exists with another {what}. Use a new id for new work.")

    def _has_input_of(self, first: RunStarted | Steering, codec: ObjectCodec) -> bool:
        mine = self.data.get("input_digest") or codec.digest(self.data["input"])
        theirs = first.get("input_digest") or codec.digest(first["input"])
        if mine == theirs or "input_digest" in first or holds_objects(first["input"]):
            return bool(mine == theirs)
        # Format 1 stored objects as bare data, with the fields that are at their default.
        return codec.digest(codec.flatten(self.data["input"] if self.given is None else self.given)) == theirs


class Started(NamedTuple):
    """The run that has a start's input. `new` is False after a repeat, or if another run was steered."""

    id: str
    thread: str
    new: bool


def checked_start(
    agent: str,
    input: Any,
    now: float,
    *,
    id: str | None = None,
    thread: str | None = None,
    caller: Caller | None = None,
    metadata: Mapping[str, Any] | None = None,
    busy: Busy | str = Busy.QUEUE,
    priority: int = 0,
    delay: Duration | None = None,
    budget: Budget | None = None,
    supervision: Supervision | None = None,
    **unknown: Any,
) -> Start:
    """Check the options of a start, and fill in their defaults. Raises `InvalidInput`."""
    if unknown:
        known = ", ".join(StartOptions.__annotations__)
        raise InvalidInput(
            f"A run has no option {next(iter(unknown))}. The options are: {known}. "
            "Its input is one value, given after the agent."
        )
    for name, value, kind in [
        ("caller", caller, Caller),
        ("metadata", metadata, Mapping),
        ("budget", budget, Budget),
        ("supervision", supervision, Supervision),
    ]:
        if value is not None and not isinstance(value, kind):
            raise InvalidInput(f"{name}= is a {type(value).__name__}. Give a {kind.__name__}.")
    data: RunStarted = {
        "input": input,
        "caller": caller or OWNER,
        "metadata": metadata or {},
        "budget": budget or {},
    }
    if supervision:
        data["supervision"] = supervision
    busy = choice(Busy, busy, "busy")
    if delay is not None:
        if busy is not Busy.QUEUE:
            raise InvalidInput(
                f'A delayed run joins the queue when it is due, so busy="{busy}" does not apply.'
            )
        data["not_before"] = now + seconds(delay, "delay")
    return Start(
        new_id("run_") if id is None else checked_name(id, "The run's id"),
        agent,
        None if thread is None else checked_name(thread, "The thread"),
        data,
        busy,
        whole(priority, "priority", -MAX_PRIORITY, MAX_PRIORITY),
    )


def agent_name(agent: AgentRef) -> str:
    if not isinstance(agent, str) and not hasattr(agent, "profile"):
        if advice := unwrapped(agent):
            raise InvalidInput(f"Perdure was given {advice}")
        raise InvalidInput(f"{agent!r} is no agent. Give an Agent, a workflow, or the name of one.")
    return checked_identifier(agent if isinstance(agent, str) else agent.name, "An agent")


def check_trust(agent: AgentProtocol[Any], caller: Caller) -> None:
    if not caller.trust.reaches(agent.profile.trust):
        raise NotAllowed(
            f"{agent.name} needs {agent.profile.trust} trust, and the caller has {caller.trust}."
        )


def check_follower(agent: AgentProtocol[Any] | None) -> None:
    if agent and agent.profile.input is None:
        raise InvalidInput(
            f"{agent.name} takes no input, so it cannot follow a topic. Add a parameter for the payload."
        )


def check_steerable(agent: AgentProtocol[Any] | None, busy: object) -> None:
    if agent and busy == Busy.STEER and not isinstance(agent, Agent):
        raise InvalidInput(f"{agent.name} is a workflow, which has no model to steer. Send its run a signal.")
    if busy == Busy.STEER and isinstance(agent, Agent) and agent.is_guest:
        raise InvalidInput(
            f'{agent.name} has the loop of another framework, which cannot be steered. Use busy="interrupt".'
        )


def salted(data: RunStarted) -> RunStarted:
    """A first event's data, with the secret that keeps the ids that its run derives from being guessed."""
    return {**data, "salt": secrets.token_urlsafe(12)}


def _erased(id: str) -> Conflict:
    return Conflict(f"Run {id} has been erased, and its id cannot start another. Use a new id.")


async def first_event(store: Store, tenant: str, asked: Start) -> Entry:
    data = salted(asked.data)
    if asked.busy is Busy.STEER:
        data = {**data, "would_steer": True}
    encoded = store.codec.encode(data, "The input")
    encoded = await store.offload_large(tenant, asked.id, encoded)
    return store.chain.hasher(tenant, asked.id).entry_after(
        b"", 1, Kind.RUN_STARTED, store.clock.now(), encoded, True
    )


async def start(store: Store, tenant: str, asked: Start) -> Started:
    """Start the run, unless it has been started with the same input, or another is steered instead."""
    if PRIVACY not in asked.data:
        return await _start(store, tenant, asked)
    caller = asked.data["caller"]
    ownership.check_prefix(asked.id, caller)
    if asked.thread is None:
        return await _start(store, tenant, asked)
    thread = AgentId(tenant, asked.agent, asked.thread)
    async with ownership.writing(store, thread, caller, Privacy(asked.data[PRIVACY])):
        return await _start(store, tenant, asked)


async def _start(store: Store, tenant: str, asked: Start) -> Started:
    if asked.busy is Busy.INTERRUPT:
        await _check_interrupt(store, tenant, asked)
    making_way = await way_for(store, tenant, asked)
    while True:
        if asked.busy is Busy.STEER and (steered := await steer(store, tenant, asked)):
            return steered
        new = asked.new_run(await first_event(store, tenant, asked), store.codec)
        verdict = await store.send(
            tenant, asked.id, start=(new,), close=making_way.close, deliver=making_way.deliver
        )
        outcome = verdict.outcome
        if outcome is Outcome.APPLIED:
            return Started(asked.id, new.thread, new=True)
        try:
            return await refused(store, tenant, asked, new, outcome)
        except ThreadBusy:
            if asked.busy is not Busy.STEER:
                raise


async def way_for(store: Store, tenant: str, asked: Start) -> Changes:
    """What else the commit that starts this run must do. So no death leaves an interrupt half done."""
    if asked.busy is not Busy.INTERRUPT or asked.thread is None:
        return Changes()
    thread = AgentId(tenant, asked.agent, asked.thread)
    return await control.interruption(store, thread, asked.id, asked.data["caller"])


async def refused(store: Store, tenant: str, asked: Start, new: NewRun, outcome: Outcome) -> Started:
    """After the backend has refused a start: the run that it repeats. Raises `ThreadBusy` or `Conflict`."""
    firsts = await store.events.read(tenant, asked.id, 0, 1)
    if not firsts or firsts[0].data != new.first.data:
        await store.discard(tenant, asked.id, new.first.data)
    if outcome is Outcome.THREAD_BUSY:
        raise ThreadBusy(
            f'Thread {new.thread} of {new.agent} has an unfinished run. Wait for it, or use busy="queue".'
        )
    run = await store.runs.get(tenant, asked.id) if firsts else None
    if run is None:  # it has been erased, perhaps just now
        raise _erased(asked.id)
    first = cast(RunStarted, await store.data(tenant, asked.id, firsts[0]))
    asked.check_repeats(store.codec, run.agent, run.thread, first)
    return Started(run.id, run.thread, new=False)


async def _check_may(store: Store, caller: Caller, verb: str, run: RunRecord) -> None:
    if not caller.trust.reaches(await control.trust_of(store, run)):
        raise NotAllowed(
            f'{caller.id} has less trust than run {run.id}, and cannot {verb} it. Use busy="queue".'
        )


async def _check_interrupt(store: Store, tenant: str, asked: Start) -> None:
    if asked.thread and not await store.runs.get(tenant, asked.id):
        for run in await control.unfinished(store, AgentId(tenant, asked.agent, asked.thread)):
            if run.turn:
                await _check_may(store, asked.data["caller"], "interrupt", run)


async def steer(store: Store, tenant: str, asked: Start) -> Started | None:
    """Give the input to the run that has the thread. None means that a run is to be started instead."""
    existing = await store.runs.get(tenant, asked.id)
    if existing or asked.thread is None or await store.is_erased(tenant, asked.id):
        return None
    thread = AgentId(tenant, asked.agent, asked.thread)
    id = steering.message_id(asked.id)
    steered = await store.inbox.recipient(thread, id)
    if steered and (before := await steering.steering(store, tenant, steered, asked.id)):
        asked.check_repeats(store.codec, asked.agent, asked.thread, before)
    while not steered:
        holders = [run for run in await control.unfinished(store, thread) if run.admitted]
        if not holders or holders[0].id == asked.id:  # an earlier try at starting it may just have landed
            return None
        run = holders[0]
        caller = asked.data["caller"]
        await _check_may(store, caller, "steer", run)
        fields: Steering = {"id": asked.id, "input": visible(asked.data["input"]), "caller": caller}
        data = store.codec.encode(fields, "The input")
        if store.erasure and caller.id != run.caller:  # first, so that `forget` can always find the words
            await store.erasure.attribute(tenant, {run.id: Attribution(None, (caller.id,))})
        await control.tell(
            store, run, [Message(id, run.id, STEER, data, store.clock.now())], {RequestKind.APPROVAL}
        )
        steered = await store.inbox.recipient(thread, id)
    if await steering.came_too_late(store, tenant, steered, asked.id):
        return await _start(store, tenant, replace(asked, busy=Busy.QUEUE))
    return Started(steered, thread.key, new=False)
