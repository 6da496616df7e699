"""The served agents over A2A, mostly through the official Python client."""

import asyncio
import json
import re
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import httpx2 as httpx
import pytest
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.utils import errors
from fastapi import FastAPI
from google.protobuf.json_format import MessageToDict, ParseDict

import perdure
from perdure import Agent
from perdure.serving import Gateway, create_app
from perdure.serving.http.server import bound, listening
from perdure.testing import FunctionModel
from tests.cli import live
from tests.serving import bank, depot
from tests.serving.served import over_a2a, served, visiting
from tests.serving.test_serve import launch
from tests.support import npm
from tests.support.waiting import eventually, reaches

echo = Agent("echo", model=FunctionModel(lambda messages: f"You said {messages[-1].text}"))
rude = Agent("rude", model=FunctionModel(lambda _: "a\ud800b\n\ndata: x\u2028"))
viewer = Agent("viewer", model=FunctionModel(lambda messages: repr(messages[-1].blocks[-1].data)))


def request(*parts, **fields):
    parts = [{"text": each} if isinstance(each, str) else each for each in parts]
    return {"message": {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": parts, **fields}}


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_").lower()


def said(task):
    return task["status"]["message"]["parts"][0]["text"]


def output(task):
    [part] = task["artifacts"][0]["parts"]
    return part.get("text", part.get("data", part))


def assembled(events):
    """The text of the artifact, as a client puts it together."""
    text = ""
    for update in (each["artifactUpdate"] for each in events if "artifactUpdate" in each):
        text = (text if update.get("append") else "") + update["artifact"]["parts"][0]["text"]
    return text


class Peer:
    """The official client, with JSON in and out."""

    def __init__(self, blocking, streaming):
        self._blocking, self._streaming = blocking, streaming

    async def send(self, *parts, wait=True, **fields):
        asked = request(*parts, **fields) | {"configuration": {"returnImmediately": not wait}}
        [reply] = [
            each async for each in self._blocking.send_message(ParseDict(asked, types.SendMessageRequest()))
        ]
        return MessageToDict(reply.task)

    async def stream(self, *parts, **fields):
        asked = ParseDict(request(*parts, **fields), types.SendMessageRequest())
        async for event in self._streaming.send_message(asked):
            yield MessageToDict(event)

    async def subscribe(self, id):
        async for event in self._streaming.subscribe(types.SubscribeToTaskRequest(id=id)):
            yield MessageToDict(event)

    async def get(self, id):
        return MessageToDict(await self._blocking.get_task(types.GetTaskRequest(id=id)))

    async def cancel(self, id):
        return MessageToDict(await self._blocking.cancel_task(types.CancelTaskRequest(id=id)))

    async def list(self, **filters):
        return MessageToDict(await self._blocking.list_tasks(types.ListTasksRequest(**filters)))


@asynccontextmanager
async def peer_of(url, token):
    headers = {"authorization": f"Bearer {token}"}
    async with httpx.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
        configs = [ClientConfig(httpx_client=http, streaming=each) for each in (False, True)]
        yield Peer(*[await create_client(url, each) for each in configs])


@pytest.fixture
async def rt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agents = [*depot.AGENTS, echo, rude, viewer, bank.looker, bank.wirer, live.stumbling()]
    async with perdure.connect("memory://", agents=agents, settings={"poll": 0.05}) as rt:
        yield rt


@pytest.fixture
async def site(rt):
    async with served(rt) as site:
        yield site


@pytest.fixture
async def peer(site):
    async with AsyncExitStack() as stack:

        async def peer(agent, caller="alice", at=site, **identity):
            token = (await at.client(caller, **identity)).token
            return await stack.enter_async_context(peer_of(f"{at.url}/a2a/{agent}", token))

        yield peer


async def test_a_card_says_what_to_send_and_where_also_under_a_mount(rt):
    app = FastAPI()
    app.mount("/inner", create_app(gateway := Gateway(rt)))
    async with listening(app, bound("127.0.0.1", 0)) as url, visiting(url, gateway) as site:
        alice = await site.client("alice")

        async def card(agent):
            return await site.http.get(
                f"/inner/a2a/{agent}/.well-known/agent-card.json", headers=alice.headers
            )

        shipper = ParseDict((await card("shipper")).json(), types.AgentCard())
        assert (shipper.name, shipper.description) == ("shipper", "Ships an item.")
        assert shipper.supported_interfaces[0].url == f"{url}/inner/a2a/shipper"
        assert '"count"' in (await card("counter")).json()["skills"][0]["description"]
        assert (await card("clerk")).status_code == 404  # only another agent calls it


async def test_a_context_is_a_thread_and_a_task_is_a_run(rt, peer):
    alice = await peer("echo")
    first = await alice.send("Hello")
    second = await alice.send("42", contextId=first["contextId"])
    assert [(state(each), output(each)) for each in (first, second)] == [
        ("completed", "You said Hello"),
        ("completed", "You said 42"),
    ]
    assert await alice.get(first["id"]) == first
    assert await (await rt.get("@alice~" + first["id"])).result() == "You said Hello"
    assert len(await rt.history(echo, "@alice~" + first["contextId"])) == 4


async def test_a_message_sent_twice_to_two_replicas_starts_one_run(rt, peer):
    async with served(rt) as other:
        both = [await peer("shipper"), await peer("shipper", at=other)]
        tasks = await asyncio.gather(*(each.send("tea", messageId="m") for each in both))
        again = await both[0].send("tea", messageId="m", contextId=tasks[0]["contextId"])
        assert len({each["id"] for each in (*tasks, again)}) == 1
        with pytest.raises(errors.InvalidParamsError, match="another input"):
            await both[0].send("coffee", messageId="m")
        assert output(await both[1].send("Oslo", taskId=again["id"])) == "tea goes to Oslo"
    assert depot.ledger() == ["paid tea"]


async def test_an_answer_sent_twice_does_not_answer_the_next_question(peer):
    alice = await peer("surveyor")
    task = await alice.send("Go")
    first = task["status"]["message"]
    assert (state(task), said(task)) == ("input_required", "How many?")
    assert first["parts"][1]["data"] == {"schema": {"type": "integer"}}
    with pytest.raises(errors.InvalidParamsError, match="integer"):
        await alice.send("a few", taskId=task["id"])
    with pytest.raises(errors.InvalidParamsError, match="needs input"):
        await alice.send("3", contextId=task["contextId"])
    for _ in range(2):
        assert said(await alice.send("3", taskId=task["id"], messageId="m")) == "And how many more?"
    with pytest.raises(errors.InvalidParamsError, match="not open"):
        await alice.send("3", taskId=task["id"], metadata={"inReplyTo": first["messageId"]})
    for _ in range(2):
        assert output(await alice.send({"data": 4}, taskId=task["id"], messageId="n")) == [3, 4]
    with pytest.raises(errors.UnsupportedOperationError, match="has ended"):
        await alice.send("5", taskId=task["id"])


async def test_what_ties_an_answer_to_its_question_is_removed_in_time(clock):
    async with perdure.connect("memory://", agents=[depot.surveyor], clock=clock) as rt, served(rt) as site:
        async with peer_of(f"{site.url}/a2a/surveyor", (await site.client("alice")).token) as alice:
            await alice.send("3", taskId=(await alice.send("Go"))["id"])

        async def ties():
            return await rt._store.register.find("default", "reply", "", 10)

        assert len(await ties()) == 1
        await clock.advance(31 * 86_400)
        await perdure.testing.settle(rt)
        assert not await ties()


@pytest.mark.parametrize("caller", ["alice", "owner"])
async def test_a_client_cannot_approve_its_own_call_even_as_the_addressee_or_an_owner(rt, peer, caller):
    client = await peer("guard", caller)
    task = await client.send("tea")
    assert state(task) == "auth_required"
    [approval] = await rt.requests()
    for answer in ("yes", {"data": {"approved": True}}):
        with pytest.raises(errors.UnsupportedOperationError, match="outside A2A"):
            await client.send(answer, taskId=task["id"], metadata={"inReplyTo": approval.id})
    stream = client.subscribe(task["id"])
    assert state((await anext(stream))["task"]) == "auth_required"
    assert await rt.requests() == [approval]
    await rt.approve(approval.id)
    rest = [each async for each in stream]
    assert (assembled(rest), state(rest[-1]["statusUpdate"])) == ("released", "completed")


@pytest.mark.parametrize("agent", ["manager", "wirer"])
async def test_a_question_for_a_role_and_a_doubt_are_left_to_people(rt, peer, agent):
    client = await peer(agent, "owner", roles=["manager"])
    task = await client.send("tea", wait=False)
    [request] = await eventually(rt.requests)
    task = await client.get(task["id"])
    assert (state(task), said(task)) == ("working", "It waits for a person, and then goes on by itself.")
    with pytest.raises(errors.UnsupportedOperationError):
        await client.send("true", taskId=task["id"])
    assert await rt.requests() == [request]


@pytest.mark.parametrize(
    "agent, answer",
    [("looker", "Done."), ("stumbling", "Right answer."), ("rude", "a\ufffdb\n\ndata: x\u2028")],
)
async def test_streamed_text_adds_up_to_the_output_and_holds_nothing_of_a_childs(rt, peer, agent, answer):
    client = await peer(agent, "owner")
    await rt.pause(agent)  # or it could end before its stream begins
    events = []
    async for event in client.stream("Hi"):
        if not events:
            await rt.unpause(agent)
        events.append(event)
        if "Wrong start" in assembled(events):
            Path("go").touch()
    assert assembled(events) == output(await client.get(events[0]["task"]["id"])) == answer
    assert events[-2]["artifactUpdate"]["lastChunk"]
    assert state(events[-1]["statusUpdate"]) == "completed"
    assert bank.SECRET not in json.dumps(events)


async def test_text_is_streamed_while_the_model_writes_and_a_closing_gateway_lets_go(tmp_path):
    async with (
        perdure.connect("memory://", agents=[bank.talker]) as rt,
        served(rt) as site,
        served(rt) as other,
        peer_of(f"{site.url}/a2a/talker", token := (await site.client("alice")).token) as alice,
        peer_of(f"{other.url}/a2a/talker", token) as elsewhere,
    ):
        go_on = tmp_path / "go on"
        blocking = asyncio.create_task(alice.send(str(go_on), messageId="m"))
        events = []
        with pytest.raises(errors.InternalError, match="Try again"):
            async for event in alice.stream(str(go_on), messageId="m"):
                events.append(event)
                if "word19" in assembled(events):
                    site.gateway.close()
        task = await blocking
        assert state(task) in ("submitted", "working")
        events = []
        async for event in elsewhere.subscribe(task["id"]):
            events.append(event)
            go_on.touch()
        assert assembled(events).split() == "".join(bank.WORDS).split()


async def test_a_client_that_leaves_frees_its_stream_and_the_run_goes_on(rt, site, peer):
    alice = await peer("manager")

    async def streamed():
        return [each async for each in alice.stream("tea")]

    waiting = [asyncio.create_task(each) for each in (alice.send("tea"), streamed())]
    await eventually(lambda: site.gateway._streams._open.total() == 2)
    for each in waiting:
        each.cancel()
    await asyncio.gather(*waiting, return_exceptions=True)
    await eventually(lambda: not site.gateway._streams._open)
    assert not any(each.status.ended for each in await rt.runs())


async def test_a_task_is_cancelled_unless_it_has_ended(rt, peer):
    alice = await peer("shipper")
    task = await alice.send("tea")
    await alice.cancel(task["id"])
    await reaches(await rt.get("@alice~" + task["id"]), "cancelled")
    assert state(await alice.cancel(task["id"])) == "canceled"
    done = await alice.send("Oslo", taskId=(await alice.send("coffee"))["id"])
    with pytest.raises(errors.TaskNotCancelableError):
        await alice.cancel(done["id"])
    with pytest.raises(errors.UnsupportedOperationError):
        await anext(alice.subscribe(done["id"]))


async def test_only_an_owner_is_told_why_a_task_failed(peer):
    tasks = [await (await peer("breaker", caller)).send("tea") for caller in ("alice", "owner")]
    assert [(state(each), "s3cr3t" in said(each)) for each in tasks] == [("failed", False), ("failed", True)]


async def test_data_and_files_arrive_whole_or_are_refused(site, peer):
    counter = await peer("counter")
    order = {"item": "tea", "count": 2}
    assert output(await counter.send({"data": order})) == order
    assert output(await counter.send(json.dumps(order))) == order
    huge = {"item": "tea", "count": 2**53 + 1}
    assert json.loads(output(await counter.send(json.dumps(huge)))) == huge
    for parts, why in [
        ([{"data": huge}], "exactly"),
        (["Quick", {"data": order}], "one value"),
        (["Hi"], "input"),
    ]:
        with pytest.raises(errors.InvalidParamsError, match=why):
            await counter.send(*parts)
    file = {"raw": "AP8=", "mediaType": "application/pdf", "filename": "a.pdf"}
    assert output(await (await peer("copier")).send(file)) == file
    viewer = await peer("viewer")
    assert output(await viewer.send("Look", {"raw": "AP8=", "mediaType": "image/png"})) == r"b'\x00\xff'"
    with pytest.raises(errors.ContentTypeNotSupportedError, match="fetches no file"):
        await viewer.send({"url": f"{site.url}/a.png"})


async def test_tasks_are_listed_in_pages_and_by_state(peer):
    alice = await peer("shipper")
    ids = [(await alice.send(item))["id"] for item in ("tea", "coffee", "milk")]
    done = await alice.send("Oslo", taskId=ids[0])
    first = await alice.list(page_size=2, include_artifacts=True)
    second = await alice.list(page_size=2, page_token=first["nextPageToken"])
    assert (first["totalSize"], first["tasks"][0], "nextPageToken" in second) == (3, done, False)
    assert [each["id"] for each in first["tasks"] + second["tasks"]] == [ids[0], ids[2], ids[1]]
    assert (await alice.list(status="TASK_STATE_INPUT_REQUIRED"))["totalSize"] == 2
    assert (await alice.list(context_id=done["contextId"]))["totalSize"] == 1
    with pytest.raises(errors.TaskNotFoundError):
        await (await peer("echo")).get(ids[0])


async def test_bad_requests_get_the_protocols_errors(site):
    alice = await site.client("alice")
    push = {"configuration": {"taskPushNotificationConfig": {"url": site.url}}}
    for method, params, version, code in [
        ("SendMessage", request("Hi"), "", -32009),
        ("Nothing", {}, "1.0", -32601),
        ("SendMessage", {"message": {"parts": []}}, "1.0", -32602),
        ("SendMessage", request("Hi", contextId="x" * 5000), "1.0", -32602),
        ("SendMessage", request("Hi") | {"tenant": "other"}, "1.0", -32602),
        ("SendMessage", request("Hi") | push, "1.0", -32003),
        ("ListTasks", {"pageToken": "?"}, "1.0", -32602),
        ("GetExtendedAgentCard", {}, "1.0", -32004),
    ]:
        assert (await over_a2a(alice, "echo", method, params, version)).json()["error"]["code"] == code, (
            params
        )
    for body in (b"{", b'"\\ud800"', b"1e999", b"[" * 1000):
        response = await site.http.post("/a2a/echo", content=body, headers=alice.headers)
        assert response.json()["error"]["code"] == -32700
    assert (await alice.call("runs.list"))["items"] == []


async def test_the_limits_of_the_transport_apply_but_never_to_a_second_copy():
    settings = {"limits": {"transports": {"a2a": {"caller_per_minute": 1}}}}
    async with perdure.connect("memory://", agents=[echo], settings=settings) as rt, served(rt) as site:
        alice = await site.client("alice")
        first = request("Hi")
        responses = [
            await over_a2a(alice, "echo", "SendMessage", each) for each in (first, request("Hi"), first)
        ]
    assert [each.status_code for each in responses] == [200, 429, 200]
    assert int(responses[1].headers["retry-after"]) > 0


@asynccontextmanager
async def deployment(database, port=0):
    """`perdure serve` with the depot's agents, until it is killed at the end of the block."""
    process = await launch(database, "serve", f"{depot.__file__}:AGENTS", "--port", str(port))
    try:
        line = (await process.stderr.readline()).decode()
        url = re.search(r"http://127\.0\.0\.1:\d+", line)
        assert url, line
        yield httpx.URL(url[0])
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.mark.slow
async def test_the_official_clients_each_finish_a_task_that_needs_input_across_a_kill(tmp_path, monkeypatch):
    package = npm.package("@a2a-js/sdk", "1.3.0")
    monkeypatch.chdir(tmp_path)
    token = "the-owners-token"
    database = {"url": f"sqlite:///{tmp_path}/db", "token": token}
    async with AsyncExitStack() as stack:
        async with deployment(database) as url:
            node = await asyncio.create_subprocess_exec(
                *("node", Path(__file__).with_name("a2a_client.mjs"), package, f"{url}/a2a/shipper/", token),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
            )
            stack.push_async_callback(node.wait)
            stack.callback(lambda: node.returncode is None and node.kill())
            python = await stack.enter_async_context(peer_of(f"{url}/a2a/shipper", token))
            task = await python.send("coffee")
            assert (state(task), said(task)) == ("input_required", "To which city?")
            assert json.loads(await node.stdout.readline()) == ["TASK_STATE_INPUT_REQUIRED", "To which city?"]
        async with deployment(database, url.port):
            events = [each async for each in python.stream("Bern", taskId=task["id"])]
            assert state(events[-1].get("statusUpdate") or events[-1]["task"]) == "completed"
            assert output(await python.get(task["id"])) == "coffee goes to Bern"
            last, _ = await node.communicate(b"go on\n")
            assert json.loads(last) == ["TASK_STATE_COMPLETED", "tea goes to Oslo"]
    assert sorted(depot.ledger()) == ["paid coffee", "paid tea"]
