"""The effects behind the handle that `ctx.start` gives."""

from typing import Any

from perdure.agents.delegation import AgentTool
from perdure.fabric.engine.effects.base import BaseEffect, Next, Write
from perdure.fabric.engine.effects.child_outcome import ChildOutcome, child_result
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log.changes import Changes, PendingEvent
from perdure.fabric.log.events import CHILD_CANCELLING, CHILD_SIGNALLED, DecodedEvent
from perdure.fabric.storage.store import Data
from perdure.fabric.storage.subjects import CANCEL
from perdure.kernel.runtime.commit import Verdict


class ChildResult(BaseEffect):
    def __init__(self, scope: RunScope, child: str, tool: AgentTool) -> None:
        super().__init__(scope, f"result:{child}")
        self._child = child
        self._tool = tool

    async def prepare(self) -> Next:
        return await ChildOutcome(self, self._child, self._tool.spec.name).prepare({})

    def value(self, event: DecodedEvent) -> Any:
        return child_result(self.scope, event, self._tool)


class ChildMessage(BaseEffect):
    """A signal or a cancel. Its id is derived from the key, so after a crash it is simply sent again."""

    def __init__(self, scope: RunScope, key: str, child: str, subject: str, data: Data) -> None:
        super().__init__(scope, key)
        self._child = child
        self._subject = subject
        self._data = data

    async def prepare(self) -> Next:
        # A run takes one cancel, whoever sends it.
        id = CANCEL if self._subject == CANCEL else self.log.derive_id("sig_", self.key)
        message = self.log.store.message(self._child, self._subject, self._data, id)
        return Write(Changes(deliver=(message,)), self._sent)

    async def _sent(self, verdict: Verdict) -> PendingEvent | None:
        if not verdict.ok:
            return None
        sent = CHILD_CANCELLING if self._subject == CANCEL else CHILD_SIGNALLED
        return self.log.encode(sent({"key": self.key, "child": self._child, "subject": self._subject}))

    def value(self, event: DecodedEvent) -> None:
        return None
