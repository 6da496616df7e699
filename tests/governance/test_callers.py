"""Two callers choose the same names, through `via` and at a gateway."""

import asyncio

import pytest

import perdure
from perdure import Agent, Caller, InvalidInput, NotAllowed, RunNotFound, Runtime
from perdure.capabilities import Graph, Memories
from perdure.serving import Gateway, Identity
from perdure.serving.gateway.errors import NotFound
from perdure.testing import FunctionModel, ScriptedModel, settle
from tests.capabilities.obedient import obedient, order
from tests.governance.test_tenancy import asker, outcome, public

ALICE, BOB = Caller("alice"), Caller("bob")
DAILY = "0 9 * * *"

echo = Agent("echo", model=FunctionModel(lambda said: "+".join(m.text for m in said if m.role == "user")))


@pytest.fixture
async def rt(clock):
    async with perdure.connect("memory://", agents=[echo, asker], clock=clock) as rt:
        yield rt


@pytest.mark.parametrize("input", ["secret", "a guess"])
@pytest.mark.parametrize("busy", ["queue", "reject", "steer", "interrupt"])
async def test_another_callers_id_is_refused_whatever_the_input(rt, busy, input):
    web = rt.via("http")
    await web.run(echo, "secret", id="1", caller=ALICE)
    with pytest.raises(NotAllowed, match="another caller's"):
        await web.start(echo, input, id="1", thread="bobs", busy=busy, caller=BOB)
    assert await web.run(echo, "secret", id="1", caller=ALICE) == "secret"


@pytest.mark.parametrize(
    "how", [{"busy": each} for each in ("queue", "reject", "steer", "interrupt")] + [{"delay": 5}]
)
@pytest.mark.parametrize("begun", ["through via", "in process", "by the owner"])
async def test_another_callers_thread_is_refused(rt, how, begun):
    first = rt.via("http") if begun == "through via" else rt
    theirs = await first.start(echo, "a", thread="t", delay=60, caller=None if "owner" in begun else ALICE)
    for stranger in (BOB, Caller("owner")):
        with pytest.raises(NotAllowed, match="shared_threads"):
            await rt.via("http").start(echo, "b", thread="t", caller=stranger, **how)
    assert [(each.id, each.status) for each in await rt.runs()] == [(theirs.id, "queued")]


async def test_of_callers_who_begin_a_thread_at_once_one_gets_it(connect):
    async with connect(echo) as rt:
        callers = [Caller(f"user-{number % 4}") for number in range(8)]
        starts = [rt.via("http").run(echo, each.id, thread="t", caller=each) for each in callers]
        answers = [each for each in await asyncio.gather(*map(outcome, starts)) if each is not NotAllowed]
        assert len(answers) == 2 and len(set("+".join(answers).split("+"))) == 1
        await rt.delete(echo, "t")
        assert await rt.via("http").run(echo, "fresh", thread="t", caller=BOB) == "fresh"


async def test_a_thread_stays_its_callers_whoever_else_writes_to_it_and_so_does_its_fork(rt):
    web = rt.via("http")
    await web.run(echo, "a", thread="t", caller=ALICE)
    await web.run(echo, "b", thread="t", caller=Caller("boss", "owner"))
    await rt.follow(echo, "news", thread="t")
    await web.publish("news", "c", caller=BOB)
    await settle(rt)
    await web.fork(echo, "t", at=(await rt.history(echo, "t"))[1].id, to="copy")
    for thread, view in [(t, v) for t in ("t", "copy") for v in (web, rt.via("http", shared_threads=True))]:
        with pytest.raises(NotAllowed):
            await view.start(echo, "x", thread=thread, caller=BOB)
    assert await web.run(echo, "d", thread="t", caller=ALICE) == "a+b+c+d"
    assert await web.run(echo, "d", thread="copy", caller=ALICE) == "a+d"


async def test_names_that_a_gateway_or_a_child_would_use_cannot_be_taken(rt):
    web = rt.via("http", caller=BOB)
    for options in ({"id": "@alice~1"}, {"thread": "@alice~help"}):
        with pytest.raises(NotAllowed):
            await web.start(echo, "x", **options)
    with pytest.raises(InvalidInput, match="child"):
        await web.start(echo, "x", thread="help > echo/notes")


async def test_schedules_and_publications_are_kept_apart(rt, clock):
    web = rt.via("http")
    await web.schedule("daily", echo, "a", cron=DAILY, caller=ALICE)
    await web.schedule("early", echo, "b", cron=DAILY, thread="later", caller=BOB)
    await web.run(echo, "a", thread="later", caller=ALICE)
    for name, thread in [("daily", None), ("other", "later")]:
        with pytest.raises(NotAllowed):
            await web.schedule(name, echo, "b", cron=DAILY, thread=thread, caller=BOB)
    await clock.advance(86_400)
    await settle(rt)
    assert len(await rt.runs()) == 2 and len(await rt.history(echo, "later")) == 2
    await rt.follow(echo, "news")
    for caller in (ALICE, BOB, BOB):
        await web.publish("news", caller.id, id="1", caller=caller)
    assert len(await rt.runs()) == 4


async def test_a_shared_thread_is_open_to_all_and_gets_nobodys_memories():
    agent = obedient(Memories(), Graph())
    async with perdure.connect("memory://", agents=[agent, echo]) as rt:
        room = rt.via("http", shared_threads=True)
        await room.run(echo, "a", thread="room", caller=ALICE)
        assert await room.run(echo, "b", thread="room", caller=BOB) == "a+b"
        await rt.run(agent, order("memory_store", text="Likes kumquats"), caller=ALICE)
        for asked in (order("memory_recall", query="kumquats"), order("graph_neighbours", name="alice")):
            assert "closed in a group" in await room.run(agent, asked, thread="room", caller=ALICE)


# What each call gives or raises, for Bob's runtime and Alice's things.
AS_BOB = {
    "get": (lambda rt, its: rt.get("done"), RunNotFound),
    "runs": (lambda rt, its: rt.runs(agent=echo, thread="t"), NotAllowed),
    "requests": (lambda rt, its: rt.requests(), []),
    "answer": (lambda rt, its: rt.answer(its["question"], "this"), NotAllowed),
    **{
        name: (lambda rt, its, name=name: getattr(rt, name)(its["question"], by=ALICE), NotAllowed)
        for name in ("approve", "deny")
    },
    "briefing": (lambda rt, its: rt.briefing(its["question"]), NotAllowed),
    "resolve": (lambda rt, its: rt.resolve(its["question"], "done", by=ALICE), NotAllowed),
    "history": (lambda rt, its: rt.history(echo, "t"), NotAllowed),
    "tasks": (lambda rt, its: rt.tasks(echo, "t"), NotAllowed),
    "fork": (lambda rt, its: rt.fork(echo, "t", at="done/input", to="copy"), NotAllowed),
    "publish": (lambda rt, its: rt.publish("news", "x", caller=ALICE), NotAllowed),
    "follow": (lambda rt, its: rt.follow(echo, "news", thread="bobs"), NotAllowed),
    "unfollow": (lambda rt, its: rt.unfollow(echo, "news"), NotAllowed),
    "schedule": (lambda rt, its: rt.schedule("daily", echo, "x", cron=DAILY), NotAllowed),
    "schedules": (lambda rt, its: rt.schedules(), []),
    "unschedule": (lambda rt, its: rt.unschedule("daily"), False),
    "delete": (lambda rt, its: rt.delete(echo, "t"), NotAllowed),
    "forget": (lambda rt, its: rt.forget("alice"), NotAllowed),
    "retire_policy": (lambda rt, its: rt.retire_policy("finance"), NotAllowed),
    "prune": (lambda rt, its: rt.prune(older_than=0), NotAllowed),
    **{
        name: (lambda rt, its, name=name: getattr(rt, name)(), NotAllowed)
        for name in ("dead_letters", "health", "verify", "stats", "policies", "tenants")
    },
    **{
        name: (lambda rt, its, name=name: getattr(rt, name)(agent=echo), NotAllowed)
        for name in ("resume_all", "cancel_all", "pause", "unpause")
    },
    "pauses": (lambda rt, its: rt.pauses(), NotAllowed),
    "run": (lambda rt, its: rt.run(echo, "secret", id="done"), NotAllowed),
    "start": (lambda rt, its: rt.start(echo, "x", caller=ALICE), NotAllowed),
    "via": (lambda rt, its: rt.via("other").runs(), NotAllowed),
    "tenant": (lambda rt, its: rt.tenant("default").get("done"), RunNotFound),
}


async def test_a_runtime_for_one_caller_reaches_nothing_of_anothers(rt):
    assert public(Runtime) - {"serve", "aclose"} == set(AS_BOB)
    alice, bob = (rt.via("http", caller=each) for each in (ALICE, BOB))
    await alice.run(echo, "secret", id="done", thread="t")
    await alice.schedule("daily", echo, "secret", cron=DAILY)
    its = {"question": (await (await alice.start(asker, "secret")).wait()).requests[0].id}
    for name, (attempt, expected) in AS_BOB.items():
        assert await outcome(attempt(bob, its)) == expected, name
    assert await (await alice.get("done")).result() == "secret"
    assert [each.id for each in await alice.runs(agent=echo, thread="t")] == ["done"]
    assert [each.caller for each in await alice.schedules()] == ["alice"]
    await alice.fork(echo, "t", at="done/input", to="copy")
    assert [each.text for each in await alice.history(echo, "copy")] == ["secret"]


async def offered(gateway, tenant, trust):
    session = gateway.session(Identity(tenant, Caller("somebody", trust)), "http")
    names = [each["name"] for each in (await session.call("agents.list"))["items"]]
    for name in {"support", "clerk"} - set(names):
        with pytest.raises(NotFound):
            await session.call("runs.start", agent=name, input="Hi")
    return sorted(names)


async def test_a_gateway_offers_only_the_agents_that_were_named(tmp_path):
    clerk = Agent("clerk", model=ScriptedModel(["Paid."]))
    support, url = (
        Agent("support", model=ScriptedModel(["Hello."]), tools=[clerk]),
        f"sqlite:///{tmp_path}/db",
    )
    async with perdure.connect(url, agents=iter([support])) as rt, perdure.connect(url, worker=False) as bare:
        for who in [("default", "user"), ("default", "public"), ("shop", "owner")]:
            assert await offered(Gateway(rt), *who) == ["support"]
            assert await offered(Gateway(rt, agents=[clerk]), *who) == ["clerk"]
            assert await offered(Gateway(bare), *who) == []
            assert await offered(Gateway(bare, agents=["support"]), *who) == ["support"]
        assert await offered(Gateway(rt), "default", "owner") == ["clerk", "support"]
