"""Starting a run: its options, and what a second start with the same id means."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, TypedDict

from perdure.agents.signature import checked_identifier
from perdure.fabric.store import Data, Store, new_id
from perdure.kernel.agent.bounds import Budget
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import Conflict, InvalidInput, ThreadBusy
from perdure.kernel.core.identity import OWNER, Caller
from perdure.kernel.core.options import Duration, checked_name, choice, seconds, whole
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.commit import NewRun, Outcome
from perdure.kernel.storage.codec import Codec
from perdure.kernel.storage.history import Entry

AgentRef = AgentProtocol[Any] | str

MAX_PRIORITY = 10_000


class Busy(StrEnum):
    """What a start does when the thread has an unfinished run."""

    QUEUE = "queue"
    REJECT = "reject"


class StartOptions(TypedDict, total=False):
    id: str | None
    thread: str | None
    caller: Caller | None
    metadata: Mapping[str, Any] | None
    busy: Busy | str
    priority: int
    delay: Duration | None
    budget: Budget | None


@dataclass(frozen=True)
class Start:
    """A checked request to start a run. `thread` is None if any will do."""

    id: str
    agent: str
    thread: str | None
    data: Data
    busy: Busy
    priority: int

    def new_run(self, first: Entry) -> NewRun:
        thread = self.thread or new_id("thr_")
        return NewRun(
            (self.id,),
            self.agent,
            thread,
            first,
            self.priority,
            self.data.get("not_before"),
            self.busy is Busy.REJECT,
        )

    def check_repeats(self, codec: Codec, agent: str | None, thread: str | None, first: Data | None) -> None:
        """The id is in use by a run with this agent, thread and first event. Raises `Conflict`."""
        if first is None:
            raise Conflict(f"Run {self.id} has been erased, and its id cannot start another. Use a new id.")
        input = codec.decode(codec.encode(self.data["input"]))
        for what, same in [
            ("agent", agent == self.agent),
            ("thread", self.thread in (None, thread)),
            ("input", codec.digest(first["input"]) == codec.digest(input)),
        ]:
            if not same:
                raise Conflict(f"Run {self.id} exists with another {what}. Use a new id for new work.")


class Started(NamedTuple):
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
    **unknown: Any,
) -> Start:
    if unknown:
        known = ", ".join(StartOptions.__annotations__)
        raise InvalidInput(f"A run has no option {next(iter(unknown))}. The options are: {known}.")
    for name, value, kind in [
        ("caller", caller, Caller),
        ("metadata", metadata, Mapping),
        ("budget", budget, Budget),
    ]:
        if value is not None and not isinstance(value, kind):
            raise InvalidInput(f"{name}= is a {type(value).__name__}. Give a {kind.__name__}.")
    data = {"input": input, "caller": caller or OWNER, "metadata": metadata or {}, "budget": budget or {}}
    if delay is not None:
        data["not_before"] = now + seconds(delay, "delay")
    return Start(
        new_id("run_") if id is None else checked_name(id, "The run's id"),
        agent,
        None if thread is None else checked_name(thread, "The thread"),
        data,
        choice(Busy, busy, "busy"),
        whole(priority, "priority", -MAX_PRIORITY, MAX_PRIORITY),
    )


def agent_name(agent: AgentRef) -> str:
    if not isinstance(agent, str) and not hasattr(agent, "profile"):
        raise InvalidInput(f"{agent!r} is no agent. Give an Agent, a workflow, or the name of one.")
    return checked_identifier(agent if isinstance(agent, str) else agent.name, "An agent")


async def start(store: Store, tenant: str, asked: Start) -> Started:
    """Start the run, unless it has been started with the same input."""
    encoded = await store.stow(tenant, asked.id, store.codec.encode(asked.data, "The input"))
    new = asked.new_run(Entry(1, Kind.RUN_STARTED, store.clock.now(), encoded, spoken=True))
    outcome = (await store.send(tenant, asked.id, start=(new,))).outcome
    if outcome is Outcome.APPLIED:
        return Started(asked.id, new.thread, new=True)
    firsts = await store.ask(lambda: store.backend.events.read(tenant, asked.id, 0, 1))
    if not firsts or firsts[0].data != encoded:
        await store.discard(tenant, asked.id, encoded)
    if outcome is Outcome.THREAD_BUSY:
        raise ThreadBusy(
            f'Thread {new.thread} of {new.agent} has an unfinished run. Wait for it, or use busy="queue".'
        )
    if not firsts:
        asked.check_repeats(store.codec, None, None, None)
    run = await store.run(tenant, asked.id)
    asked.check_repeats(store.codec, run.agent, run.thread, await store.data(tenant, asked.id, firsts[0]))
    return Started(run.id, run.thread, new=False)
