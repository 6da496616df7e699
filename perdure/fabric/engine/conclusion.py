"""What becomes of a run whose body has stopped: it ends, or it goes round again."""

import asyncio
import re
from typing import TYPE_CHECKING, Any

from perdure.agents.agent import Agent
from perdure.fabric.dispatch import ending, notes, outcomes
from perdure.fabric.engine.body import REAL_IO, Restart
from perdure.fabric.engine.failures import leaves, place
from perdure.fabric.log.changes import Changes, Draft
from perdure.fabric.log.recording import recording
from perdure.fabric.log.store import Data, rebuilt
from perdure.fabric.log.subjects import CHILD
from perdure.fabric.log.wording import moment
from perdure.kernel.agent.bounds import Retry
from perdure.kernel.core.errors import RunCancelled, RunFailed, Stopped, ToolFailed, Unstorable
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.commit import Transition
from perdure.kernel.runtime.records import Status

if TYPE_CHECKING:
    from perdure.fabric.engine.execution import Execution

_AGAIN = ending.transition(Status.QUEUED, "")


class Conclusion:
    def __init__(self, execution: "Execution", fatal: BaseException | None) -> None:
        self._execution, self._log, self._main = execution, execution.log, execution.replay.finished
        self._error = fatal or (self._main.exception() if self._main and not self._main.cancelled() else None)
        self._restart = None
        if self._error and all(isinstance(each, Restart) for each in leaves(self._error)):
            self._restart, self._error = next(leaves(self._error)), None
        self._supervision = self._log.ledger.start.get("supervision") or {"restarts": 0}
        left = self._supervision["restarts"] - self._log.ledger.restarts
        self.is_retried = bool(self._error) and left > 0 and not execution.cancelled

    async def commit(self) -> Status | None:
        """Gives `queued` if the body is to be replayed, and None if there is unseen mail."""
        execution, log = self._execution, self._log
        # A clean-up that fails must not pass for a finished cancel.
        last = None if self._error and not execution.cancelling else ending.cancelled(log)
        if not last and (again := self._again()):
            return Status.QUEUED if (await log.commit(Changes(events=again[0]), again[1])).ok else None
        last = last or self._last_event()
        await execution.governance.close(last)
        return await ending.end(execution.services, log, last)

    def _again(self) -> tuple[list[Draft], Transition] | None:
        log, ledger = self._log, self._log.ledger
        if self._restart:
            ending.close_all(log)
            for subject in log.mailbox.subjects(CHILD):  # outcomes that nobody will ask for now
                log.take(subject)
            start = {**ledger.start, **self._restart.args[0], "usage": ledger.usage()}
            start["unconfirmed"] = outcomes.carried_calls(log)
            return [log.draft(Kind.RUN_RESTARTED, start)], _AGAIN
        if self._error and self.is_retried:
            until = log.store.clock.now() + rebuilt(Retry, self._supervision["backoff"]).pause(
                ledger.restarts + 1
            )
            return [log.draft(Kind.RUN_RETRYING, {**self._failure(self._error), "until": until})], pause(
                until
            )
        if not self._error and isinstance(self._execution.agent, Agent):
            notes.steer(log, ledger.steps + 1)  # it came during the last model call
            if ledger.steps + 1 in ledger.notes:
                return [], _AGAIN
        return None

    def _last_event(self) -> Draft:
        error, speaker = self._error, self._log.ledger.speaker
        if error is None:
            assert self._main
            try:
                data = {
                    "output": self._output(self._main.result()),
                    **({"speaker": speaker} if speaker else {}),
                }
                return self._log.draft(Kind.RUN_COMPLETED, data, "The run's output")
            except (Unstorable, asyncio.CancelledError) as failure:
                error = failure
        return self._log.draft(Kind.RUN_FAILED, self._failure(error))

    def _output(self, output: Any) -> Any:
        log, agent = self._log, self._execution.agent
        if converses := isinstance(agent, Agent):
            agent = self._execution.agent_named(log.ledger.speaker)
        values = recording(log.ledger.start.get("output_format", log.run.format), log.store.codec)
        return values.fix_result(output, agent.profile.output, "The run's output", is_valid=converses)

    def _failure(self, error: BaseException) -> Data:
        leaf = next(each for each in leaves(error) if not isinstance(each, Restart))
        code, message = _code_and_message(leaf)
        return {
            "code": code,
            "message": self._execution.services.error_text(message),
            "type": type(leaf).__name__,
            "at": place(leaf, in_users_code=True),
            "retry": self._execution.replay.died_of(error),
        }


def pause(until: float) -> Transition:
    return ending.transition(
        Status.WAITING, f"a timer, to go on after its failure at {moment(until)}", at=until
    )


def _code_and_message(error: BaseException) -> tuple[str, str]:
    if isinstance(error, Stopped):
        return error.code, str(error)
    if isinstance(error, RunFailed):  # the cause of a tree's failure reaches its root
        return error.code, f"Its child {error.run_id} failed: {error.message}"
    for kind, code in (
        (Unstorable, "unstorable"),
        (ToolFailed, "tool_failed"),
        (RunCancelled, "child_cancelled"),
    ):
        if isinstance(error, kind):
            return code, str(error)
    if isinstance(error, RuntimeError) and "a different" in str(error) and "loop" in str(error):
        return "real_io", REAL_IO
    # A `__call__` that said so would let an agent pass wherever a function is expected.
    if isinstance(error, TypeError) and re.fullmatch("'(Agent|Workflow)' object is not callable", str(error)):
        return "error", f"TypeError: {error}. In a workflow, use `await ctx.call(it, input)`."
    return "error", f"{type(error).__name__}: {error}"
