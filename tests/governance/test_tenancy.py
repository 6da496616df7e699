"""A second tenant calls every public method with the first one's names and ids."""

import copy
from collections.abc import AsyncIterator
from types import SimpleNamespace

import pytest

import perdure
from perdure import Agent, InvalidInput, RequestNotFound, Run, RunNotFound, Runtime
from perdure.fabric.views.audit import Verification
from perdure.testing import ScriptedModel, call, record
from tests.support.waiting import logged, reaches


@perdure.tool(approval=True)
def pay() -> str:
    """Pay."""
    return "paid"


@perdure.tool
def wire() -> str:
    """Wire."""
    raise perdure.OutcomeUnknown("The line dropped.")


@perdure.workflow
async def asker(ctx, _: str) -> str:
    return await ctx.ask("Which?")


chat = Agent("chat", model=ScriptedModel(["secret"]))
payer = Agent("payer", model=ScriptedModel([call("pay")]), tools=[pay])
wirer = Agent("wirer", model=ScriptedModel([call("wire")]), tools=[wire])

# What each call gives or raises, for the stranger's runtime and the first tenant's things.
RUNTIME = {
    "get": (lambda rt, its: rt.get(its.done.id), RunNotFound),
    "runs": (lambda rt, its: rt.runs(), []),
    "resume_all": (lambda rt, its: rt.resume_all(), perdure.Batch((), {}, False, None)),
    "cancel_all": (lambda rt, its: rt.cancel_all(caller="owner"), perdure.Batch((), {}, False, None)),
    "briefing": (lambda rt, its: rt.briefing(its.approval), RequestNotFound),
    "requests": (lambda rt, its: rt.requests(), []),
    "approve": (lambda rt, its: rt.approve(its.approval), RequestNotFound),
    "deny": (lambda rt, its: rt.deny(its.approval), RequestNotFound),
    "answer": (lambda rt, its: rt.answer(its.question, "this"), RequestNotFound),
    "resolve": (lambda rt, its: rt.resolve(its.doubt, "done"), RequestNotFound),
    "history": (lambda rt, its: rt.history(chat, "t"), []),
    "tasks": (lambda rt, its: rt.tasks(chat, "t"), []),
    "fork": (lambda rt, its: rt.fork(chat, "t", at=its.message, to="copy"), InvalidInput),
    "publish": (lambda rt, its: rt.publish("news", "hello"), 0),
    "unfollow": (lambda rt, its: rt.unfollow(chat, "news"), None),
    "follow": (lambda rt, its: rt.follow(chat, "news", thread="other"), None),
    "dead_letters": (lambda rt, its: rt.dead_letters(), []),
    "schedules": (lambda rt, its: rt.schedules(), []),
    "unschedule": (lambda rt, its: rt.unschedule("yearly"), False),
    "schedule": (lambda rt, its: rt.schedule("yearly", payer, "mine", cron="0 0 2 1 *"), None),
    "pauses": (lambda rt, its: rt.pauses(), []),
    "unpause": (lambda rt, its: rt.unpause(asker), False),
    "pause": (lambda rt, its: rt.pause(wirer), None),
    "delete": (lambda rt, its: rt.delete(chat, "t"), 0),
    "forget": (lambda rt, its: rt.forget("alice"), 0),
    "prune": (lambda rt, its: rt.prune(older_than=0), 0),
    "tenants": (lambda rt, its: rt.tenants(), perdure.NotAllowed),
    "health": (lambda rt, its: rt.health(), {}),
    "verify": (lambda rt, its: rt.verify(), Verification(0, 0, ())),
    "stats": (lambda rt, its: counted(rt), (0, 0, 0)),
    "via": (lambda rt, its: rt.via("http").runs(), []),
    # The script has one reply, so this works only on a thread that is empty.
    "run": (lambda rt, its: rt.run(chat, "mine", id=its.done.id, thread="t"), "secret"),
    "start": (lambda rt, its: interrupt(rt, its), "mine"),
}
NOT_A_TENANTS = {
    "policies": "Workers serve every tenant.",
    "retire_policy": "It is refused to a tenant.",
    "tenant": "It chooses the tenant.",
    "serve": "It waits for a signal to the process.",
    "aclose": "It closes the process's connections.",
}

RUN = {
    "state": (lambda run: run.state(), RunNotFound),
    "wait": (lambda run: run.wait(), RunNotFound),
    "result": (lambda run: run.result(), RunNotFound),
    "signal": (lambda run: run.signal("go"), RunNotFound),
    "cancel": (lambda run: run.cancel(force=True), RunNotFound),
    "resume": (lambda run: run.resume(), RunNotFound),
    "rewind": (lambda run: run.rewind(to=1), RunNotFound),
    "events": (lambda run: run.events(), RunNotFound),
    "stream": (lambda run: run.stream(), RunNotFound),
    "unread": (lambda run: run.unread(), []),
    "prompt": (lambda run: run.prompt(1), RunNotFound),
    "evidence": (lambda run: run.evidence(), RunNotFound),
}


async def interrupt(rt, its):
    run = await rt.start(payer, "mine", id=its.paying.id, thread="t", busy="interrupt")
    return (await logged(run))[0].data["input"]


async def counted(rt):
    found = await rt.stats()
    return found.runs, found.steps_per_run.count, found.context_size.count


def public(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


def test_every_public_method_is_walked():
    assert public(Runtime) == {*RUNTIME, *NOT_A_TENANTS}
    assert public(Run) == set(RUN)


async def outcome(attempt):
    try:
        return [each async for each in attempt] if isinstance(attempt, AsyncIterator) else await attempt
    except perdure.PerdureError as error:
        return type(error)


async def settled_in(rt):
    done = await rt.start(chat, "private", thread="t")
    await done.result()
    paying, *others = [await rt.start(each, "private", thread="t") for each in (payer, asker, wirer)]
    approval, question, doubt = [(await run.wait()).requests[0].id for run in (paying, *others)]
    dropped = await rt.start(chat, "private", delay=3600)
    for run in (paying, dropped):
        await run.signal("unread", "private")
    await dropped.cancel()
    await reaches(dropped, "cancelled")
    await rt.pause(asker)
    await rt.follow(chat, "news")
    await rt.schedule("yearly", chat, "private", cron="0 0 1 1 *")
    message = (await rt.history(chat, "t"))[-1].id
    return SimpleNamespace(
        done=done, paying=paying, approval=approval, question=question, doubt=doubt, message=message
    )


async def everything(rt):
    runs = [await rt.get(each.id) for each in await rt.runs()]
    return {
        "runs": [(run.id, await logged(run), await run.unread()) for run in runs],
        "requests": await rt.requests(),
        "history": await rt.history(chat, "t"),
        "dead letters": await rt.dead_letters(),
        "pauses": await rt.pauses(),
        "schedules": await rt.schedules(),
        "stats": all(await counted(rt)),
    }


@pytest.mark.parametrize(("first", "second"), [("default", "other"), ("other", "default")])
async def test_a_second_tenant_sees_and_changes_nothing_of_the_first(connect, clock, first, second):
    async with connect(chat, payer, asker, wirer, clock=clock) as rt:
        owner, stranger = rt.tenant(first), rt.tenant(second)
        its = await settled_in(owner)

        # `get` gives the stranger no handle on these runs, so one of its own is pointed at them.
        own = await stranger.start(chat, "mine", thread="gone")
        await own.result()
        await stranger.delete(chat, "gone")
        handles = [copy.copy(own), copy.copy(own)]
        handles[0].id, handles[1].id = its.done.id, its.paying.id
        await clock.advance(1)
        before = await everything(owner)
        assert all(before.values())

        for name, (attempt, expected) in RUN.items():
            for handle in handles:
                assert await outcome(attempt(handle)) == expected, name
        assert await outcome(record(handles[0])) is RunNotFound
        for name, (attempt, expected) in RUNTIME.items():
            assert await outcome(attempt(stranger, its)) == expected, name

        assert await everything(owner) == before
        assert await owner.publish("news", "hello") == 1


@pytest.mark.parametrize(
    "settings", [{}, {"encryption_key": "0123456789abcdef" * 4}], ids=["plain", "sealed"]
)
async def test_only_the_runtime_that_connect_gave_lists_the_tenants(connect, monkeypatch, settings):
    monkeypatch.setattr("perdure.fabric.storage.store.TENANTS_PAGE", 2)
    async with connect(worker=False, settings=settings) as rt:
        assert await rt.tenants() == []
        for name in ("shop", "é", "default", "Zoo", "shop"):
            await rt.tenant(name).start("chat", "hello")
        assert await rt.tenants() == ["Zoo", "default", "shop", "é"]
        for view in (rt.tenant("default"), rt.via("http"), rt.via("http").tenant("default")):
            with pytest.raises(perdure.NotAllowed, match="without tenant"):
                await view.tenants()
