"""Who reaches what, on every route and every RPC method."""

import asyncio
import json

import pytest
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from websockets.exceptions import ConnectionClosed

import perdure
from perdure.serving import Gateway, Identity
from perdure.serving.gateway.table import METHODS, STREAM
from perdure.serving.mcp.tools import CANCEL, LIST, WAIT
from tests.serving import bank
from tests.serving import mcp_client as mcp
from tests.serving.served import Client, ask, over_a2a, served
from tests.support.waiting import eventually, logged, reaches


@pytest.fixture
async def rt():
    async with perdure.connect("memory://", agents=bank.AGENTS) as rt:
        yield rt


@pytest.fixture
async def site(rt):
    async with served(Gateway(rt, agents=bank.AGENTS)) as site:
        yield site


async def paused(client, agent):
    """Start a run named for its agent, and give the id of its request."""
    await client.call("runs.start", agent=agent, input="private", id=agent, thread="t")

    async def waiting():
        run = await client.call("runs.get", id=agent)
        return run["status"] in ("waiting", "blocked") and run["requests"]

    await eventually(waiting)
    return (await waiting())[0]["id"]


def attempts(prefix, approval, question, doubt):
    """For each method: its parameters, and the status for another user and for another tenant's owner."""
    run, thread = {"id": prefix + "booker"}, {"agent": "chat", "thread": prefix + "t"}
    follower = {"topic": "news", "agent": "chat"}
    return {
        "runs.list": ({}, 200, 200),
        "runs.search": ({"q": prefix + "booker"}, 200, 200),
        "runs.inspect": (run, 404, 404),
        **dict.fromkeys(["runs.get", "runs.tree", "runs.events", "runs.subscribe"], (run, 404, 404)),
        **dict.fromkeys(["runs.cancel", "runs.resume"], (run, 404, 404)),
        "runs.record": (run, 403, 404),
        "runs.rewind": ({**run, "to": 1}, 403, 404),
        "runs.signal": ({**run, "name": "more"}, 404, 404),
        **dict.fromkeys(["runs.resume_all", "runs.cancel_all"], ({"caller": "alice"}, 403, 200)),
        "requests.get": ({"id": approval}, 404, 404),
        "runs.prompt": (run, 403, 404),
        "threads.list": ({}, 200, 200),
        **dict.fromkeys(["threads.get", "threads.history", "threads.transcript"], (thread, 200, 200)),
        "threads.attachment": ({**thread, "message": prefix + "chat/input"}, 404, 404),
        "markdown.parse": ({"texts": ["Hello"]}, 200, 200),
        "threads.fork": ({**thread, "at": prefix + "chat/input", "to": "copy"}, 422, 422),
        "threads.delete": (thread, 403, 200),
        "requests.list": ({}, 200, 200),
        "requests.approve": ({"id": approval}, 404, 404),
        "requests.deny": ({"id": approval}, 404, 404),
        "requests.answer": ({"id": question, "value": "this"}, 404, 404),
        "requests.resolve": ({"id": doubt, "outcome": "done"}, 403, 404),
        "requests.settle": ({"ids": [approval], "outcome": "approve"}, 200, 200),
        "topics.publish": ({"topic": "news", "payload": "x"}, 403, 200),
        "topics.follow": (follower, 403, 200),
        "topics.unfollow": (follower, 403, 200),
        "schedules.edit": ({"name": "yearly", "cron": "0 0 3 1 *"}, 403, 404),
        "schedules.list": ({}, 403, 200),
        "schedules.set": ({"name": "yearly", "agent": "chat", "cron": "0 0 2 1 *"}, 403, 200),
        "schedules.delete": ({"name": "yearly"}, 403, 200),
        "pauses.list": ({}, 403, 200),
        "pauses.pause": ({"agent": "chat"}, 403, 200),
        "pauses.unpause": ({"agent": "chat"}, 403, 200),
        "agents.list": ({}, 200, 200),
        "workers.list": ({}, 403, 403),
        "tenants.list": ({}, 403, 403),
        **dict.fromkeys(["stats.get", "stats.failures"], ({}, 403, 200)),
        "metrics.get": ({}, 403, 403),
        "me.get": ({}, 200, 200),
        "runs.start": (
            {**run, "agent": "booker", "input": "Hi", "thread": prefix + "t", "busy": "interrupt"},
            200,
            200,
        ),
        # Last, as it takes the token of the other tenant's Alice.
        "callers.forget": ({"id": "alice"}, 403, 200),
    }


async def over_http(client, method, params):
    response = await client.send(method, **params)
    return response.status_code, response.text


async def over_rpc(client, method, params):
    async with client.socket() as socket:
        try:
            reply = await ask(socket, method, **params)
        except ConnectionClosed as closed:
            return closed.rcvd.code - 4000, ""
    code = reply.get("error", {"code": 200})["code"]
    return {-32602: 422}.get(code, code), json.dumps(reply)


@pytest.mark.parametrize("send", [over_http, over_rpc])
@pytest.mark.parametrize("prefix", ["", "@alice~"])
async def test_no_method_lets_a_stranger_see_or_change_anything(rt, site, send, prefix):
    alice = await site.client("alice")
    await alice.call("runs.start", agent="chat", input="private", id="chat", thread="t")
    await alice.until("chat", "run.completed")
    table = attempts(prefix, *[await paused(alice, agent) for agent in ("booker", "asker", "wirer")])
    assert set(table) == {*METHODS, STREAM.name}
    await rt.follow("chat", "news")
    await rt.schedule("yearly", "chat", "private", cron="0 0 1 1 *")

    async def everything():
        runs = [await rt.get(each.id) for each in await rt.runs() if each.id.startswith("@alice~")]
        logs = [(await logged(run), await run.unread()) for run in runs]
        return logs, await rt.requests(to="alice", limit=2), await rt.schedules()

    before = await everything()
    strangers = [await site.client("bob"), await site.client("alice", "owner", "other")]
    for method, (params, *expected) in table.items():
        for token in (None, "wrong", alice.token[:-1] + "x", alice.token[:-64] + "0" * 64):
            assert (await send(Client(site, token), method, params))[0] == 401, method
        for stranger, wanted in zip(strangers, expected, strict=True):
            status, text = await send(stranger, method, params)
            assert status == wanted, (method, text)
            assert "private" not in text, method
            assert method.split(".")[1] != "list" or "@alice" not in text, method
    assert await everything() == before
    assert await rt.publish("news", "hello") == 1


async def test_nothing_over_mcp_lets_a_stranger_see_or_change_anything(rt, site):
    alice = await site.client("alice")
    waiting = await mcp.post(
        alice, "tools/call", name="booker", arguments={"input": "private", "thread": "t"}
    )
    request = (await eventually(rt.requests))[0]
    id = waiting.json()["result"]["taskId"]
    run = await rt.get(f"@alice~{id}")
    await reaches(run, "waiting")
    before = await logged(run)

    yes = {request.id: {"action": "accept", "content": {"approved": True}}}
    strangers = [await site.client("bob"), await site.client("alice", "owner", "other"), await site.client()]
    for named in (id, run.id):
        again = {"arguments": {"input": "private"}, "requestState": named, "inputResponses": yes}
        table = [
            *((method, {"taskId": named}) for method in ("tasks/get", "tasks/cancel")),
            ("tasks/update", {"taskId": named, "inputResponses": yes}),
            *(("tools/call", {"name": name, "arguments": {"run": named}}) for name in (WAIT, CANCEL)),
            ("tools/call", {"name": "booker", **again}),
        ]
        reply = {"jsonrpc": "2.0", "id": f"{named}:{request.id}:0", "result": yes[request.id]}
        for token in (None, "wrong"):
            assert (
                await site.http.post("/mcp", json=reply, headers=Client(site, token).headers)
            ).status_code == 401
            for method, params in [*table, ("tools/list", {})]:
                assert (await mcp.post(Client(site, token), method, **params)).status_code == 401
        for stranger in strangers:
            assert (await site.http.post("/mcp", json=reply, headers=stranger.headers)).status_code == 404
            for method, params in table:
                assert "You have no run" in (await mcp.post(stranger, method, **params)).text, method
    for stranger in strangers:
        assert id not in (await mcp.post(stranger, "tools/call", name=LIST)).text
        await mcp.post(stranger, "tools/call", name="booker", arguments={"input": "Hi", "thread": "t"})
    assert (await logged(run), await run.unread()) == (before, [])
    assert len({(each.tenant, each.thread) for each in await rt.runs()}) == 3


@pytest.mark.parametrize("prefix", ["", "@alice~"])
async def test_no_method_of_a2a_lets_a_stranger_see_or_change_anything(rt, site, prefix):
    alice = await site.client("alice")
    await paused(alice, "asker")
    task = {"id": prefix + "asker"}
    config = {"taskId": task["id"], "id": "c", "url": site.url}
    answer = {
        "message": {"messageId": "m", "taskId": task["id"], "role": "ROLE_USER", "parts": [{"text": "A"}]}
    }
    not_found, no_push, unsupported = -32001, -32003, -32004
    table = {
        **dict.fromkeys(["SendMessage", "SendStreamingMessage"], (answer, not_found)),
        **dict.fromkeys(["GetTask", "CancelTask", "SubscribeToTask"], (task, not_found)),
        "ListTasks": ({"contextId": prefix + "t", "includeArtifacts": True}, None),
        **{name: (config, no_push) for name in JsonRpcDispatcher.METHOD_TO_MODEL if "Push" in name},
        "GetExtendedAgentCard": ({}, unsupported),
    }
    assert set(table) == set(JsonRpcDispatcher.METHOD_TO_MODEL)
    run = await rt.get("@alice~asker")
    before = await logged(run), await run.unread(), await rt.requests()
    strangers = [await site.client("bob"), await site.client("alice", "owner", "other")]
    nobodies = [Client(site, token) for token in (None, "wrong", alice.token[:-1] + "x")]
    for nobody in nobodies:
        card = await site.http.get("/a2a/asker/.well-known/agent-card.json", headers=nobody.headers)
        assert card.status_code == 401
    for method, (params, code) in table.items():
        for nobody in nobodies:
            assert (await over_a2a(nobody, "asker", method, params)).status_code == 401, method
        for stranger in strangers:
            reply = (await over_a2a(stranger, "asker", method, params)).json()
            assert reply["error"]["code"] == code if code else reply["result"]["tasks"] == [], (method, reply)
    assert (await logged(run), await run.unread(), await rt.requests()) == before
    assert "Which?" in (await over_a2a(alice, "asker", "GetTask", {"id": "asker"})).text


async def test_only_an_owner_reads_a_prompt_and_pauses(site):
    alice, owner = await site.client("alice"), await site.client()
    assert (await owner.send("pauses.pause")).status_code == 422
    await owner.call("pauses.pause", agent=None)
    assert [each["agent"] for each in (await owner.call("pauses.list"))["items"]] == [None]
    run = await alice.call("runs.start", agent="chat", input="Hello", id="chat")
    assert run["status"] in ("queued", "running")

    async def is_told():
        return (await alice.call("runs.get", id="chat"))["reason"] == "an unpause, as every agent is paused"

    await eventually(is_told)
    assert await owner.call("pauses.unpause", agent=None) == {"count": 1}
    await alice.until("chat", "run.completed")
    assert (await alice.send("runs.prompt", id="chat")).status_code == 403
    prompt = await owner.call("runs.prompt", id="@alice~chat", step=1)
    assert [each["text"] for each in prompt["messages"]] == ["Hello"]


async def seen(client, id):
    """All that the caller can read of a run, as text."""
    tree = (await client.call("runs.tree", id=id))["items"]
    found = [tree, await client.call("runs.list"), await client.call("requests.list")]
    for run in tree:
        found += [await client.call(method, id=run["id"]) for method in ("runs.get", "runs.events")]
        found += [(await client.send("threads.history", agent=run["agent"], thread=run["thread"])).json()]
        if run["status"] in ("completed", "failed"):
            found += [event async for event in client.stream(run["id"])]
    return json.dumps(found)


@pytest.mark.parametrize("agent", ["looker", "failing", "payer", "wirer"])
async def test_a_user_never_sees_the_arguments_results_or_errors_of_calls(site, agent):
    alice, owner = await site.client("alice"), await site.client()
    if agent in ("payer", "wirer"):
        request = await paused(alice, agent)
        assert bank.SECRET not in await seen(alice, agent)
        assert (await alice.send("requests.approve", id=request)).status_code == 403
        outcome = "approve" if agent == "payer" else "failed"
        settled = await owner.call(
            "requests.settle", ids=["none", request], outcome=outcome, reason=bank.SECRET
        )
        assert [each["error"] and each["error"]["code"] for each in settled["items"]] == ["not_found", None]
    else:
        await alice.call("runs.start", agent=agent, input="go", id=agent)
    await alice.until(agent, "run.failed" if agent == "failing" else "run.completed")
    text = await seen(alice, agent)
    assert "tool.started" in text or "tool.failed" in text
    assert bank.SECRET not in text
    assert "@alice" not in text
    assert bank.SECRET in await seen(owner, f"@alice~{agent}")


async def test_a_user_can_pair_a_workflows_events_on_any_replica_and_learns_nothing_from_their_keys():
    @perdure.workflow
    async def checker(ctx, _: str) -> None:
        await asyncio.gather(ctx.call(bank.look, "1"), ctx.call(bank.look, "2"))
        await ctx.step(bank.SECRET).call(bank.look, "3")

    async def keys(rt, caller, id):
        session = Gateway(rt).session(Identity("default", caller), "http")
        await session.call("runs.start", agent="checker", input="go", id=id)
        streamed = [event async for event in session.stream(id)]
        found = [each["data"]["key"] for each in streamed if each["kind"] == "tool.completed"]
        logged = (await Gateway(rt).session(session.identity, "http").call("runs.events", id=id))["items"]
        assert [each["data"]["key"] for each in logged if each["kind"] == "tool.completed"] == found
        return set(found)

    alice, owner = perdure.Caller("alice"), perdure.Caller("owner", "owner")
    async with perdure.connect("memory://", agents=[checker]) as rt:
        found = [await keys(rt, alice, "a"), await keys(rt, alice, "b"), await keys(rt, owner, "c")]
    async with perdure.connect("memory://", agents=[checker]) as rt:
        found.append(await keys(rt, alice, "a"))  # so she could not work them out on a database of her own
    assert len(set().union(*found)) == 12
    assert [bank.SECRET in str(each) for each in found] == [False, False, True, False]


async def test_a_user_can_tell_what_is_withheld_and_why_a_run_is_queued(site):
    alice = await site.client("alice")
    await alice.call("runs.start", agent="looker", input="go", id="looker", thread="t")
    await alice.until("looker", "run.completed")
    said = (await alice.call("threads.history", agent="looker", thread="t"))["items"]
    blocks = [block for each in said for block in each["blocks"]]
    assert {each["type"] for each in blocks} == {"text", "tool_use", "tool_result"}
    assert [each["arguments"] for each in blocks if each["type"] == "tool_use"] == [None] * 3
    await paused(alice, "payer")
    assert (await alice.call("runs.get", id="payer"))["requests"][0]["arguments"] is None
    behind = await alice.call("runs.start", agent="payer", input="again", thread="t")
    assert (behind["status"], behind["reason"]) == ("queued", "the runs ahead of it on its thread")


async def test_an_addressee_sees_and_settles_a_request_of_anothers_run(site):
    alice, bob = await site.client("alice"), await site.client("bob")
    request = await paused(bob, "booker")
    assert (await bob.send("requests.approve", id=request)).status_code == 403
    assert "12A" not in await seen(bob, "booker")
    [listed] = (await alice.call("requests.list"))["items"]
    assert listed["arguments"] == {"seat": "12A"}
    await alice.call("requests.approve", id=request)
    assert (await bob.until("booker", "run.completed"))["data"]["output"] == "Booked."
    assert (await alice.send("requests.deny", id=request)).status_code == 409


async def test_a_token_with_a_role_pages_through_and_settles_what_is_addressed_to_it():
    @perdure.workflow
    async def poll(ctx, to: str) -> str:
        return await ctx.ask(to, to=to)

    async with perdure.connect("memory://", agents=[poll]) as rt, served(rt) as site:
        for to in ("role:manager", "mia", "role:clerk", "role:manager"):
            await (await rt.start(poll, to)).wait()
        mia, bob = await site.client("mia", roles=["manager"]), await site.client("bob")
        first = await mia.call("requests.list", limit=2)
        found = first["items"] + (await mia.call("requests.list", after=first["next"]))["items"]
        assert [each["prompt"] for each in found] == ["role:manager", "mia", "role:manager"]
        assert (await bob.send("requests.answer", id=found[0]["id"], value="No")).status_code == 404
        await mia.call("requests.answer", id=found[0]["id"], value="Yes")
        assert await (await rt.get(found[0]["run_id"])).result() == "Yes"


async def test_a_user_chooses_nothing_that_would_give_them_more(rt, site):
    alice = await site.client("alice")
    for extra, status in [
        ({"caller": {"id": "owner", "trust": "owner"}}, 422),
        ({"priority": 100}, 422),
        ({"budget": {"steps": 1000}}, 422),
        ({"metadata": {"admin": True}}, 403),
        ({"thread": "t > run_1"}, 422),
        ({"agent": "clerk"}, 404),
    ]:
        assert (
            await alice.send("runs.start", **{"agent": "chat", "input": "Hi", **extra})
        ).status_code == status, extra
    assert await rt.runs() == []
    await paused(alice, "asker")
    assert (await alice.send("runs.cancel", id="asker", force=True)).status_code == 403


async def test_a_user_sends_only_the_signals_that_the_gateway_lists(rt, site):
    alice, owner = await site.client("alice"), await site.client()
    await alice.call("requests.answer", id=await paused(alice, "asker"), value="This")
    refusal = await alice.send("runs.signal", id="asker", name="more", value=" is forged")
    assert refusal.status_code == 403 and "Gateway(signals=)" in refusal.text
    await owner.call("runs.signal", id="@alice~asker", name="paid")
    session = Gateway(rt, signals=["more"]).session(Identity("default", perdure.Caller("alice")), "http")
    with pytest.raises(perdure.NotAllowed):
        await session.call("runs.signal", id="asker", name="paid")
    await session.call("runs.signal", id="asker", name="more", value=" is listed")
    assert (await alice.until("asker", "run.completed"))["data"]["output"] == "This is listed"
    with pytest.raises(perdure.ConfigError, match="Give a list"):
        Gateway(rt, signals="more")


async def test_only_the_default_tenants_owner_is_told_of_the_workers(tmp_path):
    url = f"sqlite:///{tmp_path}/db"
    async with perdure.connect(url, agents=[bank.chat, bank.payer]), perdure.connect(url, worker=False) as rt:
        gateway, owner = Gateway(rt, agents=["chat"]), perdure.Caller("owner", "owner")
        ours, theirs = (gateway.session(Identity(tenant, owner), "http") for tenant in ("default", "shop"))
        assert len((await ours.call("workers.list"))["items"]) == 1
        with pytest.raises(perdure.NotAllowed, match="default tenant"):
            await theirs.call("workers.list")
        for session, counts in [(ours, {"chat": 1, "payer": 1}), (theirs, {"chat": None})]:
            agents = (await session.call("agents.list"))["items"]
            assert {each["name"]: each.get("workers") for each in agents} == counts


async def test_only_the_default_tenants_owner_is_told_of_the_tenants():
    async with perdure.connect("memory://", worker=False) as rt:
        await rt.tenant("shop").start("chat", "hello")

        def listed(tenant, trust):
            session = Gateway(rt).session(Identity(tenant, perdure.Caller("somebody", trust)), "http")
            return session.call("tenants.list")

        assert await listed("default", "owner") == {"items": ["shop"]}
        for stranger in [("shop", "owner"), ("default", "user")]:
            with pytest.raises(perdure.NotAllowed):
                await listed(*stranger)


async def test_callers_whose_names_begin_alike_have_separate_threads(site):
    for name, thread in [("a", "b~t"), ("a~b", "t"), ("a%7Eb", "t"), ("é" * 200, "t"), ("é" * 199, "t")]:
        client = await site.client(name)
        await client.call("runs.start", agent="chat", input="Hi", id="same", thread=thread)
        assert (await client.until("same", "run.completed"))["data"]["output"] == "One."
        assert [each["thread"] for each in (await client.call("threads.list"))["items"]] == [thread]


async def test_forks_and_resumes_count_against_the_callers_rate():
    limits = {"limits": {"network": {"caller_per_minute": 3}}}
    async with perdure.connect("memory://", agents=bank.AGENTS, settings=limits) as rt, served(rt) as site:
        alice, fork = await site.client("alice"), {"agent": "failing", "thread": "t", "at": "r/input"}
        await alice.call("runs.start", agent="failing", input="Hi", id="r", thread="t")
        await alice.until("r", "run.failed")
        await alice.call("threads.fork", **fork, to="copy")
        await alice.call("runs.resume", id="r")
        for refused in [
            await alice.send("threads.fork", **fork, to="more"),
            await alice.send("runs.resume", id="r"),
        ]:
            assert refused.status_code == 429
            assert int(refused.headers["retry-after"]) > 0


async def test_revoking_a_token_ends_its_silent_streams_and_sockets(site, monkeypatch):
    monkeypatch.setattr("perdure.serving.gateway.streams.RECHECK_SECONDS", 0.05)
    alice = await site.client("alice")
    await paused(alice, "booker")
    async with alice.socket() as socket:
        await ask(socket, "me.get")
        async for event in alice.stream("booker"):
            if event.get("kind") == "request.opened":
                assert await site.gateway.tokens.revoke(alice.token)
        assert event["error"]["code"] == "unauthenticated"
        await socket.wait_closed()
        assert socket.close_code == 4401
    assert (await alice.send("me.get")).status_code == 401


async def test_only_an_owner_rewinds_and_the_rewind_is_its_callers(site):
    alice, owner = await site.client("alice"), await site.client()
    await alice.call("runs.start", agent="chat", input="Hi", id="r", thread="t")
    await alice.until("r", "run.completed")
    assert (await alice.send("runs.rewind", id="r", to=1)).status_code == 403
    assert (await owner.send("runs.rewind", id="@alice~r", to=99)).status_code == 422
    again = await owner.call("runs.rewind", id="@alice~r", to=1, rewind_id="again")
    assert (again["caller"], again["rewound_from"]) == ("alice", "@alice~r")
    await alice.until("again", "run.completed")
    assert (await alice.call("runs.get", id="r"))["rewinds"] == ["again"]
    assert (await alice.call("runs.get", id="again"))["rewound_from"] == "r"
