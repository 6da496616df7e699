"""Work that a caller put off stops once they could no longer ask for it."""

import pytest

import perdure
from perdure import Caller, Context, Trust, workflow
from perdure.capabilities import Cron
from perdure.serving import Gateway, Identity, Inbound
from perdure.testing import settle
from tests.capabilities.obedient import obedient
from tests.capabilities.test_cron import Starts, add, wait
from tests.serving.test_channels import Paper, serving
from tests.support.waiting import eventually

DAY, DAILY = 86_400, add(cron="0 9 * * *")
MANAGER = Caller("mia", roles=["manager"])


@workflow
async def hands_over(ctx: Context, text: str) -> None:
    await ctx.start("assistant", text, thread="elsewhere", detach=True)


@workflow
async def announces(ctx: Context, text: str) -> None:
    await ctx.publish("news", text)


@pytest.fixture
def starts():
    return Starts()


@pytest.fixture
async def rt(clock, starts):
    agents = [obedient(Cron(), middleware=[starts]), hands_over, announces]
    async with perdure.connect("memory://", agents=agents, clock=clock, settings={"poll": 0.02}) as rt:
        yield rt


async def signed_in(rt, caller, **options):
    gateway = Gateway(rt)
    secret, _ = await gateway.tokens.issue(Identity("default", caller), **options)
    return gateway.session(await gateway.authenticate(secret), "http")


async def revoke(rt, session):
    assert await Gateway(rt).tokens.revoke(session.identity.token_id)


@pytest.mark.parametrize("agent", ["assistant", "hands_over", "announces"])
async def test_a_schedule_stops_when_the_token_behind_it_expires(rt, clock, starts, agent):
    await rt.follow("assistant", "news")
    await (await signed_in(rt, MANAGER, expires=DAY + 1)).call("runs.start", agent=agent, input=DAILY)
    await settle(rt)
    for _ in range(3):
        await wait(rt, clock, DAY)
    assert len(starts.due) == 1 and await rt.schedules() == []


@pytest.mark.parametrize(
    ("successor", "runs"),
    [
        (MANAGER, 2),
        (Caller("mia"), 0),
        (Caller("mia", "public", ["manager"]), 0),
        (Caller("bob", "owner"), 0),
    ],
)
async def test_a_schedule_outlives_its_token_only_under_one_as_strong(rt, clock, starts, successor, runs):
    first = await signed_in(rt, MANAGER)
    await first.call("runs.start", agent="assistant", input=DAILY)
    await settle(rt)
    await signed_in(rt, successor)
    await revoke(rt, first)
    for _ in range(2):
        await wait(rt, clock, DAY)
    assert len(starts.due) == runs


async def test_revoking_stops_delayed_runs_and_all_the_users_schedules_but_not_the_applications(rt, clock):
    user, owner = await signed_in(rt, MANAGER), await signed_in(rt, Caller("owner", "owner"))
    await user.call("runs.start", agent="assistant", input="Later", id="delayed", delay=60)
    await owner.call("schedules.set", name="by token", agent="assistant", input="Go", cron="0 9 * * *")
    await rt.schedule("for mia", "assistant", "Go", cron="0 9 * * *", caller=MANAGER)
    await rt.schedule("ours", "assistant", "Go", cron="0 9 * * *")
    for session in (user, owner):
        await revoke(rt, session)
    await wait(rt, clock, DAY)
    assert [each.name for each in await rt.schedules()] == ["ours"]
    ran = {each.id.partition("@20")[0]: each.status for each in await rt.runs()}
    assert ran == {"ours": "completed", "@mia~delayed": "cancelled"}


@pytest.mark.parametrize(
    ("users", "groups", "left"),
    [
        ({"1": Trust.OWNER, "2": Trust.USER}, {"-5"}, 3),
        ({"1": Trust.OWNER}, {"-5"}, 1),
        ({"1": Trust.USER, "2": Trust.USER}, {"-5"}, 2),
        ({"1": Trust.OWNER, "2": Trust.USER}, set(), 2),
    ],
)
async def test_a_schedule_stops_when_a_channel_no_longer_lists_it(rt, clock, starts, users, groups, left):
    paper = Paper()
    paper.agent, paper.groups = "assistant", {"-5"}
    async with serving(rt, paper):
        for chat, user in [("1", "1"), ("2", "2"), ("-5", "2")]:
            paper.events.put_nowait(Inbound("1", chat, user, DAILY))

        async def all_made():
            return len(await rt.schedules()) == 3

        await eventually(all_made)
    paper.users, paper.groups = users, groups
    async with serving(rt, paper):
        await wait(rt, clock, DAY)
    assert len(starts.due) == len(await rt.schedules()) == left
    assert all(meta.in_group == (":-5:" in meta.thread) for meta in starts.due)
