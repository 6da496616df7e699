"""Agents as MCP tools, for the official SDK's client in both eras of the protocol."""

import asyncio
import enum
import itertools
import json
import os
import signal
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx2 as httpx
import mcp
import pytest
from pydantic import BaseModel, SecretStr

import perdure
from perdure import Approval, Caller, File, Image
from perdure.capabilities import MCP
from perdure.fabric.commands import undelivered
from perdure.serving import Gateway, Identity
from perdure.serving.http import keepalive
from perdure.serving.mcp import call as mcp_call
from perdure.serving.mcp.runs import CallerRuns
from perdure.testing import FunctionModel, call
from tests.capabilities.mcp.shop import clerk, next_request
from tests.serving import bank, depot, mcp_shop
from tests.serving.mcp_client import TRUSTING, Person, Polling, connected, post, result
from tests.serving.served import Client, served
from tests.serving.test_serve import ROOT, gateway
from tests.support.proxy import Proxy
from tests.support.waiting import eventually, logged, reaches

YES = {"approved": True}


class Size(enum.StrEnum):
    SMALL = "small"
    LARGE = "large"


@dataclass
class Item:
    name: str
    size: Size


class Delivery(BaseModel):
    size: Size
    note: str | None
    floors: list[int]
    gift: bool = False


@perdure.workflow
async def order(ctx, item: Item) -> dict:
    """Order an item."""
    return {"name": item.name, "size": item.size, "note": None}


@perdure.workflow
async def total(ctx, items: list[Item]) -> int:
    return len(items)


@perdure.workflow
async def draw(ctx) -> list[str | Image | File]:
    return ["half a pair: \ud83d", Image(b"png", "image/png"), File(b"\xff", "application/pdf", "a b.pdf")]


@perdure.workflow
async def deliver(ctx) -> Delivery:
    return await ctx.ask("Where to?", Delivery, to=ctx.caller.id)


@perdure.workflow
async def unlock(ctx) -> None:
    await ctx.ask("The password?", SecretStr, to=ctx.caller.id)


@perdure.tool(effect="read")
def pack(ctx: perdure.ToolContext) -> None:
    """Pack."""
    ctx.progress("Packing", 0.5)


@perdure.workflow
async def ship(ctx) -> str:
    await ctx.call(pack)
    return await ctx.receive("shipped", str)


@perdure.tool(approval=Approval(to="role:manager"))
def discount(note: str) -> None:
    """Discount."""


@perdure.workflow
async def haggle(ctx) -> None:
    await ctx.call(discount, "half")


@perdure.workflow
async def book_both(ctx) -> list[str]:
    return await asyncio.gather(ctx.call(bank.book, "1A\u202e"), ctx.call(bank.booker, "Hi"))


AGENTS = [*bank.AGENTS, order, total, draw, deliver, unlock, ship, haggle, book_both]


@pytest.fixture
async def rt():
    async with perdure.connect("memory://", agents=AGENTS) as rt:
        yield rt


@pytest.fixture
async def site(rt):
    async with served(rt) as site:
        yield site


@pytest.fixture(params=["2026-07-28", "legacy"])
def mode(request):
    return request.param


def text(outcome):
    return "\n".join(each.text for each in outcome.content if each.type == "text")


def unfinished(outcome):
    """The id of the run that a result says to pick up."""
    id = outcome.meta["perdure/unfinished"]
    assert outcome.is_error
    assert f'perdure_wait with {{"run": "{id}"}}' in text(outcome)
    return id


async def test_agents_are_tools_with_their_types_threads_and_outputs(site, mode):
    async with connected(await site.client("alice"), mode=mode) as client:
        tools = {each.name: each for each in (await client.list_tools()).tools}
        assert set(tools) == {
            *(each.name for each in AGENTS),
            "perdure_wait",
            "perdure_runs",
            "perdure_cancel",
        }
        assert tools["order"].description == "Order an item."
        assert tools["order"].input_schema["required"] == ["name", "size"]
        assert set(tools["total"].input_schema["$defs"]) == {"Item", "Size"}
        assert list(tools["chat"].input_schema["properties"]) == ["input", "thread"]

        said = [text(await client.call_tool("chat", {"input": "Hi", "thread": each})) for each in "aab"]
        assert said == ["One.", "Two.", "One."]
        item = {"name": "tea", "size": "large"}
        assert (await client.call_tool("order", item)).structured_content == {**item, "note": None}
        assert text(await client.call_tool("total", {"input": [item, item]})) == "2"
        words, image, file = (await client.call_tool("draw")).content
        assert (words.text, image.data, image.mime_type) == ("half a pair: ?", "cG5n", "image/png")
        assert (file.resource.blob, file.resource.uri) == ("/w==", "perdure://output/a%20b.pdf")


async def test_a_wrong_call_starts_nothing_and_a_failure_keeps_its_cause_from_a_user(rt, site, mode):
    async with connected(await site.client("alice"), mode=mode) as client:
        for name, arguments, problem in [
            ("order", {"name": "tea", "size": "huge"}, "size"),
            ("chat", {"message": "Hi"}, "has no argument message"),
            ("chat", {"input": "Hi", "thread": 5}, "no string"),
            ("chat", {}, "needs a message"),
            ("perdure_wait", {"run": "mcp_1"}, "You have no run"),
            ("perdure_cancel", {}, "run is wrong"),
        ]:
            outcome = await client.call_tool(name, arguments)
            assert outcome.is_error and problem in text(outcome), text(outcome)
        with pytest.raises(mcp.MCPError, match="no tool 'clerk'"):
            await client.call_tool("clerk", {"input": "Hi"})
        assert await rt.runs() == []
        failed = await client.call_tool("failing", {"input": "Hi"})
        assert failed.is_error and "failed" in text(failed) and bank.SECRET not in text(failed)


async def test_an_owners_model_gets_only_the_agents_on_offer_and_its_own_runs_and_threads(rt, site):
    private = await rt.start(bank.chat, "Hi", thread="t")
    await private.result()
    async with connected(await site.client()) as client:
        assert "clerk" not in [each.name for each in (await client.list_tools()).tools]
        assert (await client.call_tool("perdure_wait", {"run": private.id})).is_error
        assert text(await client.call_tool("chat", {"input": "Hi", "thread": "t"})) == "One."
        [listed] = (await client.call_tool("perdure_runs")).structured_content["runs"]
        assert text(await client.call_tool("perdure_wait", {"run": listed["run"]})) == "One."


async def test_a_call_sent_again_with_its_key_is_one_run_and_limits_apply():
    settings = {"limits": {"transports": {"mcp": {"caller_per_minute": 1}}}}
    async with (
        perdure.connect("memory://", agents=[bank.chat], settings=settings) as rt,
        served(rt) as site,
        connected(await site.client("alice")) as client,
    ):
        for _ in range(2):
            assert text(await client.call_tool("chat", {"input": "Hi"}, meta={"perdure/id": "k"})) == "One."
        refused = await client.call_tool("chat", {"input": "Hi"})
        assert refused.is_error and "Nothing was started" in text(refused)
        assert len(await rt.runs()) == 1


async def test_a_client_without_tasks_gets_progress_and_picks_the_run_up(rt, site, mode, monkeypatch):
    reports = []

    async def note(progress, total, message):
        reports.append((progress, message))

    async with connected(await site.client("alice"), mode=mode) as client:
        with monkeypatch.context() as patch:
            patch.setattr(mcp_call, "WAIT_SECONDS", 0.05)
            id = unfinished(await client.call_tool("ship"))
            other = unfinished(await client.call_tool("ship", meta={"perdure/id": "another"}))
        waiting = asyncio.create_task(client.call_tool("perdure_wait", {"run": id}, progress_callback=note))
        await eventually(lambda: "Calling pack (50%)" in dict(reports).values())
        await (await rt.get(f"@alice~{id}")).signal("shipped", "by sea")
        assert text(await waiting) == "by sea"
        assert sorted(progress for progress, _ in reports) == list(range(1, len(reports) + 1))

        await client.call_tool("perdure_cancel", {"run": other})
        assert "was cancelled" in text(await client.call_tool("perdure_wait", {"run": other}))


async def ships(rt, how):
    [waiting] = await eventually(lambda: rt.runs(status="waiting"))
    run = await rt.get(waiting.id)
    await run.signal("shipped", how)
    await run.result()


async def test_an_equal_call_picks_the_run_up_until_its_result_is_delivered(rt, site, mode, monkeypatch):
    monkeypatch.setattr(mcp_call, "WAIT_SECONDS", 0.05)
    async with connected(await site.client("alice"), mode=mode) as client:
        for how, collect in [("by sea", "ship"), ("by air", "perdure_wait"), ("by road", "ship")]:
            first, second = await asyncio.gather(client.call_tool("ship"), client.call_tool("ship"))
            assert unfinished(first) == unfinished(second)
            await ships(rt, how)
            arguments = {"run": unfinished(first)} if collect == "perdure_wait" else {}
            assert text(await client.call_tool(collect, arguments)) == how
        assert len(await rt.runs()) == 3
        unfinished(await client.call_tool("ship"))
    async with connected(await site.client("bob"), mode=mode) as client:
        unfinished(await client.call_tool("ship"))
    assert len(await rt.runs()) == 5


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_a_result_is_kept_for_a_client_that_had_given_up_its_call(rt, site, hangs_up):
    alice = await site.client("alice")
    headers = {**alice.headers, "mcp-session-id": "1", "accept": "application/json, text/event-stream"}

    async def send(**message):
        return (await site.http.post("/mcp", json={"jsonrpc": "2.0", **message}, headers=headers)).text

    left_open = asyncio.create_task(send(id=1, method="tools/call", params={"name": "ship"}))
    await eventually(lambda: site.gateway._streams._open)
    if hangs_up:
        left_open.cancel()
        await eventually(lambda: not site.gateway._streams._open)
    else:
        await send(method="notifications/cancelled", params={"requestId": 1})
    await ships(rt, "by sea")
    await asyncio.wait([left_open])
    again = await send(id=2, method="tools/call", params={"name": "ship"})
    assert "by sea" in again and "Nothing was run now" not in again
    assert len(await rt.runs()) == 1


async def test_a_result_that_may_have_been_delivered_is_given_again_and_says_so(rt, site, monkeypatch):
    async def die(*_, **__): ...

    async with connected(await site.client("alice")) as client:
        with monkeypatch.context() as patch:
            patch.setattr(undelivered, "SENDING_SECONDS", 0)
            patch.setattr(undelivered.Undelivered, "end_sending", die)
            said = [text(await client.call_tool("chat", {"input": "Hi"})) for _ in range(2)]
    assert said[0] == "One." and said[1].startswith("One.\n(Nothing was run now.")
    assert len(await rt.runs()) == 1


async def test_a_calls_record_lasts_as_long_as_its_run(clock):
    async with (
        perdure.connect("memory://", agents=AGENTS, clock=clock) as rt,
        served(rt) as site,
        connected(await site.client("alice")) as alice,
        connected(await site.client("bob")) as bob,
    ):

        async def records():
            return await rt._store.register.find("default", undelivered.SHELF, "", 10)

        assert (await alice.call_tool("order", {"name": "tea"})).is_error
        assert not await records()
        id = unfinished(await alice.call_tool("payer", {"input": "Hi"}))
        unfinished(await bob.call_tool("payer", {"input": "Hi"}))
        await rt.forget("bob")
        [before] = await records()
        await clock.advance(undelivered.CHECK_EVERY + 1)

        async def is_renewed():
            return (await records())[0].due > before.due

        await eventually(is_renewed)
        assert unfinished(await alice.call_tool("payer", {"input": "Hi"})) == id


async def test_by_default_no_form_is_shown_and_no_reply_settles_anything(rt, site, mode, monkeypatch):
    model = Person()
    owner = await site.client()
    async with connected(owner, path="/mcp", mode=mode, elicitation_callback=model) as client:
        calls = [("payer", {"input": "Hi"}), ("wirer", {"input": "Hi"}), ("deliver", {})]
        ids = [unfinished(await client.call_tool(*each)) for each in calls]
    requests = await rt.requests()
    assert not model.forms and [each.kind for each in requests] == ["approval", "doubt", "question"]
    monkeypatch.setattr(mcp_call, "TASK_AFTER", 0)
    yes = {"action": "accept", "content": YES}
    replies = {"path": "/mcp", "inputResponses": {requests[0].id: yes}}
    await result(owner, "tasks/update", taskId=ids[0], **replies)
    await result(owner, "tools/call", name="payer", requestState=ids[0], **replies)
    reply = {"jsonrpc": "2.0", "id": f"{ids[0]}:{requests[0].id}:1", "result": yes}
    await site.http.post("/mcp", json=reply, headers=owner.headers)
    assert "inputRequests" not in await result(owner, "tasks/get", path="/mcp", taskId=ids[0])
    assert await rt.requests() == requests


async def test_a_run_outlives_its_call_and_a_closing_gateway_says_how_to_pick_it_up(rt, site, mode):
    async with connected(await site.client("alice"), mode=mode) as client:
        abandoned = asyncio.create_task(client.call_tool("ship"))
        [state] = await eventually(lambda: rt.runs(status="waiting"))
        abandoned.cancel()
        [listed] = (await client.call_tool("perdure_runs")).structured_content["runs"]
        assert (f"@alice~{listed['run']}", listed["status"]) == (state.id, "waiting")
        site.gateway.close()
        unfinished(await client.call_tool("ship"))


async def test_approvals_of_a_run_and_its_child_are_asked_in_forms(rt, site, mode):
    person = Person(YES, YES)
    async with connected(await site.client("alice"), mode=mode, elicitation_callback=person) as client:
        assert json.loads(text(await client.call_tool("book_both"))) == ["booked", "Booked."]
    assert sorted(form.message for form in person.forms) == [
        'book_both asks to call book with {"seat": "1A\\u202e"}',
        'booker asks to call book with {"seat": "12A"}',
    ]
    [root] = await rt.runs(roots=True)
    assert [each.data["by"] for each in await logged(await rt.get(root.id), "request.closed")] == ["alice"]


async def test_only_a_ticked_box_approves_and_a_dismissed_form_comes_again(rt, site, mode):
    person = Person("cancel", {}, {"approved": "yes"}, {"approved": False, "reason": "Too dear."}, "decline")
    async with connected(await site.client("alice"), mode=mode, elicitation_callback=person) as client:
        id = unfinished(await client.call_tool("booker", {"input": "Hi"}))
        await client.call_tool("perdure_wait", {"run": id})
        await client.call_tool("booker", {"input": "Hi"})
    assert not person.replies
    assert "neither true nor false" in person.forms[2].message
    runs = [await rt.get(each.id) for each in await rt.runs()]
    closed = [each.data for run in runs for each in await logged(run, "request.closed")]
    assert sorted((each["outcome"], each["reason"]) for each in closed) == [
        ("denied", ""),
        ("denied", "Too dear."),
    ]


async def test_a_question_is_a_flat_form_that_is_asked_again_until_it_fits(site, mode):
    wrong = {"size": "large", "floors": "[1, 2"}
    person = Person({"size": "large"}, wrong, {"size": "large", "floors": "[1, 2]"}, "decline")
    async with connected(await site.client("alice"), mode=mode, elicitation_callback=person) as client:
        answer = (await client.call_tool("deliver")).structured_content
        assert answer == {"size": "large", "note": None, "floors": [1, 2], "gift": False}
        assert "was cancelled" in text(await client.call_tool("deliver"))
    schema = person.forms[0].requested_schema
    assert {name: field["type"] for name, field in schema["properties"].items()} == {
        **dict.fromkeys(["size", "note", "floors"], "string"),
        "gift": "boolean",
    }
    assert (schema["properties"]["size"]["enum"], schema["required"]) == (
        ["small", "large"],
        ["size", "floors"],
    )
    assert ["floors" in form.message for form in person.forms] == [False, True, True, False]


async def test_an_owner_settles_a_doubt_in_a_form(rt, site):
    person = Person({"outcome": "done", "result": "sent"})
    async with connected(await site.client(), elicitation_callback=person) as client:
        assert text(await client.call_tool("wirer", {"input": "Hi"})) == "Wired."
    [run] = await rt.runs()
    assert [each.data["result"] for each in await logged(await rt.get(run.id), "tool.completed")] == ["sent"]


@pytest.mark.parametrize(
    ("caller", "roles", "agent", "arguments"),
    [
        ("bob", [], "booker", {"input": "Hi"}),
        ("owner", [], "booker", {"input": "Hi"}),
        ("alice", [], "payer", {"input": "Hi"}),
        ("alice", ["manager"], "haggle", {}),
        ("alice", [], "unlock", {}),
    ],
    ids=["another's", "another's, for an owner", "the owners'", "by a role, of their own run", "a secret"],
)
async def test_a_request_that_is_not_the_callers_to_grant_is_not_asked(
    rt, site, caller, roles, agent, arguments
):
    person = Person()
    async with connected(await site.client(caller, roles=roles), elicitation_callback=person) as client:
        outcome = await client.call_tool(agent, arguments)
    unfinished(outcome)
    assert not person.forms and bank.SECRET not in text(outcome)
    assert len(await rt.requests()) == 1


async def test_a_model_has_no_way_to_approve_its_own_call(rt, site, mode, monkeypatch):
    async with connected(await site.client(), mode=mode) as client:
        outcomes = [await client.call_tool("payer", {"input": "Hi"})]
        id = unfinished(outcomes[0])
        [request] = await rt.requests()
        monkeypatch.setattr(mcp_call, "WAIT_SECONDS", 0.05)
        smuggled = {"requestState": id, "inputResponses": {request.id: {"action": "accept", "content": YES}}}
        for name, arguments in [
            ("perdure_wait", {"run": id}),
            ("perdure_wait", {"run": id, **YES}),
            ("perdure_runs", smuggled),
            ("payer", {"input": "Hi", **smuggled}),
        ]:
            outcomes.append(await client.call_tool(name, arguments))
        assert await rt.requests() == [request]
        for outcome in outcomes:
            assert request.id not in outcome.model_dump_json() and "perdure approve" not in text(outcome)
        monkeypatch.undo()
        await rt.approve(request.id)
        assert text(await client.call_tool("perdure_wait", {"run": id})) == "Paid."


class RoundRobin(httpx.AsyncHTTPTransport):
    def __init__(self, *sites):
        super().__init__()
        self._ports = itertools.cycle(each.http.base_url.port for each in sites)

    async def handle_async_request(self, request):
        request.url = request.url.copy_with(port=next(self._ports))
        return await super().handle_async_request(request)


async def test_each_request_may_go_to_another_replica(rt, site, mode):
    person = Person(YES)
    async with (
        served(rt) as second,
        served(rt) as third,
        connected(
            await site.client("alice"),
            RoundRobin(site, second, third),
            mode=mode,
            elicitation_callback=person,
        ) as client,
    ):
        assert text(await client.call_tool("booker", {"input": "Hi"})) == "Booked."
    assert len(person.forms) == 1


async def test_a_form_is_taken_away_when_its_request_is_settled_elsewhere(rt, site):
    taken_away = asyncio.Event()

    async def dither(context, form):
        try:
            await rt.approve((await rt.requests())[0].id)
            await asyncio.Future()
        finally:
            taken_away.set()

    async with connected(await site.client("alice"), mode="legacy", elicitation_callback=dither) as client:
        assert text(await client.call_tool("booker", {"input": "Hi"})) == "Booked."
        await taken_away.wait()


async def test_a_long_run_is_a_task_and_a_quick_one_is_not(rt, site, monkeypatch):
    tasks = []

    async def finish(id):
        tasks.append(id)
        await (await rt.get(f"@alice~{id}")).signal("shipped", "by air")

    async with connected(await site.client("alice"), extensions=[Polling(finish)]) as client:
        monkeypatch.setattr(mcp_call, "TASK_AFTER", 60)
        assert text(await client.call_tool("chat", {"input": "Hi"})) == "One."
        monkeypatch.setattr(mcp_call, "TASK_AFTER", 0.01)
        assert text(await client.call_tool("ship")) == "by air"
    assert len(tasks) == 1


@pytest.mark.slow
async def test_another_deployment_follows_the_task_and_puts_the_approval_to_a_person(rt, site):
    headers = (await site.client("alice")).headers
    remote = MCP(url=site.url + TRUSTING, headers=headers, allow=["booker"])
    model = FunctionModel(lambda said: said[-1].text if said[1:] else call("booker", input="Hi"))
    traveller = perdure.Agent("traveller", model=model, augments=[remote])
    async with perdure.connect("memory://", agents=[traveller]) as other:
        run = await other.start(traveller, "Book a seat.")
        [question] = (await run.wait()).requests
        assert '{"seat": "12A"}' in question.prompt
        await other.answer(question.id, YES)
        assert await run.result() == "Booked."
    assert len(await rt.runs()) == 1


@asynccontextmanager
async def deployments(*agents, caller=("alice",)):
    """A runtime whose clerk calls these agents of another, that other, and the proxy between them."""
    async with perdure.connect("memory://", agents=agents) as theirs, served(theirs) as site:
        with Proxy(site.url + TRUSTING) as proxy:
            remote = MCP(url=proxy.url, headers=(await site.client(*caller)).headers)
            async with perdure.connect("memory://", agents=[clerk(remote)]) as ours:
                yield ours, theirs, proxy


async def test_a_remote_run_that_paid_and_failed_is_no_correction(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mcp_call, "TASK_AFTER", 60)
    async with deployments(depot.breaker) as (ours, _, _):
        reworded = await ours.start("clerk", 'breaker:{"input":"tea"} breaker:{"input":"Tea"}')
        assert ((await next_request(reworded)).kind, depot.ledger()) == ("doubt", ["paid tea"])
        equal = await ours.start("clerk", 'breaker:{"input":"jam"} breaker:{"input":"jam"}')
        await ours.resolve((await next_request(equal)).id, "retry")
        await equal.result()
        assert depot.ledger() == ["paid tea", "paid jam", "paid jam"]


async def test_a_retry_after_a_lost_reply_picks_up_the_remote_run():
    async with deployments(bank.chat) as (ours, theirs, proxy):
        proxy.hold_after(b"perdure/id")
        run = await ours.start("clerk", 'chat:{"input":"Hi"}')
        await eventually(lambda: theirs.runs(status="completed"))
        proxy.cut()
        await ours.resolve((await next_request(run)).id, "retry")
        assert await run.result() == "One."
        assert len(await theirs.runs()) == 1


async def test_a_retry_after_a_lost_reply_learns_that_the_remote_run_paid_and_failed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with deployments(depot.breaker) as (ours, theirs, proxy):
        proxy.hold_after(b"perdure/id")
        run = await ours.start("clerk", 'breaker:{"input":"tea"} breaker:{"input":"tea"}')
        await eventually(lambda: theirs.runs(status="failed"))
        proxy.cut()
        lost = await next_request(run)
        await ours.resolve(lost.id, "retry")
        failed = await next_request(run, lost)
        assert "stays done" in failed.prompt and depot.ledger() == ["paid tea"]
        await ours.resolve(failed.id, "retry")
        await run.result()
        assert depot.ledger() == ["paid tea", "paid tea"]


async def test_callers_who_share_a_token_share_no_thread_or_run():
    alice, bob = Caller("alice"), Caller("bob")
    hello = 'chat:{"input":"Hi","thread":"t"}'
    async with deployments(bank.chat, caller=["service"]) as (ours, theirs, _):
        assert await ours.run("clerk", f"{hello} {hello}", caller=alice) == "Two."
        id = (await theirs.runs())[0].id.removeprefix("@service~")
        assert id in await ours.run("clerk", "perdure_runs", caller=alice)
        assert id not in await ours.run("clerk", "perdure_runs", caller=bob)
        assert "You have no run" in await ours.run("clerk", f'perdure_wait:{{"run":"{id}"}}', caller=bob)
        assert await ours.run("clerk", hello, caller=bob) == "One."
        assert await ours.tenant("another").run("clerk", hello, caller=alice) == "One."


@pytest.mark.slow
async def test_a_user_cannot_give_an_approval_that_is_for_the_remote_owners():
    async with deployments(bank.payer, caller=[]) as (ours, _, _):
        run = await ours.start("clerk", 'payer:{"input":"Hi"}', caller=Caller("bob"))
        question = await next_request(run)
        with pytest.raises(perdure.NotAllowed):
            await ours.answer(question.id, YES, by=Caller("bob"))
        await ours.answer(question.id, YES)
        assert await run.result() == "Paid."


async def task_that_is(client, id, status):
    async def there():
        task = await result(client, "tasks/get", taskId=id)
        return task["status"] == status and task

    return await eventually(there)


async def test_a_task_takes_its_replies_one_by_one_and_can_be_cancelled(rt, site, monkeypatch):
    monkeypatch.setattr(mcp_call, "TASK_AFTER", 0)
    alice = await site.client("alice")
    created = await result(alice, "tools/call", name="book_both")
    id = created["taskId"]
    assert (created["resultType"], created["ttlMs"]) == ("task", None)

    async def both_are_asked():
        return len(await rt.requests()) == 2

    await eventually(both_are_asked)
    first, second = (await task_that_is(alice, id, "input_required"))["inputRequests"]
    wrong = await post(alice, "tasks/update", taskId=id, inputResponses={first: {"action": "accept"}})
    assert wrong.json()["error"]["code"] == -32602
    yes = {"action": "accept", "content": YES}
    for _ in range(2):
        await result(alice, "tasks/update", taskId=id, inputResponses={first: yes, "unknown": yes})
    assert list((await task_that_is(alice, id, "input_required"))["inputRequests"]) == [second]

    assert (await post(alice, "tasks/get", capabilities={}, taskId=id)).json()["error"]["code"] == -32021
    await result(alice, "tasks/cancel", taskId=id)
    await task_that_is(alice, id, "cancelled")

    await post(alice, "tools/call", name="failing", arguments={"input": "Hi"})
    [failed] = await eventually(lambda: rt.runs(status="failed"))
    assert (await task_that_is(alice, failed.id.removeprefix("@alice~"), "completed"))["result"]["isError"]


async def test_an_outage_never_invites_a_second_run(rt, site, monkeypatch):
    alice = await site.client("alice")
    booking = {"capabilities": {"elicitation": {}}, "name": "booker", "arguments": {"input": "Hi"}}
    asked = await result(alice, "tools/call", **booking)

    async def fail(*_):
        raise perdure.Unavailable("The database is down.")

    monkeypatch.setattr(CallerRuns, "get", fail)
    again = await result(alice, "tools/call", **booking, requestState=asked["requestState"])
    assert again["_meta"]["perdure/unfinished"] == asked["requestState"]
    assert "perdure/unfinished" in (await result(alice, "tools/call", **booking))["_meta"]
    monkeypatch.setattr(CallerRuns, "start_or_pick_up", fail)
    assert "may or may not have started" in str(await result(alice, "tools/call", **booking))
    stateless = await post(alice, "tools/call", **booking, inputResponses={"req_1": {"action": "decline"}})
    assert "requestState" in stateless.json()["error"]["message"]


async def test_a_call_ends_when_its_caller_is_signed_out(rt, monkeypatch):
    monkeypatch.setattr(keepalive, "HEARTBEAT", 0.02)
    signed_in = [Identity("default", Caller("alice"))]
    async with served(Gateway(rt), authenticate=lambda _: signed_in[0]) as site:
        calling = asyncio.create_task(post(Client(site, None), "tools/call", capabilities={}, name="ship"))
        await eventually(rt.runs)
        signed_in[0] = None
        assert (await calling).status_code == 401


async def test_a_body_that_is_no_message_is_refused(site):
    headers = (await site.client("alice")).headers | {"content-type": "application/json"}
    for body in [b"{", b"[" * 100 + b"]" * 100, b"[]", b"5", b'{"method": "initialize", "params": 5}']:
        response = await site.http.post("/mcp", content=body, headers=headers)
        assert (response.status_code, response.json()["jsonrpc"]) == (400, "2.0"), body
    assert (await site.http.get("/mcp", headers=headers)).status_code == 405


@pytest.mark.slow
async def test_a_task_waits_for_its_approval_across_a_killed_gateway(tmp_path):
    database = {"url": f"sqlite:///{tmp_path}/agents.db", "token": "the-owners"}
    ledger = tmp_path / "ledger"
    async with gateway(database, mcp_shop.__file__) as (first, site):
        owner = Client(site, database["token"])
        id = (await result(owner, "tools/call", name="checkout", arguments={"input": str(ledger)}))["taskId"]
        asked = (await task_that_is(owner, id, "input_required"))["inputRequests"]
        first.kill()
    async with gateway(database, mcp_shop.__file__) as (second, site):
        owner = Client(site, database["token"])
        assert (await task_that_is(owner, id, "input_required"))["inputRequests"] == asked
        replies = {key: {"action": "accept", "content": YES} for key in asked}
        await result(owner, "tasks/update", taskId=id, inputResponses=replies)
        done = await task_that_is(owner, id, "completed")
    assert done["result"]["content"] == [{"type": "text", "text": "paid"}]
    assert ledger.read_text() == f"paid by {second.pid}\n"


def command(tmp_path, *options):
    words = ["-m", "perdure", "mcp", mcp_shop.__file__, "--url", f"sqlite:///{tmp_path}/agents.db", *options]
    return mcp.StdioServerParameters(
        command=sys.executable, args=words, env={**os.environ, "PYTHONPATH": str(ROOT)}
    )


@pytest.mark.slow
async def test_a_run_over_stdio_is_picked_up_by_the_next_process(tmp_path):
    ledger = tmp_path / "ledger"
    junk = []

    async def note(message):
        if isinstance(message, Exception):
            junk.append(message)

    model = Person()
    options = {"elicitation_callback": model, "message_handler": note}
    async with mcp.Client(command(tmp_path, "--trust", "owner"), **options) as client:
        names = [each.name for each in (await client.list_tools()).tools]
        assert "outer" in names and "inner" not in names
        id = unfinished(await client.call_tool("checkout", {"input": str(ledger)}))
    person = Person(YES, "cancel")
    options = {"mode": "legacy", "elicitation_callback": person, "message_handler": note}
    async with mcp.Client(command(tmp_path, "--trust", "owner", "--trust-forms"), **options) as client:
        assert text(await client.call_tool("checkout", {"input": str(ledger)})) == "paid"
        assert unfinished(await client.call_tool("checkout", {"input": str(ledger)})) != id
    assert not model.forms
    assert person.forms[0].message.startswith("Is that right?\ncheckout asks to call pay with")
    assert len(ledger.read_text().splitlines()) == 1
    assert not junk


@pytest.mark.slow
async def test_stdio_acts_as_a_user_and_stops_at_sigterm(tmp_path):
    started = command(tmp_path, "--tenant", "acme")
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        started.command, *started.args, env=started.env, stdin=pipe, stdout=pipe
    )
    try:
        meta = {mcp.types.PROTOCOL_VERSION_META_KEY: "2026-07-28", mcp.types.CLIENT_CAPABILITIES_META_KEY: {}}
        params = {"name": "checkout", "arguments": {"input": "nowhere"}, "_meta": meta}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        process.stdin.write(json.dumps(request).encode() + b"\n")
        id = json.loads(await process.stdout.readline())["result"]["_meta"]["perdure/unfinished"]
        process.send_signal(signal.SIGTERM)
        assert (await process.stdout.read(), await process.wait()) == (b"", 0)
    finally:
        if process.returncode is None:
            process.kill()
        process.stdin.close()
    async with perdure.connect(f"sqlite:///{tmp_path}/agents.db", worker=False) as rt:
        await reaches(await rt.tenant("acme").get(f"@mcp~{id}"), "waiting")


async def test_the_address_may_end_in_a_slash(site):
    ping = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    headers = (await site.client("alice")).headers
    assert "perdure_wait" in (await site.http.post("/mcp/", json=ping, headers=headers)).text
    assert (await site.http.post("/mcp/", json=ping)).status_code == 401


async def test_a_client_that_lacks_the_path_is_told(site):
    agent = perdure.Agent("caller", model=FunctionModel(str), augments=[MCP(url=str(site.http.base_url))])
    with pytest.raises(perdure.ConfigError, match="often /mcp"):
        async with perdure.connect("memory://", agents=[agent]):
            pass
