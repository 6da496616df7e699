"""The processes that fill a database. Each says "ready", and is then killed.

python -m tests.release.format_1.lives NAME URL
"""

import asyncio
import json
import socket
import sys
from collections import Counter
from datetime import timedelta

import perdure
from perdure import Caller, Context, Supervision, workflow
from perdure.serving import Gateway, Identity
from perdure.testing import ManualClock
from tests.release.format_1 import app
from tests.support.waiting import eventually, reaches

hanging, tries = set(), Counter()
OUTAGES = {"down once": 1, "down twice": 2}
early = ManualClock(app.MADE_AT - timedelta(days=1))


def say(**news):
    print(json.dumps(news), flush=True)


async def world(ctx, what):
    say(effect=[ctx.tenant, ctx.run_id, what, ctx.idempotency_key])
    tries[what] += 1
    if tries[what] <= OUTAGES.get(what, 0):
        raise ConnectionError("It is down.")
    if what == "broken":
        raise ValueError("The van is broken.")
    if what == "hang":
        hanging.add(ctx.run_id)
        await asyncio.Event().wait()


async def start(rt, id, agent, input=None, *, until, **options):
    run = await rt.start(agent, input, id=id, thread=options.pop("thread", id), **options)
    await (eventually(lambda: id in hanging) if until == "hanging" else reaches(run, until))
    return run


async def comes_to(run, *, status=None, asks=None):
    """Time passes meanwhile. `asks` is whom the run's open request is addressed to."""

    async def there():
        await early.advance(1)
        state = await run.state()
        assert state.status == status or not state.status.ended, state
        return state.status == status or next((each for each in state.requests if each.to == asks), None)

    return await eventually(there, 20)


async def earlier(rt):
    """It leaves unfinished runs with long pasts, which replay must read."""
    veteran = await rt.start(app.veteran, 1, id="veteran", caller=app.CAROL)
    for value in ("no number", 5):
        await veteran.signal("count", value)
    await rt.answer((await comes_to(veteran, asks="role:finance")).id, "this", by=app.CAROL)
    await comes_to(veteran, asks="carol")

    relapsing = await rt.start(app.relapsing, id="relapsing", supervision=Supervision(restarts=1))
    await comes_to(relapsing, status="failed")
    await relapsing.resume()
    await comes_to(relapsing)

    steered = await rt.start(app.checker, "Check", id="steered", thread="steered", caller=app.CAROL)
    withdrawn = await comes_to(steered, asks="role:finance")
    await rt.start(app.checker, "Check again", thread="steered", busy="steer", caller=app.CAROL)

    async def asks_again():
        return await comes_to(steered, asks="role:finance") != withdrawn

    await eventually(asks_again)

    stalled = await rt.start(app.reciter, "Stall", id="stalled", thread="interrupted")
    await eventually(lambda: app.UNSTEADY.stalled)
    await stalled.cancel()
    await reaches(stalled, "cancelled")
    await rt.fork(
        app.reciter, "interrupted", at=(await rt.history(app.reciter, "interrupted"))[-1].id, to="forked"
    )
    for id, agent in (
        ("interrupted", app.reciter),
        ("forked", app.reciter),
        ("summarized", app.scholar),
        ("script", app.scripter),
    ):
        await comes_to(
            await rt.start(agent, "Go on", id=id, thread=id, caller=app.CAROL), asks="role:finance"
        )
    await (undoing := await start(rt, "undoing", app.undoing, until="waiting")).cancel("Undo it.")
    await reaches(undoing, "waiting", "timer")
    await start(rt, "diverged", app.edited, until="waiting")

    async def all_are_parked():
        return not await rt.runs(status="running") and not await rt.runs(status="queued")

    await eventually(all_are_parked)


@workflow(name="edited")
async def miswritten(ctx: Context) -> str:
    return await ctx.call(app.ship, "something else")


async def first(rt):
    """It has no audit key, so the databases hold both kinds of chain."""
    await (diverged := await rt.get("diverged")).signal("go", "on")
    await reaches(diverged, "blocked")
    await start(rt, "completed", app.reader, ["What is this?", app.PICTURE], until="completed")
    await start(rt, "oddities", app.echo, app.ODDITIES, until="completed")
    await start(rt, "learnt", app.learner, "Learn", until="completed", caller=Caller("alice"))
    await start(rt, "failed", app.failing, until="failed")
    await (cancelled := await start(rt, "cancelled", app.asking, until="waiting")).cancel("Not needed.")
    await reaches(cancelled, "cancelled")
    await start(rt, "approval", app.clerk, "Refund me", until="waiting")
    await start(rt, "expiring", app.haggler, "Cheaper?", until="waiting")
    await start(rt, "answer", app.asking, until="waiting")
    await (await start(rt, "signal", app.listening, app.ODDITIES, until="waiting")).signal("early", "bird")
    await start(rt, "asleep", app.sleeping, until="waiting")
    await start(rt, "doubt", app.payer, "Pay", until="hanging")


async def second(rt):
    await eventually(lambda: rt.requests(kind="doubt"))
    await start(rt.tenant("acme"), "approval", app.clerk, "Refund us", until="waiting")
    parent = await rt.start(app.family, app.Order("order-1", 250), id="parent")

    async def children_wait():
        return len((await parent.state()).requests) == 2

    await eventually(children_wait)
    await start(rt, "running", app.shipper, "Ship", until="hanging")
    await start(rt, "running-once", app.payer, "Pay", until="hanging")

    async def others_are_parked():
        return {each.id for each in await rt.runs(status="running")} == hanging

    await eventually(others_are_parked)


async def client(rt):
    await start(rt, "queued", app.billing, "queued", until="queued", priority=3, metadata={"by": "client"})
    await start(rt, "behind", app.asking, until="queued", thread="answer")
    await start(rt, "delayed", app.billing, "delayed", until="queued", delay=86_400)
    await rt.follow(app.echo, "news", thread="subscriber")
    await rt.schedule("yearly", app.echo, {"year": (1,)}, cron="0 9 1 6 *", tz="Europe/Paris", thread="cron")
    await rt.tenant("acme").schedule("theirs", app.echo, cron="0 0 1 7 *", overlap="skip")
    tokens, bob = Gateway(rt).tokens, Identity("acme", Caller("bob"))
    say(token=(await tokens.issue(bob))[0], expired_token=(await tokens.issue(bob, expires=60))[0])


LIVES = {each.__name__: each for each in (earlier, first, second, client)}


async def main(name, url):
    socket.gethostname = lambda: "maker"  # a worker's id holds it
    async with perdure.connect(
        url,
        agents=[miswritten if each is app.edited and name != "earlier" else each for each in app.AGENTS],
        worker=name != "client",
        deps=lambda meta: world,
        clock=early if name == "earlier" else ManualClock(app.MADE_AT),
        on_request=(lambda request: None) if name == "earlier" else None,
        settings={"poll": 0.05} | ({} if name == "first" else {"audit_key": app.AUDIT_KEY}),
    ) as rt:
        await LIVES[name](rt)
        say(ready=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
