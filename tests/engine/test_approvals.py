import asyncio
from datetime import timedelta
from typing import Literal

import pytest

import perdure
from perdure import (
    Agent,
    AlreadySettled,
    Approval,
    Caller,
    InvalidInput,
    NotAllowed,
    RequestNotFound,
    ToolUse,
    tool,
)
from perdure.testing import ScriptedModel, call
from tests.engine.test_loop import add, echoing
from tests.support.waiting import eventually, logged, reaches


def refunder(approval=True, reply=None):
    refunds = []

    @tool(approval=approval)
    async def refund(order: str, cents: int) -> str:
        refunds.append((order, cents))
        return f"refunded {order}"

    return Agent(
        "a", model=echoing(reply or call("refund", order="42", cents=500)), tools=[refund, add]
    ), refunds


async def asked(rt):
    run = await rt.start("a", "go", thread="t")
    return run, *(await run.wait()).requests


async def test_nothing_runs_until_it_is_approved_and_the_log_says_by_whom(connect, caplog):
    agent, refunds = refunder(Approval(prompt="Refund?"))
    async with connect(agent) as rt:
        run, request = await asked(rt)
        state = await run.state()
        assert (state.status, refunds) == ("waiting", [])
        assert f"perdure approve {request.id}" in state.reason
        assert (request.kind, request.run_id, request.tool, request.prompt) == (
            "approval",
            run.id,
            "refund",
            "Refund?",
        )
        assert request.arguments == {"order": "42", "cents": 500}
        await rt.approve(request.id, by=Caller("u1", "owner"))
        assert (await run.result(), refunds) == ("refunded 42", [("42", 500)])
        assert (await logged(run, "request.closed"))[0].data["by"] == "u1"
        assert (await logged(run, "tool.started"))[0].data["verdict"] == "approved"
    assert caplog.text.count(f"perdure approve {request.id}") == 1


async def test_a_denial_is_final_and_reaches_the_model(connect):
    agent, refunds = refunder()
    async with connect(agent) as rt:
        run, request = await asked(rt)
        await rt.deny(request.id, "Too much.")
        await rt.deny(request.id, "Too much.")
        with pytest.raises(AlreadySettled, match="denied by owner"):
            await rt.approve(request.id)
        with pytest.raises(RequestNotFound):
            await rt.approve("req_other")
        assert (await run.result(), refunds) == ("Denied: A person denied this call. Too much.", [])


async def test_of_two_opposite_decisions_exactly_one_wins(connect):
    agent, refunds = refunder()
    async with connect(agent) as rt, connect(worker=False) as other:
        run, request = await asked(rt)
        results = await asyncio.gather(rt.approve(request.id), other.deny(request.id), return_exceptions=True)
        await run.result()
    assert sorted(type(each).__name__ for each in results) == ["AlreadySettled", "NoneType"]
    assert len(refunds) == (results[0] is None)


async def test_each_of_a_batch_has_its_own_request_and_any_process_can_go_on(connect):
    batch = [ToolUse("refund", {"order": order, "cents": 1}, id="same") for order in "xy"] + [
        call("add", a=1)
    ]
    agent, refunds = refunder(reply=batch)
    async with connect(agent) as rt:
        run = await rt.start(agent, "go")
        requests = {each.arguments["order"]: each for each in (await reaches(run, "waiting")).requests}
    async with connect(agent) as rt:
        await rt.approve(requests["y"].id)
        await eventually(lambda: refunds)
    async with connect(agent) as rt:
        assert await rt.requests(run_id=run.id) == [requests["x"]]
        await rt.deny(requests["x"].id)
        assert await (await rt.get(run.id)).result() == "Denied: A person denied this call.|refunded y|2"
    assert refunds == [("y", 1)]


async def test_edited_arguments_are_checked_run_and_made_known_to_the_model(connect):
    agent, refunds = refunder()
    async with connect(agent) as rt:
        run, request = await asked(rt)
        with pytest.raises(InvalidInput, match="cents: Input should be a valid integer"):
            await rt.approve(request.id, arguments={"cents": "lots"})
        await rt.approve(request.id, arguments={"cents": 100})
        assert (await run.result(), refunds) == ("refunded 42", [("42", 100)])
        assert "'cents': 100" in (await rt.history(agent, "t"))[2].blocks[0].note


async def test_a_wrong_edit_from_a_client_without_the_tool_is_asked_about_again(connect):
    agent, refunds = refunder()
    async with connect(agent) as rt, connect(worker=False) as client:
        run, first = await asked(rt)
        await client.approve(first.id, arguments={"cents": "lots"})
        (second,) = (await run.wait()).requests
        assert "edited arguments were refused" in second.prompt and second.arguments == first.arguments
        await client.approve(second.id)
        await run.result()
    assert refunds == [("42", 500)]


async def test_only_the_addressee_or_an_owner_decides_and_an_edit_cannot_dodge_the_addressee(connect):
    agent, refunds = refunder(lambda order, cents: Approval(to="manager" if cents > 1000 else "clerk"))
    async with connect(agent) as rt:
        run, request = await asked(rt)
        assert (await rt.requests(to="clerk"), await rt.requests(to="manager")) == ([request], [])
        with pytest.raises(NotAllowed, match="Only clerk or an owner"):
            await rt.approve(request.id, by=Caller("intern"))
        await rt.approve(request.id, arguments={"cents": 9000}, by=Caller("clerk"))
        (again,) = (await run.wait()).requests
        assert (again.to, again.arguments["cents"], refunds) == ("manager", 9000, [])
        await rt.approve(again.id, by=Caller("manager"))
        await run.result()
    assert refunds == [("42", 9000)]


@pytest.mark.parametrize(
    ("rule", "answer"),
    [
        (lambda order, cents: cents > 1000, "refunded 42"),
        (lambda order, cents: 1 / 0, "Denied"),
        (lambda **_: None, "Denied"),
    ],
)
async def test_a_rule_can_waive_approval_and_a_broken_one_denies(connect, rule, answer):
    agent, refunds = refunder(rule)
    async with connect(agent) as rt:
        assert (await rt.run(agent, "go")).startswith(answer)
    assert bool(refunds) == (answer != "Denied")


@pytest.mark.parametrize("worker", [True, False], ids=["with a worker", "with none"])
async def test_expiry_denies(connect, clock, worker):
    agent, refunds = refunder(Approval(timeout=timedelta(days=7)))
    async with connect(agent, clock=clock) as rt:
        run, request = await asked(rt)
        assert request.expires_at.timestamp() == clock.now() + 7 * 86_400
    await clock.advance(timedelta(days=7))
    async with connect(agent, clock=clock, worker=worker) as rt:
        if worker:
            await (await rt.get(run.id)).result()
        with pytest.raises(AlreadySettled, match="expired"):
            await rt.approve(request.id)
    async with connect(agent, clock=clock) as rt:
        assert (await (await rt.get(run.id)).result(), refunds) == (
            "Denied: Nobody approved this call in time.",
            [],
        )


async def test_an_approval_given_in_time_holds_however_late_the_worker_comes(connect, clock):
    agent, _ = refunder(Approval(timeout=60))
    async with connect(agent, clock=clock) as rt:
        run, request = await asked(rt)
    async with connect(worker=False, clock=clock) as client:
        await client.approve(request.id)
    await clock.advance(3600)
    async with connect(agent, clock=clock) as rt:
        assert await (await rt.get(run.id)).result() == "refunded 42"


async def test_a_deploy_that_drops_the_approval_does_not_run_a_call_that_waits_for_one(connect):
    async with connect(refunder()[0]) as rt:
        run, request = await asked(rt)
    agent, refunds = refunder(False)
    async with connect(agent) as rt:
        await rt.deny(request.id)
        await (await rt.get(run.id)).result()
    assert refunds == []


async def test_on_request_is_told_again_until_it_succeeds(connect, clock):
    told = []

    async def on_request(request):
        told.append(request)
        if len(told) == 1:
            raise ConnectionError("chat is down")
        await rt.approve(request.id)

    agent, _ = refunder()
    async with connect(agent, clock=clock, on_request=on_request) as rt:
        run = await rt.start(agent, "go")
        (request,) = (await reaches(run, "waiting")).requests
    async with connect(agent, clock=clock, on_request=on_request) as rt:
        await clock.advance(30)
        assert await (await rt.get(run.id)).result() == "refunded 42"
    assert told == [request, request]


async def test_requests_come_in_pages_and_a_waiting_run_frees_its_slot(connect):
    async with connect(refunder()[0], concurrency=1) as rt:
        ids = [(await (await rt.start("a", "go")).wait()).requests[0].id for _ in range(5)]
        first = await rt.requests(limit=3)
        assert [each.id for each in first + await rt.requests(after=first[-1].id)] == ids
        assert await rt.requests(kind="doubt") == []


async def test_a_request_to_a_role_is_for_those_who_have_it(connect):
    @tool(approval=Approval(to="role:manager"))
    async def refund(ctx: perdure.ToolContext) -> list[str]:
        return list(ctx.caller.roles)

    agent = Agent("desk", model=ScriptedModel([call("refund"), "done"]), tools=[refund])
    async with connect(agent) as rt:
        run = await rt.start(agent, "go", thread="t", caller=Caller("alice", roles=["gold"]))
        await run.wait()
        [request] = await rt.requests(to=Caller("mia", roles=["clerk", "manager"]))
        assert await rt.requests(to=Caller("manager")) == []
        assert (request.agent, request.thread, request.caller) == ("desk", "t", "alice")
        assert request.opened_at >= (await run.state()).created_at
        for outsider in (Caller("manager"), Caller("alice", roles=["gold"])):
            with pytest.raises(NotAllowed, match="Only role:manager or an owner"):
                await rt.approve(request.id, by=outsider)
        with pytest.raises(perdure.InvalidInput, match="roles="):
            Caller("role:manager")
        await rt.via("http").approve(request.id, by=Caller("mia", roles=["manager"]))
        await run.result()
        assert (await rt.history(agent, "t"))[2].text == '["gold"]'


async def test_over_a_network_only_an_owner_settles_what_is_addressed_to_nobody(connect):
    @tool(approval=True)
    async def refund() -> None: ...

    agent = Agent("desk", model=ScriptedModel([call("refund"), "done"]), tools=[refund])
    async with connect(agent) as rt:
        run = await rt.via("http").start(agent, "go", caller=Caller("alice"))
        [request] = (await run.wait()).requests
        with pytest.raises(NotAllowed, match="Only an owner"):
            await rt.via("http").approve(request.id, by=Caller("alice"))
        await rt.via("http").approve(request.id, by=Caller("mia", "owner"))
        assert await run.result() == "done"


async def test_no_user_edits_or_repeats_the_call_of_a_tool_that_needs_an_owner(connect):
    wired = []

    @tool(approval=True, trust="owner")
    async def wire(to: str) -> None:
        wired.append(to)
        raise perdure.OutcomeUnknown

    agent = Agent("desk", model=ScriptedModel([call("wire", to="supplier"), "done"]), tools=[wire])
    async with connect(agent) as rt:
        run = await rt.start(agent, "go")
        [approval] = (await run.wait()).requests
        with pytest.raises(NotAllowed, match="Only an owner"):
            await rt.approve(approval.id, arguments={"to": "bob"}, by=Caller("bob"))
        await rt.approve(approval.id)
        [doubt] = await eventually(lambda: rt.requests(kind="doubt"))
        with pytest.raises(NotAllowed, match="Only an owner"):
            await rt.resolve(doubt.id, "retry", by=Caller("bob"))
        await rt.resolve(doubt.id, "done", by=Caller("mia", "owner"))
        assert (await run.result(), wired) == ("done", ["supplier"])


async def test_a_stranger_is_refused_before_an_error_can_show_what_is_asked(connect):
    @perdure.workflow
    async def deal(ctx: perdure.Context) -> None:
        await ctx.ask("Which?", Literal["buy Acme", "buy Initech"], to="ceo")

    async with connect(deal, refunder(Approval(to="ceo"))[0]) as rt:
        [question] = (await (await rt.start(deal)).wait()).requests
        with pytest.raises(NotAllowed):
            await rt.via("http").answer(question.id, "neither", by=Caller("eve"))
        _, approval = await asked(rt)
        with pytest.raises(NotAllowed):
            await rt.via("http").approve(approval.id, arguments={"cents": "lots"}, by=Caller("eve"))


async def test_a_child_gains_no_role(connect):
    @perdure.workflow
    async def climb(ctx: perdure.Context) -> None:
        await ctx.call("other", caller=Caller("alice", roles=["manager"]))

    async with connect(climb) as rt:
        with pytest.raises(perdure.RunFailed, match="cannot have the role manager"):
            await rt.run(climb, caller=Caller("alice"))


async def test_an_edit_cannot_turn_a_clerks_approval_into_an_owners(connect):
    paid = []

    @tool(approval=lambda cents: cents > 5000 or Approval(to="role:clerk"))
    async def refund(cents: int) -> None:
        paid.append(cents)

    agent = Agent("desk", model=ScriptedModel([call("refund", cents=10), "done"]), tools=[refund])
    async with connect(agent) as rt:
        run, clerk = await rt.start(agent, "go"), Caller("cal", roles=["clerk"])
        [small] = (await run.wait()).requests
        await rt.via("http").approve(small.id, arguments={"cents": 999_999}, by=clerk)
        [large] = await eventually(rt.requests)
        assert (large.to, large.arguments, paid) == (None, {"cents": 999_999}, [])
        with pytest.raises(NotAllowed):
            await rt.via("http").approve(large.id, by=clerk)
