"""What becomes of a run whose body has stopped: it ends, or it goes round again.

An ending can be refused, because a cancel or steering has come that the run has not seen. The `on_end`
hooks must be told how the run really ends, and must be called before it has. So a run that has such hooks
first commits its decision, which nothing changes afterwards, then calls them, and then ends.
"""

import asyncio
import re
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.registry import has_our_loop
from perdure.fabric.commands.ending import end_run
from perdure.fabric.engine import notes
from perdure.fabric.engine.body_loop import REAL_IO, Restart
from perdure.fabric.engine.errors import leaves, place
from perdure.fabric.engine.replay import Replay
from perdure.fabric.engine.resumable import to_retry
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log import closing, events, results
from perdure.fabric.log.cancels import the_cancel
from perdure.fabric.log.changes import Changes, PendingEvent
from perdure.fabric.log.recording import recording
from perdure.fabric.log.wording import moment
from perdure.fabric.states import Move, transition
from perdure.fabric.storage.store import rebuilt
from perdure.fabric.storage.subjects import CHILD
from perdure.kernel.agent.bounds import Retry
from perdure.kernel.core.errors import RunCancelled, RunFailed, Stopped, ToolFailed, Unstorable
from perdure.kernel.runtime.commit import Transition
from perdure.kernel.runtime.records import Status

_CODES = {Unstorable: "unstorable", ToolFailed: "tool_failed", RunCancelled: "child_cancelled"}


class Finish:
    def __init__(self, scope: RunScope, replay: Replay, fatal: BaseException | None) -> None:
        self._scope = scope
        self._log = scope.log
        self._replay = replay
        main = replay.finished
        self._error = fatal or (main.exception() if main and not main.cancelled() else None)
        self._restart: BaseException | None = None
        if self._error and all(isinstance(each, Restart) for each in leaves(self._error)):
            self._restart = next(leaves(self._error))
            self._error = None
        self._supervision = scope.log.progress.start.get("supervision") or {"restarts": 0}
        may_restart = self._supervision["restarts"] > scope.log.progress.restarts
        self.is_retried = bool(self._error) and may_restart and not scope.cancel_requested
        """Whether supervision tries the run again."""
        self._retry: list[str] = []

    async def commit(self) -> Status | None:
        """Gives `queued` if the body is to be replayed, and None if there is unfetched mail."""
        scope = self._scope
        log = self._log
        last = closing.decided_ending(log)
        if last is None:
            if self._error or scope.cancel_requested:
                await self._choose_retries()
            # A clean-up that fails must not pass for a finished cancel.
            if not self._error or scope.cancel_pending:
                last = closing.cancelled(log, None if self._replay.has_cleaned_up else self._retry)
            if last is None and (again := self._go_round_again()):
                return Status.QUEUED if (await log.commit_unless_mail(*again)).ok else None
            last = last or self._last_event()
            if scope.policies.has_end_hooks and not (last := await self._decide(last)):
                return None
        await scope.policies.on_end(last.decoded)
        return await end_run(scope.services, log, last)

    async def _choose_retries(self) -> None:
        cancel = the_cancel(self._log)
        if self._error or (cancel and "given_up_at" in cancel):  # no other run can be resumed
            self._retry = await to_retry(self._scope, self._replay, self._error)

    async def _decide(self, last: PendingEvent) -> PendingEvent | None:
        """The last event that the run is now committed to, or None if there is unfetched mail."""
        try:
            is_decided = await closing.decide_ending(self._log, last)
        except Unstorable as error:
            last = self._log.encode(events.RUN_FAILED(self._failure(error)))
            is_decided = await closing.decide_ending(self._log, last)
        return last if is_decided else None

    def _go_round_again(self) -> tuple[Changes, Transition] | None:
        """After `ctx.restart`, a failure under supervision, or steering that came with the answer."""
        log = self._log
        progress = log.progress
        if self._restart:
            return Changes([self._restarted(self._restart)]), transition(Move.REQUEUE, log.run.status)
        if self._error and self.is_retried:
            backoff = rebuilt(Retry, self._supervision["backoff"])
            until = log.store.clock.now() + backoff.pause(progress.restarts + 1)
            retrying = log.encode(events.RUN_RETRYING({**self._failure(self._error), "until": until}))
            return Changes([retrying]), pause_before_restart(log.run.status, until)
        if not self._error and has_our_loop(self._scope.agent):
            notes.take_steering(log, progress.steps + 1)
            if progress.steps + 1 in progress.notes:
                return Changes(), transition(Move.REQUEUE, log.run.status)
        return None

    def _restarted(self, restart: BaseException) -> PendingEvent:
        log = self._log
        closing.close_all(log)
        for subject in log.mailbox.subjects(CHILD):  # outcomes that nobody will ask for now
            log.take(subject)
            log.allow_split()
        start = log.progress.start.copy()
        start.update(restart.args[0])
        start["usage"] = log.progress.usage()
        start["unconfirmed"] = results.carried_calls(log)
        return log.encode(events.RUN_RESTARTED(start))

    def _last_event(self) -> PendingEvent:
        error = self._error
        if error is None:
            assert self._replay.finished
            try:
                completed: events.RunCompleted = {"output": self._output(self._replay.finished.result())}
                if speaker := self._log.progress.speaker:
                    completed["speaker"] = speaker
                return self._log.encode(events.RUN_COMPLETED(completed), "The run's output")
            except (Unstorable, asyncio.CancelledError) as failure:
                error = failure
        return self._log.encode(events.RUN_FAILED(self._failure(error)))

    def _output(self, output: Any) -> Any:
        log = self._log
        agent = self._scope.agent
        is_from_model = isinstance(agent, Agent)  # the loop has validated it then
        if is_from_model:
            agent = self._scope.agent_named(log.progress.speaker)
        values = recording(log.progress.start.get("output_format", log.run.format), log.store.codec)
        return values.fix_result(output, agent.profile.output, "The run's output", is_valid=is_from_model)

    def _failure(self, error: BaseException) -> events.RunFailed:
        leaf = next(each for each in leaves(error) if not isinstance(each, Restart))
        code, message = _code_and_message(leaf)
        failure: events.RunFailed = {
            "code": code,
            "message": self._scope.services.error_text(message),
            "type": type(leaf).__name__,
            "at": place(leaf, in_users_code=True),
            "retry": self._retry,
        }
        if (cancel := self._log.progress.cancel) and events.THE_CANCEL in self._retry:
            failure["given_up_at"] = cancel["given_up_at"]
        self._scope.prompt.recorder.add_unanswered(failure)
        return failure


def pause_before_restart(status: Status, until: float) -> Transition:
    return transition(Move.WAIT, status, f"a timer, to go on after its failure at {moment(until)}", at=until)


def _code_and_message(error: BaseException) -> tuple[str, str]:
    if isinstance(error, Stopped):
        return error.code, str(error)
    if isinstance(error, RunFailed):  # the cause of a tree's failure reaches its root
        return error.code, f"Its child {error.run_id} failed: {error.message}"
    for kind, code in _CODES.items():
        if isinstance(error, kind):
            return code, str(error)
    if isinstance(error, RuntimeError) and "a different" in str(error) and "loop" in str(error):
        return "real_io", REAL_IO
    # A `__call__` that said so would let an agent pass wherever a function is expected.
    if isinstance(error, TypeError) and re.fullmatch("'(Agent|Workflow)' object is not callable", str(error)):
        return "error", f"TypeError: {error}. In a workflow, use `await ctx.call(it, input)`."
    return "error", f"{type(error).__name__}: {error}"
