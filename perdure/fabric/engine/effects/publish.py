"""A workflow's message to a topic."""

from typing import Any

from perdure.fabric.commands import topics
from perdure.fabric.commands.origin import Origin
from perdure.fabric.engine.effects.base import Action, BaseEffect, Next
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.events import TOPIC_PUBLISHED, DecodedEvent
from perdure.kernel.core.identity import TopicId


class Publish(BaseEffect):
    """The publication's id is derived from the key, so after a crash it is simply made again."""

    def __init__(self, scope: RunScope, key: str, topic: str, payload: Any) -> None:
        super().__init__(scope, key)
        self._topic = topic
        self._payload = payload

    def __str__(self) -> str:
        return f"publish({self._topic!r})"

    async def prepare(self) -> Next:
        return Action(self._publish)

    async def _publish(self) -> PendingEvent:
        log = self.log
        followers = await topics.publish(
            log.store,
            TopicId(log.run.tenant, self._topic),
            self._payload,
            log.derive_id("pub_", self.key),
            self.scope.meta.caller,
            Origin.of(log.progress.start),
        )
        if answers := self.scope.services.recorded:  # its own database has no followers
            followers = answers.followers(log, self.key, self._topic)
        return log.encode(
            TOPIC_PUBLISHED(
                {"key": self.key, "call": str(self), "topic": self._topic, "followers": followers}
            )
        )

    def value(self, event: DecodedEvent) -> int:
        return int(event.data["followers"])
