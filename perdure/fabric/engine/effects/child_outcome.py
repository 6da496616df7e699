"""Waits for a child's outcome, and resumes the child if its parent has been resumed.

A child's last commit delivers its outcome to the parent's inbox, so none is lost or heard twice. The
outcome also lists the child's `once` calls that its parent must not simply have made again.

A parent that is resumed, by a person, by supervision or by its own parent, goes on with three kinds of
child: one whose failure it had heard, one that failed unheard, and one that it cancelled as it stopped. Each
of those does the same for its own children, so one resume reaches the whole tree.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from perdure.agents.delegation import AgentTool
from perdure.fabric.commands.resuming import resume_child
from perdure.fabric.engine.effects.base import Action, BaseEffect, Next
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.engine.wait_queue import Wait
from perdure.fabric.log import events, restore_hold
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.events import ChildEnded, DecodedEvent, Error, Labels, OnceCalls
from perdure.fabric.log.unconfirmed import UnconfirmedCall, note_of
from perdure.fabric.storage.store import Data
from perdure.fabric.storage.subjects import CHILD
from perdure.kernel.core.errors import (
    Conflict,
    InvalidInput,
    RunCancelled,
    RunFailed,
    Stopped,
    ThreadBusy,
    ToolFailed,
    Unstorable,
)
from perdure.kernel.runtime.records import Status

CALLS_TOLD = 20
"""How many of a failed child's calls its parent's model is shown, so that they do not fill its window."""


class ChildOutcome:
    """The part of an effect that waits for `child`, which it has called by the name `tool`."""

    def __init__(self, effect: BaseEffect, child: str, tool: str) -> None:
        self._effect = effect
        self._log = effect.log
        self._child = child
        self._tool = tool

    async def prepare(self, labels: Labels) -> Next:
        log = self._log
        child = self._child
        ended: ChildEnded = {"key": self._effect.key, "child": child, "tool": self._tool, **labels}
        log.progress.children.take_up(child)  # a resumed run waits again for one that it had given up
        progress = self._effect.progress
        if progress.will_retry or progress.resuming:
            return Action(partial(self._go_on, ended), self.record_resuming)
        message = await self._effect.wait(
            Wait(f"its child {child} ({self._tool})", CHILD + child), take=False
        )
        assert message is not None
        last = message
        if "seq" in message:  # the child's last event was too large to be sent along
            [entry] = await log.store.events.read(log.run.tenant, child, message["seq"] - 1, 1)
            last = await log.store.data(log.run.tenant, child, entry)
        if self._is_of_an_earlier_try(last):
            return Action(partial(self._go_on, ended), partial(self._drop_outcome, message))
        log.take(CHILD + child)
        return self._last_event(
            {**ended, "usage": message["usage"], **self.calls(message)}, message["status"], last
        )

    def _is_of_an_earlier_try(self, last: Data) -> bool:
        """Whether the unread outcome, with this last event, is one that this run's resume undoes."""
        if "given_up_at" in last:
            return True  # this run had stopped waiting for the child, and now waits again
        outcome = self._log.mailbox.peek(CHILD + self._child)
        stale_until = self._log.progress.children.stale_until.get(self._child, -math.inf)
        return outcome is not None and outcome.data["status"] == Status.FAILED and outcome.at <= stale_until

    def _drop_outcome(self, message: Data) -> bool:
        """The child's calls are kept, in case it cannot be resumed."""
        self._log.take(CHILD + self._child)
        return self.record_resuming(self.calls(message))

    def record_resuming(self, calls: OnceCalls | None = None) -> bool:
        """The child is resumed by a commit of its own, and whatever ends the effect must then cancel it."""
        resuming: events.ChildResuming = {"key": self._effect.key, "tool": self._tool, "child": self._child}
        self._log.record(events.CHILD_RESUMING({**resuming, **(calls or {})}))
        return True

    async def _go_on(self, ended: ChildEnded) -> PendingEvent | None:
        log = self._log
        run = await log.store.run(log.run.tenant, self._child)
        if problem := await self.resume():
            error: Error = {"type": "RunFailed", "code": "error", "message": problem, "final": True}
            return log.encode(events.CHILD_FAILED({**ended, **error}))
        started: events.ChildStarted = {
            "key": self._effect.key,
            "tool": self._tool,
            "child": self._child,
            "thread": run.thread,
            "after": run.seq,
        }
        log.record(events.CHILD_STARTED(started))
        return None

    async def resume(self, *, to_stop: bool = False) -> str | None:
        """Resume the child if it has stopped, with its effects kept. Gives the reason if it cannot be."""
        log = self._log
        run = await log.store.run(log.run.tenant, self._child)
        # After the row, so that an outcome that is on its way is not taken for the old one.
        await log.mailbox.refresh()
        if run.status.ended and not log.mailbox.peek(CHILD + run.id):
            hold = restore_hold.for_child(log, run.id)
            try:
                await resume_child(log.store, run, log.seq, hold, to_stop=to_stop)
            except Conflict as error:
                return str(error)
        return None

    def calls(self, message: Data) -> OnceCalls:
        """What the parent's log keeps of the child's `once` calls, which from now on count as its own."""
        fingerprints = self._log.progress.children.fingerprints.get(self._child, [])
        calls: list[UnconfirmedCall] = message.get("unconfirmed", [])
        kept: OnceCalls = {}
        if calls:
            kept["unconfirmed"] = [
                {**call, "child": self._child, "child_fingerprints": fingerprints} for call in calls
            ]
        settles = [*self._effect.progress.settles, *message.get("settles", ())]
        if (note := note_of(self._child)) in self._log.progress.unconfirmed:
            settles.append(note)  # the child has now spoken for itself
        if settles:
            kept["settles"] = settles
        if completed := message.get("completed"):
            kept["completed"] = completed
        return kept

    def _last_event(self, ended: ChildEnded, status: str, last: Data) -> PendingEvent:
        error: Error
        if status == Status.CANCELLED:
            reason = last["reason"]
            error = {
                "type": "RunCancelled",
                "message": reason or "It was cancelled.",
                "reason": reason,
                "final": True,
            }
        elif status == Status.FAILED:
            error = {"type": "RunFailed", "message": last["message"], "code": last["code"]}
        else:
            try:
                return self._completed(ended, last)
            except Unstorable as problem:
                message = self._effect.scope.services.error_text(problem)
                error = {"type": "RunFailed", "message": message, "code": "unstorable", "final": True}
        if "call_id" in ended and "unconfirmed" in ended:
            error["message"] += "\n" + _account(ended["unconfirmed"], resumable=not error.get("final"))
        return self._log.encode(events.CHILD_FAILED({**ended, **error}))

    def _completed(self, ended: ChildEnded, last: Data) -> PendingEvent:
        completed: events.ChildCompleted = {**ended, "result": last["output"]}
        if "speaker" in last:  # it was handed to an agent with an output of its own
            completed["output_of"] = last["speaker"]
        # Only now, as later runs of the thread know a stopped child's calls through its note alone.
        if heard := self._effect.progress.heard:
            completed["settles"] = [*ended.get("settles", ()), *heard]
        return self._log.encode(events.CHILD_COMPLETED(completed), "The child's output")


def _account(calls: Sequence[UnconfirmedCall], resumable: bool) -> str:
    """What a model is told of a failed child's calls."""
    lines = []
    for heading, chosen in [
        ("These calls took effect, and are not undone", [each for each in calls if each.get("done")]),
        ("These may have taken effect", [each for each in calls if not each.get("done")]),
    ]:
        if chosen:
            more = f", and {len(chosen) - CALLS_TOLD} before those" if len(chosen) > CALLS_TOLD else ""
            lines.append(f"{heading}: {', '.join(each['call'] for each in chosen[-CALLS_TOLD:])}{more}.")
    if resumable:
        lines.append("To go on from where it stopped, call it again with the same input.")
    return "\n".join(lines)


def child_result(scope: RunScope, event: DecodedEvent, tool: AgentTool | ToolFailed) -> Any:
    """What a workflow gets for the event that ends its wait for a child."""
    if completed := events.CHILD_COMPLETED.of(event):
        agent = tool.agent if isinstance(tool, AgentTool) else None
        if "output_of" in completed:
            agent = scope.services.agents.get(completed["output_of"])
        return scope.log.values.restore_result(completed["result"], agent.profile.output if agent else Any)
    failed = events.CHILD_FAILED.of(event)
    assert failed is not None
    match failed["type"]:
        case "RunFailed":
            raise RunFailed(failed["child"], failed["code"], failed["message"])
        case "RunCancelled":
            raise RunCancelled(failed["child"], failed["reason"])
        case "Stopped":
            raise Stopped(failed["message"], failed["code"])
        case "InvalidArguments" if isinstance(tool, AgentTool) and not tool.spec.schema:
            raise InvalidInput(failed["message"])  # it was given by a workflow, and not by a model's script
        case "Conflict":
            raise Conflict(failed["message"])
        case "ThreadBusy":
            raise ThreadBusy(failed["message"])
    raise ToolFailed(failed["tool"], failed["type"], failed["message"])
