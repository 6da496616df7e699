"""Trust, policies, caps and approvals."""

import asyncio

import pytest

import perdure
from perdure import (
    Agent,
    Allow,
    Approval,
    Caller,
    ConfigError,
    Context,
    Deny,
    RunFailed,
    block_tools,
    cap_calls,
    tool,
    workflow,
)
from perdure.agents import gate
from perdure.testing import ScriptedModel, call
from tests.governance import logic
from tests.support.waiting import eventually, logged

PAY = call("pay", cents=5)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool
    async def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    return pay


def agent(*replies, name="bot", **options):
    return Agent(name, model=ScriptedModel([*replies, "Done"]), **options)


async def finished(rt, bot, **options):
    run = await rt.start(bot, "Go", **options)
    await run.result()
    return run


async def data(run, kind):
    return [each.data for each in await logged(run, kind)]


@pytest.mark.parametrize(
    "trust, policy, why", [("public", (), "trust"), ("user", block_tools("pay"), "blocked")]
)
async def test_a_hidden_tool_is_not_shown_or_run_and_only_the_log_says_why(pay, paid, trust, policy, why):
    async with perdure.connect("memory://", agents=[bot := agent(PAY, tools=[pay], policy=policy)]) as rt:
        run = await finished(rt, bot, caller=Caller("c", trust))
        context = (await data(run, "model.completed"))[0]["context"]
        [failure] = await data(run, "tool.failed")
    assert context["tools"] == [] and why in context["hidden"]["pay"] and not paid
    assert failure["verdict"] == "denied" and why in failure["reason"] and why not in failure["message"]


@pytest.mark.parametrize(
    "policy, reason",
    [
        (lambda action: Deny("Too much."), "Too much."),
        (lambda action: 1 / 0, "ZeroDivisionError"),
        (lambda action: True, "returned no Allow"),
        (lambda action: asyncio.Event().wait(), "TimeoutError"),
    ],
)
async def test_a_policy_that_denies_raises_or_hangs_beats_the_others(pay, paid, policy, reason, monkeypatch):
    monkeypatch.setattr(gate, "POLICY_TIMEOUT", 0.01)
    bot = agent(PAY, tools=[pay], policy=[lambda action: Allow(), lambda action: Approval(), policy])
    async with perdure.connect("memory://", agents=[bot]) as rt:
        [failure] = await data(await finished(rt, bot), "tool.failed")
    assert reason in failure["reason"] and not paid


async def test_an_allowed_call_is_recorded_with_its_reason_and_a_policy_sees_the_counts(pay):
    seen = []

    def policy(action):
        seen.append((action.tool, action.calls, action.all_calls))
        return Allow("Small.")

    def look() -> None: ...

    bot = agent(PAY, call("look"), PAY, tools=[pay, look])
    async with perdure.connect("memory://", agents=[bot], policy=policy) as rt:
        started = await data(await finished(rt, bot), "tool.started")
    assert [(each["verdict"], each["reason"]) for each in started] == [("allowed", "Small.")] * 3
    assert seen == [("pay", 0, 0), ("look", 0, 1), ("pay", 1, 2)]


@pytest.mark.parametrize("cap", [cap_calls(3, "pay"), cap_calls(3)])
async def test_parallel_calls_cannot_pass_a_cap_together(pay, paid, cap):
    bot = agent(
        [call("pay", cents=n) for n in range(10)],
        tools=[pay],
        policy=[lambda action: asyncio.sleep(0, Allow()), cap],
    )
    async with perdure.connect("memory://", agents=[bot]) as rt:
        assert len(await data(await finished(rt, bot), "tool.failed")) == 7
    assert len(paid) == 3


@logic
async def test_a_cap_holds_across_a_restart_and_counts_an_approved_call_once(connect, pay, paid):
    def large(action):
        return Approval() if action.arguments["cents"] > 5 else Allow()

    bot = agent(PAY, call("pay", cents=9), [PAY, PAY], tools=[pay], policy=[cap_calls(3, "pay"), large])
    async with connect(bot) as rt:
        [request] = (await (await rt.start(bot, "Go", id="r")).wait()).requests
    async with connect(bot) as rt:
        await rt.approve(request.id)
        await (await rt.get("r")).result()
    assert paid == [5, 9, 5]


@pytest.mark.parametrize(
    "second, asked, result",
    [
        ("approve", ["finance", "legal"], [5]),
        ("deny", ["finance", "legal"], []),
        ("edit", ["finance", "legal", "finance"], [7]),
    ],
)
@logic
async def test_two_approvers_must_both_agree_to_the_same_arguments(connect, pay, paid, second, asked, result):
    bot = agent(
        PAY, tools=[pay], policy=[lambda action: Approval("finance"), lambda action: Approval("legal")]
    )
    async with connect(bot, settings={"keep_parked": 0}) as rt:
        run = await rt.start(bot, "Go")
        for to in asked:
            [request] = await eventually(rt.requests)
            assert request.to == to and not paid
            if (to, second) == ("legal", "deny"):
                await rt.deny(request.id, by=Caller(to))
            else:
                edits = {"cents": 7} if (to, second) == ("legal", "edit") else None
                await rt.approve(request.id, arguments=edits, by=Caller(to))
        await run.result()
    assert paid == result


async def test_an_approvers_edit_is_judged_again(pay, paid):
    bot = agent(PAY, tools=[pay], policy=lambda a: Deny() if a.arguments["cents"] > 9 else Approval())
    async with perdure.connect("memory://", agents=[bot]) as rt:
        run = await rt.start(bot, "Go")
        await rt.approve((await run.wait()).requests[0].id, arguments={"cents": 500})
        await run.result()
    assert not paid


async def test_what_a_policy_denies_cannot_be_had_through_children_or_a_handoff(pay, paid):
    clerk = agent(PAY, name="clerk", tools=[pay])

    @workflow
    async def office(ctx: Context, input: str) -> str:
        return await ctx.call(clerk, input)

    heir = agent("unused", PAY, name="heir", tools=[pay])
    boss = agent(call("office", input="Go"), name="boss", tools=[office], policy=block_tools("pay"))
    giver = agent(call("transfer_to_heir"), name="giver", handoffs=[heir], policy=block_tools("pay"))
    async with perdure.connect("memory://", agents=[boss, giver, clerk]) as rt:
        await finished(rt, boss)
        assert len(await rt.runs(agent=clerk)) == 1
        assert (await data(await finished(rt, giver), "tool.failed"))[0]["verdict"] == "denied"
        assert not paid
        await finished(rt, clerk)
    assert paid == [5]


@pytest.mark.parametrize("blocked", ["pay", "bot"])
async def test_a_workflows_calls_of_tools_and_children_pass_the_gate(pay, paid, blocked):
    bot = agent()

    @workflow
    async def flow(ctx: Context) -> None:
        await ctx.call(bot, "Go")
        await ctx.call(pay, 5)

    async with perdure.connect("memory://", agents=[flow, bot], policy=block_tools(blocked)) as rt:
        with pytest.raises(RunFailed, match=f"{blocked} is blocked"):
            await rt.run(flow)
    assert not paid


@pytest.mark.parametrize(
    "mistake", [lambda: agent(policy=["no"]), lambda: cap_calls(-1), lambda: block_tools(["a"])]
)
def test_a_mistaken_policy_is_refused_at_once(mistake):
    with pytest.raises(ConfigError):
        mistake()
