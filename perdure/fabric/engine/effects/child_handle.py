"""The effects behind the handle that `ctx.start` gives."""

from typing import Any

from perdure.agents.delegation import AgentTool
from perdure.fabric.engine.effects import rewound
from perdure.fabric.engine.effects.base import BaseEffect, Next, Write
from perdure.fabric.engine.effects.child_outcome import ChildOutcome, child_result
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log import made_calls
from perdure.fabric.log.changes import Changes, PendingEvent
from perdure.fabric.log.events import (
    CHILD_CANCELLING,
    CHILD_MESSAGING,
    CHILD_SIGNALLED,
    ChildMessaged,
    ChildMessaging,
    DecodedEvent,
)
from perdure.fabric.log.wording import describe_call
from perdure.fabric.storage.store import Data
from perdure.fabric.storage.subjects import CANCEL, SIGNAL
from perdure.kernel.runtime.commit import Verdict
from perdure.kernel.tools.tool import Effect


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

    def __init__(
        self, scope: RunScope, key: str, child: str, subject: str, data: Data, detached: bool
    ) -> None:
        super().__init__(scope, key)
        self._child = child
        self._subject = subject
        self._data = data
        self._leaves_tree = detached and subject != CANCEL
        """A rewind starts an attached child anew, but a detached one may have had this signal."""

    async def prepare(self) -> Next:
        if self._leaves_tree and self.scope.precedents:
            name = made_calls.signalling(self._child, self._subject)
            found = await rewound.compare(self, name, self._fingerprints(), Effect.ONCE)
            if step := await rewound.approval(self, "child.signal", self._arguments(), found.prompt):
                return step
            if found.done:
                return self.log.encode(CHILD_SIGNALLED({**self._messaged(), "recorded": found.done.source}))
        # A run takes one cancel, whoever sends it.
        id = CANCEL if self._subject == CANCEL else self.log.derive_id("sig_", self.key)
        message = self.log.store.message(self._child, self._subject, self._data, id)
        changes = Changes(deliver=(message,))
        if self._leaves_tree and self.log.values.fixes:  # a worker of format 1 would not know the event
            intent: ChildMessaging = {
                "key": self.key,
                "deed": made_calls.signalling(self._child, self._subject),
                "shown": self._shown(),
                "fingerprints": self._fingerprints(),
            }
            changes.events = [self.log.encode(CHILD_MESSAGING(intent))]
        return Write(changes, self._sent)

    async def _sent(self, verdict: Verdict) -> PendingEvent | None:
        if not verdict.ok:
            return None
        sent = CHILD_CANCELLING if self._subject == CANCEL else CHILD_SIGNALLED
        return self.log.encode(sent(self._messaged()))

    def _messaged(self) -> ChildMessaged:
        messaged: ChildMessaged = {"key": self.key, "child": self._child, "subject": self._subject}
        if self._leaves_tree:
            messaged["shown"] = self._shown()
            messaged["fingerprints"] = self._fingerprints()
        return messaged

    def _shown(self) -> str:
        return describe_call("signal", self.log.store.codec.plain(self._arguments()))

    def _arguments(self) -> Data:
        return {"run": self._child, "name": self._subject.removeprefix(SIGNAL), **self._data}

    def _fingerprints(self) -> list[str]:
        return self.log.progress.generated.fingerprints(self.log.store.codec, "signal", self._arguments())

    def value(self, event: DecodedEvent) -> None:
        rewound.raise_if_denied(event)
