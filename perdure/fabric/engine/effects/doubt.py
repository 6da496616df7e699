"""Finds out whether a call's last attempt, which has no outcome, took effect.

The answer comes from the first of: the worker that made the attempt, the tool's `reconcile`, a person.

People write `reconcile` as a look-up, and a look-up cannot see a request that is still on its way. So a
result that it finds is believed at once, but its `NotExecuted` only if the look-up began `quiet` seconds
after the attempt was over. An attempt is over when its worker says so, or when that worker's process is
gone. A lease that has run out shows neither: the worker may only be paused.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from perdure.agents.values import result_problem
from perdure.fabric.engine.effects.attempt import Attempt
from perdure.fabric.engine.effects.base import BaseEffect
from perdure.fabric.engine.effects.decision import wait_for_decision
from perdure.fabric.engine.wait_queue import Wait
from perdure.fabric.log import requests
from perdure.fabric.log.events import TIMER_STARTED, DoubtState
from perdure.fabric.log.late_results import send_outcome
from perdure.fabric.log.outcomes import LATE_RESULT, Done, Failed, Outcome, TryAgain, Unknown, from_message
from perdure.fabric.log.results import idempotency_key
from perdure.fabric.log.wording import moment
from perdure.fabric.storage.store import Data
from perdure.fabric.storage.subjects import ENDED

RECONCILED_RETRIES = 3
"""How often a tool that keeps timing out is tried again on the word of `reconcile`, if `retries` is less."""

ASK_AFTER = 900
"""The seconds that an attempt gets to end before a person is asked. A paused worker may never wake."""

_WORKER_LOST = "The worker died or lost its lease during the call"


@dataclass(frozen=True)
class DoubtRules:
    """What today's code says of the tool whose call is in doubt."""

    attempt_for: Callable[[Data, str, int], Awaitable[Attempt | None]]
    """Makes an attempt from its arguments, idempotency key and number, if the tool can still take them."""
    quiet: float
    retries: int
    returns: Any
    """The type of result that a person must give."""


class OwnAttempt:
    """`unknown` is what came of the attempt, if this worker made it."""

    def __init__(self, call: BaseEffect, rules: DoubtRules, unknown: Unknown | None) -> None:
        progress = call.progress
        self._call = call
        self._log = call.log
        self._rules = rules
        self._made_here = unknown is not None
        self._cause = unknown.cause if unknown else progress.doubt.get("cause", _WORKER_LOST)
        self._ended_at = unknown.ended_at if unknown else progress.doubt.get("ended_at")
        self._subject = requests.outcome_subject(call.log, progress.attempt_id)
        if progress.request and progress.request.get("reopened"):
            self._subject = progress.request["id"]

    async def outcome(self) -> Outcome:
        log = self._log
        progress = self._call.progress
        if not progress.request:
            found = await self._reconcile()
            if late := log.take(self._subject):
                return from_message(late)
            if found:
                return found
            requests.open_doubt(log, progress, self._cause, self._ended_at, self._rules.returns)
        elif log.progress.just_resumed and (found := await self._reconcile()):
            # A resume is the way to have `reconcile` asked again, as after a deploy that added it.
            # Its answer competes with people's on the request's row.
            await send_outcome(log.store, log.run, self._subject, found, required=True)
        return await wait_for_person(self._call, self._rules.returns)

    async def _reconcile(self) -> Outcome | None:
        """What `reconcile` says, once that can be believed. None if it cannot say, or a late result came."""
        log = self._log
        progress = self._call.progress
        while not log.mailbox.peek(self._subject):
            key = idempotency_key(log, progress)
            attempt = await self._rules.attempt_for(progress.arguments or {}, key, progress.attempt)
            if attempt is None:
                return None
            over_at = await self._over_at()
            asked_at = await log.store.database_time()
            outcome = await attempt.reconcile()
            await log.mailbox.sync()
            if isinstance(outcome, Done):
                return outcome
            if isinstance(outcome, Unknown):
                self._cause = " and ".join(filter(None, [self._cause, outcome.cause]))
                return None
            if over_at is not None and asked_at >= over_at + self._rules.quiet:
                return self._not_executed(outcome)
            if not await self._wait(over_at):
                self._cause += " and, although reconcile has not found it, it may still be running"
                return None
        return None

    async def _over_at(self) -> float | None:
        """Since when the attempt is known to be over. None while it may be running."""
        progress = self._call.progress
        if self._ended_at is None and (ended := self._log.mailbox.peek(ENDED + self._subject)):
            self._ended_at = ended.at
        if self._ended_at is not None:
            return self._ended_at
        if self._made_here:
            return None  # its thread went past the timeout
        if progress.worker is None and self._rules.quiet:
            return None
        if progress.worker and await self._call.scope.services.is_present(progress.worker):
            return None
        gone_at = progress.doubt.get("gone_at")
        return self._call.now() if gone_at is None else gone_at

    async def _wait(self, over_at: float | None) -> bool:
        """Wait until `reconcile` is worth asking again. Gives False if a person must be asked instead."""
        if self._ended_at is None and self._log.mailbox.peek(ENDED + self._subject):
            return True  # word of the attempt's end came during the look-up, and is not to be dropped below
        progress = self._call.progress
        now = self._call.now()
        since = progress.doubt.get("since", now)
        cannot_be_watched = progress.worker is None and not self._made_here
        if over_at is not None:
            until = over_at + self._rules.quiet
        elif progress.request or now >= since + ASK_AFTER or cannot_be_watched:
            return False
        else:
            until = now + polling_pause(now - since)
        state: DoubtState = {
            "cause": self._cause,
            "since": since,
            "ended_at": self._ended_at,
            "gone_at": over_at if self._ended_at is None else None,
        }
        # Under an open doubt nothing is recorded, so that the run still counts as just resumed.
        if state != progress.doubt and not progress.request:
            self._log.take(ENDED + self._subject)
            self._log.record(TIMER_STARTED({"key": progress.key, "until": until, "doubt": state}))
        wait = Wait(quiet_reason(progress.tool, until), self._subject, until, blocks=bool(progress.request))
        await self._call.wait(wait, take=False)
        return True

    def _not_executed(self, outcome: TryAgain) -> Outcome:
        if self._ended_at is None:
            return outcome  # its worker died, which is not the tool's failure
        if self._call.progress.failures >= max(self._rules.retries, RECONCILED_RETRIES):
            return Failed(outcome.error, outcome.remarks)
        return replace(outcome, backoff=True)


async def wait_for_person(call: BaseEffect, returns: Any) -> Outcome:
    """Wait for the call's open doubt to be settled, with a result that its caller can take."""
    while True:
        doubt = call.progress.request
        assert doubt is not None
        decision = await wait_for_decision(call)
        outcome = from_message(decision)
        # Without a result, "done" for a call that is known to have taken effect means its recorded one.
        uses_recorded = decision.get("result") is None and "about" in doubt and doubt["about"].get("done")
        problem = "" if uses_recorded else problem_with_result(outcome, returns)
        requests.close(call.log, call.progress, {**decision, "invalid": problem} if problem else decision)
        if not problem:
            return outcome
        requests.reopen_doubt(call.log, call.progress, doubt, problem)


def problem_with_result(outcome: Outcome, returns: Any) -> str:
    """Only a person's result is refused. What the tool itself gave stands, whatever its annotation says."""
    if isinstance(outcome, Done) and outcome.remarks.get("by", LATE_RESULT) != LATE_RESULT:
        return result_problem(outcome.result, returns)
    return ""


def polling_pause(waited: float) -> float:
    """In seconds: short at first, as most waits are, and never over a minute."""
    return min(max(1, waited / 4), 60)


def quiet_reason(tool: str, until: float) -> str:
    return f"a timer, to ask reconcile again at {moment(until)}: a call of {tool} may still be on its way"
