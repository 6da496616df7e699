"""`FollowGraph`."""

import asyncio
from dataclasses import replace

from perdure.kernel.core.identity import AgentId, TopicId
from perdure.kernel.runtime.backend import Backend
from perdure.testing.conformance.driver import (
    AGENT,
    ALL,
)
from perdure.testing.conformance.names import NAMES

NEWS = TopicId("tenant", "news")
ANN = AgentId("tenant", AGENT, "ann")
BOB = AgentId("tenant", AGENT, "bob")


async def _followers(
    backend: Backend, topic: TopicId = NEWS, after: AgentId | None = None, limit: int = ALL
) -> list[AgentId]:
    return list(await backend.follows.followers(topic, after, limit))


class FollowGraphChecks:
    async def test_following_twice_is_following_once(self, backend: Backend) -> None:
        await asyncio.gather(*(backend.follows.follow(ANN, "news") for _ in range(8)))
        assert await _followers(backend) == [ANN]
        await backend.follows.unfollow(ANN, "news")
        await backend.follows.unfollow(ANN, "news")
        assert await _followers(backend) == []

    async def test_a_follower_leaves_one_topic_or_every_topic(self, backend: Backend) -> None:
        topics = [TopicId("tenant", name) for name in "abc"]
        for topic in topics:
            await backend.follows.follow(ANN, topic.name)
            await backend.follows.follow(BOB, topic.name)
        await backend.follows.unfollow(ANN, "b")
        assert [await _followers(backend, topic) for topic in topics] == [[ANN, BOB], [BOB], [ANN, BOB]]
        await backend.follows.unfollow(ANN, None)
        assert [await _followers(backend, topic) for topic in topics] == [[BOB]] * 3

    async def test_a_follower_without_a_key_is_one_of_its_own(self, backend: Backend) -> None:
        keyless = replace(ANN, key="")
        await backend.follows.follow(ANN, "news")
        await backend.follows.follow(keyless, "news")
        assert await _followers(backend) == [keyless, ANN]
        assert await _followers(backend, after=keyless) == [ANN]
        await backend.follows.unfollow(keyless, None)
        assert await _followers(backend) == [ANN]

    async def test_followers_are_paged_in_order(self, backend: Backend) -> None:
        followers = [AgentId("tenant", name, key) for name in NAMES for key in ("a", "B")]
        for follower in followers:
            await backend.follows.follow(follower, "news")
        followers.sort()
        assert await _followers(backend) == followers
        await backend.follows.unfollow(followers[2], "news")
        assert await _followers(backend, after=followers[2], limit=4) == followers[3:7]
        assert await _followers(backend, after=followers[-1]) == []

    async def test_a_topic_belongs_to_one_tenant(self, backend: Backend) -> None:
        await backend.follows.follow(ANN, "news")
        assert await _followers(backend, TopicId("stranger", "news")) == []
        for topic in ("news", None):
            await backend.follows.unfollow(replace(ANN, tenant="stranger"), topic)
        assert await _followers(backend) == [ANN]
