"""A workflow's message to a topic."""

from functools import partial
from typing import Any

from perdure.fabric.commands import topics
from perdure.fabric.commands.origin import Origin
from perdure.fabric.engine.effects import rewound
from perdure.fabric.engine.effects.base import Action, BaseEffect, Next
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log import made_calls
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.events import (
    TOPIC_PUBLISHED,
    TOPIC_PUBLISHING,
    DecodedEvent,
    TopicPublished,
    TopicPublishing,
)
from perdure.fabric.log.wording import describe_call
from perdure.fabric.storage.store import Data
from perdure.kernel.core.identity import TopicId
from perdure.kernel.tools.tool import Effect


class Publish(BaseEffect):
    """The publication's id is derived from the key, so after a crash it is simply made again."""

    def __init__(self, scope: RunScope, key: str, topic: str, payload: Any) -> None:
        super().__init__(scope, key)
        self._topic = topic
        self._payload = payload

    def __str__(self) -> str:
        return f"publish({self._topic!r})"

    async def prepare(self) -> Next:
        log = self.log
        id = log.derive_id("pub_", self.key)
        if self.scope.precedents:
            fingerprints = [*self._fingerprints(), *made_calls.by_key(self.key)]
            found = await rewound.compare(
                self, made_calls.publishing(self._topic), fingerprints, Effect.IDEMPOTENT
            )
            if step := await rewound.approval(self, "ctx.publish", self._arguments(), found.prompt):
                return step
            if found.done and found.outcome:
                published = self._published(found.outcome["followers"])
                return log.encode(TOPIC_PUBLISHED({**published, "recorded": found.done.source}))
            if found.unfinished:
                id = found.unfinished.idempotency_key
        # A worker of format 1 may yet take its own run, and would not know the intent.
        return Action(
            partial(self._publish, id), partial(self._record_intent, id) if log.values.fixes else None
        )

    def _arguments(self) -> Data:
        return {"topic": self._topic, "payload": self._payload}

    def _fingerprints(self) -> list[str]:
        return self.log.progress.generated.fingerprints(self.log.store.codec, "publish", self._arguments())

    def _record_intent(self, id: str) -> bool:
        intent: TopicPublishing = {
            "key": self.key,
            "call": str(self),
            "topic": self._topic,
            "id": id,
            "shown": describe_call("publish", self.log.store.codec.plain(self._arguments())),
            "fingerprints": self._fingerprints(),
        }
        self.log.record(TOPIC_PUBLISHING(intent))
        return True

    async def _publish(self, id: str) -> PendingEvent:
        log = self.log
        followers = await topics.publish(
            log.store,
            TopicId(log.run.tenant, self._topic),
            self._payload,
            id,
            self.scope.meta.caller,
            Origin.of(log.progress.start),
        )
        if answers := self.scope.services.recorded:  # its own database has no followers
            followers = answers.followers(log, self.key, self._topic)
        return log.encode(TOPIC_PUBLISHED(self._published(followers)))

    def _published(self, followers: int) -> TopicPublished:
        return {"key": self.key, "call": str(self), "topic": self._topic, "followers": followers}

    def value(self, event: DecodedEvent) -> int:
        rewound.raise_if_denied(event)
        return int(event.data["followers"])
