"""Settles an unconfirmed call that a new call would try again (see `log/unconfirmed.py`).

The earlier call may be of this run, of a child, or of an earlier run of the thread. It is settled like any
doubt: by what is already known, by `reconcile`, or by a person. The new call then runs, takes over the
earlier result, or is refused.
"""

from dataclasses import replace
from typing import Any, TypedDict

from perdure.agents.values import unvalidated
from perdure.fabric.engine.effects.base import BaseEffect
from perdure.fabric.engine.effects.doubt import DoubtRules, problem_with_result, quiet_reason, wait_for_person
from perdure.fabric.engine.wait_queue import Wait
from perdure.fabric.log import requests
from perdure.fabric.log.events import TOOL_COMPLETED, TOOL_STARTED, RequestDetails, Risk, SameAsBefore
from perdure.fabric.log.outcomes import (
    Done,
    Failed,
    Outcome,
    Remarks,
    TryAgain,
    Unknown,
    from_message,
    may_have_happened,
    not_executed,
    to_message,
)
from perdure.fabric.log.unconfirmed import UnconfirmedCall, refusal_mark
from perdure.fabric.storage.store import Data
from perdure.kernel.runtime.records import RequestKind

RESULT_SHOWN = 2000
"""The characters of the earlier result that a refused call's error quotes. They only help to recognise it."""

_NOT_RUN = "An equal call had taken effect already, so this one was not run. That call's result is shown"


class Recorded(TypedDict, total=False):
    """What the log of the run that made the attempt has of it. That run may have been erased."""

    arguments: Data
    result: Any


class EarlierAttempt:
    """`equal` says that the new `call` has the arguments of the `earlier` one."""

    def __init__(self, call: BaseEffect, rules: DoubtRules, earlier: UnconfirmedCall, equal: bool) -> None:
        self._call = call
        self._log = call.log
        self._rules = rules
        self._earlier = earlier
        self._equal = equal
        self._returns = rules.returns if equal else Any  # only an equal call is handed the result

    async def outcome(self) -> Outcome:
        """What becomes of the new call, once the earlier one is settled."""
        earlier = self._earlier
        recorded = await self._recorded()
        found = None if self._call.progress.request else await self._find_out_or_ask(recorded)
        found = found or await wait_for_person(self._call, self._returns)
        if earlier.get("listed"):
            self._log.close_request(earlier["id"], to_message(found))
        if isinstance(found, Done) and found.result is None and earlier.get("done"):
            found = replace(found, result=recorded.get("result"))

        outcome = self._consequence(found, recorded)
        outcome.remarks["settles"] = [earlier["id"]]
        if replaced := self._log.progress.unconfirmed.replacing_note(earlier):
            note, others = replaced
            outcome.remarks["settles"].append(note)
            outcome.remarks["unconfirmed"] = [*others, *outcome.remarks.get("unconfirmed", ())]
        return outcome

    async def _recorded(self) -> Recorded:
        log = self._log
        earlier = self._earlier
        await log.commit()  # the attempt may be this run's own
        recorded: Recorded = {"result": earlier["result"]} if "result" in earlier else {}
        async for entry in log.store.entries(log.run.tenant, earlier["run"], earlier["after"]):
            wants_result = earlier.get("done") and "result" not in recorded
            if "arguments" in recorded and not wants_result:
                break
            if entry.kind == TOOL_STARTED.kind or (entry.kind == TOOL_COMPLETED.kind and wants_result):
                data = await log.store.data(log.run.tenant, earlier["run"], entry)
                if (data["key"], data["attempt"]) != (earlier["key"], earlier["attempt"]):
                    continue
                if entry.kind == TOOL_STARTED.kind:
                    recorded.setdefault("arguments", data["arguments"])
                else:
                    recorded["result"] = data["result"]
        if earlier.get("format") == 1 and log.values.fixes and "arguments" in recorded:
            # Format 1 recorded them as they were before validation.
            recorded["arguments"] = {name: unvalidated(each) for name, each in recorded["arguments"].items()}
        return recorded

    async def _find_out_or_ask(self, recorded: Recorded) -> Outcome | None:
        found = await self._known(recorded) or await self._reconcile(recorded)
        # A person may have settled it when nothing waited for its result.
        problem = problem_with_result(found, self._returns) if found else ""
        if found and not problem:
            return found
        self._open_doubt(recorded, problem)
        return None

    async def _known(self, recorded: Recorded) -> Outcome | None:
        store = self._log.store
        earlier = self._earlier
        if earlier.get("done") and "result" in recorded:
            # A model is told that the result is an old one, and can call again. A workflow cannot tell.
            if self._call.progress.call_id or not earlier.get("superseded"):
                return Done(recorded["result"])
        elif earlier.get("listed"):
            doubt = await store.requests.get(self._log.run.tenant, earlier["id"])
            if doubt and doubt.outcome:
                outcome = from_message(store.codec.decode(doubt.outcome))
                if not isinstance(outcome, Failed):
                    return outcome
                if not may_have_happened(to_message(outcome)):
                    return TryAgain(outcome.error, outcome.remarks)
        return None

    async def _reconcile(self, recorded: Recorded) -> Outcome | None:
        earlier = self._earlier
        over_at = earlier["over_at"]
        if earlier.get("done") or "arguments" not in recorded:
            return None
        identity = (recorded["arguments"], earlier["idempotency_key"], earlier["attempt"])
        while attempt := await self._rules.attempt_for(*identity):
            asked_at = await self._log.store.database_time()
            outcome = await attempt.reconcile()
            if isinstance(outcome, Done):
                return outcome
            if isinstance(outcome, Unknown) or over_at is None:
                return None
            until = over_at + self._rules.quiet
            if asked_at >= until:
                return outcome
            await self._call.wait(Wait(quiet_reason(earlier["tool"], until), until=until))
        return None

    def _open_doubt(self, recorded: Recorded, problem: str) -> None:
        earlier = self._earlier
        progress = self._call.progress
        if problem:
            prompt = requests.refused_result(earlier["tool"], problem)
        elif earlier.get("done"):
            prompt = (
                f"An earlier call of {earlier['tool']} took effect. {earlier['cause']}, and now the same "
                "call is asked for again. Say done to use the earlier result, or retry to run it again."
            )
        else:
            prompt = requests.doubt_prompt(
                earlier["cause"], earlier["tool"], "It is about to be tried again. "
            )
        needed = requests.result_needed(Any if earlier.get("done") else self._returns)
        details: RequestDetails = {"attempt": earlier["attempt"], "about": earlier, **needed}
        requests.open_request(
            self._log,
            progress.key,
            self._log.derive_id("req_", progress.key, earlier["id"], progress.requests),
            RequestKind.DOUBT,
            prompt=prompt,
            tool=earlier["tool"],
            arguments=recorded.get("arguments"),
            **details,
        )

    def _consequence(self, found: Outcome, recorded: Recorded) -> Outcome:
        by: Remarks = {"by": found.remarks["by"]} if "by" in found.remarks else {}
        match found:
            case Done(result) if self._equal:
                done = Done(result, {"note": _NOT_RUN, **by})
                if "parent" in self._log.progress.start:
                    # A child that fails later must account for the effect, though it made no attempt.
                    done.remarks["confirms"] = self._as_done(result)
                return done
            case Done(result):
                # The new call may be the same thing in other words, and only its caller can tell.
                shown = "not known" if result is None else str(self._log.store.codec.plain(result))
                message = (
                    f"This call was not run, because the earlier {self._earlier['call']} did take effect. "
                    f"Its result: {shown[:RESULT_SHOWN]}. "
                    "Call again only if something more is to be done."
                )
                cause = self._as_done(result)
                cause["fingerprints"] = [
                    *cause["fingerprints"],
                    refusal_mark(self._log.run.id, self._call.key),
                ]
                remarks: Remarks = {"unconfirmed": [cause], **by}
                return Failed({**not_executed(message), "risk": Risk.NONE}, remarks)
            case Failed() if self._equal:
                return found
            case Failed(error) | TryAgain(error):
                return TryAgain(not_executed(error["message"]), by, False, self._same_as_before(recorded))

    def _same_as_before(self, recorded: Recorded) -> SameAsBefore:
        """The other system can refuse a late first request only if the second is the same."""
        log = self._log
        earlier = self._earlier
        if not self._equal or earlier.get("done"):
            return {}
        same: SameAsBefore = {"idempotency_key": earlier["idempotency_key"]}
        # A run of format 1 would validate again what a later format has fixed.
        can_take = log.values.fixes or earlier.get("format") == 1
        # A body that has drawn a new `ctx.uuid()` goes on with it, so the call must use that one.
        keeps_own = self._call.progress.approvals or log.progress.generated or ":step:" in self._call.key
        if "arguments" in recorded and can_take and not keeps_own:
            same["arguments"] = recorded["arguments"]
        return same

    def _as_done(self, result: Any) -> UnconfirmedCall:
        """The earlier call, now that it is known to have taken effect."""
        return {
            **self._earlier,
            "id": self._earlier["id"] + ".done",
            "done": True,
            "result": result,
            "listed": False,
            "inherited": False,
            "superseded": False,
        }
