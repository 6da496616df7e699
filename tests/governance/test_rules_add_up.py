"""Who may approve, and that no further rule, child or script takes a check away."""

import asyncio
import random
from contextlib import suppress
from itertools import permutations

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
    NotAllowed,
    ToolFailed,
    block_tools,
    cap_calls,
    tool,
    workflow,
)
from perdure.capabilities import Chains, Cron
from perdure.kernel import HostedTool, LLMResponse, Text
from perdure.testing import FunctionModel, ScriptedModel, call, settle
from tests.governance import logic
from tests.support.waiting import eventually, logged

ANN = Caller("ann", roles=["sales", "finance"])
BEN = Caller("ben", roles=["sales", "finance"])
CAT = Caller("cat", roles=["finance"])


def payment(paid, **options):
    @tool(**options)
    async def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    return pay


def payer(pay, name="payer", **options):
    @workflow(name=name, **options)
    async def body(ctx: Context) -> str:
        try:
            return await ctx.call(pay, 5)
        except ToolFailed:
            return "refused"

    return body


def asks(*args, **options):
    return lambda action: Approval(*args, **options) if action.tool == "pay" else Allow()


async def request_of(run):
    [request] = (await run.wait()).requests
    return request


async def test_asking_the_user_does_not_replace_asking_the_owner(connect):
    paid = []
    flow = payer(payment(paid, approval=True), policy=asks("ann"))
    async with connect(flow) as rt:
        run = await rt.start(flow, caller=ANN)
        owners = await request_of(run)
        with pytest.raises(NotAllowed, match="Only an owner"):
            await rt.approve(owners.id, arguments={"cents": 10**6}, by=ANN)
        await rt.approve(owners.id)
        await rt.approve((await request_of(run)).id, arguments={"cents": 10**6}, by=ANN)
        again = await request_of(run)
        assert (again.to, again.arguments, paid) == (None, {"cents": 10**6}, [])


@logic
async def test_two_roles_need_two_people_and_neither_is_the_caller(connect):
    paid = []
    flow = payer(payment(paid, approval=Approval("role:sales")), policy=asks("role:finance"))
    async with connect(flow) as rt:
        run = await rt.start(flow, caller=ANN)
        first = await request_of(run)
        with pytest.raises(NotAllowed, match="allow_self"):
            await rt.approve(first.id, by=ANN)
        await rt.approve(first.id, by=BEN)
        second = await request_of(run)
        with pytest.raises(NotAllowed, match="different person"):
            await rt.approve(second.id, by=BEN)
        await rt.approve(second.id, by=CAT)
        assert await run.result() == "paid"


@logic
@pytest.mark.parametrize("policy_allows", [True, False])
async def test_a_caller_approves_their_own_run_only_if_every_rule_allows_it(connect, policy_allows):
    pay = payment([], approval=Approval("role:sales", allow_self=True))
    flow = payer(pay, policy=asks("role:sales", allow_self=policy_allows))
    async with connect(flow) as rt:
        run = await rt.start(flow, caller=ANN)
        with suppress(NotAllowed):
            await rt.approve((await request_of(run)).id, by=ANN)
        assert (await run.wait()).status == ("completed" if policy_allows else "waiting")


@logic
async def test_a_child_under_another_name_is_still_the_callers_own_run(connect):
    inner = payer(payment([], approval=Approval("role:sales")))

    @workflow
    async def outer(ctx: Context) -> str:
        return await ctx.call(inner, caller=Caller("robot"))

    async with connect(outer, inner) as rt:
        request = await request_of(await rt.start(outer, caller=ANN))
        with pytest.raises(NotAllowed, match="their own"):
            await rt.approve(request.id, by=ANN)


@logic
async def test_whoever_steers_a_run_cannot_approve_it_by_a_role(connect):
    model = ScriptedModel([call("pay", cents=1), call("pay", cents=2), "Done"])
    bot = Agent("bot", model=model, tools=[payment([], approval=Approval("role:sales"))])
    async with connect(bot) as rt:
        run = await rt.start(bot, "Pay", thread="t", caller=ANN)
        await request_of(run)
        await rt.start(bot, "Pay more", thread="t", caller=BEN, busy="steer")
        request = await request_of(run)
        assert request.arguments == {"cents": 2}
        with pytest.raises(NotAllowed, match="their own"):
            await rt.approve(request.id, by=BEN)


@logic
async def test_an_owner_may_give_every_approval_and_that_is_recorded(connect):
    flow = payer(payment([], approval=Approval("role:sales")), policy=asks("role:finance"))
    async with connect(flow) as rt:
        run = await rt.start(flow)
        for _ in range(2):
            await rt.approve((await request_of(run)).id)
        assert await run.result() == "paid"
        assert [each.data.get("override") for each in await logged(run, "request.closed")] == [None, True]


@logic
async def test_the_worker_checks_an_approval_against_the_trust_that_is_deployed(connect):
    paid = []
    before, after = (payer(payment(paid, approval=Approval("ben"), trust=each)) for each in ("user", "owner"))
    async with connect(before) as rt:
        request = await request_of(await rt.start(before, id="r"))
    async with connect(worker=False) as client:
        await client.approve(request.id, arguments={"cents": 10**6}, by=BEN)
    async with connect(after) as rt:
        [again] = await eventually(rt.requests)
        assert (again.arguments, paid) == ({"cents": 5}, [])
        assert "has come to need owner trust" in again.prompt
        with pytest.raises(NotAllowed, match="An edit is as good as a call"):
            await rt.approve(again.id, arguments={"cents": 10**6}, by=BEN)


@pytest.mark.parametrize("given_to", ["agent", "runtime"])
async def test_a_cap_counts_over_parallel_children_and_starts_afresh_with_each_root(connect, given_to):
    paid = []
    child, cap = payer(payment(paid)), [cap_calls(3, "pay")]

    @workflow(policy=cap if given_to == "agent" else ())
    async def batch(ctx: Context) -> list[str]:
        return await asyncio.gather(*[ctx.call(child) for _ in range(6)])

    async with connect(batch, child, policy=cap if given_to == "runtime" else ()) as rt:
        assert [(await rt.run(batch)).count("paid") for _ in range(2)] == [3, 3]
    assert len(paid) == 6


@logic
async def test_a_cap_counts_scripts_with_direct_calls(connect):
    paid = []
    scripts = [call("run_script", code=f"await pay(cents={n})") for n in (2, 3)]
    model = ScriptedModel([call("pay", cents=1), *scripts, call("pay", cents=4), "Done"])
    bot = Agent("bot", model=model, tools=[payment(paid)], augments=[Chains()], policy=cap_calls(2, "pay"))
    async with connect(bot) as rt:
        await rt.run(bot, "Go")
    assert paid == [1, 2]


@pytest.mark.parametrize("rule", [block_tools("pays"), block_tools("Pay"), cap_calls(1, "PAY")])
@pytest.mark.parametrize("caller", ["agent", "workflow"])
async def test_a_near_miss_in_a_policy_is_an_error(rule, caller):
    pay = payment([])
    agent = Agent("bot", model=ScriptedModel([]), tools=[pay]) if caller == "agent" else payer(pay, "claim")
    with pytest.raises(ConfigError, match="Did you mean pay"):
        async with perdure.connect("memory://", agents=[agent], policy=rule):
            pass


RULES = [
    asks(),
    asks("ann"),
    asks("ben"),
    asks("role:sales"),
    asks("role:finance"),
    asks("role:sales", allow_self=True),
    asks("role:finance", allow_self=True),
    lambda action: Allow("fine"),
    lambda action: Deny("no") if action.tool == "pay" else Allow(),
    cap_calls(1, "pay"),
    cap_calls(0, "pay"),
]


async def can_get_paid(approval, rules, people):
    """Whether these people, none of them an owner, can have Ann's payment made by taking turns somehow."""
    placed = {where: [rule for rule, at in rules if at == where] for where in ("runtime", "parent", "child")}
    child = payer(payment([], approval=approval), policy=placed["child"])

    @workflow(policy=placed["parent"])
    async def parent(ctx: Context) -> str:
        return await ctx.call(child)

    async def approved(rt, request, order):
        for person in order:
            with suppress(NotAllowed):
                await rt.approve(request.id, by=person)
                return True
        return False

    async with perdure.connect("memory://", agents=[parent, child], policy=placed["runtime"]) as rt:
        for order in permutations(people):
            run = await rt.start(parent, caller=ANN)
            while (state := await run.wait()).requests and await approved(rt, state.requests[0], order):
                pass
            if state.status == "completed" and await run.result() == "paid":
                return True
    return False


@pytest.mark.slow
async def test_adding_a_policy_never_lets_through_a_call_that_was_stopped():
    outcomes = set()
    for seed in range(120):
        draw = random.Random(seed)
        approval = draw.choice([False, True, Approval("role:sales"), Approval("ben")])
        people = draw.sample([ANN, BEN, CAT], draw.randint(1, 3))
        places = ["runtime", "parent", "child"]
        rules = [(draw.choice(RULES), draw.choice(places)) for _ in range(draw.randint(1, 3))]
        fewer = rules.copy()
        del fewer[draw.randrange(len(rules))]
        without, with_it = [await can_get_paid(approval, each, people) for each in (fewer, rules)]
        assert without or not with_it, f"seed {seed}"
        outcomes.add((without, with_it))
    assert len(outcomes) == 3


@pytest.mark.parametrize("kind", ["memory"], indirect=True)
async def test_a_detached_childs_schedule_keeps_the_rules_that_were_over_it(connect, clock):
    paid = []

    def plan_then_pay(messages):
        if messages[-1].role == "tool":
            return "Done."
        if "is due" in messages[-1].text:
            return call("pay", cents=5)
        return call("schedule_add", name="later", prompt="Pay.", in_seconds=600)

    inner = Agent("inner", model=FunctionModel(plan_then_pay), tools=[payment(paid)], augments=[Cron()])

    @workflow(policy=[asks("role:finance")])
    async def outer(ctx: Context) -> None:
        await ctx.start(inner, "Pay later.", detach=True, caller=Caller("service"))

    async with connect(outer, inner, clock=clock) as rt:
        await rt.run(outer, caller=ANN)
        await settle(rt)
        await clock.advance(600)

        async def asked_or_paid():
            return await rt.requests() or paid

        [request] = await eventually(asked_or_paid)
        assert paid == []
        with pytest.raises(NotAllowed, match="their own"):
            await rt.approve(request.id, by=ANN)
        await rt.approve(request.id, by=CAT)
        await (await rt.get(request.run_id)).result()
        assert paid == [5]


async def test_a_cap_counts_the_hosted_calls_of_children_together(connect):
    offered = []

    class Searching:
        async def generate(self, request, on_text):
            offered.append([each.name for each in request.tools])
            return LLMResponse([Text("Found.")], hosted=tuple(offered[-1]))

    inner = Agent(
        "inner", model=Searching(), tools=[HostedTool("anthropic", {"type": "search"}, effect="read")]
    )

    @workflow(policy=[cap_calls(2, "search")])
    async def outer(ctx: Context) -> None:
        for number in range(3):
            await ctx.call(inner, f"Look up {number}.")

    async with connect(outer, inner) as rt:
        await rt.run(outer)
    assert offered == [["search"], ["search"], []]
