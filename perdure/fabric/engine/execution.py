"""One run on one worker: replay it, perform its effects, and park or end it."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from itertools import count
from typing import Any, cast

from perdure.agents.agent import Agent
from perdure.agents.deputy import Deputy
from perdure.agents.workflow import Workflow
from perdure.fabric.dispatch import asking, ending
from perdure.fabric.dispatch.origin import Origin
from perdure.fabric.dispatch.outcomes import report_end, settle_doubt
from perdure.fabric.dispatch.services import Services
from perdure.fabric.dispatch.starting import check_trust
from perdure.fabric.engine.budget import Allowance
from perdure.fabric.engine.conclusion import Conclusion
from perdure.fabric.engine.context import RunContext
from perdure.fabric.engine.conversation import Conversation
from perdure.fabric.engine.deputy import DeputyTurn
from perdure.fabric.engine.effects.effect import Abandoned, Effect
from perdure.fabric.engine.effects.timer import Timer
from perdure.fabric.engine.exits import IN_EFFECT
from perdure.fabric.engine.governance import Governance
from perdure.fabric.engine.replay import Replay
from perdure.fabric.engine.turn import Turn
from perdure.fabric.engine.waits import Wait, Waits
from perdure.fabric.log.changes import Draft
from perdure.fabric.log.hub import Bell
from perdure.fabric.log.ledger import AttemptId
from perdure.fabric.log.runlog import LeaseLost, RunLog
from perdure.fabric.log.store import Data, rebuilt
from perdure.fabric.log.subjects import CANCEL, FORCE, STEER
from perdure.kernel.core.errors import InvalidInput, NotAllowed, Stopped
from perdure.kernel.core.identity import Caller, RunMeta
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import Status
from perdure.kernel.storage.codec import visible

INPUT = "input"
"""The mark that holds an input which the worker has validated."""


class Execution:
    def __init__(self, services: Services, log: RunLog) -> None:
        """`log` is loaded."""
        self.services, self.log = services, log
        run, start = log.run, log.ledger.start
        self.agent = services.agents[run.agent]
        # A deputy's tools must find what they keep for the conversation that it serves.
        home = start.get("acts_for") or {"agent": run.agent, "thread": run.thread}
        self.meta = RunMeta(
            run.id,
            run.tenant,
            home["thread"],
            rebuilt(Caller, start["caller"]),
            start["metadata"],
            agent=home["agent"],
            in_group=bool(Origin.of(start).group),
            host=services.host,
        )
        self.allowance = Allowance(log, self.agent.profile.budget)
        self.governance = Governance(services, log, self.meta)
        self.conversation = Conversation(services, log, self.meta, self.governance)
        self._timers = count(1)
        # Format 1 had no checks on a body, and a run that began under it must still finish.
        strict = isinstance(self.agent, Workflow) and self.agent.strict and run.format > 1
        self.replay = Replay(log.ledger, lambda delay: Timer(self, self.timer_key(), delay), strict)
        self._marks: list[Draft] = []
        self.last_reply = 0
        """The place among the log's recorded events of the model's last reply."""
        self.protected: set[Effect] = set()
        """Effects that must not be interrupted: a `once` tool is running, or being reconciled."""
        self.given_up: dict[str, Effect] = {}
        """The protected effects that the body has stopped waiting for, by key."""
        self.taken_up: dict[str, str] = {}
        """By key, the unfinished child that each open call goes on with. No two calls share one."""
        self.wake_at: float | None = None
        self.wake_on_start = False
        """Whether a worker that starts may have the settings that let this run go on."""
        self._active: set[Effect] = set()
        self._waits = Waits(log.mailbox)
        self._bell = Bell()
        self._loop, self._context = asyncio.get_running_loop(), copy_context()
        self._context.run(IN_EFFECT.set, True)
        self._leaving = False
        self._fatal: BaseException | None = None
        self._outcomes: deque[tuple[int, AttemptId, Data]] = deque()
        self._ended_unknown: list[AttemptId] = []
        self._deps: list[Any] = []
        self.on_progress: Callable[[], None] = _nothing
        log.on_news = self._bell.ring

    # What effects use.

    @property
    def cancelling(self) -> bool:
        """A cancel has come, and the body has not had it yet."""
        return self.log.mailbox.has_cancel

    @property
    def cancelled(self) -> bool:
        return self.cancelling or self.log.ledger.cancel is not None

    @property
    def holding(self) -> bool:
        return self._leaving or self.log.mailbox.has_cancel or not self.log.held

    def suspend(self, effect: Effect, wait: Wait) -> None:
        self._active.discard(effect)
        self.protected.discard(effect)
        self._waits.add(wait)
        self._bell.ring()

    def unprotect(self, effect: Effect) -> None:
        self.protected.discard(effect)
        self._bell.ring()
        if effect.abandoned or not self.log.held:
            raise Abandoned

    def keep_outcome(self, attempt: AttemptId, outcome: Data | None) -> None:
        """Remember the outcome that is about to be recorded, in case it can never be committed."""
        if outcome is None:
            self._ended_unknown.append(attempt)
            return
        while self._outcomes and self._outcomes[0][0] <= self.log.committed:
            self._outcomes.popleft()
        self._outcomes.append((self.log.recorded + 1, attempt, outcome))

    def agent_named(self, speaker: str | None) -> Agent[Any]:
        """The agent that has the conversation. If a deploy has removed it, the thread's own takes over."""
        agent = self.services.agents.get(speaker) if speaker else self.agent
        missing = self.services.policy_check.missing
        if speaker and missing.own(speaker) and not missing.for_run(self.agent.name):
            # A deploy has removed the handoff, so nothing kept this worker from the run.
            agent = None
        return agent if isinstance(agent, Agent) else cast("Agent[Any]", self.agent)

    def timer_key(self) -> str:
        return f"timer:{next(self._timers)}"

    def mark(self, name: str, make: Callable[[], Any]) -> Any:
        """A recorded value. A new one is logged once the body is idle, unless the replay diverges."""
        marks = self.log.ledger.marks
        if name not in marks:
            self._marks.append(self.log.draft(Kind.VALUE_RECORDED, {"mark": name, "value": make()}))
            marks[name] = self._marks[-1].fact.data["value"]
        return marks[name]

    async def deps(self) -> Any:
        if not self._deps:
            self._deps.append(await self.services.deps_for(self.meta))
        return self._deps[0]

    # What the worker uses.

    def leave(self, patient: bool) -> None:
        """Start nothing new, and hand the run back when what is in flight has finished.

        If not `patient`, whatever is safe to run again is stopped instead.
        """
        self._leaving = True
        for effect in [] if patient else self._active - self.protected:
            self._stop(effect)
            self.replay.fresh[effect.key] = effect
        self._bell.ring()

    async def catch_up(self) -> None:
        """Replay the log. This performs and writes nothing. Raises `Diverged`."""
        try:
            await self.replay.catch_up(self._body())
        except Stopped as error:
            if self.replay.behind:
                raise self.replay.stuck(error) from None
            self._fatal = error
        self.log.ledger.forget_facts()

    def look_into_doubts(self) -> None:
        """What an earlier worker left unsettled is taken up first, whether or not the body still wants it."""
        for effect in list(self.replay.fresh.values()):
            if effect.unsettled:
                self.protected.add(effect)
                self._start(effect)

    async def drive(self) -> Status | None:
        """Work until the run parks or ends, and give its status, or None if the lease was lost."""
        try:
            await self._open()
            self._advance()
            while (status := await self._turn()) is None:
                pass
        except Exception as error:
            if not isinstance(error, LeaseLost):
                self.log.fail(error)
            await self._hand_in_late()
            return None
        return status

    def drop(self) -> None:
        self.log.close()
        for effect in self.replay.asked.values():
            self._stop(effect)
        self.replay.drop()
        self.on_progress = _nothing

    # The rest.

    async def _body(self) -> Any:
        start, converses = self.log.ledger.start, isinstance(self.agent, Agent)
        try:
            check_trust(self.agent, self.meta.caller)
            # A topic's payload may be any data, which a model is shown as JSON.
            input = None if converses and "topic" in start else self._input()
        except (InvalidInput, NotAllowed) as error:
            raise Stopped(
                str(error), "denied" if isinstance(error, NotAllowed) else "invalid_input"
            ) from None
        context = DeputyTurn if isinstance(self.agent, Deputy) else Turn if converses else RunContext
        return await self.agent.run(context(self), input)

    def _input(self) -> Any:
        agent, log, given = self.agent, self.log, self.log.ledger.start["input"]
        if not (isinstance(agent, Workflow) and log.values.fixes):
            return agent.admit(visible(given))
        # Its sender lacked the workflow's type, so it is validated here, unless there is nothing to check.
        is_checked = "input_digest" in log.ledger.start or agent.profile.input in (None, Any, type(given))
        if not is_checked or INPUT in log.ledger.marks:
            return agent.restore(self.mark(INPUT, lambda: agent.fix(given, log.store.codec)))
        return agent.restore(given)

    async def _open(self) -> None:
        try:
            await self.governance.open()
        except LeaseLost:
            raise
        except Exception as error:
            self._fatal = error

    async def _turn(self) -> Status | None:
        log, now = self.log, self.log.store.clock.now()
        if log.lost:
            raise LeaseLost
        if log.mailbox.behind:
            await log.mailbox.read()
            if log.lost or not log.mailbox.behind:
                return None
            # Mail may never pause, so go on as of the time up to which all of it is here.
            now = min(max(now, log.mailbox.newest), log.store.clock.now())
        if self._fatal or self.replay.finished or log.mailbox.peek(FORCE):
            return await self._conclude()
        if self.cancelling:
            await self._cancel()
        elif not self._leaving and (wait := self._waits.end_next(now)):
            self._active.add(self.replay.asked[wait.key])
            await asyncio.sleep(0)  # it takes its message before the next wait is looked at
        elif log.mailbox.peek(STEER) and await asking.make_way(log):
            log.mailbox.hear()
        elif not self._active:
            return await self._park(now)
        else:
            await self._sleep(now)
        return None

    async def _sleep(self, now: float) -> None:
        due = None if self._leaving else self._waits.next_time(now)
        stop = None if due is None else self.log.store.clock.call_at(due, self._bell.ring)
        try:
            await self._bell.wait()
        finally:
            if stop:
                stop()

    async def _cancel(self) -> None:
        for effect in self.protected:
            effect.interrupt()
        if self.protected:
            await self._bell.wait()
        elif cancel := self.log.take(CANCEL):
            self._hand(self.log.draft(Kind.RUN_CANCELLING, cancel))

    def _hand(self, draft: Draft) -> None:
        self.log.append(draft)
        self._ended(draft.fact.data.get("key", ""))
        try:
            self.replay.hand(draft.fact)
        except Stopped as error:
            self._fatal = error
        self._advance()

    def _ended(self, key: str) -> None:
        self.given_up.pop(key, None)
        self.taken_up.pop(key, None)
        if self._waits.release(key):
            self._bell.ring()

    def _advance(self) -> None:
        """The body is idle: stop what it has given up, and start what it has asked for."""
        replay = self.replay
        while self._marks:
            self.log.append(self._marks.pop(0))
        while replay.abandoned:
            self._abandon(replay.abandoned.pop(0))
        going = not (self._fatal or replay.finished or self.holding)
        if going:
            for effect in list(replay.fresh.values()):
                self._start(effect)
        if not (going and self._active):
            self._bell.ring()

    def _start(self, effect: Effect) -> None:
        del self.replay.fresh[effect.key]
        self._active.add(effect)
        effect.task = self._loop.create_task(self._perform(effect), context=self._context.copy())

    async def _perform(self, effect: Effect) -> None:
        result = None
        try:
            result = await effect.perform()
        except (Abandoned, LeaseLost):
            pass
        except BaseException as error:
            if effect.stopped or isinstance(error, KeyboardInterrupt | GeneratorExit):
                raise
            self._fatal = self._fatal or error
        effect.task = None
        self._active.discard(effect)
        self.protected.discard(effect)
        if not self.log.held or effect.stopped:
            self._bell.ring()
        elif result:
            self.on_progress()
            self._hand(result)
        else:
            self._close(effect)
            self._advance()

    def _abandon(self, effect: Effect) -> None:
        if effect.key in self.replay.asked and not effect.abandoned:
            effect.abandoned = True
            effect.interrupt()
            if effect in self.protected:
                self.given_up[effect.key] = effect
            else:
                self._close(effect)

    def _close(self, effect: Effect) -> None:
        self._stop(effect)
        del self.replay.asked[effect.key]
        self.replay.fresh.pop(effect.key, None)
        self._ended(effect.key)
        if trail := self.log.ledger.trails.get(effect.key):
            ending.close_trail(self.log, trail)

    def _stop(self, effect: Effect) -> None:
        effect.abandoned = effect.stopped = True
        effect.interrupt()
        self._active.discard(effect)
        self._waits.remove(effect.key)
        if effect.task and effect.task.cancel():
            self.services.adopt(effect.task)

    async def _park(self, now: float) -> Status | None:
        self.wake_at = self._waits.next_time(now)
        if self.replay.fresh or (self.wake_at is not None and self.wake_at <= now):
            to = ending.transition(Status.QUEUED, "")
        elif self._waits:
            to = ending.transition(*self._waits.status(), at=self.wake_at, on_start=self.wake_on_start)
        else:
            self._fatal = Stopped("Every task of the body waits for another, so none can go on.", "deadlock")
            return None
        return to.status if (await self.log.commit(next=to)).ok else None

    async def _conclude(self) -> Status | None:
        conclusion = Conclusion(self, self._fatal)
        for effect in list(self.replay.asked.values()):
            if not conclusion.is_retried:
                self._abandon(effect)
            elif effect not in self.protected:  # the next try takes it up from its trail
                self._stop(effect)
        if not self.protected:
            # Unread mail would have the end refused, when `on_end` has already been called.
            return None if self.log.mailbox.behind else await conclusion.commit()
        await self._bell.wait()
        return None

    async def _hand_in_late(self) -> None:
        """The run is no longer ours. Let its `once` tools finish, and send their outcomes as messages."""
        for effect in self.replay.asked.values():
            if effect not in self.protected:
                self._stop(effect)
        if self.protected and not self.log.error:
            await self.log.mailbox.read()
            for effect in self.protected if self.cancelling else ():
                effect.interrupt()
        while self._outcomes or self.protected:
            if not self._outcomes:
                await self._bell.wait()
                continue
            position, attempt, outcome = self._outcomes.popleft()
            if position > self.log.committed:
                doubt = asking.outcome_subject(self.log, attempt)
                await settle_doubt(self.log.store, self.log.run, doubt, outcome)
        for attempt in self._ended_unknown:
            await report_end(self.log.store, self.log.run, asking.outcome_subject(self.log, attempt))


def _nothing() -> None:
    pass
