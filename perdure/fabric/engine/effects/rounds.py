"""The waits between the rounds of a call whose tool has raised `Pending` (see `kernel/tools/pending.py`).

What the tool needs in order to go on is in the event that begins the wait: `request.opened` for a question,
and otherwise `timer.started`. A round that finds nothing new records nothing, so a task that is polled for a
week leaves one event. A worker that replays the run therefore begins with a round.

A call that is under way keeps its intent open, with no outcome. So whoever ends the run, or does not know of
rounds, finds an attempt that may have happened, and puts it in doubt.
"""

import asyncio
from copy import deepcopy
from functools import partial

from perdure.fabric.engine.effects.base import BaseEffect
from perdure.fabric.engine.effects.decision import wait_for_decision
from perdure.fabric.engine.wait_queue import Wait
from perdure.fabric.log import requests
from perdure.fabric.log.decisions import WITHDRAWN, decide
from perdure.fabric.log.events import TIMER_STARTED, PendingCall
from perdure.fabric.storage.store import Data
from perdure.kernel.core.identity import OWNER
from perdure.kernel.runtime.records import RequestKind
from perdure.kernel.tools.pending import Ask, Pending, Resumed

SHORTEST_PAUSE = 0.1
LONGEST_PAUSE = 3600
"""In seconds. These bound the pause that the other side may ask for."""

LONGEST_BACKOFF = 60
"""Unless a longer one is asked for, the pause is a quarter of the time waited so far, up to this."""


class Rounds:
    def __init__(self, call: BaseEffect) -> None:
        self._call = call
        self._log = call.log
        self._next: Wait | None = None
        """The pause after a round that this worker has made."""

    @property
    def resumed(self) -> Resumed | None:
        """What the next round is given."""
        pending = self._call.progress.pending
        if pending is None:
            return None
        answer = self._log.store.codec.plain(pending.get("answer"))
        state = deepcopy(pending["state"])
        return Resumed(state, pending["under_way"], "answer" in pending, answer, pending.get("begun", False))

    @property
    def next_acts(self) -> bool:
        """Whether the next round may change something outside. Any other only looks."""
        pending = self._call.progress.pending
        return pending is not None and ("answer" in pending or pending.get("acts", False))

    def first(self, state: Data) -> PendingCall:
        """What the intent of a tool with a `first_state` holds."""
        return {"state": state, "under_way": True, "since": self._call.now(), "acts": True, "begun": True}

    def record_begun(self, begun: bool) -> bool:
        """Log that a round which acts begins, or that it did not after all."""
        why = "the call goes on" if begun else "the call was stopped before it went on"
        self._log.record(
            TIMER_STARTED({"key": self._call.key, "until": self._call.now(), "reason": why, "begun": begun})
        )
        return True

    async def wait(self) -> None:
        """Return when the next round is due."""
        request = self._call.progress.request
        if request and request["kind"] == RequestKind.QUESTION:
            decision = await wait_for_decision(self._call)
            answer = {"answer": decision["value"]} if decision["outcome"] == "answered" else {}
            requests.close(self._log, self._call.progress, {**decision, **answer})
        elif self._next:
            await self._call.wait(self._next)
            self._next = None

    async def record(self, raised: Pending, under_way: bool) -> None:
        """Log what the call now waits for."""
        before = self._call.progress.pending
        now = self._call.now()
        pending: PendingCall = {"state": raised.state, "under_way": under_way, "since": now}
        if raised.acts:
            pending["acts"] = True
        if raised.same_worker:
            pending["worker"] = self._log.run.worker
        if raised.ask:
            await self._ask(raised.ask, pending)
            return
        if before and "answer" not in before:
            pending["since"] = before["since"]
        backoff = min((now - pending["since"]) / 4, LONGEST_BACKOFF)
        until = now + min(max(raised.pause, backoff, SHORTEST_PAUSE), LONGEST_PAUSE)
        reason = self._call.scope.services.error_text(raised.reason)
        self._next = Wait(reason, until=until)
        if pending != before:
            why = f"it waits for {reason}"
            self._log.record(
                TIMER_STARTED({"key": self._call.key, "until": until, "reason": why, "pending": pending})
            )

    async def _ask(self, ask: Ask, pending: PendingCall) -> None:
        log = self._log
        call = self._call
        caller = call.scope.meta.caller
        id = requests.next_id(log, call.progress)
        requests.open_request(
            log,
            call.key,
            id,
            RequestKind.QUESTION,
            prompt=ask.prompt,
            to=None if ask.for_owners or caller == OWNER else caller.id,
            timeout=ask.timeout,
            schema=ask.schema,
            pending=pending,
        )
        if ask.when_moot:
            await log.commit()  # only a request that is stored can be withdrawn
            ask.when_moot(partial(self._withdraw_soon, id))

    def _withdraw_soon(self, id: str) -> None:
        self._call.scope.services.adopt(asyncio.create_task(self._withdraw(id)))

    async def _withdraw(self, id: str) -> None:
        """The run may be parked by now, so this competes with people on the request's row."""
        run = self._log.run
        await decide(self._log.store, run.tenant, run.lineage, id, WITHDRAWN, required=True)
