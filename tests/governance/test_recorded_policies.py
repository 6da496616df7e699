"""A worker that lacks a recorded policy executes no run that the policy governs."""

import asyncio
from functools import partial

import pytest

import perdure
from perdure import Agent, Allow, App, Augment, ConfigError, Deny, block_tools, cap_calls, tool, workflow
from perdure.capabilities import Chains
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.testing import ScriptedModel, call, settle
from tests.support.waiting import kinds, reaches

RETIRE = "perdure policies retire finance"


@tool
async def pay() -> str:
    return "paid"


def finance(action):
    return Deny("Not today.") if action.tool == "pay" else Allow()


async def try_to_pay(ctx):
    try:
        return await ctx.call(pay)
    except perdure.ToolFailed:
        return "denied"


@workflow
async def claim(ctx) -> str:
    return await try_to_pay(ctx)


@workflow
async def other(ctx) -> str:
    return "fine"


def parent_with(*policies):
    @workflow(policy=policies)
    async def parent(ctx) -> str:
        return await ctx.call("claim")

    return parent


@pytest.fixture
def memory():
    """As `connect`, where the backend does not matter."""
    backend = InMemoryBackend()
    return lambda *agents, **options: perdure.connect(
        backend, agents=agents, settings={"poll": 0.02}, **options
    )


async def record(connect, *agents, **options):
    async with connect(*agents, **options):
        pass


async def test_a_worker_that_was_there_first_leaves_runs_to_the_one_with_the_policy(connect):
    async with connect(claim, other) as rt:
        await record(connect, claim, policy=finance)
        run = await rt.tenant("acme").start(claim)
        state = await reaches(run, "queued", "lacks the policy finance of claim")
        assert state.reason.endswith(RETIRE)
        assert await rt.run(other) == "fine"
        assert await kinds(run) == ["run.started"]
        async with connect(claim, policy=finance):
            assert await run.result() == "denied"


async def test_retiring_a_policy_lets_the_waiting_runs_go_on(connect):
    await record(connect, claim, policy=finance)
    async with connect(claim) as rt, connect(worker=False) as client:
        run = await rt.start(claim)
        assert await client.policies() == {"finance": ["claim"]}
        assert await client.retire_policy("finance") == ["claim"]
        assert await run.result() == "paid"
        assert await client.policies() == {}


async def test_a_run_under_way_starts_no_call_once_a_policy_is_recorded(memory):
    began, go = asyncio.Event(), asyncio.Event()

    @tool
    async def slow() -> None:
        began.set()
        await go.wait()

    @workflow
    async def flow(ctx) -> str:
        await ctx.call(slow)
        return await try_to_pay(ctx)

    async with memory(flow) as rt:
        run = await rt.start(flow)
        await began.wait()
        # This worker's upkeep is stuck, so only the call itself can find out.
        async with rt._worker._claiming, memory(flow, policy=finance):
            go.set()
            assert await run.result() == "denied"
        assert "run.recovered" not in await kinds(run) and (await kinds(run)).count("tool.started") == 1


async def test_a_kept_body_is_not_resumed_without_the_policy(memory):
    @workflow
    async def flow(ctx) -> str:
        await ctx.receive("go")
        return await try_to_pay(ctx)

    async with memory(flow) as rt:
        run = await rt.start(flow)
        await reaches(run, "waiting")
        await record(memory, flow, policy=finance)
        await run.signal("go")
        await reaches(run, "queued", RETIRE)
        async with memory(flow, policy=finance):
            assert await run.result() == "denied"


@pytest.mark.parametrize("has_old_parent", [True, False])
async def test_a_child_needs_the_policies_of_its_ancestors(memory, has_old_parent):
    parent = parent_with(finance)
    async with memory(claim, *[parent_with()] * has_old_parent) as lax, memory(parent) as rt:
        run = await rt.start(parent)
        state = await run.wait()
        assert "lacks the policy finance of parent" in state.reason and state.reason.endswith(RETIRE)
        child = await rt.get(state.blocked_child)
        assert await lax.run(claim) == "paid"  # a run with no such ancestor
        assert await kinds(child) == ["run.started", "run.blocked"]
        async with memory(parent, claim):
            assert await run.result() == "denied"


async def test_a_policy_of_the_parents_runtime_holds_for_a_child_on_another_worker(connect):
    parent = parent_with()
    async with connect(claim), connect(parent, policy=finance) as rt:
        run = await rt.start(parent)
        assert (await run.wait()).blocked_child
        await rt.retire_policy("finance")
        assert await run.result() == "paid"


async def test_a_childs_worker_needs_only_the_policy_if_the_parent_has_none_of_its_own(memory):
    parent = parent_with()
    async with memory(claim, policy=finance), memory(parent, policy=finance) as rt:
        assert await rt.run(parent) == "denied"


async def test_a_parent_says_which_policy_holds_its_child_up(memory):
    await record(memory, claim, policy=finance)
    async with memory(parent := parent_with(), claim) as rt:
        await reaches(await rt.start(parent), "waiting", RETIRE)


async def test_an_agent_that_hands_off_needs_the_policies_of_its_heirs(memory):
    def team(**options):
        heir = Agent("heir", model=ScriptedModel([call("pay"), "Done."]), tools=[pay], **options)
        middle = Agent("middle", model=ScriptedModel([call("transfer_to_heir")]), handoffs=[heir])
        return Agent("giver", model=ScriptedModel([call("transfer_to_middle")]), handoffs=[middle])

    await record(memory, team(policy=finance))
    async with memory(team()) as rt:
        with pytest.raises(ConfigError, match="lacks the policy finance of heir"):
            await rt.run("giver", "Pay.")


async def test_a_thread_that_was_handed_over_is_not_continued_by_an_heir_without_its_policy(memory):
    def heir(**options):
        return Agent("heir", model=ScriptedModel(["heir"] * 4), **options)

    giver = Agent("giver", model=ScriptedModel([call("transfer_to_heir")]), handoffs=[heir(policy=finance)])
    async with memory(giver) as rt:
        assert await rt.run(giver, "Hi", thread="t") == "heir"
    async with memory(Agent("giver", model=ScriptedModel(["giver"] * 4)), heir()) as rt:
        assert await rt.run("giver", "Hi", thread="t") == "giver"


async def test_a_script_needs_the_policies_of_its_agent(memory):
    def shop(**options):
        return Agent("shop", model=ScriptedModel([]), tools=[pay], augments=[Chains()], **options)

    await record(memory, shop(policy=finance))
    async with memory(shop()) as rt:
        with pytest.raises(ConfigError, match="lacks the policy finance of shop"):
            await rt.run("shop-run_script", "pay()")


def test_a_script_that_lacks_a_policy_fails_at_once_and_can_still_read_a_result(tmp_path):
    url = f"sqlite:///{tmp_path}/x.db"

    async def governed():
        async with App(agents=[claim], policy=finance).connect(url) as rt:
            await rt.run(claim, id="first")
            return len(await rt.runs())

    assert asyncio.run(governed()) == 1
    with pytest.raises(ConfigError, match=RETIRE):
        perdure.run(claim, None, url)
    assert perdure.run(claim, None, url, id="first") == "denied"
    assert asyncio.run(governed()) == 1


async def test_a_process_that_lacks_a_policy_warns_and_leaves_its_run_to_a_worker_that_has_it(
    memory, own_log
):
    async with memory(claim, policy=finance), memory(claim) as lax:
        assert await lax.run(claim) == "denied"
    assert own_log.text.count(RETIRE) == 1


async def test_a_policy_is_retired_for_one_agent_while_another_keeps_it(memory):
    guarded = parent_with(finance)
    await record(memory, guarded, claim, policy=finance)
    async with memory(guarded, claim) as rt:
        with pytest.raises(ConfigError, match=f"{RETIRE} --agent claim$"):
            await rt.run(claim)
        for restricted in (rt.via("http"), rt.tenant("acme")):
            with pytest.raises(perdure.NotAllowed):
                await restricted.retire_policy("finance")
        with pytest.raises(perdure.InvalidInput, match="perdure policies"):
            await rt.retire_policy("finance", agent="other")
        await rt.retire_policy("finance", agent=claim)
        assert await rt.run(claim) == "paid"
        assert await rt.policies() == {"finance": ["parent"]}


async def test_workers_that_start_together_all_get_their_policies_recorded(connect):
    await record(connect, worker=False)
    names = [f"tool{'s' * number}x" for number in range(4)]
    await asyncio.gather(*(record(connect, other, policy=block_tools(name)) for name in names))
    async with connect(worker=False, policy=finance) as client:
        assert set(await client.policies()) == {f"block_tools({name})" for name in names}


class Rules(Augment):
    def __init__(self):
        self.policies = [self.check]

    def check(self, action):
        return Allow()


class Limit:
    def __init__(self, name=None):
        self.name = name

    def __call__(self, action):
        return Allow()


FIRST, SECOND = (lambda action: Allow()), (lambda action: Allow())


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"policy": [finance, finance]}, {"finance"}),
        ({"policy": partial(partial(finance))}, {"finance"}),
        ({"policy": [FIRST, SECOND]}, {"<lambda>", "<lambda>#2"}),
        ({"policy": [Limit(), Limit("daily")]}, {"Limit", "daily"}),
        ({"augments": [Rules()]}, {"Rules.check"}),
        ({"policy": block_tools("a", pay)}, {"block_tools(a)", "block_tools(pay)"}),
        ({"policy": [cap_calls(3), cap_calls(9), cap_calls(1, pay)]}, {"cap_calls()", "cap_calls(pay)"}),
    ],
)
async def test_the_names_of_policies(options, names):
    async with App(agents=[claim], **options).connect("memory://") as rt:
        assert await rt.policies() == {name: ["claim"] for name in names}


async def test_steps_do_not_read_the_record(monkeypatch):
    @workflow
    async def long(ctx) -> None:
        for _ in range(100):
            await ctx.call(pay)

    backend, reads = InMemoryBackend(), []
    get = backend.register.get
    monkeypatch.setattr(backend.register, "get", lambda *key: reads.append(key) or get(*key))
    async with perdure.connect(backend, agents=[long], policy=FIRST) as rt:
        await rt.run(long)
    assert 0 < len(reads) < 50


async def test_a_run_that_no_worker_may_take_is_left_alone_and_can_be_cancelled(memory):
    await record(memory, claim, policy=finance)
    async with memory(claim) as rt:
        run = await rt.start(claim)
        for _ in range(3):
            await settle(rt)
        assert (await rt._store.run("default", run.id)).epoch == 0
        await run.cancel()
        await reaches(run, "cancelled")


async def test_an_app_keeps_what_a_generator_gave_and_takes_settings_by_name():
    app = App(agents=iter([claim]), policy=(each for each in [finance]))
    for _ in range(2):
        async with app.connect("memory://", poll=0.01, settings=perdure.Settings(drain=1)) as rt:
            assert await rt.run(claim) == "denied"


async def test_mistakes_with_an_app():
    for mistake in [{"agents": ["claim"]}, {"policy": ["finance"]}, {"middleware": [print]}]:
        with pytest.raises(ConfigError):
            App(**mistake)
    with pytest.raises(ConfigError, match=r"Give policy= to perdure\.App"):
        App(policy=finance).connect("memory://", policy=[])
    with pytest.raises(ConfigError, match="concurrency"):
        async with App().connect("memory://", concurency=3):
            pass
