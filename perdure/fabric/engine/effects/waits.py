"""Waiting for the outside: a signal, or a person's answer."""

from typing import Any

from perdure.agents.values import schema_of
from perdure.fabric.engine.effects import recorded
from perdure.fabric.engine.effects.base import Action, BaseEffect, Next
from perdure.fabric.engine.effects.decision import wait_for_decision
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.engine.wait_queue import Wait
from perdure.fabric.log import events, requests
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.events import DecodedEvent
from perdure.fabric.log.wording import describe_call, moment
from perdure.fabric.storage.store import logger, new_id
from perdure.fabric.storage.subjects import SIGNAL, SKIPPED
from perdure.kernel.core.commands import in_tenant
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.runtime.records import RequestKind


class WaitForValue(BaseEffect):
    """Gives the body a value of the type `kind`, or `TimeoutError`."""

    def __init__(self, scope: RunScope, key: str, kind: Any, timeout: float | None) -> None:
        super().__init__(scope, key)
        self._kind = kind
        self._timeout = timeout

    def value(self, event: DecodedEvent) -> Any:
        if expired := events.WAIT_EXPIRED.of(event):
            raise TimeoutError(expired["message"])
        return self.log.values.restore(event.data["value"], self._kind, "The value")

    def _expired(self, why: str) -> PendingEvent:
        return self.log.encode(events.WAIT_EXPIRED({"key": self.key, "message": why}))


class Receive(WaitForValue):
    def __init__(self, scope: RunScope, key: str, name: str, kind: Any, timeout: float | None) -> None:
        super().__init__(scope, key, kind, timeout)
        self._name = name

    def __str__(self) -> str:
        return f"receive({self._name!r})"

    async def prepare(self) -> Next:
        log = self.log
        name = self._name
        if self.key not in log.progress.effects:
            until = None if self._timeout is None else self.now() + self._timeout
            awaited: events.SignalAwaited = {"key": self.key, "name": name, "call": str(self), "until": until}
            if self._kind is not Any:
                awaited["schema"] = schema_of(self._kind)
            log.record(events.SIGNAL_AWAITED(awaited))
        until = self.progress.until
        reason = f"the signal {name}" + ("" if until is None else f", until {moment(until)}")
        wait = Wait(reason, SIGNAL + name, until)
        answers = self.scope.services.recorded
        signal = await (recorded.signal(self, answers, name, wait) if answers else self.wait(wait))
        if signal is None:
            return self._expired(f"No signal {name} came in time.")
        received: events.SignalReceived = {"key": self.key, "name": name, "value": signal["value"]}
        try:
            received["value"] = log.values.fix(signal["value"], self._kind, "Its value")
        except InvalidInput as error:
            why = self.scope.services.error_text(error)
            log.record(events.SIGNAL_SKIPPED({**received, "message": why}))
            log.send(log.run.id, SKIPPED + name, {"value": signal["value"], "message": why}, new_id())
            logger.warning(
                "Run %s skipped a signal %s of the wrong type.", in_tenant(log.run.id, log.run.tenant), name
            )
            return None
        return log.encode(events.SIGNAL_RECEIVED(received))


class Question(WaitForValue):
    def __init__(
        self, scope: RunScope, key: str, question: str, kind: Any, to: str | None, timeout: float | None
    ) -> None:
        super().__init__(scope, key, kind, timeout)
        self._question = question
        self._to = to

    def __str__(self) -> str:
        return describe_call("ask", {"question": self._question})

    async def prepare(self) -> Next:
        request = self.progress.request
        if request is None:
            return Action(self._ask)
        decision = await wait_for_decision(self)
        requests.close(self.log, self.progress, decision)
        if decision["outcome"] != "answered":
            return self._expired(f"The question got no answer, and is {decision['outcome']}.")
        try:
            value = self.log.values.fix(decision["value"], self._kind, "The last answer")
        except InvalidInput as error:
            # In the commit that closes the old request, so that the time that is left is not forgotten.
            left = None if request["expires_at"] is None else max(0, request["expires_at"] - self.now())
            self._open(self.scope.services.error_text(error), left)
            return None
        return self.log.encode(
            events.QUESTION_ANSWERED({"key": self.key, "value": value, "by": decision["by"]})
        )

    async def _ask(self) -> None:
        self._open("", self._timeout)

    def _open(self, problem: str, timeout: float | None) -> None:
        requests.open_request(
            self.log,
            self.key,
            requests.next_id(self.log, self.progress),
            RequestKind.QUESTION,
            prompt=f"{problem} {self._question}".strip(),
            to=self._to,
            timeout=timeout,
            schema=schema_of(self._kind),
            call=str(self),
        )
