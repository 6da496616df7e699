"""Children: starting one, waiting for its outcome, and sending it messages."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from perdure.agents.delegation import AgentTool
from perdure.agents.deputy import Deputy
from perdure.agents.workflow import Workflow
from perdure.fabric.dispatch import control, starting
from perdure.fabric.dispatch.starting import Start
from perdure.fabric.engine import budget, lineage
from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.engine.effects.gated import GatedCall
from perdure.fabric.engine.effects.stopped_child import calls_of_stopped_child, wait_for_children_given_up
from perdure.fabric.log.changes import Changes, Draft
from perdure.fabric.log.ledger import Fact
from perdure.fabric.log.patience import retrying
from perdure.fabric.log.store import Data
from perdure.fabric.log.subjects import CHILD
from perdure.fabric.log.unconfirmed import UnconfirmedCall
from perdure.kernel.agent.starting import Busy
from perdure.kernel.core.errors import (
    Conflict,
    InvalidInput,
    RunCancelled,
    RunEnded,
    RunFailed,
    Stopped,
    ThreadBusy,
    ToolFailed,
    Unstorable,
)
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.commit import Outcome
from perdure.kernel.runtime.records import RunRecord, Spend, Status

if TYPE_CHECKING:
    from perdure.fabric.engine.execution import Execution

CALLS_TOLD = 20
"""How many of a failed child's calls its parent's model is shown, so that they do not fill its window."""


class ChildCall(GatedCall[AgentTool]):
    """Starts a child, and waits for it unless the body wants a `handle`."""

    starts_child = True

    def __init__(
        self,
        execution: "Execution",
        key: str,
        tool: AgentTool | ToolFailed,
        arguments: Data,
        call_id: str = "",
        *,
        options: Data | None = None,
        handle: bool = False,
        detach: bool = False,
    ) -> None:
        super().__init__(execution, key, tool, arguments, call_id)
        self._options, self._handle, self._detach = options or {}, handle, detach
        self._retry: dict[str, Any] = {}
        """What lets a later call find this one, and which earlier child this one stands in for."""

    async def perform(self) -> Draft:
        try:
            if not self.trail.child:
                await self._start()
        except ToolFailed as refusal:
            return self._failed(self._refused(refusal))
        except (Conflict, ThreadBusy) as error:
            return self._failed(
                {"type": type(error).__name__, "message": self.execution.services.error_text(error)}
            )
        except Stopped as error:
            if self._call_id:
                raise
            # A workflow gets it as an error, so that its `finally` can undo what it has done.
            return self._failed(
                {"type": "Stopped", "code": error.code, "message": self.execution.services.error_text(error)}
            )
        child, log = self.trail.child, self.log
        if not self._handle:
            return await _outcome(self, child, self._labels())
        if self._options.get("busy") == Busy.INTERRUPT:
            by = self._options.get("caller") or self.execution.meta.caller
            await retrying(lambda: control.cancel_ahead(self.execution.services, log.run.tenant, child, by))
        return log.draft(Kind.CHILD_ACKNOWLEDGED, {"key": self.key, "child": child})

    def _failed(self, why: Data) -> Draft:
        return self.log.draft(Kind.CHILD_FAILED, {"key": self.key, **self._labels(), **why})

    async def _start(self) -> None:
        log, store, run = self.log, self.log.store, self.log.run
        await self.execution.allowance.check("seconds")
        tool = await self._authorize()
        asked = lineage.child_start(
            self.execution,
            log.name("run_", self.key),
            tool.agent.name if tool.agent else self.name,
            self._arguments.get(tool.argument),
            self._options,
            self._detach,
        )
        if isinstance(tool.agent, Workflow) and log.values.fixes:
            asked = asked.validated(asked.data["input"], store.codec.digest(self._asked.get(tool.argument)))
        asked = replace(asked, data={**asked.data, **self.execution.governance.for_child(self.agent)})
        policy_check = self.execution.services.policy_check
        if ancestors := policy_check.ancestors_of_child(log.ledger.start, run.agent, self.agent.name):
            asked = replace(asked, data={**asked.data, "ancestors": ancestors})
        if isinstance(tool.agent, Deputy) and tool.agent.principal == self.agent.name:
            asked = replace(
                asked, data={**asked.data, "acts_for": {"agent": run.agent, "thread": run.thread}}
            )
        if not self._detach:
            self._retry = {"fingerprints": self.fingerprints()}
            if self._call_id:
                await self.execution.conversation.earlier()  # the thread's earlier runs may have left calls
            await wait_for_children_given_up(self)
            if await self._take_up_earlier_child():
                return None
            await self._hear_stopped_children()
        if calls := log.ledger.unconfirmed.for_child(self._retry.get("fingerprints", ())):
            asked = replace(asked, data={**asked.data, "unconfirmed": calls})
        await self.proceed()
        if asked.busy is not Busy.STEER:
            return await self._commit_start(asked)
        await log.commit()  # what led up to it must not be forgotten, as it will not be undone
        while not (steered := await retrying(lambda: starting.steer(store, run.tenant, asked))):
            try:
                return await self._commit_start(asked)
            except ThreadBusy:
                continue
        log.append(self._started(steered.id, steered.thread))
        return None

    async def _take_up_earlier_child(self) -> bool:
        """Go on with the child that an equal call left unfinished. Gives whether that was done."""
        log, ledger = self.log, self.log.ledger
        if not (child := ledger.unfinished_child(self._retry["fingerprints"], self.execution.taken_up)):
            return False
        self.execution.taken_up[self.key] = child
        if child in ledger.given_up:
            await log.commit()  # its start or its cancel may not be committed yet
            # If it was given up just before it was resumed, it has yet to see its cancel.
            if await _resume(self, child):
                self._retry["replaces"] = child
                return False
            # It was told to stop, and only its outcome can say what it had done by then.
            mail = await self.wait(
                f"its child {child} ({self.name}) to stop", subject=CHILD + child, take=False
            )
            assert mail is not None
            if mail["status"] == Status.COMPLETED and not self._options.get("id"):
                log.append(self._started(child, (await self._row(child)).thread))
                return True
            self._retry |= {"replaces": child, **_calls_of(self, child, mail)}
            ledger.unconfirmed.fold(self._retry)
            return False
        run = await self._row(child)
        named = self._options.get("thread")
        if self._options.get("id", child) not in (None, child) or (
            named and not run.thread.endswith(f"/{named}")
        ):
            return False
        await self.proceed()
        # The child is resumed by a commit of its own, and whatever ends this call must then cancel it.
        log.record(Kind.CHILD_RESUMING, key=self.key, tool=self.name, child=child)
        await log.commit()
        await self.proceed()
        if await _resume(self, child):
            self._retry["replaces"] = child
            return False
        log.append(self._started(child, run.thread, after=run.seq))
        return True

    async def _hear_stopped_children(self) -> None:
        """Take in the calls of other runs' children that this one would try again."""
        unconfirmed, retry = self.log.ledger.unconfirmed, self._retry
        for note in unconfirmed.stopped_children(self.name, retry["fingerprints"]):
            report = await calls_of_stopped_child(self, note["run"])
            origin = {"child": note["run"], "child_fingerprints": note["fingerprints"]}
            calls = [
                {**call, **origin, "any_call": note.get("any_call", False)}
                for call in report.get("unconfirmed", ())
                if call["id"] not in unconfirmed.settled
            ]
            retry["unconfirmed"] = [*retry.get("unconfirmed", ()), *calls]
            retry["heard"] = [*retry.get("heard", ()), note["id"]]
            unconfirmed.fold({"unconfirmed": calls})

    async def _row(self, child: str) -> RunRecord:
        return await retrying(lambda: self.log.store.run(self.log.run.tenant, child))

    def _started(self, child: str, thread: str, **more: Any) -> Draft:
        data = {
            "key": self.key,
            "tool": self.name,
            "call": str(self),
            "child": child,
            "thread": thread,
            **self._verdict,
            **self._retry,
            **more,
        }
        return self.log.draft(Kind.CHILD_STARTED, {**data, "detached": True} if self._detach else data)

    async def _commit_start(self, asked: Start) -> None:
        """The child is started by the commit that records it."""
        log, store, run, caps = self.log, self.log.store, self.log.run, self.execution.allowance.children
        try:
            new = asked.new_run(await starting.first_event(store, run.tenant, asked, math.inf))
        except Unstorable as error:
            raise ToolFailed(self.name, "Unstorable", str(error)) from None
        if not self._detach:
            new = replace(new, lineage=(*run.lineage, new.id), thread=lineage.child_thread(run, asked))
        started, spend = self._started(new.id, new.thread), Spend(children=1)
        if not (caps or new.alone or self._detach or self._options.get("id")):  # nothing can refuse it
            log.pending.start += (new,)
            log.pending.spend += (spend,)
            log.append(started)
            return
        self.execution.protected.add(self)  # or it could be given up between the commit and its verdict
        verdict = await log.commit(
            Changes(events=[started], start=(new,), spend=(spend,), max_children=tuple(caps))
        )
        self.execution.unprotect(self)
        if verdict.outcome is Outcome.OVER_BUDGET:
            await self.execution.allowance.check("children")
            raise budget.exceeded(caps[0][0], "children", caps[0][1])
        if not verdict.ok:
            same = await retrying(lambda: starting.refused(store, run.tenant, asked, new, verdict.outcome))
            if not self._detach:
                raise Conflict(f"Run {asked.id} exists, so it cannot be a child of this one. Use a new id.")
            log.append(self._started(same.id, same.thread))

    def _value(self, fact: Fact) -> Any:
        if fact.kind == Kind.CHILD_ACKNOWLEDGED:
            return fact.data["child"]
        return _result(self, fact, self._tool)


class ChildResult(Effect):
    """The wait behind a handle's `result`."""

    def __init__(self, execution: "Execution", child: str, tool: AgentTool) -> None:
        super().__init__(execution, f"result:{child}")
        self._child, self._tool = child, tool

    async def perform(self) -> Draft:
        return await _outcome(self, self._child, {"tool": self._tool.spec.name})

    def value(self, fact: Fact) -> Any:
        return _result(self, fact, self._tool)


class ChildMessage(Effect):
    """A signal or a cancel. It is delivered by the commit that records it."""

    def __init__(
        self, execution: "Execution", key: str, kind: Kind, child: str, subject: str, data: Data
    ) -> None:
        super().__init__(execution, key)
        self._kind, self._child, self._subject, self._data = kind, child, subject, data

    async def perform(self) -> Draft:
        id = self._subject if self._kind is Kind.CHILD_CANCELLING else self.log.name("sig_", self.key)
        self.log.send(self._child, self._subject, self._data, id)
        return self.log.draft(self._kind, {"key": self.key, "child": self._child, "subject": self._subject})

    def value(self, fact: Fact) -> None:
        return None


async def _outcome(effect: Effect, child: str, labels: Data) -> Draft:
    log, store, tenant = effect.log, effect.log.store, effect.log.run.tenant
    about = {"key": effect.key, "child": child, **labels}
    log.ledger.forget_unfinished(child)  # a resumed run waits again for one that it had given up
    if effect.trail.voided:  # the run died of this child's failure, and has been resumed
        run = await retrying(lambda: store.run(tenant, child))
        # The child is resumed by a commit of its own, and whatever ends this call must then cancel it.
        log.record(Kind.CHILD_RESUMING, key=effect.key, tool=about["tool"], child=child)
        await log.commit()
        if problem := await _resume(effect, child):
            why = {"type": "RunFailed", "code": "error", "message": problem, "final": True}
            return log.draft(Kind.CHILD_FAILED, {**about, **why})
        log.record(
            Kind.CHILD_STARTED,
            key=effect.key,
            tool=about["tool"],
            child=child,
            thread=run.thread,
            after=run.seq,
        )
    mail = await effect.wait(f"its child {child} ({labels['tool']})", subject=CHILD + child)
    assert mail is not None
    data = mail
    if "seq" in mail:  # too large to be sent along
        # A commit meanwhile must not use the message up, as its result is not recorded yet.
        taken, log.pending.consume = log.pending.consume[-1], log.pending.consume[:-1]
        [last] = await store.ask(
            lambda: store.backend.events.read(tenant, child, mail["seq"] - 1, 1), math.inf
        )
        data = await store.data(tenant, child, last, math.inf)
        log.pending.consume += (taken,)
    about |= {"usage": mail["usage"], **_calls_of(effect, child, mail)}
    if mail["status"] == Status.CANCELLED:
        why = {
            "type": "RunCancelled",
            "message": data["reason"] or "It was cancelled.",
            "reason": data["reason"],
            "final": True,
        }
    elif mail["status"] == Status.FAILED:
        why = {"type": "RunFailed", "message": data["message"], "code": data["code"]}
    else:
        if "speaker" in data:  # it was handed to an agent with an output of its own
            about["output_of"] = data["speaker"]
        # Only now, as later runs of the thread know a stopped child's calls through its note alone.
        if heard := effect.trail.heard:
            about["settles"] = [*about.get("settles", ()), *heard]
        try:
            return log.draft(Kind.CHILD_COMPLETED, {**about, "result": data["output"]}, "The child's output")
        except Unstorable as error:
            message = effect.execution.services.error_text(error)
            why = {"type": "RunFailed", "message": message, "code": "unstorable", "final": True}
    if "call_id" in about and "unconfirmed" in about:
        account = _account(about["unconfirmed"], resumable=not why.get("final"))
        why["message"] = f"{why['message']}\n{account}"
    return log.draft(Kind.CHILD_FAILED, {**about, **why})


def _calls_of(effect: Effect, child: str, mail: Data) -> dict[str, Any]:
    """What the parent's log keeps of a child's `once` calls, which from now on count as its own."""
    origin = {"child": child, "child_fingerprints": effect.log.ledger.child_calls.get(child, [])}
    kept = {
        "unconfirmed": [{**call, **origin} for call in mail.get("unconfirmed", ())],
        "settles": [*effect.trail.settles, *mail.get("settles", ())],
        "completed": mail.get("completed"),
    }
    return {name: value for name, value in kept.items() if value}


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


async def _resume(effect: Effect, child: str) -> str | None:
    """Resume a failed child, with its effects kept. Gives the reason if that cannot be done."""
    log, store = effect.log, effect.log.store
    run = await retrying(lambda: store.run(log.run.tenant, child))
    # After the row, so that a failure that is on its way is not taken for the old one.
    await log.mailbox.read()
    if run.status is Status.FAILED and not log.mailbox.peek(CHILD + child):
        try:
            await retrying(lambda: control.resume(store, run.tenant, child, by_parent=True))
        except RunEnded:
            pass  # an earlier worker has resumed it, and its outcome is on its way
        except Conflict as error:
            return str(error)
    return None


def _result(effect: Effect, fact: Fact, tool: AgentTool | ToolFailed) -> Any:
    data = fact.data
    if fact.kind == Kind.CHILD_COMPLETED:
        agent = tool.agent if isinstance(tool, AgentTool) else None
        agent = effect.execution.services.agents.get(data["output_of"]) if "output_of" in data else agent
        return effect.log.values.restore_result(data["result"], agent.profile.output if agent else Any)
    match data["type"]:
        case "RunFailed":
            raise RunFailed(data["child"], data["code"], data["message"])
        case "RunCancelled":
            raise RunCancelled(data["child"], data["reason"])
        case "Stopped":
            raise Stopped(data["message"], data["code"])
        case "InvalidArguments" if isinstance(tool, AgentTool) and not tool.spec.schema:
            raise InvalidInput(data["message"])  # it was given by a workflow, and not by a model's script
        case "Conflict":
            raise Conflict(data["message"])
        case "ThreadBusy":
            raise ThreadBusy(data["message"])
    raise ToolFailed(data["tool"], data["type"], data["message"])
