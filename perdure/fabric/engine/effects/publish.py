"""A workflow's message to a topic."""

from typing import TYPE_CHECKING, Any

from perdure.fabric.dispatch import topics
from perdure.fabric.dispatch.origin import Origin
from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.log.changes import Draft
from perdure.fabric.log.ledger import Fact
from perdure.fabric.log.patience import retrying
from perdure.kernel.core.identity import TopicId
from perdure.kernel.messaging.events import EventKind as Kind

if TYPE_CHECKING:
    from perdure.fabric.engine.execution import Execution


class Publish(Effect):
    """It is idempotent, so after a crash it is simply performed again."""

    def __init__(self, execution: "Execution", key: str, topic: str, payload: Any) -> None:
        super().__init__(execution, key)
        self._topic, self._payload = topic, payload

    def __str__(self) -> str:
        return f"publish({self._topic!r})"

    async def perform(self) -> Draft:
        log, meta = self.log, self.execution.meta
        await log.commit()
        await self.proceed()
        topic, id = TopicId(meta.tenant, self._topic), log.name("pub_", self.key)
        origin = Origin.of(log.ledger.start)
        followers = await retrying(
            lambda: topics.publish(log.store, topic, self._payload, id, meta.caller, origin)
        )
        data = {"key": self.key, "call": str(self), "topic": self._topic, "followers": followers}
        return log.draft(Kind.TOPIC_PUBLISHED, data)

    def value(self, fact: Fact) -> int:
        return int(fact.data["followers"])
