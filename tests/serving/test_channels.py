"""The gateway's delivery, through a channel that is a queue and a list."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perdure
from perdure import Context, workflow
from perdure.fabric.internals import RuntimeInternals
from perdure.fabric.storage.register import RecordSet
from perdure.kernel import Trust
from perdure.serving import ChannelError, Inbound, Outbound, create_app
from perdure.serving.channels import wording
from perdure.serving.gateway.delivery import lease
from perdure.testing import ManualClock
from tests.support.waiting import eventually


@asynccontextmanager
async def serving(rt, channel):
    app = create_app(rt, channels=[channel])
    async with app.router.lifespan_context(app):
        yield


class Paper:
    name, account, agent, tenant, groups, max_text = "paper", "pad", "shout", "default", frozenset(), 100

    def __init__(self, room=1000):
        self.users = {"1": Trust.OWNER, "2": Trust.USER}
        self.events, self.sent, self.connected, self.room = asyncio.Queue(), [], False, room

    @asynccontextmanager
    async def connect(self):
        self.connected = True
        try:
            yield
        finally:
            self.connected = False

    async def receive(self):
        while True:
            yield await self.events.get()

    async def send(self, chat, message):
        if len(self.sent) >= self.room:
            self.refused = True
            raise ChannelError("Full.")
        self.sent.append(message.text)
        return str(len(self.sent))

    def write(self, id, text, user="1"):
        self.events.put_nowait(Inbound(str(id), user, user, text))


@workflow
async def shout(ctx: Context, text: str) -> str:
    return text.upper()


async def test_one_replica_serves_and_the_next_goes_on_in_the_middle_of_an_answer(connect):
    first, second = Paper(room=2), Paper()
    async with connect(shout) as rt, connect(shout) as other, AsyncExitStack() as replica:
        await replica.enter_async_context(serving(rt, first))
        await eventually(lambda: first.connected)
        async with serving(other, second):
            first.write(1, "hi", "2")
            first.write(2, "a" * 100 + "b" * 100 + "c", "2")
            await eventually(lambda: hasattr(first, "refused"))
            assert not second.connected
            await replica.aclose()
            second.write(1, "hi", "2")
            second.write(3, "bye", "2")
            await eventually(lambda: "BYE" in second.sent)
        assert len(await rt.runs()) == 3
    assert (first.sent, second.sent) == (["HI", "A" * 100], ["B" * 100, "C", "BYE"])


@pytest.mark.slow
async def test_a_replica_whose_lease_is_taken_stops_and_comes_back_when_that_lapses(monkeypatch):
    monkeypatch.setattr(lease, "LEASE", 1)
    paper = Paper()
    async with perdure.connect("memory://", agents=[shout]) as rt, serving(rt, paper):
        await eventually(lambda: paper.connected)
        shelf = RecordSet(RuntimeInternals(rt).store, "default", "channel")
        assert await shelf.put("paper:pad", {"held": True}, await shelf.get("paper:pad"))
        await eventually(lambda: not paper.connected)
        paper.write(1, "back")
        assert await eventually(lambda: paper.sent) == ["BACK"]


async def test_scheduled_and_delayed_answers_arrive_once_however_long_the_gateway_was_away():
    clock, paper, thread = ManualClock(), Paper(), "paper:pad:1"
    async with perdure.connect("memory://", agents=[shout], clock=clock, settings={"poll": 0.01}) as rt:
        async with serving(rt, paper):
            await rt.start(shout, "late", thread=thread, delay=30 * 86400)
            paper.write(1, "first")
            await eventually(lambda: paper.sent)
            await clock.advance(86400)
            await rt.schedule("daily", shout, "news", cron="0 9 * * *", thread=thread)
            await clock.advance(86400)
            await eventually(lambda: "NEWS" in paper.sent)
            await rt.unschedule("daily")
        for number in range(25):
            await rt.run(shout, str(number), thread=thread)
        await clock.advance(40 * 86400)
        async with serving(rt, paper):
            await eventually(lambda: "LATE" in paper.sent)
            paper.write(2, "last")
            await eventually(lambda: "LAST" in paper.sent)
    assert paper.sent == ["FIRST", "NEWS", *map(str, range(25)), "LATE", "LAST"]


async def test_a_message_that_is_refused_is_answered_and_the_next_is_read():
    paper, limits = Paper(), {"network": {"caller_per_minute": 1}}
    async with (
        perdure.connect("memory://", agents=[shout], settings={"limits": limits}) as rt,
        serving(rt, paper),
    ):
        paper.write(1, "one", "2")
        paper.write(2, "two", "2")
        paper.write(3, "three")
        await eventually(lambda: len(paper.sent) == 3)
    assert {"ONE", "THREE"} < set(paper.sent) and any("send it again" in each for each in paper.sent)


async def test_a_channel_given_twice_or_for_an_unknown_agent_is_an_error_at_once():
    async with perdure.connect("memory://", agents=[shout]) as rt:
        with pytest.raises(perdure.ConfigError, match="given twice"):
            create_app(rt, channels=[Paper(), Paper()])
        paper = Paper()
        paper.agent = "whisper"
        with pytest.raises(perdure.ConfigError, match="whisper"):
            create_app(rt, channels=[paper])


@given(st.text("ab \n😀\ud800", max_size=120), st.integers(8, 30))
@pytest.mark.slow
def test_splitting_loses_no_word_and_keeps_the_buttons_for_the_end(text, limit):
    parts = wording.split(Outbound(text, [("Yes", "y")]), limit)
    assert all(each.text.strip() and len(each.text.encode("utf-16-le")) <= 2 * limit for each in parts)
    assert "".join("".join(each.text for each in parts).split()) == "".join(text.split()).replace(
        "\ud800", "\ufffd"
    )
    assert [bool(each.buttons) for each in parts] == [each is parts[-1] for each in parts]


def test_a_request_that_is_too_long_to_show_has_no_buttons():
    parts = wording.split(Outbound("x" * 10_000, [("Approve", "a")]), 100)
    assert (len(parts), parts[-1]) == (wording.MAX_PARTS, Outbound(wording.CUT))
