"""Finding out whether an attempt of a `once` tool took effect.

The answer comes from the first of: the worker that made the attempt, the tool's `reconcile`, a person.

People write `reconcile` as a look-up, and a look-up cannot see a request that is still on its way. So a
result that it finds is believed at once, but its `NotExecuted` only if the look-up began `quiet` seconds
after the attempt was over. An attempt is over when its worker says so, or when that worker's process is
gone. A lease that has run out shows neither: the worker may only be paused.

A call can be held by two kinds of attempt: its own (`OwnAttempt`), or an unconfirmed one that it would repeat
(`EarlierAttempt`).
"""

import math
from collections.abc import Awaitable, Callable
from typing import Any

from perdure.agents.values import result_problem, unvalidated
from perdure.fabric.dispatch import asking
from perdure.fabric.dispatch.outcomes import idempotency_key, settle_doubt
from perdure.fabric.engine.effects.attempt import Attempt
from perdure.fabric.engine.effects.deciding import decided
from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.log.ledger import LATE_RESULT, Risk, may_have_happened
from perdure.fabric.log.store import Data
from perdure.fabric.log.subjects import ENDED
from perdure.fabric.log.unconfirmed import UnconfirmedCall
from perdure.fabric.log.wording import moment
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.commit import Settlement
from perdure.kernel.runtime.records import RequestKind

Reconciler = Callable[[Data, str, int], Awaitable[Attempt | None]]
"""Makes an attempt from its arguments, idempotency key and number, if today's tool can take them."""

RECONCILED_RETRIES = 3
"""How often a tool that keeps timing out is tried again on the word of `reconcile`, if `retries` is less."""

ASK_AFTER = 900
"""The seconds that an attempt gets to end before a person is asked. A paused worker may never wake."""

_WORKER_LOST = "The worker died or lost its lease during the call"


async def _settled(call: Effect, returns: Any) -> Data:
    """Wait for the call's open doubt to be settled, with a result that its caller can take."""
    while True:
        doubt = call.trail.request
        assert doubt is not None
        outcome = await decided(call)
        # Without a result, "done" for a call that is known to have taken effect means its recorded one.
        uses_recorded = outcome.get("result") is None and doubt.get("about", {}).get("done")
        problem = "" if uses_recorded else _result_problem(outcome, returns)
        asking.close(call.log, call.trail, {**outcome, "invalid": problem} if problem else outcome)
        if not problem:
            return outcome
        asking.reopen_doubt(call.log, call.trail, doubt, problem)


def _result_problem(outcome: Data, returns: Any) -> str:
    """Only a person's result is refused. What the tool itself gave stands, whatever its annotation says."""
    from_person = outcome["outcome"] == "done" and outcome.get("by", LATE_RESULT) != LATE_RESULT
    return result_problem(outcome["result"], returns) if from_person else ""


class OwnAttempt:
    """The call's last attempt, which has no outcome. `last` is that attempt, if this worker made it."""

    def __init__(
        self,
        call: Effect,
        reconciler: Reconciler,
        quiet: float,
        retries: int,
        last: Attempt | None,
        returns: Any,
    ) -> None:
        self._returns = returns
        self._call = call
        self._log = call.log
        self._reconciler = reconciler
        self._quiet = quiet
        self._retries = retries
        self._last = last
        self._subject = asking.outcome_subject(call.log, call.trail.attempt_id)
        if call.trail.request and call.trail.request.get("reopened"):
            self._subject = call.trail.request["id"]
        self._cause = last.cause if last else call.trail.doubt.get("cause", _WORKER_LOST)
        self._ended_at: float | None = last.ended_at if last else call.trail.doubt.get("ended_at")

    async def outcome(self) -> Data:
        log, trail = self._log, self._call.trail
        if not trail.request:
            found = await self._reconcile()
            if outcome := log.take(self._subject) or found:
                return outcome
            asking.open_doubt(log, trail, self._cause, self._ended_at, self._returns)
        elif log.ledger.just_resumed and (found := await self._reconcile()):
            # `reconcile` may know by now, or a deploy may have added it. It competes with people.
            await settle_doubt(log.store, log.run, self._subject, found, required=True)
        return await _settled(self._call, self._returns)

    async def _reconcile(self) -> Data | None:
        """What `reconcile` says, once that can be believed. None if it cannot say, or a late result came."""
        log, trail = self._log, self._call.trail
        while not log.mailbox.peek(self._subject):
            attempt = await self._reconciler(
                trail.arguments or {}, idempotency_key(log, trail), trail.attempt
            )
            if attempt is None:
                return None
            over_at = await self._over_at()
            asked_at = self._call.now()
            outcome = await attempt.reconcile()
            if log.mailbox.behind:
                await log.mailbox.read()
            if outcome is None or outcome["outcome"] == "done":
                self._cause = " and ".join(filter(None, [self._cause, attempt.cause]))
                return outcome
            if over_at is not None and asked_at >= over_at + self._quiet:
                return self._not_executed(outcome)
            if not await self._wait(over_at):
                self._cause += " and, although reconcile has not found it, it may still be running"
                return None
        return None

    async def _over_at(self) -> float | None:
        """Since when the attempt is known to be over. None while it may be running."""
        trail, services = self._call.trail, self._call.execution.services
        if self._ended_at is None and (ended := self._log.mailbox.peek(ENDED + self._subject)):
            self._ended_at = ended.at
        if self._ended_at is not None:
            return self._ended_at
        if self._last:
            return None  # its thread went past the timeout
        if trail.worker is None and self._quiet:
            return None
        if trail.worker and await services.is_present(trail.worker):
            return None
        gone_at: float | None = trail.doubt.get("gone_at")
        return self._call.now() if gone_at is None else gone_at

    async def _wait(self, over_at: float | None) -> bool:
        """Wait until `reconcile` is worth asking again. Gives False if a person must be asked instead."""
        trail, now = self._call.trail, self._call.now()
        since = trail.doubt.get("since", now)
        if self._ended_at is None and self._log.mailbox.peek(ENDED + self._subject):
            return True  # word of the attempt's end came during the look-up, and is not to be dropped below
        if over_at is not None:
            until = over_at + self._quiet
        elif trail.request or now >= since + ASK_AFTER or (trail.worker is None and not self._last):
            return False
        else:
            until = now + min(max(1, (now - since) / 4), 60)  # soon at first, then once a minute
        state = {
            "cause": self._cause,
            "since": since,
            "ended_at": self._ended_at,
            "gone_at": over_at if self._ended_at is None else None,
        }
        # Under an open doubt nothing is recorded, so that the run still counts as just resumed.
        if state != trail.doubt and not trail.request:
            self._log.take(ENDED + self._subject)
            self._log.record(Kind.TIMER_STARTED, key=trail.key, until=until, doubt=state)
        reason = _quiet_reason(trail.tool, until)
        await self._call.wait(
            reason, subject=self._subject, until=until, blocks=bool(trail.request), take=False
        )
        return True

    def _not_executed(self, outcome: Data) -> Data:
        if self._ended_at is None:
            return outcome  # its worker died, which is not the tool's failure
        if self._call.trail.failures >= max(self._retries, RECONCILED_RETRIES):
            return {**outcome, "outcome": "failed"}
        return {**outcome, "backoff": True}


class EarlierAttempt:
    """An unconfirmed call, which `call` would try again. `equal` says that their arguments are."""

    def __init__(
        self,
        call: Effect,
        earlier: UnconfirmedCall,
        equal: bool,
        reconciler: Reconciler,
        quiet: float,
        returns: Any,
    ) -> None:
        self._returns = returns if equal else Any  # only an equal call is handed the result
        self._call = call
        self._log = call.log
        self._earlier = earlier
        self._equal = equal
        self._reconciler = reconciler
        self._quiet = quiet

    async def outcome(self) -> Data:
        """What becomes of the later call, once the earlier one is settled."""
        log, earlier = self._log, self._earlier
        recorded = await self._recorded()
        found = None
        if not self._call.trail.request:
            found = await self._known(recorded) or await self._reconcile(recorded)
            # A person may have settled it when nothing waited for its result.
            if problem := _result_problem(found, self._returns) if found else "":
                found = None
            if found is None:
                self._open_doubt(recorded, problem)
        if found is None:
            found = await _settled(self._call, self._returns)
        if earlier.get("listed"):
            log.pending.close += (Settlement(earlier["id"], log.store.codec.encode(found)),)
        if found["outcome"] == "done" and earlier.get("done") and found["result"] is None:
            found = {**found, "result": recorded.get("result")}
        return {**self._consequence(found, recorded), "settles": [earlier["id"]]}

    async def _recorded(self) -> Data:
        """The attempt's arguments, and its result if it has one, from the log of the run that made it."""
        log, earlier = self._log, self._earlier
        await log.commit()
        recorded: dict[str, Any] = {"result": earlier["result"]} if "result" in earlier else {}
        wanted = ["arguments", "result"] if earlier.get("done") else ["arguments"]
        fields = {Kind.TOOL_STARTED.value: "arguments", Kind.TOOL_COMPLETED.value: "result"}
        async for entry in log.store.entries(log.run.tenant, earlier["run"], earlier["after"], math.inf):
            if (field := fields.get(entry.kind)) in wanted and field not in recorded:
                data = await log.store.data(log.run.tenant, earlier["run"], entry, math.inf)
                if (data["key"], data["attempt"]) == (earlier["key"], earlier["attempt"]):
                    recorded[field] = data[field]
            if all(each in recorded for each in wanted):
                break
        if earlier.get("format") == 1 and log.values.fixes and "arguments" in recorded:
            # Format 1 recorded them as they were before validation.
            recorded["arguments"] = {name: unvalidated(each) for name, each in recorded["arguments"].items()}
        return recorded

    async def _known(self, recorded: Data) -> Data | None:
        """The outcome, if nobody need be asked."""
        store, tenant, earlier = self._log.store, self._log.run.tenant, self._earlier
        if earlier.get("done") and "result" in recorded:
            # A model is told that the result is an old one, and can call again. A workflow cannot tell.
            if self._call.trail.call_id or not earlier.get("superseded"):
                return {"outcome": "done", "result": recorded["result"]}
        elif earlier.get("listed"):
            doubt = await store.ask(lambda: store.backend.requests.get(tenant, earlier["id"]), math.inf)
            if doubt and doubt.outcome:
                outcome: Data = store.codec.decode(doubt.outcome)
                if outcome["outcome"] != "failed":
                    return {"result": None, **outcome}
                if not may_have_happened(outcome):
                    return {**outcome, "outcome": "retry"}
        return None

    async def _reconcile(self, recorded: Data) -> Data | None:
        earlier, over_at = self._earlier, self._earlier["over_at"]
        if earlier.get("done") or "arguments" not in recorded:
            return None
        while attempt := await self._reconciler(
            recorded["arguments"], earlier["idempotency_key"], earlier["attempt"]
        ):
            asked_at = self._call.now()
            outcome = await attempt.reconcile()
            if outcome is None or outcome["outcome"] == "done":
                return outcome
            if over_at is None:
                return None
            if asked_at >= (until := over_at + self._quiet):
                return outcome
            await self._call.wait(_quiet_reason(earlier["tool"], until), until=until)
        return None

    def _open_doubt(self, recorded: Data, problem: str) -> None:
        log, trail, earlier = self._log, self._call.trail, self._earlier
        if problem:
            prompt = asking.refused_result(earlier["tool"], problem)
        elif earlier.get("done"):
            prompt = (
                f"An earlier call of {earlier['tool']} took effect. {earlier['cause']}, and now the same "
                "call is asked for again. Say done to use the earlier result, or retry to run it again."
            )
        else:
            prompt = asking.doubt_prompt(earlier["cause"], earlier["tool"], "It is about to be tried again. ")
        asking.open_request(
            log,
            trail.key,
            log.name("req_", trail.key, earlier["id"], trail.requests),
            RequestKind.DOUBT,
            prompt=prompt,
            tool=earlier["tool"],
            arguments=recorded.get("arguments"),
            attempt=earlier["attempt"],
            about=earlier,
            **asking.result_needed(Any if earlier.get("done") else self._returns),
        )

    def _consequence(self, found: Data, recorded: Data) -> Data:
        earlier = self._earlier
        by = {"by": found["by"]} if "by" in found else {}
        if found["outcome"] == "done" and self._equal:
            note = (
                "An equal call had taken effect already, so this one was not run. That call's result is shown"
            )
            outcome = {"outcome": "done", "result": found["result"], "note": note, **by}
            # A child that fails later must account for it, though it made no attempt.
            return (
                {**outcome, "confirms": self._as_done(found)}
                if "parent" in self._log.ledger.start
                else outcome
            )
        if found["outcome"] == "done":
            # The new call may be the same thing in other words, and only its caller can tell.
            message = (
                f"This call was not run, because the earlier {earlier['call']} did take effect. Its result: "
                f"{str(self._log.store.codec.plain(found['result']))[:2000]}. "
                "Call again only if something more is to be done."
            )
            refusal = {"type": "NotExecuted", "message": message, "risk": Risk.NONE}
            return {"outcome": "failed", **refusal, "unconfirmed": [self._as_done(found)], **by}
        if found["outcome"] == "failed" and self._equal:
            return found
        retry = {"outcome": "retry", "type": "NotExecuted", "message": found["message"], **by}
        if self._equal and not earlier.get("done"):
            # The other system can refuse a late first request only if the second is the same.
            retry["idempotency_key"] = earlier["idempotency_key"]
            # A run of format 1 would validate again what a later format has fixed.
            can_take = self._log.values.fixes or earlier.get("format") == 1
            # A body that has drawn a new `ctx.uuid()` goes on with it, so the call must use that one.
            as_asked = self._call.trail.approvals or self._log.ledger.generated or ":step:" in self._call.key
            if "arguments" in recorded and can_take and not as_asked:
                retry["arguments"] = recorded["arguments"]
        return retry

    def _as_done(self, found: Data) -> Data:
        """The earlier call, now that it is known to have taken effect."""
        done = {**self._earlier, "id": self._earlier["id"] + ".done", "done": True, "result": found["result"]}
        return done | {"listed": False, "inherited": False, "superseded": False}


def _quiet_reason(tool: str, until: float) -> str:
    return f"a timer, to ask reconcile again at {moment(until)}: a call of {tool} may still be on its way"
