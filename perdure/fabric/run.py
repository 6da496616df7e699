"""A client's handle on one run."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from perdure.agents.values import restore_result, validate
from perdure.fabric.commands import control, resuming, rewinding, settle
from perdure.fabric.commands.admission import Admission
from perdure.fabric.commands.settle import Request
from perdure.fabric.log.codes import code_of
from perdure.fabric.log.events import RUN_CANCELLED, RUN_ENDINGS, RUN_FAILED, DecodedEvent, RunCompleted
from perdure.fabric.log.first_event import labels_of
from perdure.fabric.log.wording import moment
from perdure.fabric.services import Services
from perdure.fabric.storage.subjects import CANCEL, CHILD, FORCE, REWOUND, UNPAUSED
from perdure.fabric.views import diagnosis, evidence, prompts, stream
from perdure.kernel.core.errors import RunCancelled, RunFailed
from perdure.kernel.core.identity import DEFAULT_TENANT, AgentId
from perdure.kernel.core.options import whole
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import LLMRequest
from perdure.kernel.messaging.events import Event, StreamEvent
from perdure.kernel.messaging.hints import HintKind
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.records import RunRecord, Status
from perdure.kernel.storage.codec import Codec, visible

Output = TypeVar("Output", default=Any, covariant=True)

MAX_LISTED = 10_000
"""The most that one listing gives, as all of it is held in memory."""
STATE_READS = 10
"""A tree whose requests change faster than this many reads can follow is shown as last read."""
_ROUTINE = (CHILD, CANCEL, FORCE, REWOUND, UNPAUSED)
"""Such messages often cross an ending, and nothing is lost by that."""


@dataclass(frozen=True, slots=True)
class RunState:
    """A run at one moment. `reason` says what it waits for, or why it failed or was cancelled."""

    id: str
    agent: str
    thread: str
    status: Status
    reason: str
    requests: tuple[Request, ...]
    usage: Usage
    created_at: datetime
    updated_at: datetime
    parent: str | None
    blocked_child: str | None = None
    root: str = ""
    """The id of the top run of its tree, which may be its own."""
    caller: str = ""
    code: str | None = None
    """That of its failure or block, while it has that status."""
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)
    tenant: str = field(default=DEFAULT_TENANT, kw_only=True)
    rewound_from: str | None = None
    rewinds: tuple[str, ...] = ()
    """The ids of the runs that were rewound from this one, oldest first."""

    @property
    def paused(self) -> bool:
        """Whether it needs a person."""
        return not self.status.ended and (
            self.status is Status.BLOCKED or bool(self.requests or self.blocked_child)
        )


@dataclass(frozen=True, slots=True)
class UnreadMessage:
    """A message that the run has not used, such as a result that came after its doubt was settled."""

    run_id: str
    subject: str
    at: datetime
    data: Mapping[str, Any]
    number: int

    @classmethod
    def of(cls, message: Message, codec: Codec) -> "UnreadMessage":
        """The runtime's way to make one from a stored message."""
        at = datetime.fromtimestamp(message.at, UTC)
        return cls(message.run_id, message.subject, at, visible(codec.decode(message.data)), message.number)


async def state_of(services: Services, run: RunRecord) -> RunState:
    requests = await settle.find(services.store, run.tenant, under=run.lineage, limit=MAX_LISTED)
    blocked, cause = (None, "") if requests else await diagnosis.find(services, run)
    if blocked:  # perhaps by a doubt that was opened between the two reads
        requests = await settle.find(services.store, run.tenant, under=run.lineage, limit=MAX_LISTED)
    reason = _reason(run) + cause
    if run.status is Status.RUNNING:
        live = await services.store.scheduler.workers()
        if all(worker.id != run.worker for worker in live):
            reason = "another worker to take it over, as its own has gone"
    created, updated = (datetime.fromtimestamp(at, UTC) for at in (run.created_at, run.updated_at))
    labels = await labels_of(services.store, run.tenant, run.id)
    return RunState(
        run.id,
        run.agent,
        run.thread,
        run.status,
        reason,
        tuple(requests),
        run.spend.usage,
        created,
        updated,
        run.lineage[-2] if len(run.lineage) > 1 else None,
        blocked,
        run.lineage[0],
        run.caller or labels.caller,
        await code_of(services.store, run),
        labels.metadata,
        tenant=run.tenant,
        rewound_from=labels.rewound_from,
        rewinds=await rewinding.rewinds_of(services.store, run),
    )


def _reason(run: RunRecord) -> str:
    if run.status is not Status.QUEUED or run.reason:
        return run.reason
    if run.wake_at is not None:
        return f"its start time, {moment(run.wake_at)}"
    if run.passed_by:
        return f"a worker with other code for {run.agent}, as it does not fit those that have tried it"
    if run.rank is not None:
        return f"a worker that has the agent {run.agent}"
    return "the runs ahead of it on its thread"


class Run(Generic[Output]):
    """A handle on a stored run. The run goes on without it, and `Runtime.get` gives another."""

    def __init__(
        self, services: Services, admission: Admission, id: str, output: Any, by_agent: bool = True
    ) -> None:
        """`by_agent` says that `output` is the agent's own type, and not one that the client asked for."""
        self.id = id
        self._by_agent = by_agent
        self._admission = admission
        self._services = services
        self._store = services.store
        self._tenant = admission.tenant
        self._output = output

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    def _through(self, services: Services, admission: Admission) -> "Run[Output]":
        """The same run, as another runtime reaches it."""
        return Run(services, admission, self.id, self._output, self._by_agent)

    async def state(self) -> RunState:
        """The run's status, usage and open requests, as they are now."""
        # The status and the requests are two reads, and must be of one moment. They are if the run has not
        # moved in between. Under a stream of signals it always has, and then the requests stay the same.
        run = await self._store.run(self._tenant, self.id)
        earlier: RunState | None = None
        for _ in range(STATE_READS):
            state = await state_of(self._services, run)
            if earlier and earlier.requests == state.requests:
                break
            before = run
            run = await self._store.run(self._tenant, self.id)
            if (before.status, before.epoch, before.mail) == (run.status, run.epoch, run.mail):
                break
            earlier = state
        return state

    async def wait(self, *, ahead: bool = False) -> RunState:
        """Wait until the run has ended or needs a person, and give its state.

        It needs a person if its tree has a blocked run or an open request. With `ahead`, this also gives the
        state of the run that holds the thread, if that one needs a person.
        """
        with self._store.hints.watch(self._tenant, self.id, HintKind.STATE) as watch:
            while True:
                state = await self.state()
                if state.status.ended or state.paused:
                    return state
                if ahead and state.status is Status.QUEUED and (holder := await self._paused_holder(state)):
                    return holder
                await watch.wait()

    async def _paused_holder(self, state: RunState) -> RunState | None:
        for run in await control.unfinished(self._store, AgentId(self._tenant, state.agent, state.thread)):
            if run.admitted and (holder := await state_of(self._services, run)).paused:
                return holder
        return None

    async def result(self) -> Output:
        """Wait for the run to end, and give its output. Raises `RunFailed` or `RunCancelled`.

        It waits through approvals and questions too. To learn of those, use `wait`.
        """
        return await self._result(just_started=False)

    async def _result(self, just_started: bool) -> Output:
        store = self._store
        tenant = self._tenant
        with store.hints.watch(tenant, self.id, HintKind.STATE) as watch:
            if just_started:
                await watch.wait_for_ending(tenant, self.id)
            while not (last := watch.last):
                # Somebody who waits days for a result should not be thrown out by a database restart.
                last = await store.forever.events.last(tenant, self.id)
                if last is None:
                    await store.run(tenant, self.id)  # raises `RunNotFound`
                elif last.kind in RUN_ENDINGS:
                    break
                await watch.wait()
        ending = DecodedEvent(last.kind, last.at, await store.data(tenant, self.id, last))
        if failed := RUN_FAILED.of(ending):
            raise RunFailed(self.id, failed["code"], failed["message"])
        if cancelled := RUN_CANCELLED.of(ending):
            raise RunCancelled(self.id, cancelled["reason"])
        data = cast(RunCompleted, ending.data)
        output = self._output
        if "speaker" in data and self._by_agent:  # it was handed to an agent with an output of its own
            speaker = self._services.agents.get(data["speaker"])
            output = speaker.profile.output if speaker else Any
        restored = (
            restore_result(data["output"], output)
            if self._by_agent
            else validate(data["output"], output, f"The output of run {self.id}")
        )
        return cast(Output, restored)

    async def signal(self, name: str, value: Any = None, *, id: str | None = None) -> None:
        """Send a value to `ctx.receive(name)`. The same `id` again is dropped. Raises `RunEnded`."""
        await self._admission.signal(self.id, name, value, id)

    async def cancel(self, reason: str = "", *, force: bool = False) -> None:
        """Ask the run to stop. With `force` it ends now, running no code. An ended run is left as it is."""
        await control.cancel(self._services, self._tenant, self.id, str(reason), force)

    async def resume(self) -> None:
        """Continue a blocked run, or a failed one that is still its thread's last.

        Raises `RunEnded` if it has completed or been cancelled, and `Conflict` for a failed child: resume its
        root.
        """
        await resuming.resume(self._store, self._tenant, self.id)

    async def rewind(self, to: int, id: str | None = None) -> "Run[Output]":
        """A new run that keeps what had finished before this ended run's event `to`, and goes on.

        It repeats no call of this run without an approval. The same `id` again gives the same run.
        """
        new = await rewinding.rewind(self._store, self._admission, self.id, to, id)
        return Run(self._services, self._admission, new, self._output, self._by_agent)

    def events(self, after: int = 0, *, follow: bool = True) -> AsyncIterator[Event]:
        """The run's log, from the event after number `after`.

        It goes on until the run ends, or without `follow` as far as the log goes now.
        """
        read = stream.events if follow else stream.stored
        return read(self._store, self._tenant, self.id, whole(after, "after", 0, 2**31 - 1))

    def stream(self, after: str | None = None) -> AsyncIterator[StreamEvent]:
        """The run's events with the model's live text, until the run ends.

        To go on after a lost connection, give the last event's `cursor` as `after`.
        """
        return aiter(stream.Stream(self._store, self._tenant, self.id, after))

    async def prompt(self, step: int | None = None) -> LLMRequest:
        """What the model was sent at this step, counted from 1, or else at the last. Secrets are masked."""
        self._admission.access.require_owner("read a prompt, which holds the agent's instructions")
        step = None if step is None else whole(step, "step", 1, 2**31 - 1)
        return await prompts.read(self._store, self._tenant, self.id, step)

    async def evidence(self) -> list[dict[str, Any]]:
        """What the log shows of this run and then of each run beneath it, as JSON data."""
        return await evidence.of_tree(self._store, self._tenant, self.id)

    async def unread(self) -> list[UnreadMessage]:
        """The messages that the run has not used. Once it has ended, these are its dead letters."""
        store = self._store
        messages = await store.inbox.unread(self._tenant, self.id, 0, MAX_LISTED)
        return [
            UnreadMessage.of(each, store.codec) for each in messages if not each.subject.startswith(_ROUTINE)
        ]
