"""The processes that fill a database. Each says "ready", and is then killed.

python -m tests.release.format_2.lives NAME URL plain|sealed
"""

import asyncio
import json
import logging
import socket
import sys
from collections import Counter
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import perdure
from perdure import Caller, Context, Supervision, workflow
from perdure.fabric.commands.restoring import hold_unfinished_runs
from perdure.serving import Gateway, Identity
from perdure.testing import ManualClock
from tests.release.format_1 import app as old
from tests.release.format_2 import app
from tests.release.format_2.shop import serving
from tests.support.waiting import eventually, logged, reaches

hanging = set()
troubled = set()
tries = Counter()
OUTAGES = {"down once": 1, "down twice": 2}
early = ManualClock(old.MADE_AT - timedelta(days=1))
late = ManualClock(old.MADE_AT - timedelta(seconds=1))


def say(**news):
    print(json.dumps(news), flush=True)


async def world(ctx, what):
    say(effect=[ctx.tenant, ctx.run_id, what, ctx.idempotency_key])
    tries[what] += 1
    if what == "settlement":
        await late.advance(0.25)  # which its budget counts
    if tries[what] <= OUTAGES.get(what, 0):
        raise ConnectionError("It is down.")
    if what == "broken":
        raise ValueError("The van is broken.")
    if what == "garbled":
        raise RuntimeError("The receipt is garbled.")
    if what == "lost":
        raise TimeoutError("The reply is lost.")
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

    return await eventually(there)


async def restored(rt):
    """It comes first, as every unfinished run is held."""
    await rt.tenant(app.TENANT).start(old.billing, "held", id="held")
    await hold_unfinished_runs(rt._store)


async def earlier(rt):
    """It leaves unfinished runs with long pasts, which replay must read."""
    veteran = await rt.start(old.veteran, 1, id="veteran", caller=old.CAROL)
    for value in ("no number", 5):
        await veteran.signal("count", value)
    await rt.answer((await comes_to(veteran, asks="role:finance")).id, "this", by=old.CAROL)
    await comes_to(veteran, asks="carol")

    relapsing = await rt.start(old.relapsing, id="relapsing", supervision=Supervision(restarts=1))
    await comes_to(relapsing, status="failed")
    await relapsing.resume()
    await comes_to(relapsing)

    steered = await rt.start(old.checker, "Check", id="steered", thread="steered", caller=old.CAROL)
    withdrawn = await comes_to(steered, asks="role:finance")
    await rt.start(old.checker, "Check again", thread="steered", busy="steer", caller=old.CAROL)

    async def asks_again():
        return await comes_to(steered, asks="role:finance") != withdrawn

    await eventually(asks_again)

    old.UNSTEADY.live_text = True  # or else the text of a reply that is cut short is not kept
    stalled = await rt.start(old.reciter, "Stall", id="stalled", thread="interrupted")
    await eventually(lambda: old.UNSTEADY.stalled)
    await stalled.cancel()
    await reaches(stalled, "cancelled")
    await rt.fork(
        old.reciter, "interrupted", at=(await rt.history(old.reciter, "interrupted"))[-1].id, to="forked"
    )
    for id, agent in (
        ("interrupted", old.reciter),
        ("forked", old.reciter),
        ("summarized", old.scholar),
        ("script", old.scripter),
    ):
        await comes_to(
            await rt.start(agent, "Go on", id=id, thread=id, caller=old.CAROL), asks="role:finance"
        )
    await (undoing := await start(rt, "undoing", old.undoing, until="waiting")).cancel("Undo it.")
    await reaches(undoing, "waiting", "timer")
    await start(rt, "diverged", old.edited, until="waiting")


async def newer(rt):
    """It leaves what format 1 did not store."""
    await start(rt.tenant(app.CAPPED_TENANT), "capped", app.spender, "Spend", until="waiting")
    rt = rt.tenant(app.TENANT)
    await (await start(rt, "typed", app.typed, app.claim(), until="waiting")).signal("early", app.claim())
    await start(rt, "suspected", app.persisting, until="waiting")
    await (again := await start(rt, "tried-again", app.persisting, until="waiting")).signal("go")
    await reaches(again, "blocked")
    await (settled := await start(rt, "settled", app.persisting, until="waiting")).signal("go")
    await rt.resolve((await reaches(settled, "blocked")).requests[0].id, "done", result="it went through")
    await settled.result()
    await start(rt, "quiet", app.wiring, until="waiting")
    await (resumed := await start(rt, "resumed", app.delegating, until="failed")).resume()
    await reaches(resumed, "waiting", "go")
    await eventually(lambda: "resumed" in troubled)

    impatient = await rt.start(app.impatient, id="impatient")
    [question] = await eventually(lambda: rt.requests(run_id="impatient"))
    await impatient.signal("stop")
    await reaches(await rt.get(question.run_id), "cancelled")

    await rt.start(app.manager, "Manage", id="governed")
    await eventually(lambda: rt.requests(run_id="governed"))
    await start(rt, "approvers", app.adjuster, "Settle it", until="waiting", metadata={"claim": "C-7"})
    [finance] = await rt.requests(to="role:finance")
    await rt.approve(finance.id, by=app.DAVE, reason="It is covered.")
    await eventually(lambda: rt.requests(to="role:legal"))

    for original, rewind in (("original", "rewind"), ("another", "from-the-top")):
        run = await rt.start(app.settling, id=original, thread=original)
        [question] = await eventually(partial(rt.requests, run_id=original))
        await rt.answer(question.id, 1)
        await run.result()
        [asked] = await logged(run, "request.opened")
        await run.rewind(to=asked.seq if rewind == "rewind" else 1, id=rewind)
        await eventually(partial(rt.requests, run_id=rewind))

    room = rt.via("http", shared_threads=True)
    await start(room, "served", app.queuer, "Serve", until="completed", caller=app.ALICE)
    await start(rt, "in-line", app.queuer, "Serve", until="waiting")
    app.BUSY.is_busy = True
    await start(rt, "outage", app.waiter, "Serve", until="waiting")

    await start(rt, "erased", old.echo, "Erin's secret", until="completed", caller=Caller("erin"))
    await rt.forget("erin")
    await rt.pause(old.billing)
    await reaches(await rt.start(old.billing, "paused", id="paused"), "queued", "an unpause")
    await start(rt, "suspect", app.shipping, "hang", until="hanging")


async def extras(rt, shop):
    rt = rt.tenant(app.TENANT)
    guest = await rt.start("guest", "Pay", id="guest")
    await eventually(lambda: logged(guest, "tool.completed"))
    await start(rt, "signing-in", "shopper", "Who?", until="waiting", caller=Caller("bob"))
    signed_in = await start(rt, "signed-in", "shopper", "Who?", until="waiting", caller=app.ALICE)
    [request] = await rt.requests(to="alice")
    await rt.answer(request.id, shop.sign_in(request.prompt, "Alice"), by=app.ALICE)
    await signed_in.result()
    say(oauth_tokens=shop.tokens)
    await start(rt, "task", "builder", "Build", until="waiting", caller=app.ALICE)


@workflow(name="edited")
async def miswritten(ctx: Context) -> str:
    return await ctx.call(old.ship, "something else")


async def first(rt):
    """It has no audit key, so the databases hold both kinds of chain."""
    await (diverged := await rt.get("diverged")).signal("go", "on")
    await reaches(diverged, "blocked")
    await start(rt, "completed", old.reader, ["What is this?", old.PICTURE], until="completed")
    await start(rt, "oddities", old.echo, old.ODDITIES, until="completed")
    await start(rt, "learnt", old.learner, "Learn", until="completed", caller=Caller("alice"))
    await start(rt, "failed", old.failing, until="failed")
    await (cancelled := await start(rt, "cancelled", old.asking, until="waiting")).cancel("Not needed.")
    await reaches(cancelled, "cancelled")
    await start(rt, "approval", old.clerk, "Refund me", until="waiting")
    await start(rt, "expiring", old.haggler, "Cheaper?", until="waiting")
    await start(rt, "answer", old.asking, until="waiting")
    await (await start(rt, "signal", old.listening, old.ODDITIES, until="waiting")).signal("early", "bird")
    await start(rt, "asleep", old.sleeping, until="waiting")
    await start(rt, "doubt", old.payer, "Pay", until="hanging")
    await eventually(lambda: "suspect" in hanging)


async def second(rt):
    await eventually(lambda: rt.requests(kind="doubt"))
    await start(rt.tenant("acme"), "approval", old.clerk, "Refund us", until="waiting")
    parent = await rt.start(old.family, old.Order("order-1", 250), id="parent")

    async def children_wait():
        return len((await parent.state()).requests) == 2

    await eventually(children_wait)
    await start(rt, "running", old.shipper, "Ship", until="hanging")
    await start(rt, "running-once", old.payer, "Pay", until="hanging")
    await eventually(lambda: "suspect" in hanging)  # two workers have died with it, so it is isolated
    app.FAREWELL.stalls = True
    await rt.tenant(app.TENANT).start(app.leaver, "Leave", id="ending")
    await eventually(lambda: app.FAREWELL.has_stalled)
    hanging.add("ending")


async def passed_on(rt, other_worker):
    """Of two workers on which a run diverges, one passes it on and the other blocks it."""
    await other_worker  # it lives until the kill

    async def is_blocked():
        row = await rt._store.run("default", "diverged")
        return row.status == "blocked" and row.passed_by

    await eventually(is_blocked)


async def client(rt):
    await start(rt, "queued", old.billing, "queued", until="queued", priority=3, metadata={"by": "client"})
    await start(rt, "behind", old.asking, until="queued", thread="answer")
    await start(rt, "delayed", old.billing, "delayed", until="queued", delay=86_400)
    await rt.follow(old.echo, "news", thread="subscriber")
    await rt.schedule("yearly", old.echo, {"year": (1,)}, cron="0 9 1 6 *", tz="Europe/Paris", thread="cron")
    await rt.tenant("acme").schedule("theirs", old.echo, cron="0 0 1 7 *", overlap="skip")
    tokens, bob = Gateway(rt).tokens, Identity("acme", Caller("bob"))
    say(token=(await tokens.issue(bob))[0], expired_token=(await tokens.issue(bob, expires=60))[0])


LIVES = {each.__name__: each for each in (restored, earlier, extras, newer, first, second, client)}
CLIENTS = (restored, client)


async def others_park(rt):
    """So that the kill interrupts only the runs that are meant for it."""
    busy = []

    async def none_is_busy():
        states = [each for name in await rt.tenants() for each in await rt.tenant(name).runs()]
        meant = {*hanging, "paused"}
        busy[:] = [each for each in states if each.status in ("queued", "running") and each.id not in meant]
        return not busy

    try:
        await eventually(none_is_busy)
    except TimeoutError:
        sys.exit(f"These runs do not park: {busy}")


def agents_of(life):
    if life is extras:
        return app.agents_of_extras()
    return [miswritten if each is old.edited and life in (first, second) else each for each in app.AGENTS]


async def main(name, url, content):
    socket.gethostname = lambda: "maker"  # a worker's id holds it
    logging.disable(logging.WARNING)  # each request would give one
    life = LIVES[name]
    settings = {
        "poll": 0.05,
        "limits": app.LIMITS,
        "audit_key": None if life is first else old.AUDIT_KEY,
        "encryption_key": app.ENCRYPTION_KEY if content == "sealed" else None,
    }
    clock = {restored: early, earlier: early, newer: late}.get(life, ManualClock(old.MADE_AT))
    connect = partial(perdure.connect, url, deps=lambda meta: world, clock=clock, settings=settings)
    async with (
        serving() if life is extras else nullcontext() as shop,
        connect(
            agents=agents_of(life),
            worker=life not in CLIENTS,
            on_request=(lambda request: None) if life is earlier else None,
            on_trouble=(lambda state: troubled.add(state.id)) if life is newer else None,
        ) as rt,
    ):
        await asyncio.wait_for(extras(rt, shop) if life is extras else life(rt), 300)
        if life is second:
            await passed_on(rt, connect(agents=[miswritten]))
        if life not in CLIENTS:
            await others_park(rt)
        await rt._store.totals.write()
        say(ready=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
