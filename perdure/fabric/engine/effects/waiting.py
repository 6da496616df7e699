"""Waiting for the outside: a signal, or a person's answer."""

from typing import TYPE_CHECKING, Any

from perdure.agents.values import schema_of
from perdure.fabric.dispatch import asking
from perdure.fabric.engine.effects.deciding import decided
from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.log.changes import Draft
from perdure.fabric.log.ledger import Fact
from perdure.fabric.log.store import logger
from perdure.fabric.log.subjects import SIGNAL
from perdure.fabric.log.wording import describe_call, moment
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RequestKind

if TYPE_CHECKING:
    from perdure.fabric.engine.execution import Execution


class Receive(Effect):
    def __init__(self, execution: "Execution", key: str, name: str, kind: Any, timeout: float | None) -> None:
        super().__init__(execution, key)
        self._name, self._kind, self._timeout = name, kind, timeout

    def __str__(self) -> str:
        return f"receive({self._name!r})"

    async def perform(self) -> Draft:
        log, about = self.log, {"key": self.key, "name": self._name}
        if self.key not in log.ledger.trails:
            until = None if self._timeout is None else self.now() + self._timeout
            log.record(Kind.SIGNAL_AWAITED, **about, call=str(self), until=until)
        until = self.trail.until
        reason = f"the signal {self._name}" + ("" if until is None else f", until {moment(until)}")
        while signal := await self.wait(reason, subject=SIGNAL + self._name, until=until):
            try:
                value = log.values.fix(signal["value"], self._kind, "Its value")
            except InvalidInput as error:
                why = self.execution.services.error_text(error)
                log.record(Kind.SIGNAL_SKIPPED, **about, value=signal["value"], message=why)
                logger.warning("Run %s skipped a signal %s of the wrong type.", log.run.id, self._name)
            else:
                return log.draft(Kind.SIGNAL_RECEIVED, {**about, "value": value})
        return log.draft(
            Kind.WAIT_EXPIRED, {"key": self.key, "message": f"No signal {self._name} came in time."}
        )

    def value(self, fact: Fact) -> Any:
        return _value(self, fact, self._kind)


class Question(Effect):
    def __init__(
        self,
        execution: "Execution",
        key: str,
        question: str,
        kind: Any,
        to: str | None,
        timeout: float | None,
    ) -> None:
        super().__init__(execution, key)
        self._question, self._kind, self._to, self._timeout = question, kind, to, timeout

    def __str__(self) -> str:
        return describe_call("ask", {"question": self._question})

    async def perform(self) -> Draft:
        if not self.trail.request:
            await self.proceed()
            self._open("", self._timeout)
        while True:
            decision = await decided(self)
            expires_at = (self.trail.request or {})["expires_at"]
            asking.close(self.log, self.trail, decision)
            if decision["outcome"] != "answered":
                why = f"The question got no answer, and is {decision['outcome']}."
                return self.log.draft(Kind.WAIT_EXPIRED, {"key": self.key, "message": why})
            try:
                value = self.log.values.fix(decision["value"], self._kind, "The last answer")
            except InvalidInput as error:
                left = None if expires_at is None else max(0, expires_at - self.now())
                self._open(self.execution.services.error_text(error), left)
            else:
                answer = {"key": self.key, "value": value, "by": decision["by"]}
                return self.log.draft(Kind.QUESTION_ANSWERED, answer)

    def _open(self, problem: str, timeout: float | None) -> None:
        asking.open_request(
            self.log,
            self.key,
            self.log.name("req_", self.key, self.log.seq, self.trail.requests),
            RequestKind.QUESTION,
            prompt=f"{problem} {self._question}".strip(),
            to=self._to,
            timeout=timeout,
            schema=schema_of(self._kind),
            call=str(self),
        )

    def value(self, fact: Fact) -> Any:
        return _value(self, fact, self._kind)


def _value(effect: Effect, fact: Fact, kind: Any) -> Any:
    if fact.kind == Kind.WAIT_EXPIRED:
        raise TimeoutError(fact.data["message"])
    return effect.log.values.restore(fact.data["value"], kind, "The value")
