"""What the gateway and the runtime check about a decision, and who may choose a tenant."""

from typing import Literal

import pytest
from pydantic import BaseModel

import perdure
from perdure import Agent, Caller, Context, InvalidInput, OutcomeUnknown, tool, workflow
from perdure.serving import Gateway, Identity
from perdure.testing import ScriptedModel, call
from tests.serving import bank
from tests.serving.served import Client, served
from tests.support.waiting import eventually, logged


class Line(BaseModel):
    count: int
    gift: bool = False
    either: int | bool = 0


@tool(approval=True)
def refund(cents: int, rate: float, lines: list[Line]) -> str:
    """Refund an order."""
    return repr((cents, lines))


ARGUMENTS = {"cents": 1, "rate": 2.0, "lines": []}
support = Agent("support", model=ScriptedModel([call("refund", **ARGUMENTS), "Done."]), tools=[refund])


async def asked(rt, agent, *input):
    run = await rt.start(agent, *input)
    await run.wait()
    [request] = await rt.requests(run_id=run.id)
    return run, request


async def test_a_decision_about_other_arguments_is_refused():
    async with perdure.connect("memory://", agents=[support, bank.wirer]) as rt, served(rt) as site:
        owner = await site.client()
        run, request = await asked(rt, support, "Go")
        for seen in [{}, {**ARGUMENTS, "cents": 2}, {**ARGUMENTS, "cents": True}, {**ARGUMENTS, "more": 1}]:
            for method in ("requests.approve", "requests.deny"):
                response = await owner.send(method, id=request.id, seen=seen)
                assert response.json()["error"]["code"] == "conflict"
        _, doubt = await asked(rt, bank.wirer, "Go")
        assert (
            await owner.send("requests.resolve", id=doubt.id, outcome="retry", seen={})
        ).status_code == 409
        assert await rt.requests() == [request, doubt]

        stranger = await site.client("mallory")
        assert (await stranger.send("requests.approve", id=request.id, seen={})).status_code == 404
        await owner.call("requests.approve", id=request.id, seen={**ARGUMENTS, "rate": 2})
        assert await run.result() == "Done."


async def test_true_is_no_number_in_an_edit():
    async with perdure.connect("memory://", agents=[support]) as rt, served(rt) as site:
        owner = await site.client()
        run, request = await asked(rt, support, "Go")
        for edit in [{"cents": True}, {"rate": False}, {"lines": [{"count": True}]}]:
            with pytest.raises(InvalidInput, match="a number is needed"):
                await rt.approve(request.id, arguments=edit)
            assert (await owner.send("requests.approve", id=request.id, arguments=edit)).status_code == 422
        await rt.approve(request.id, arguments={"lines": [{"count": 2, "gift": True, "either": True}]})
        await run.result()
        [done] = [event async for event in run.events() if event.kind == "tool.completed"]
        assert done.data["result"] == "(1, [Line(count=2, gift=True, either=True)])"


async def test_the_worker_refuses_true_where_the_client_does_not_know_the_tool():
    @workflow
    async def desk(ctx: Context) -> str:
        return await ctx.call(refund, **ARGUMENTS)

    async with perdure.connect("memory://", agents=[desk]) as rt:
        _, request = await asked(rt, desk)
        await rt.approve(request.id, arguments={"cents": True})
        [again] = await eventually(rt.requests)
        assert "a number is needed" in again.prompt


@pytest.mark.parametrize(
    ("kind", "wrong", "right"),
    [
        (int, True, 1),
        (float | None, False, None),
        (Literal[1, 2], True, 2),
        (dict[str, int], {"a": True}, {"a": 1}),
        (tuple[bool, int], (True, True), (True, 1)),
        (Line, {"count": True}, Line(count=1, gift=True)),
    ],
)
async def test_true_is_no_number_in_an_answer(kind, wrong, right):
    @workflow
    async def asker(ctx: Context) -> bool:
        return await ctx.ask("How many?", kind) == right

    async with perdure.connect("memory://", agents=[asker]) as rt:
        run, request = await asked(rt, asker)
        with pytest.raises(InvalidInput, match="a number is needed"):
            await rt.answer(request.id, wrong)
        await rt.answer(request.id, right)
        assert await run.result() is True


@tool
def wire() -> int:
    raise OutcomeUnknown("The bank did not answer.")


async def test_true_is_no_number_in_a_doubts_result_or_a_signal():
    @workflow
    async def desk(ctx: Context) -> list[int]:
        return [await ctx.call(wire), (await ctx.receive("line", Line)).count]

    async with perdure.connect("memory://", agents=[desk]) as rt:
        run, doubt = await asked(rt, desk)
        await rt.resolve(doubt.id, "done", result=True)
        [again] = await eventually(rt.requests)
        assert "a number is needed" in again.prompt
        await rt.resolve(again.id, "done", result=7)
        await run.signal("line", {"count": True})
        await run.signal("line", {"count": 8, "gift": True})
        assert await run.result() == [7, 8]


async def test_the_reason_of_an_approval_or_a_retry_is_recorded_and_kept_from_the_model():
    async with perdure.connect("memory://", agents=[support, bank.wirer]) as rt, served(rt) as site:
        owner = await site.client()
        for agent, method, more in [(support, "approve", {}), (bank.wirer, "resolve", {"outcome": "retry"})]:
            run, request = await asked(rt, agent, "Go")
            await owner.call(f"requests.{method}", id=request.id, reason="I rang them", **more)
            await run.wait()
            events = await logged(run)
            assert [each.kind for each in events if "I rang them" in repr(each.data)] == ["request.closed"]


async def test_only_who_was_given_all_tenants_may_choose_one():
    async with perdure.connect("memory://", agents=[bank.chat]) as rt, served(rt) as site:
        await rt.tenant("café").run(bank.chat, "Hello", id="theirs")

        async def choosing(chosen, *who, **where):
            client = await site.client(*who, **where)
            client.headers["perdure-tenant"] = chosen
            return client

        operator = await choosing("caf%C3%A9", all_tenants=True)
        assert (await operator.call("me.get"))["tenant"] == "café"
        assert (await operator.call("runs.get", id="theirs"))["output"] == "One."
        for who in [{}, {"caller": "alice"}, {"tenant": "shop"}]:
            other = await choosing("caf%C3%A9", **who)
            assert (await other.send("runs.get", id="theirs")).status_code == 403
        assert (await (await choosing("default", tenant="shop")).send("me.get")).status_code == 403
        assert (await (await choosing("shop", tenant="shop")).call("me.get"))["tenant"] == "shop"
        assert (await (await choosing("%00", all_tenants=True)).send("me.get")).status_code == 422


async def test_a_tenants_owner_cannot_lift_the_pause_of_an_operator_who_entered_the_tenant():
    async with perdure.connect("memory://", agents=[bank.chat]) as rt, served(rt) as site:
        customer = await site.client(tenant="shop")
        operator = await site.client(all_tenants=True)
        operator.headers["perdure-tenant"] = "shop"
        await customer.call("pauses.pause", agent="chat")  # the operator's pause takes this one over
        for agent in ("chat", None):
            await operator.call("pauses.pause", agent=agent)
            await customer.call("pauses.pause", agent=agent)
            assert (await customer.send("pauses.unpause", agent=agent)).status_code == 403
            assert await operator.call("pauses.unpause", agent=agent) == {"count": 1}
        await rt.tenant("shop").pause()
        assert await operator.call("pauses.unpause", agent=None) == {"count": 1}


async def test_the_owners_token_and_an_applications_login_keep_to_their_tenant():
    def signed_in(connection):
        return None if "authorization" in connection.headers else Identity("default", Caller("ann", "owner"))

    async with (
        perdure.connect("memory://") as rt,
        served(Gateway(rt, owner_token="secret"), authenticate=signed_in) as site,
    ):
        for client in (Client(site, "secret"), Client(site, None)):
            assert (await client.call("me.get"))["trust"] == "owner"
            client.headers["perdure-tenant"] = "shop"
            assert (await client.send("runs.list")).status_code == 403
    for tenant, trust in [("shop", "owner"), ("default", "user")]:
        with pytest.raises(InvalidInput, match="all tenants"):
            Identity(tenant, Caller("ann", trust), all_tenants=True)
