"""Drives one run on one worker, from its replay until it parks, ends or is lost.

The body asks for effects, and the driver gives each a task. When a task has a result, the driver logs it,
hands it to the body, and starts what the body asks for next. All of that is `_hand_over`, which awaits
nothing, so the order of the log is the order in which the body saw its results.

Everything else that can happen to a run goes through one loop, `drive`: a cancel, a wait that is due, a
lost lease, parking and ending. The loop fetches the announced mail, looks at the run, lets `next_step`
choose, and does that one thing. Nothing is awaited between the look and the start of the step.

A cancel therefore meets a `once` call in one of two ways. If the call has not passed the gate
(`effects/base.py`), it never starts, even if its intent has been recorded. If it has, it is uninterruptible:
its tool is asked to stop, the driver waits for its outcome, and the body gets `CancelledError` only after
that outcome has been logged.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import cast

from perdure.agents.guest import Guest
from perdure.agents.workflow import Workflow
from perdure.fabric.engine import in_flight as phases
from perdure.fabric.engine import missing_code
from perdure.fabric.engine.body import body_of
from perdure.fabric.engine.effects.base import Abandoned
from perdure.fabric.engine.effects.timer import Timer
from perdure.fabric.engine.exits import IN_EFFECT
from perdure.fabric.engine.finish import Finish
from perdure.fabric.engine.in_flight import ASKED, STOPPABLE, STOPPED, OpenEffect
from perdure.fabric.engine.next_step import RunView, Step, next_step
from perdure.fabric.engine.replay import Replay
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log import closing, requests
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.decisions import WITHDRAWN, decide
from perdure.fabric.log.events import RUN_CANCELLING, Cancel, DecodedEvent
from perdure.fabric.log.pipeline import LeaseLost
from perdure.fabric.states import IN_DOUBT, Move, transition
from perdure.fabric.storage.subjects import CANCEL, FORCE, SIGNAL, STEER
from perdure.kernel.core.errors import Stopped
from perdure.kernel.runtime.commit import Overlooked
from perdure.kernel.runtime.records import Status


class Driver:
    def __init__(self, scope: RunScope, on_result: Callable[[], None] | None = None) -> None:
        """`on_result` is called whenever an effect has got the run further."""
        self.log = scope.log
        self.wake_at: float | None = None
        """When the run is due, once it has parked."""
        self._scope = scope
        self._on_result = on_result
        self._in_flight = scope.in_flight
        self._wake = scope.log.mailbox.wake
        # Format 1 had no checks on a body, and a run that began under it must still finish.
        strict = isinstance(scope.agent, Workflow | Guest) and scope.agent.strict and scope.log.run.format > 1
        self._replay = Replay(scope.log, scope.in_flight, partial(Timer, scope), strict)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._fatal: BaseException | None = None
        """An error that fails the run, and that the body is not given to catch."""
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._context.run(IN_EFFECT.set, True)

    # What the worker uses.

    async def catch_up(self, stored: Sequence[DecodedEvent]) -> None:
        """Replay the log. This performs and writes nothing. Raises `Diverged`."""
        try:
            await self._replay.catch_up(await body_of(self._scope, self._replay), stored)
        except Stopped as error:
            if self._replay.is_replaying:
                raise self._replay.stuck(error, stored) from None
            self._fatal = error

    def missing_code(self) -> set[str]:
        """What the run needs and this worker lacks, although the replay has caught up."""
        return missing_code.find(self._scope, self._replay)

    @property
    def may_be_paused(self) -> bool:
        pause = self._scope.pause
        return not pause.is_ruled_out and (not pause.is_known or pause.target is not None)

    def recover_in_doubt_calls(self) -> None:
        """What an earlier worker left in doubt is taken up first, whether or not the body still wants it."""
        for effect in list(self._in_flight.in_phase[ASKED].values()):
            if effect.needs_recovery:
                self._start(effect, phases.UNINTERRUPTIBLE)

    async def drive(self) -> Status | None:
        """Work until the run parks or ends, and give its status, or None if the lease was lost."""
        try:
            await self._call_start_hooks()
            self._follow_body()
            while (status := await self._step()) is None:
                pass
        except Exception as error:
            if not isinstance(error, LeaseLost):
                self.log.fail(error)
            await self._send_late_results()
            return None
        return status

    def drain(self, *, wait: bool) -> None:
        """Start nothing new, and give the run back when what is in flight has finished.

        Without `wait`, whatever is safe to run again is stopped instead.
        """
        self._in_flight.draining = True
        if not wait:
            for effect in list(self._in_flight.in_phase[phases.RUNNING].values()):
                self._stop(effect)
        self._wake.set()

    def drop(self) -> None:
        """Let go of the run. The body sees no cancel, and none of its clean-up runs an effect."""
        self.log.close()
        for effect in list(self._in_flight.effects.values()):
            self._stop(effect)
        self._replay.drop()

    # The loop.

    async def _step(self) -> Status | None:
        """Do one thing. Gives a status once the run has been parked or ended."""
        now = await self._sync_mail()
        due = self._in_flight.waits.next_time(now)
        match next_step(self._view(now, due)):
            case Step.SLEEP:
                await self._sleep(None if self._in_flight.draining else due)
            case Step.FINISH:
                finish = self._give_up_calls()
                return await finish.commit()
            case Step.PARK:
                return await self._park(now, due)
            case Step.END_WAIT:
                self._in_flight.end_next_wait()
            case Step.GIVE_UP_CALLS:
                self._give_up_calls()
                await self._wake.wait()
            case Step.ASK_CALLS_TO_STOP:
                self._ask_calls_to_stop()
                await self._wake.wait()
            case Step.DELIVER_CANCEL:
                self._deliver_cancel()
            case Step.WITHDRAW_APPROVALS:
                await self._withdraw_approvals()
            case Step.SEND_LATE_RESULTS:
                raise LeaseLost  # as any commit may, so `drive` has the one place that sends them
        return None

    async def _sync_mail(self) -> float:
        """Fetch the announced mail, and give the time up to which all of it is here."""
        mailbox = self.log.mailbox
        clock = self.log.store.clock
        began = clock.now()
        if not mailbox.stale or self.log.lost:
            return began
        await mailbox.sync()
        # If more has been announced since, a timer must not overtake it.
        return min(max(began, mailbox.newest), clock.now()) if mailbox.stale else clock.now()

    def _view(self, now: float, due: float | None) -> RunView:
        log = self.log
        is_cut_short = self._fatal or log.progress.ending or log.mailbox.peek(FORCE)
        return RunView(
            lease_lost=log.lost,
            body_over=bool(self._replay.finished or is_cut_short),
            cancel_pending=log.mailbox.has_cancel,
            has_uninterruptible_call=self._in_flight.has_uninterruptible,
            wait_is_due=due is not None and due <= now,
            draining=self._in_flight.draining,
            steering_blocked_by_approval=bool(log.mailbox.peek(STEER) and requests.undecided_approvals(log)),
            has_running_effects=self._in_flight.is_busy,
        )

    async def _call_start_hooks(self) -> None:
        try:
            await self._scope.policies.on_start()
        except LeaseLost:
            raise
        except Exception as error:
            self._fatal = error

    async def _sleep(self, until: float | None) -> None:
        stop_timer = None if until is None else self.log.store.clock.call_at(until, self._wake.set)
        try:
            await self._wake.wait()
        finally:
            if stop_timer:
                stop_timer()

    def _ask_calls_to_stop(self) -> None:
        for effect in self._in_flight.uninterruptible:
            effect.interrupt()

    def _deliver_cancel(self) -> None:
        cancel = self.log.take(CANCEL)
        assert cancel is not None
        self.log.mailbox.ignore_further_cancels()
        self._hand_over(self.log.encode(RUN_CANCELLING(cast(Cancel, cancel))))

    async def _withdraw_approvals(self) -> None:
        """A person has said something new, which the model must hear before it goes on with these calls."""
        log = self.log
        for id in requests.undecided_approvals(log):
            await log.commit()
            await decide(log.store, log.run.tenant, log.run.lineage, id, WITHDRAWN, required=True)
        log.mailbox.on_hint()  # each has a decision now: the withdrawal, or one that came first

    async def _park(self, now: float, due: float | None) -> Status | None:
        waits = self._in_flight.waits
        status = self.log.run.status
        has_work = self._in_flight.in_phase[ASKED] or self._in_flight.in_phase[STOPPED]
        pause = self._scope.pause
        if pause.stopped and not pause.stopped.isdisjoint(self._in_flight.effects):
            seen = self.log.mailbox.seen
            to = await pause.parking() or transition(Move.REQUEUE, status)
            if self.log.mailbox.seen != seen:  # it may be a cancel, or the unpause
                return None
        elif has_work or (due is not None and due <= now):  # the worker is draining
            to = transition(Move.REQUEUE, status)
        elif waits:
            move, code = (Move.BLOCK, IN_DOUBT) if waits.blocks else (Move.WAIT, "")
            to = transition(move, status, waits.reason(), at=due, on_start=waits.on_start, code=code)
        else:
            self._fatal = Stopped("Every task of the body waits for another, so none can go on.", "deadlock")
            return None
        self.wake_at = due
        verdict = await self.log.commit_unless_mail(next=to, overlooked=Overlooked(SIGNAL, waits.signals))
        return to.status if verdict.ok else None

    def _give_up_calls(self) -> Finish:
        finish = Finish(self._scope, self._replay, self._fatal)
        for effect in list(self._in_flight.effects.values()):
            if not finish.is_retried:
                self._abandon(effect)
            elif effect.phase in STOPPABLE:  # the next try takes it up from the log
                self._stop(effect)
        return finish

    async def _send_late_results(self) -> None:
        """The run is no longer ours. Let its `once` tools finish, and send their outcomes as messages."""
        for effect in list(self._in_flight.effects.values()):
            if effect.phase in STOPPABLE:
                self._stop(effect)
        if self._in_flight.has_uninterruptible and not self.log.error:
            await self.log.mailbox.refresh()
            if self._scope.cancel_pending:
                self._ask_calls_to_stop()
        while True:
            await self._scope.late_results.send()
            if not self._in_flight.has_uninterruptible:
                return
            await self._wake.wait()

    # From the body to its effects, and back.

    def _hand_over(self, event: PendingEvent) -> None:
        """Log a result or the cancel, and let the body act on it."""
        self.log.append(event)
        try:
            self._replay.hand(event.decoded)
        except Stopped as error:
            self._fatal = error
        self._follow_body()

    def _follow_body(self) -> None:
        """The body is idle: stop what it has given up, and start what it has asked for."""
        replay = self._replay
        while replay.new_values:
            self.log.append(replay.new_values.pop(0))
            self.log.allow_split()  # a replay draws the rest anew, and nothing has depended on them
        while replay.abandoned:
            self._abandon(replay.abandoned.pop(0))
        if self._fatal or replay.finished or self.log.progress.ending or self._scope.gate_closed:
            self._wake.set()
        elif asked := self._in_flight.in_phase[ASKED]:
            for effect in list(asked.values()):
                self._start(effect, phases.RUNNING)
        elif not self._in_flight.is_busy:
            self._wake.set()

    def _start(self, effect: OpenEffect, phase: phases.Phase) -> None:
        self._in_flight.move(effect, phase)
        self._tasks[effect.key] = self._loop.create_task(self._perform(effect), context=self._context.copy())

    async def _perform(self, effect: OpenEffect) -> None:
        result = None
        try:
            result = await effect.perform()
        except (Abandoned, LeaseLost):
            pass
        except BaseException as error:
            if effect.phase in phases.OVER or isinstance(error, KeyboardInterrupt | GeneratorExit):
                raise
            self._fatal = self._fatal or error
        if effect.phase in phases.OVER:
            return  # it was stopped, and did not let the cancel of its task through
        del self._tasks[effect.key]
        if not self.log.held:
            self._stop(effect)
            self._wake.set()
        elif result:
            if self._on_result:
                self._on_result()
            self._hand_over(result)
        else:
            self._close(effect)
            self._follow_body()

    def _abandon(self, effect: OpenEffect) -> None:
        """The body no longer waits for this effect."""
        if effect.phase is phases.UNINTERRUPTIBLE:
            self._in_flight.move(effect, phases.GIVEN_UP)
            effect.interrupt()
        elif effect.phase in STOPPABLE:
            self._close(effect)

    def _close(self, effect: OpenEffect) -> None:
        self._stop(effect)
        self._in_flight.move(effect, phases.CLOSED)
        if progress := self.log.progress.effects.get(effect.key):
            effect.on_close()
            closing.close_effect(self.log, progress)
            self.log.allow_split()  # a replay gives up the same effects, and closes the rest

    def _stop(self, effect: OpenEffect) -> None:
        if effect.phase is STOPPED:
            return
        self._in_flight.move(effect, STOPPED)
        effect.interrupt()
        if (task := self._tasks.pop(effect.key, None)) and task.cancel():
            self._scope.services.adopt(task)
