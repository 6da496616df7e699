"""Databases that the first release wrote still open, and their runs still finish."""

import json
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pytest

import perdure
from perdure import Caller, Conflict, NotAllowed, RunCancelled, RunFailed
from perdure.serving import Gateway, Identity, Unauthenticated
from perdure.testing import evaluate, record
from tests.release import pinned
from tests.release.format_1 import app
from tests.support.waiting import eventually

HERE = Path(__file__).parent
SETTINGS = {"poll": 0.05, "audit_key": app.AUDIT_KEY}

STORED = {
    "queued": ["queued", "behind", "delayed"],
    "running": ["running", "running-once"],
    "waiting": [
        "approval",
        "expiring",
        "answer",
        "signal",
        "asleep",
        "parent",
        "veteran",
        "relapsing",
        "steered",
        "interrupted",
        "forked",
        "summarized",
        "script",
        "undoing",
    ],
    "blocked": ["doubt", "diverged"],
    "completed": ["completed", "oddities", "learnt"],
    "failed": ["failed"],
    "cancelled": ["cancelled", "stalled"],
}
OUTPUTS = {
    "queued": "charged queued",
    "behind": 42,
    "delayed": "charged delayed",
    "running": "charged fee; shipped hang",
    "running-once": "charged fee; it went through",
    "approval": "charged fee; refunded 500",
    "answer": 42,
    "signal": [app.ODDITIES, "now", "bird"],
    "asleep": True,
    "parent": ["charged order-1", "charged fee; refunded 500", 42, "shipped 250"],
    "doubt": "charged fee; it went through",
    "failed": "shipped broken",
    "veteran": [2, "up", 5, "expired", "failed", "cancelled", "this", 21, ("finance", "staff")],
    "relapsing": ["shipped down twice", 21],
    "diverged": ["charged fee", "on"],
    "summarized": "Read.",
    "script": "CONFIRMED",
    **dict.fromkeys(["interrupted", "forked"], "Stall; Half a thought; Go on; confirmed"),
}


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    return request.param, request.getfixturevalue("postgres_url") if request.param == "postgres" else None


@pytest.fixture
def recorded(store):
    return json.loads((HERE / "recorded.json").read_text())[store[0]]


@pytest.fixture
async def url(store, tmp_path):
    kind, server = store
    if kind == "sqlite":
        yield f"sqlite:///{pinned.sqlite_copy(HERE / 'sqlite.db', tmp_path)}"
        return
    async with pinned.postgres_copy(HERE / "postgres.sql", server) as url:
        yield url


@pytest.mark.parametrize("key", [None, "0123456789abcdef" * 4], ids=["plain", "sealed"])
async def test_what_was_stored_is_found_by_the_newer_filters(url, key):
    async with perdure.connect(url, worker=False, settings={**SETTINGS, "encryption_key": key}) as rt:
        every = await rt.runs()
        codes = {each.id: each.code for each in every if each.code}
        assert (codes["doubt"], codes["diverged"]) == ("doubt", "diverged")
        for filters, id in [
            ({"code": codes["failed"], "roots": True}, "failed"),
            ({"code": "doubt"}, "doubt"),
            ({"code": "diverged"}, "diverged"),
            ({"metadata": {"by": "client"}}, "queued"),
            ({"caller": "alice"}, "learnt"),
        ]:
            assert id in [each.id for each in await rt.runs(**filters)]
        assert await rt.runs(caller="owner") == [each for each in every if each.caller == "owner"]
        assert await rt.runs(parent="parent") == [each for each in every if each.parent == "parent"] != []


async def test_what_was_stored_is_read_and_every_run_finishes(url, recorded):
    async with perdure.connect(url, worker=False, settings=SETTINGS) as rt:
        await check_runs(rt)
        await check_values(rt)
        await check_schedules_and_tokens(rt, recorded)
        await check_chains(rt)

    effects = []

    async def world(ctx, what):
        effects.append((ctx.tenant, ctx.run_id, what, ctx.idempotency_key))

    async with perdure.connect(url, agents=app.AGENTS, deps=lambda meta: world, settings=SETTINGS) as rt:
        await finish(rt)
        await check_what_agents_kept(rt)
        with pytest.raises(perdure.Conflict, match="did not keep requests"):
            await (await rt.get("steered")).prompt(1)
        await check_chains(rt)
        cases = [await record(await rt.get(id)) for id in ("parent", "doubt", "signal", "steered", "forked")]
    (await evaluate(perdure.App(agents=app.AGENTS), cases)).assert_ok()
    check_effects({tuple(each) for each in recorded["effects"]}, effects)


async def test_its_runs_can_be_rewound_and_repeat_nothing(url):
    effects = []

    async def world(ctx, what):
        effects.append(what)

    async with perdure.connect(url, agents=app.AGENTS, deps=lambda meta: world, settings=SETTINGS) as rt:
        await finish(rt)
        made = len(effects)
        for id in ("completed", "queued", "signal", "approval", "doubt", "parent", "veteran"):
            run = await rt.get(id)
            last = [event.seq async for event in run.events()][-1]
            for to in (last, 1) if id in ("queued", "approval", "doubt") else (last,):
                again = await run.rewind(to=to)
                assert (await again.wait()).status == "completed", (id, to)
                assert await again.result() == await run.result()
        assert effects[made:] == []


async def output(rt, id):
    return await (await rt.get(id)).result()


async def check_runs(rt):
    roots = {each.id: each.status for each in await rt.runs() if not each.parent}
    assert [roots.pop(id) for id in list(roots) if id.startswith("fork_")] == ["completed"]
    assert roots == {id: status for status, ids in STORED.items() for id in ids}
    children = {each.agent: each.status for each in await rt.runs() if each.parent == "parent"}
    assert children == {"billing": "completed", "clerk": "waiting", "asking": "waiting"}
    assert [(each.id, each.status) for each in await rt.tenant("acme").runs()] == [("approval", "waiting")]
    assert Counter(each.kind for each in await rt.requests()) == {"approval": 8, "question": 4, "doubt": 1}
    assert Counter(each.to for each in await rt.requests() if each.to) == {"role:finance": 5, "carol": 1}
    [hers], [theirs] = await rt.requests(to="carol"), await rt.requests(run_id="steered")
    with pytest.raises(NotAllowed):
        await rt.answer(hers.id, 0, by=Caller("dave", roles=["finance"]))
    with pytest.raises(NotAllowed):
        await rt.approve(theirs.id, by=Caller("carol"))
    [asked] = await rt.requests(run_id="approval")
    assert (asked.tool, asked.arguments) == ("refund", {"cents": 500})
    with pytest.raises(NotAllowed):
        await rt.approve(asked.id, by=Caller("carol"))
    assert (await (await rt.get("completed")).state()).created_at == app.MADE_AT
    with pytest.raises(RunFailed, match="The van is broken"):
        await output(rt, "failed")
    with pytest.raises(RunCancelled, match="Not needed"):
        await output(rt, "cancelled")


async def check_values(rt):
    values = await output(rt, "oddities")
    assert values.pop("numbers") == app.ODDITIES["numbers"]  # one is too long for repr
    assert repr(values) == repr({name: app.ODDITIES[name] for name in app.ODDITIES if name != "numbers"})

    again = await rt.start("echo", app.ODDITIES, id="oddities", thread="oddities")
    assert (await again.state()).status == "completed"
    with pytest.raises(Conflict):
        await rt.start("echo", "another input", id="oddities", thread="oddities")

    question, reply, result, answer = await rt.history("reader", "completed")
    assert (question.text, question.blocks[1]) == ("What is this?", app.PICTURE)
    assert (reply.calls[0].name, result.text, answer.text) == ("manual", app.LARGE, "A cat.")
    assert [(each.id, each.title) for each in await rt.tasks("learner", "learnt")] == [(1, "Order tea")]


async def check_schedules_and_tokens(rt, recorded):
    [yearly], [theirs] = await rt.schedules(), await rt.tenant("acme").schedules()
    assert (yearly.name, yearly.cron, yearly.tz) == ("yearly", "0 9 1 6 *", "Europe/Paris")
    assert (yearly.input, yearly.next_at) == ({"year": (1,)}, datetime(2025, 6, 1, 7, tzinfo=UTC))
    assert theirs.name == "theirs"
    assert await Gateway(rt).authenticate(recorded["token"]) == Identity("acme", Caller("bob"))
    with pytest.raises(Unauthenticated):
        await Gateway(rt).authenticate(recorded["expired_token"])


async def check_chains(rt):
    for tenant in map(rt.tenant, app.TENANTS):
        verified = await tenant.verify(allow_unkeyed=True)
        assert (verified.findings, verified.runs > 0) == ((), True)
    assert (await rt.verify("parent")).ok


async def finish(rt):
    await (await rt.get("signal")).signal("go", "now")
    await (await rt.get("failed")).resume()

    async def all_have_ended():
        states = []
        for tenant in map(rt.tenant, app.TENANTS):
            for request in await tenant.requests():
                if request.kind == "question":
                    await tenant.answer(request.id, 21, by=app.CAROL if request.to else None)
                elif request.kind == "doubt":
                    await tenant.resolve(request.id, "done", result="it went through")
                elif request.tool == "refund":
                    await tenant.approve(request.id)
                elif request.tool == "confirm":
                    await tenant.approve(request.id, by=Caller("dave", roles=["finance"]))
            fired = all(each.last_run_id for each in await tenant.schedules())
            states += [fired, *(each.status.ended for each in await tenant.runs())]
        return all(states)

    await eventually(all_have_ended, 30)
    for id, expected in OUTPUTS.items():
        assert await output(rt, id) == expected, id
    assert await (await rt.get("steered", output=app.Order)).result() == app.Order("checked", 1)
    assert "Check again" in [each.text for each in await rt.history("checker", "steered")]
    with pytest.raises(RunCancelled, match="Undo it"):
        await output(rt, "undoing")
    assert "discounted" not in await output(rt, "expiring")
    assert await output(rt.tenant("acme"), "approval") == OUTPUTS["approval"]
    assert await output(rt, (await rt.schedules())[0].last_run_id) == {"year": (1,)}


async def check_what_agents_kept(rt):
    assert await rt.run("reader", "And now?", thread="completed") == "Still a cat."
    recalled = await rt.run("recaller", "Recall", caller=Caller("alice"))
    assert "2025-03-01: Alice takes tea" in recalled
    assert "billing" in recalled
    elsewhere = await rt.tenant("acme").run("recaller", "Recall", caller=Caller("alice"))
    assert "tea" not in elsewhere
    assert "billing" not in elsewhere
    assert await rt.publish("news", "extra") == 1
    [told] = await rt.runs(thread="subscriber")
    assert await output(rt, told.id) == "extra"


def check_effects(before, after):
    """Only unfinished work ran, each piece once. The call that a kill cut short kept its key."""
    assert Counter(what for _, _, what, _ in after) == {
        "refund": 3,
        "confirm": 5,
        **dict.fromkeys(["queued", "delayed", "fee", "250", "hang", "broken", "undo"], 1),
    }
    assert [run for _, run, what, _ in after if what == "fee"] == ["behind"]
    shipped = [each for each in after if each[2] == "hang"]
    assert shipped == [each for each in before if each[1:3] == ("running", "hang")]
