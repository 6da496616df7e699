"""Databases that release 2.0 wrote still open, plain or sealed, and their runs still finish."""

import json
from pathlib import Path

import pytest

import perdure
from perdure import Caller, ConfigError, Conflict, NotAllowed, Refused, Usage
from perdure.testing import ManualClock
from tests.release import pinned
from tests.release.format_1 import app as old
from tests.release.format_1 import test_format as format_1
from tests.release.format_2 import app
from tests.release.format_2.shop import serving
from tests.release.migrations import checksums
from tests.support.waiting import eventually

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "recorded.json").read_text())
FILES = ["plain.db.gz", "sealed.db.gz", "plain.sql.gz", "sealed.sql.gz"]

# These are the runs of `app.TENANT`. The tenants of format 1 have its runs, and get its checks.
OF_EXTRAS = ["guest", "signing-in", "signed-in", "task"]
STORED = {
    "queued": ["paused"],
    "running": ["suspect", "ending"],
    "waiting": [
        *("typed", "suspected", "quiet", "resumed", "approvers", "rewind", "in-line", "outage"),
        *("impatient", "governed", "from-the-top", "guest", "signing-in", "task"),
    ],
    "blocked": ["held", "tried-again"],
    "completed": ["original", "another", "settled", "served", "signed-in"],
}
OUTPUTS = {
    "held": "charged held",
    "paused": "charged paused",
    "suspected": "it went through",
    "tried-again": "it went through",
    "quiet": "wired",
    "resumed": ["shipped down once", "on"],
    "rewind": ["charged settlement", 21, "charged bonus"],
    "from-the-top": ["charged settlement", 21, "charged bonus"],
    "impatient": 42,
    "governed": "Managed.",
    "suspect": "shipped hang",
    "ending": "Goodbye.",
    "in-line": "Served.",
    "outage": "Served.",
}


@pytest.fixture
def server(request, file):
    return request.getfixturevalue("postgres_url") if ".sql" in file else None


@pytest.fixture
async def url(file, server, tmp_path):
    if server is None:
        yield f"sqlite:///{pinned.sqlite_copy(HERE / file, tmp_path)}"
        return
    async with pinned.postgres_copy(HERE / file, server) as url:
        yield url


@pytest.fixture
def effects():
    return []


@pytest.fixture
def connect(file, url, effects):
    key = app.ENCRYPTION_KEY if file.startswith("sealed") else None

    async def world(ctx, what):
        effects.append((ctx.tenant, ctx.run_id, what, ctx.idempotency_key))

    def connect(limits=None, **options):
        settings = {**format_1.SETTINGS, "encryption_key": key, "limits": limits or {}}
        return perdure.connect(url, deps=lambda meta: world, settings=settings, **options)

    return connect


def test_the_databases_were_made_with_todays_migrations():
    assert set(RECORDED["migrations"]) <= set(checksums())


@pytest.mark.parametrize("file", ["sealed.db.gz"])
async def test_a_sealed_database_opens_only_with_its_key(url, connect):
    with pytest.raises(ConfigError, match="encryption_key"):
        await perdure.connect(url, worker=False)
    async with connect(worker=False) as rt:
        await check_runs(rt.tenant(app.TENANT))


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES)
async def test_what_was_stored_is_read_and_every_run_finishes(file, connect, effects):
    async with connect(worker=False) as rt:
        await format_1.check_runs(rt)
        await format_1.check_values(rt)
        await format_1.check_schedules_and_tokens(rt, RECORDED[file])
        await check_runs(rt.tenant(app.TENANT))
        await check_rules(rt)
    async with connect(worker=False, limits=app.LIMITS, clock=ManualClock(old.MADE_AT)) as rt:
        await check_limits(rt)

    async with connect(agents=app.AGENTS) as rt:
        await format_1.finish(rt)
        await format_1.check_what_agents_kept(rt)
        await finish(rt.tenant(app.TENANT))
        assert await format_1.output(rt.tenant(app.CAPPED_TENANT), "capped") == "Spent."
        await format_1.check_chains(rt)
        assert (await rt.tenant(app.TENANT).verify(allow_unkeyed=True)).findings == ()

    before = {tuple(each.split(" | ")) for each in RECORDED[file]["effects"]}
    format_1.check_effects(before, [each for each in effects if each[0] in old.TENANTS])
    check_effects(before, [each for each in effects if each[0] not in old.TENANTS])


@pytest.mark.slow
@pytest.mark.parametrize("file", ["plain.db.gz", "sealed.sql.gz"])
async def test_a_guest_and_pending_calls_finish_and_a_stored_token_is_used(file, connect, effects):
    async with serving() as shop:
        shop.tokens = dict(RECORDED[file]["oauth_tokens"])
        shop.task = {"status": "completed", "result": {"content": [{"type": "text", "text": "built"}]}}
        async with connect(agents=app.agents_of_extras()) as rt:
            rt = rt.tenant(app.TENANT)
            [approval], [sign_in] = await rt.requests(run_id="guest"), await rt.requests(to="bob")
            await rt.approve(approval.id)
            await rt.answer(sign_in.id, "no", by=Caller("bob"))
            assert json.loads(await format_1.output(rt, "guest")) == {
                "deposit": "deposited",
                "balance": "paid",
            }
            assert "did not sign in" in await format_1.output(rt, "signing-in")
            assert await format_1.output(rt, "task") == "built"
            assert (await rt.run("shopper", "Who?", caller=app.ALICE)).startswith("Alice with")
    assert shop.calls == ["whoami"]
    assert [what for _, _, what, _ in effects] == ["balance"]


@pytest.mark.slow
@pytest.mark.parametrize("file", ["sealed.db.gz", "plain.sql.gz"])
async def test_trouble_that_nobody_was_told_of_is_reported(connect):
    told = set()
    async with connect(
        agents=app.AGENTS, clock=ManualClock(old.MADE_AT), on_trouble=lambda run: told.add(run.id)
    ):
        await eventually(lambda: told >= {"failed", "diverged", "doubt"})
    assert "resumed" not in told


async def check_runs(rt):
    roots = {each.id: each.status for each in await rt.runs(roots=True) if each.thread != "helper"}
    assert roots == {id: status for status, ids in STORED.items() for id in ids}
    assert [each.id for each in await rt.runs(metadata={"claim": "C-7"})] == ["approvers"]
    assert [each.id for each in await rt.runs(caller="bob")] == ["signing-in"]
    assert {each.id for each in await rt.runs(code="doubt")} == {"held", "tried-again"}
    assert (await (await rt.get("rewind")).state()).rewound_from == "original"
    with pytest.raises(Conflict, match="erased"):
        await rt.start("echo", id="erased")
    prompt = await (await rt.get("approvers")).prompt(2)
    assert "Settle claims fairly." in prompt.system
    assert [each.name for each in prompt.tools] == ["keep", "pay_out", "fetch"]
    assert [each.text for each in prompt.messages] == ["Settle it", "", "kept"]


async def check_rules(rt):
    policies = await rt.policies()
    assert (policies["legal_review"], policies["cap_calls(keep)"]) == (["adjuster", "manager"], ["adjuster"])
    assert [(each.tenant, each.agent) for each in await rt.pauses(all_tenants=True)] == [
        (app.TENANT, "billing")
    ]


async def check_limits(rt):
    """At the time of the making, what had been used is still used."""
    capped = rt.tenant(app.CAPPED_TENANT)
    assert (await (await capped.get("capped")).state()).usage == Usage(200, 10, 20, 30, cost=0.5)
    with pytest.raises(Refused, match="tokens_per_day"):
        await capped.start("spender", "Spend")
    with pytest.raises(Refused, match="caller_per_minute"):
        await rt.tenant(app.TENANT).via("http").start("queuer", "Serve", caller=app.ALICE)


async def finish(rt):
    assert await rt.unpause("billing")
    for id in ("typed", "suspected", "resumed", "impatient"):
        await (await rt.get(id)).signal("go", "on")
    [second] = await rt.requests(to="role:legal")
    with pytest.raises(NotAllowed):
        await rt.approve(second.id, by=app.DAVE)  # who gave the first approval
    await rt.approve(second.id, by=app.LEE)
    await rt.approve((await rt.requests(run_id="governed"))[0].id)

    async def all_have_ended():
        for question in await rt.requests(kind="question"):
            if question.run_id not in OF_EXTRAS:
                await rt.answer(question.id, 21)
        for doubt in await rt.requests(kind="doubt"):
            if doubt.run_id == "held":
                await rt.resolve(doubt.id, "retry")
            else:
                await rt.resolve(doubt.id, "done", result="it went through")
        return all(each.status.ended for each in await rt.runs() if each.id not in OF_EXTRAS)

    await eventually(all_have_ended)
    for id, expected in OUTPUTS.items():
        assert await format_1.output(rt, id) == expected, id
    settled = await format_1.output(rt, "approvers")
    assert settled.startswith("kept; paid 900; the report; ")
    assert not settled.endswith("kept")
    claims = await format_1.output(rt, "typed")
    assert claims == [app.claim()] * 3
    assert repr(claims) == repr([app.claim()] * 3)


def check_effects(before, after):
    """Only unfinished work ran, each piece once. The calls that were made again kept their keys."""
    assert sorted(what for _, _, what, _ in after) == ["hang", "held", "lost", "paused", "pay 900", "refund"]
    assert {run for _, run, _, _ in before.intersection(after)} == {"quiet", "suspect"}
