"""Finding runs by filter, and acting on all that are found."""

import itertools
from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest

import perdure
from perdure import Agent, AlreadySettled, Caller, ConfigError, InvalidInput, NotAllowed, RunFailed
from perdure.fabric.commands import bulk
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.testing import ScriptedModel, call, settle
from tests.support.waiting import eventually, reaches

KEY = {"encryption_key": "0123456789abcdef" * 4}
both = pytest.mark.parametrize("settings", [{}, KEY], ids=["plain", "sealed"])
world = {}


@pytest.fixture(autouse=True)
def fresh_world():
    world.update(down=True, paid=[])


@perdure.tool
def pay(ctx: perdure.ToolContext) -> None:
    """Pay."""
    world["paid"].append(ctx.run_id)


@perdure.tool(effect="read")
def check() -> None:
    """Check."""
    if world["down"]:
        raise ValueError("It is down.")


@perdure.tool
def wire() -> None:
    """Wire."""
    raise perdure.OutcomeUnknown("The line dropped.")


@perdure.workflow
async def claim(ctx) -> None:
    await ctx.call(pay)
    await ctx.call(check)


@perdure.workflow
async def wirer(ctx) -> None:
    await ctx.call(wire)


@perdure.workflow
async def waiter(ctx) -> int:
    return await ctx.receive("go", int)


@perdure.workflow
async def asker(ctx) -> str:
    return await ctx.ask("Which?", to="role:desk")


@perdure.workflow
async def parent(ctx, child: str) -> None:
    await ctx.call(child)


@perdure.workflow
async def stubborn(ctx) -> None:
    try:
        await ctx.call(waiter)
    except perdure.PerdureError:
        await ctx.call(pay)


AGENTS = claim, wirer, waiter, asker, parent, stubborn


async def found(rt, **filters):
    return [each.id for each in await rt.runs(**filters)]


@both
async def test_every_combination_of_filters_gives_what_a_scan_would(connect, clock, monkeypatch, settings):
    monkeypatch.setattr("perdure.fabric.commands.finding.SMALLEST_PAGE", 2)
    async with connect(worker=False, clock=clock, settings=settings) as rt:
        await rt.tenant("other").start("a", metadata={"half": 0, "third": 0}, caller=Caller("ann"))
        for n in range(18):
            caller = Caller("ann" if n % 5 else "bob")
            await rt.start("ab"[n % 4 == 0], caller=caller, metadata={"half": n % 2, "third": n % 3})
            await clock.advance(n % 2)  # so that pairs share a time
        every = await rt.runs()
        early, late = every[-4].created_at, every[3].created_at
        tests = [
            ({"metadata": {"half": 0, "third": 0}}, lambda run: not any(run.metadata.values())),
            ({"caller": "ann", "roots": True}, lambda run: run.caller == "ann"),
            ({"agent": "a"}, lambda run: run.agent == "a"),
            ({"since": early, "until": late}, lambda run: early <= run.created_at < late),
        ]
        for chosen in itertools.chain(*(itertools.combinations(tests, n) for n in (1, 2, 4))):
            filters = {name: value for given, _ in chosen for name, value in given.items()}
            paged = []
            while page := await found(rt, **filters, limit=3, after=paged[-1] if paged else None):
                paged += page
            assert paged == [run.id for run in every if all(fits(run) for _, fits in chosen)], filters
        await clock.advance(100)
        assert await found(rt, since=timedelta(seconds=50)) == []
        assert len(await found(rt, until=50)) == 18


@both
async def test_a_tree_is_found_by_code_parent_and_metadata(connect, settings):
    metadata = {"claim": 7, "key": UUID(int=1), "urgent": True, "where": {"b": 1, "a": [2]}}
    async with connect(*AGENTS, settings=settings) as rt:
        failing = await rt.start(parent, "claim", metadata=metadata, caller=Caller("ann"))
        doubtful = await rt.start(wirer, metadata={"claim": "70"})
        root = await failing.wait()
        assert (await doubtful.wait()).code == "doubt"
        [child] = await rt.runs(parent=root.id)
        assert (child.root, child.caller, child.metadata) == (root.id, "ann", metadata)
        assert root.root == root.id and root.code and child.code == root.code
        assert await found(rt, code="doubt") == [doubtful.id]
        assert await found(rt, code=root.code, roots=True) == [root.id]
        assert await found(rt, since=root.created_at, agent=parent) == [root.id]
        for equal in (metadata, {"claim": "7", "urgent": "true"}, {"where": {"a": [2], "b": 1}}):
            assert await found(rt, metadata=equal) == [child.id, root.id]
        assert await found(rt, metadata={"claim": 7, "urgent": False}) == []
        await rt.delete(parent, root.thread)
        assert await found(rt, metadata={"claim": 7}) == []


@pytest.mark.parametrize(
    "options",
    [
        {"metadata": "claim=7"},
        {"since": datetime(2030, 1, 1)},
        {"since": 10, "until": 20},
        {"since": -1},
        {"code": ""},
        {"parent": "a", "roots": True},
        {"cod": "error"},
        {"status": "completed"},
        {"rate": 0},
        {"rate": float("nan")},
        {"progress": True},
    ],
)
async def test_a_mistaken_filter_cancels_nothing(options):
    async with perdure.connect("memory://", worker=False) as rt:
        run = await rt.start("a")
        with pytest.raises(InvalidInput):
            await rt.cancel_all(**options)
        assert (await run.state()).status == "queued"


async def test_a_backend_without_a_catalog_says_so_and_keeps_its_old_filters():
    backend = InMemoryBackend()
    del backend.catalog
    async with perdure.connect(backend, worker=False) as rt:
        run = await rt.start("a", metadata={"claim": 7})
        assert await found(rt, agent="a", roots=True) == [run.id]
        with pytest.raises(ConfigError, match="catalog"):
            await rt.runs(metadata={"claim": 7})


async def test_resuming_by_filter_repeats_no_effect_and_is_harmless_again(connect):
    async with connect(*AGENTS) as rt:
        overtaken = await rt.start(claim, thread="t")
        runs = [await rt.start(claim, thread="t"), await rt.start(parent, "claim"), await rt.start(wirer)]
        for run in runs:
            await run.wait()
        last, tree, doubtful = (run.id for run in runs)
        world["down"] = False

        dry = await rt.resume_all(dry_run=True)
        assert (dry.done, list(dry.skipped)) == ((tree, last), [doubtful, overtaken.id])
        assert len(await rt.runs(status="failed")) == 4
        [why] = (await rt.resume_all(agent=claim, parent=tree)).skipped.values()
        assert tree in why

        seen = []
        batch = await rt.resume_all(rate=1000, progress=lambda *counts: seen.append(counts))
        assert (batch.done, batch.skipped) == (dry.done, dry.skipped)
        assert seen == [(1, 4), (2, 4), (3, 4), (4, 4)]
        assert (await rt.resume_all()).done == ()
        for run in runs[:2]:
            await run.result()
        assert len(world["paid"]) == len(set(world["paid"])) == 3
        with pytest.raises(RunFailed):
            await overtaken.result()


async def test_an_old_run_that_has_just_failed_is_found_and_resumed_by_the_time_of_that(connect, clock):
    @perdure.workflow
    async def slow(ctx):
        await ctx.sleep(timedelta(days=7))
        await ctx.call(check)

    async with connect(slow, *AGENTS, clock=clock) as rt:
        long_ago, lately = await rt.start(claim), await rt.start(slow)
        await settle(rt)
        await clock.advance(7 * 86_400)
        await reaches(lately, "failed")
        code = (await lately.state()).code
        assert await found(rt, code=code, since=7200) == [lately.id]
        assert await found(rt, status="failed", until=7200) == [long_ago.id]
        assert await found(rt, since=7200) == []
        world["down"] = False
        assert (await rt.resume_all(since=7200)).done == (lately.id,)
        await lately.result()


async def test_cancelling_by_filter_takes_a_tree_by_its_top_across_batches(connect):
    async with connect(*AGENTS) as rt:
        spared = await rt.start(waiter)
        trees = [await rt.start(stubborn, metadata={"batch": 1}) for _ in range(2)]
        await settle(rt)
        done, after = [], None
        for _ in range(4):
            batch = await rt.cancel_all("Bad batch.", metadata={"batch": 1}, limit=1, after=after, rate=1000)
            done, after = [*done, *batch.done], batch.next
            if after is None:
                break
        assert (done, after) == ([trees[1].id, trees[0].id], None)
        await settle(rt)
        assert len(await rt.runs(status="cancelled")) == 4 and world["paid"] == []
        assert (await rt.cancel_all(metadata={"batch": 1})).done == ()
        assert (await spared.state()).status == "waiting"


async def test_a_batch_keeps_its_rate_and_spares_a_run_that_has_moved_on(monkeypatch):
    async with perdure.connect("memory://", agents=AGENTS) as rt:
        runs = [await rt.start(waiter) for _ in range(3)]
        await settle(rt)
        pauses = []

        class Pacing:
            async def sleep(seconds):
                pauses.append(seconds)
                if len(pauses) == 2:
                    await runs[0].signal("go", 1)
                    await runs[0].result()

        monkeypatch.setattr(bulk, "asyncio", Pacing)
        monkeypatch.setattr(bulk, "time", type("Frozen", (), {"monotonic": lambda: 0}))
        batch = await rt.cancel_all(rate=4)
        assert pauses == [0, 0.25, 0.25]
        assert batch.skipped == {runs[0].id: "It is completed by now."}


@perdure.tool(effect="read")
def look() -> str:
    """Look."""
    return "a secret"


async def test_a_briefing_does_not_show_the_runtimes_notes_as_the_users_words():
    model = ScriptedModel(["No number.", call("asker")])
    clerk = Agent("clerk", model=model, tools=[asker], output=int)
    async with perdure.connect("memory://", agents=[clerk, asker]) as rt:
        run = await rt.start(clerk, "Refund me")
        [request] = (await run.wait()).requests
        assert "output.rejected" in [each.kind async for each in run.events(follow=False)]
        assert [each.text for each in (await rt.briefing(request.id)).messages] == ["Refund me", "No number."]


async def test_an_addressee_is_briefed_on_the_run_and_on_nothing_else(connect):
    model = ScriptedModel(["Earlier words.", call("look"), call("asker"), "Done."])
    clerk = Agent("clerk", model=model, tools=[look, asker])
    async with connect(clerk, asker) as rt:
        await rt.run(clerk, "An earlier matter", thread="t", caller=Caller("ann"))
        run = await rt.start(clerk, "Refund me", thread="t", caller=Caller("ann"), metadata={"claim": 7})
        [request] = (await run.wait()).requests
        assert (request.root, request.metadata) == (run.id, {"claim": 7}) and request.run_id != run.id

        desk = rt.via("http", caller=Caller("dee", roles=["desk"]))
        briefing = await desk.briefing(request.id)
        assert (briefing.request, briefing.agent, briefing.input) == (request, "clerk", "Refund me")
        assert [each.text for each in briefing.messages] == ["Refund me"]
        stranger = rt.via("http", caller=Caller("eve"))
        for refused in (
            stranger.briefing(request.id),
            desk.resume_all(),
            desk.cancel_all(),
            desk.runs(code="a"),
        ):
            with pytest.raises(NotAllowed):
                await refused
        await desk.answer(request.id, "This")
        with pytest.raises(AlreadySettled):
            await desk.briefing(request.id)


async def test_messages_have_times_which_a_fork_keeps(connect, clock):
    chat = Agent("chat", model=ScriptedModel(["One.", "Two."]))
    async with connect(chat, clock=clock) as rt:
        began = datetime.fromtimestamp(clock.now(), UTC)
        for text in "ab":
            await rt.run(chat, text, thread="t")
            await clock.advance(60)
        said = await rt.history(chat, "t")
        assert [round((each.at - began).total_seconds()) for each in said] == [0, 0, 60, 60]
        await rt.fork(chat, "t", at=said[-1].id, to="copy")
        assert [each.at for each in await rt.history(chat, "copy")] == [each.at for each in said]


@both
async def test_a_signal_of_the_wrong_type_is_a_dead_letter_at_once_and_stays_one(connect, settings):
    async with connect(waiter, settings=settings) as rt:
        run = await rt.start(waiter)
        await run.signal("go", "seven")
        await eventually(rt.dead_letters)
        await reaches(run, "waiting")
        [letter] = await rt.dead_letters()
        assert (letter.run_id, letter.subject, letter.data["value"]) == (run.id, "skipped:go", "seven")
        await run.signal("go", 7)
        assert await run.result() == 7
        assert await rt.dead_letters() == await run.unread() == [letter]
        assert await rt.dead_letters(after=letter) == []
