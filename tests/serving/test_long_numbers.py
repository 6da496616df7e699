"""A number that a float would round reaches a `Decimal` whole, by every way in."""

import json
from dataclasses import dataclass
from decimal import Decimal

import pytest

import perdure
from perdure import Agent, Context, OutcomeUnknown, tool, workflow
from perdure.agents.arriving import from_keyboard
from perdure.serving import long_numbers
from perdure.serving.mcp.stdio import _for_the_sdk
from perdure.testing import FunctionModel
from tests.serving import mcp_client
from tests.serving.served import over_a2a, served
from tests.support.waiting import reaches

pytestmark = pytest.mark.slow

LONG = "0.123456789012345678"
N = "<long>"
"""In a request, this is replaced by the long number."""
MONEY = {"amount": N, "rate": N}
EXACT = f"Money(amount=Decimal('{LONG}'), rate={float(LONG)})"


@dataclass
class Money:
    amount: Decimal
    rate: float | str


@workflow
async def echo(ctx: Context, money: Money) -> str:
    return repr(money)


@workflow
async def asking(ctx: Context) -> str:
    return repr(await ctx.ask("How much?", Decimal))


@workflow
async def listening(ctx: Context) -> str:
    return repr(await ctx.receive("paid", Money))


@tool(approval=True)
async def pay(money: Money) -> str:
    return repr(money)


@workflow
async def paying(ctx: Context) -> str:
    return await ctx.call(pay, Money(Decimal(1), 1.0))


@tool
async def charge() -> Money:
    raise OutcomeUnknown


@workflow
async def doubting(ctx: Context) -> str:
    return repr(await ctx.call(charge))


reader = Agent("reader", model=FunctionModel(lambda messages: messages[-1].text), input=Money)


def written(data):
    return json.dumps(data).replace(f'"{N}"', LONG)


@pytest.fixture
async def site():
    agents = [echo, asking, listening, paying, doubting, reader]
    async with perdure.connect("memory://", agents=agents) as rt, served(rt) as site:
        request = site.http.request

        async def with_long_numbers(method, url, *, json=None, headers=None, **options):
            options["content"] = json and written(json)
            headers = {"content-type": "application/json", **(headers or {})}
            return await request(method, url, headers=headers, **options)

        site.http.request = with_long_numbers
        yield rt, await site.client()


async def asked(rt, agent):
    run = await rt.start(agent, thread=agent.name)
    [request] = (await run.wait()).requests
    return run, request.id


async def result(run):
    await reaches(run, "completed")
    return await run.result()


async def test_over_http_and_rpc(site):
    rt, owner = site
    await owner.call("runs.start", agent="echo", input=MONEY, id="a", metadata={"rate": N})
    assert await result(await rt.get("a")) == EXACT

    await owner.call("runs.start", agent="reader", input=MONEY, id="b")
    assert json.loads(await result(await rt.get("b")))["amount"] == LONG

    run = await rt.start(listening)
    async with owner.socket() as socket:
        params = {"id": run.id, "name": "paid", "value": MONEY}
        await socket.send(written({"jsonrpc": "2.0", "id": 1, "method": "runs.signal", "params": params}))
        assert await result(run) == EXACT

    run, id = await asked(rt, asking)
    await owner.call("requests.answer", id=id, value=N)
    assert await result(run) == f"Decimal('{LONG}')"

    run, id = await asked(rt, paying)
    await owner.call("requests.approve", id=id, arguments={"money": MONEY})
    assert await result(run) == EXACT

    run, id = await asked(rt, doubting)
    await owner.call("requests.resolve", id=id, outcome="done", result=MONEY)
    assert await result(run) == EXACT


async def test_over_mcp(site):
    _, owner = site
    reply = await mcp_client.result(owner, "tools/call", capabilities={}, name="echo", arguments=MONEY)
    assert reply["content"][0]["text"] == EXACT

    form = await mcp_client.result(owner, "tools/call", capabilities={"elicitation": {}}, name="asking")
    replies = {id: {"action": "accept", "content": {"answer": LONG}} for id in form["inputRequests"]}
    reply = await mcp_client.result(
        owner,
        "tools/call",
        capabilities={"elicitation": {}},
        name="asking",
        requestState=form["requestState"],
        inputResponses=replies,
    )
    assert reply["content"][0]["text"] == f"Decimal('{LONG}')"


async def test_over_a2a(site):
    _, owner = site
    text = written(MONEY)
    for id, part in enumerate(
        [{"data": MONEY}, {"text": text}, {"text": text, "mediaType": "application/json"}]
    ):
        message = {"messageId": str(id), "role": "ROLE_USER", "parts": [part]}
        reply = (await over_a2a(owner, "echo", "SendMessage", {"message": message})).json()
        assert reply["result"]["task"]["artifacts"][0]["parts"][0]["text"] == EXACT


async def test_over_agui(site):
    rt, owner = site
    for agent, kind, payload in [
        (paying, "approval", {"approved": True, "editedArgs": {"money": MONEY}}),
        (doubting, "doubt", {"outcome": "done", "result": MONEY}),
    ]:
        run, id = await asked(rt, agent)
        entry = {"interruptId": f"{id}:{kind}:1:{run.id}", "status": "resolved", "payload": payload}
        body = {"threadId": agent.name, "runId": "r", "messages": [], "resume": [entry]}
        reply = await owner.site.http.post(f"/v1/agui/{agent.name}", json=body, headers=owner.headers)
        assert "RUN_FINISHED" in reply.text, reply.text
        assert await result(run) == EXACT


def test_on_standard_input_and_from_a_chat_with_a_gateway():
    line = _for_the_sdk(written({"params": {"arguments": {"amount": N}}}))
    assert long_numbers.unmarked(json.loads(line))["params"]["arguments"]["amount"].written == LONG
    assert long_numbers.written({"value": from_keyboard(f"[{LONG}]")}) == f'{{"value": [{LONG}]}}'
