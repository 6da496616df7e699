"""One call of an agent or a workflow, which runs as a child.

The child is started by the very commit that records `child.started` in its parent's log. So a crash leaves
both or neither, and a cancel that has reached the parent's inbox keeps the child from starting.

A call that is equal to one whose child failed goes on with that child, so that its effects are kept.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from perdure.agents.delegation import AgentTool
from perdure.agents.workflow import Workflow
from perdure.fabric.commands import control, starting
from perdure.fabric.commands.starting import Start
from perdure.fabric.engine import budget
from perdure.fabric.engine.effects import inheritance, rewound
from perdure.fabric.engine.effects.base import Action, Next, Write
from perdure.fabric.engine.effects.call import Call
from perdure.fabric.engine.effects.child_outcome import ChildOutcome, child_result
from perdure.fabric.engine.effects.stopped_child import calls_of_stopped_child, child_being_given_up
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.engine.wait_queue import Wait
from perdure.fabric.log import events, made_calls, restore_hold
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.events import ChildStarted, DecodedEvent, EarlierTries, Error
from perdure.fabric.log.unconfirmed import UnconfirmedCall
from perdure.fabric.storage.retry import retrying
from perdure.fabric.storage.store import Data
from perdure.fabric.storage.subjects import CHILD
from perdure.kernel.agent.starting import Busy
from perdure.kernel.core.errors import Conflict, Stopped, ThreadBusy, ToolFailed, Unstorable
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.commit import NewRun, Outcome, Verdict
from perdure.kernel.runtime.records import RunRecord, Spend, Status
from perdure.kernel.tools.tool import Effect


class ChildCall(Call[AgentTool]):
    """Starts a child, and waits for it unless the body wants a `handle`."""

    expected_errors = (ToolFailed, Conflict, ThreadBusy, Stopped)

    def __init__(
        self,
        scope: RunScope,
        key: str,
        tool: AgentTool | ToolFailed,
        arguments: Data,
        call_id: str = "",
        *,
        options: Data | None = None,
        handle: bool = False,
        detach: bool = False,
    ) -> None:
        super().__init__(scope, key, tool, arguments, call_id)
        self._options = options or {}
        self._handle = handle
        self._detach = detach
        self._tries: EarlierTries = {}
        self._unresumable: str | None = None
        """An earlier child of an equal call, which has turned out not to be resumable."""
        self._id_in_rewind: str | None = None
        """What stands for the id that the body chose."""
        self._may_steer = self._options.get("busy") == Busy.STEER

    async def prepare(self) -> Next:
        child = self.progress.child
        if not child:
            return await self._prepare_start()
        if not self._handle:
            return await ChildOutcome(self, child, self.name).prepare(self._labels())
        if self._options.get("busy") == Busy.INTERRUPT:
            return Action(self._cancel_runs_ahead)
        return self._acknowledged()

    def on_error(self, raised: ToolFailed | Conflict | ThreadBusy | Stopped) -> PendingEvent:
        error: Error = {"type": type(raised).__name__, "message": self.scope.services.error_text(raised)}
        if isinstance(raised, ToolFailed):
            error = self._refused(raised)
        elif isinstance(raised, Stopped):
            if self._call_id:
                raise raised
            # A workflow gets it as an error, so that its `finally` can undo what it has done.
            error = {**error, "type": "Stopped", "code": raised.code}
        return self.log.encode(
            events.CHILD_FAILED({"key": self.key, "tool": self.name, **self._labels(), **error})
        )

    def _workflow_value(self, event: DecodedEvent) -> Any:
        if acknowledged := events.CHILD_ACKNOWLEDGED.of(event):
            return acknowledged["child"]
        return child_result(self.scope, event, self.tool)

    def _acknowledged(self) -> PendingEvent:
        return self.log.encode(events.CHILD_ACKNOWLEDGED({"key": self.key, "child": self.progress.child}))

    async def _cancel_runs_ahead(self) -> PendingEvent:
        by = self._options.get("caller") or self.scope.meta.caller
        tenant = self.log.run.tenant
        await retrying(partial(control.cancel_ahead, self.scope.services, tenant, self.progress.child, by))
        return self._acknowledged()

    # Starting a new child.

    async def _prepare_start(self) -> Next:
        log = self.log
        await self.scope.budget.check("seconds")
        tool = self._valid_tool()
        if ask_for_approval := await self._authorize(tool):
            return ask_for_approval
        if (made := self._comparison.done) and (before := self._comparison.outcome):
            started = self._started(before["child"], before["thread"])
            log.record(events.CHILD_STARTED({**started, "recorded": made.source}))
            return self._acknowledged()
        id = log.derive_id("run_", self.key)
        if answers := self.scope.services.recorded:
            id = answers.child_id(log, self.key) or id
            if self._detach:  # it is another tree, and no part of the case
                log.record(events.CHILD_STARTED(self._started(self._options.get("id") or id, "")))
                return self._acknowledged()
        input = self._arguments.get(tool.argument)
        asked = await inheritance.child_start(
            self.scope, self.agent, id, tool, input, self._options, self._detach
        )
        if isinstance(tool.agent, Workflow) and log.values.fixes:
            asked = asked.validated(input, log.store.codec.digest(self._asked.get(tool.argument)))
        if self.scope.precedents and not self._detach:
            asked = await self._in_place_of_the_originals(asked)
        if not self._detach:
            resume = await self._take_up_earlier_child()
            if resume or self.progress.child:
                return resume
            await self._hear_stopped_children()
        if calls := log.progress.unconfirmed.for_child(self._tries.get("fingerprints", ())):
            asked = replace(asked, data={**asked.data, "unconfirmed": calls})
        if self._may_steer:
            return Action(partial(self._steer, asked), self._record_steering)
        return await self._start(asked)

    def _record_steering(self) -> bool:
        if self._detach and self.log.values.fixes:  # a worker of format 1 would not know the event
            intent: events.ChildMessaging = {
                "key": self.key,
                "deed": made_calls.detaching(self.name),
                "shown": str(self),
                "fingerprints": self._fingerprints_of_detached(),
            }
            self.log.record(events.CHILD_MESSAGING(intent))
        return True

    async def _steer(self, asked: Start) -> None:
        if steered := await starting.steer(self.log.store, self.log.run.tenant, asked):
            self.log.record(events.CHILD_STARTED(self._started(steered.id, steered.thread)))
        self._may_steer = False

    async def _start(self, asked: Start) -> Write:
        log = self.log
        try:
            new = asked.new_run(await starting.first_event(log.store, log.run.tenant, asked), log.store.codec)
        except Unstorable as error:
            raise ToolFailed(self.name, "Unstorable", str(error)) from None
        if not self._detach:
            new = replace(
                new, lineage=(*log.run.lineage, new.id), thread=inheritance.child_thread(log.run, asked)
            )
        making_way = await starting.way_for(log.store, log.run.tenant, asked)
        caps = self.scope.budget.caps_on_children
        started = log.encode(events.CHILD_STARTED(self._started(new.id, new.thread)))
        changes = replace(
            making_way, events=[started], start=(new,), spend=(Spend(children=1),), max_children=caps
        )
        changes.deliver += restore_hold.for_child(log, new.id)
        may_be_refused = bool(caps or new.alone or self._options.get("id"))
        return Write(changes, partial(self._after_start, asked, new), may_be_refused)

    async def _after_start(self, asked: Start, new: NewRun, verdict: Verdict) -> None:
        if verdict.ok:
            return
        store = self.log.store
        tenant = self.log.run.tenant
        if verdict.outcome in (Outcome.MAIL, Outcome.OVER_BUDGET):
            await store.discard(tenant, new.id, new.first.data)
            if verdict.outcome is Outcome.MAIL:
                return
            await self.scope.budget.check("children")
            run_id, cap = self.scope.budget.caps_on_children[0]
            raise budget.exceeded(run_id, "children", cap)
        try:
            same = await starting.refused(store, tenant, asked, new, verdict.outcome)
        except ThreadBusy:
            if asked.busy is not Busy.STEER:
                raise
            self._may_steer = True  # a run has taken the thread since there was none to steer
            return
        if not self._detach:
            raise Conflict(f"Run {asked.id} exists, so it cannot be a child of this one. Use a new id.")
        self.log.record(events.CHILD_STARTED(self._started(same.id, same.thread)))

    def _started(self, child: str, thread: str) -> ChildStarted:
        started: ChildStarted = {
            "key": self.key,
            "tool": self.name,
            "call": str(self),
            "child": child,
            "thread": thread,
            **self._verdict,
            **self._tries,
        }
        if self._detach:
            started["detached"] = True
            started["fingerprints"] = self._fingerprints_of_detached()
        return started

    # In a rewind: the children of its original.

    def _fingerprints_of_detached(self) -> list[str]:
        where = {option: self._options.get(option) for option in ("id", "thread")}
        caller = self._options.get("caller")
        start = {**self._asked, **where, "caller": caller and caller.id}
        return self.log.progress.generated.fingerprints(self.log.store.codec, self.name, start)

    async def _compare(self, tool: AgentTool) -> rewound.Comparison:
        if not self._detach:
            return rewound.Comparison()  # it runs again, and its own calls are compared
        fingerprints = [*self._fingerprints_of_detached(), *made_calls.by_key(self.key)]
        return await rewound.compare(self, made_calls.detaching(self.name), fingerprints, Effect.ONCE)

    async def _in_place_of_the_originals(self, asked: Start) -> Start:
        """The original's child has used the id, if the body chose one, and has spoken in the thread."""
        log = self.log
        precedents = await rewound.precedents_of(self)
        if precedents.has_run(asked.id):
            rewind = log.progress.start["rewinds"][-1]
            asked = replace(asked, id=f"run_{log.store.codec.digest([rewind, asked.id])[:20]}")
            self._id_in_rewind = asked.id
        thread = AgentId(log.run.tenant, asked.agent, inheritance.child_thread(log.run, asked))
        if asked.thread and (replaced := precedents.replaced_on(thread)):
            asked = replace(asked, data={**asked.data, "replaces": replaced})
        return asked

    # Earlier children of equal calls.

    async def _take_up_earlier_child(self) -> Action | None:
        """Go on with the child that an equal call left unfinished, if that can be done."""
        log = self.log
        self._tries = {"fingerprints": self.fingerprints()}
        if self._call_id:
            await self.scope.prompt.earlier()  # the thread's earlier runs may have left calls
        while other := child_being_given_up(self.scope):
            await self.wait_for(other, "an earlier child to be stopped")
        taken_up = self.scope.in_flight.children_taken_up
        taken_up.pop(self.key, None)
        child = log.progress.children.unfinished(self._tries["fingerprints"], taken_up.values())
        if child is None:
            return None
        taken_up[self.key] = child
        if child == self._unresumable:
            self._tries["replaces"] = child
            return None
        if child in log.progress.children.given_up:
            await self._wait_until_stopped(child)
            return None
        run = await log.store.run(log.run.tenant, child)
        thread = self._options.get("thread")
        id = self._id_in_rewind or self._options.get("id")
        if id not in (None, child) or (thread and not run.thread.endswith(f"/{thread}")):
            return None
        outcome = ChildOutcome(self, child, self.name)
        return Action(partial(self._resume, outcome, run), outcome.record_resuming)

    async def _resume(self, outcome: ChildOutcome, run: RunRecord) -> None:
        if await outcome.resume():
            self._unresumable = run.id
        else:
            self.log.record(events.CHILD_STARTED({**self._started(run.id, run.thread), "after": run.seq}))

    async def _wait_until_stopped(self, child: str) -> None:
        """The child was told to stop, and only its outcome can say what it had done by then."""
        log = self.log
        outcome = ChildOutcome(self, child, self.name)
        await log.commit()  # its cancel may not be committed yet
        # If it was given up just before it was resumed, it is still failed, and has yet to see that cancel.
        if await outcome.resume(to_stop=True):
            self._tries["replaces"] = child
            return
        message = await self.wait(Wait(f"its child {child} ({self.name}) to stop", CHILD + child), take=False)
        assert message is not None
        if message["status"] == Status.COMPLETED and not self._options.get("id"):
            run = await log.store.run(log.run.tenant, child)
            log.record(events.CHILD_STARTED(self._started(child, run.thread)))
        else:
            self._tries = {**self._tries, "replaces": child, **outcome.calls(message)}
            log.progress.unconfirmed.fold(self._tries)

    async def _hear_stopped_children(self) -> None:
        """Take in the calls of other runs' children that this one would try again."""
        unconfirmed = self.log.progress.unconfirmed
        for note in unconfirmed.stopped_children(self.name, self._tries["fingerprints"]):
            calls: list[UnconfirmedCall] = [
                {
                    **call,
                    "child": note["run"],
                    "child_fingerprints": note["fingerprints"],
                    "any_call": note.get("any_call", False),
                }
                for call in await calls_of_stopped_child(self, note["run"])
                if call["id"] not in unconfirmed.settled
            ]
            self._tries["unconfirmed"] = [*self._tries.get("unconfirmed", ()), *calls]
            self._tries["heard"] = [*self._tries.get("heard", ()), note["id"]]
            unconfirmed.fold({"unconfirmed": calls})
