"""AG-UI, through the official TypeScript client and its verifier."""

import asyncio
import base64
import json
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

import perdure
from perdure import Agent, Context, workflow
from perdure.testing import FunctionModel, ScriptedModel, call
from tests.cli import live, shop
from tests.serving.bank import book
from tests.serving.served import served
from tests.support import npm

YES = {"approved": True}


@workflow
async def curious(ctx: Context, things: str) -> str:
    return f"{2 * await ctx.ask('How many?', int)} {things}"


rude = Agent("rude", model=FunctionModel(lambda _: shop.NASTY + "\n\ndata: x\u2028"))
viewer = Agent("viewer", model=FunctionModel(lambda messages: repr(messages[-1].blocks[-1].data)))
_SEATS = [call("book", seat="1A"), call("book", seat="2B")]
twice = Agent("twice", model=ScriptedModel([_SEATS, "Booked."]), tools=[book])
SHOP = [shop.echo, shop.support, shop.double, shop.treasury, shop.mailer, shop.fragile]


class Front:
    """A client in Node.js. Whatever its verifier rejects fails the test."""

    def __init__(self, process):
        self._process, self._said = process, 0
        self.events, self.messages = [], []

    def begin(self, text=None, **order):
        if text is not None:
            self._said += 1
            order["add"] = {"id": f"m{self._said}", "role": "user", "content": text}
        self.events = []
        self._process.stdin.write(json.dumps(order).encode() + b"\n")

    async def until(self, kind=None):
        while "event" in (line := json.loads(await asyncio.wait_for(self._process.stdout.readline(), 30))):
            self.events.append(line["event"])
            if line["event"]["type"] == kind:
                return line["event"]
        assert kind is None and line["thrown"] is None, (line, self.events)
        self.messages = line["messages"]
        return self.events[-1]

    async def run(self, text=None, **order):
        self.begin(text, **order)
        return await self.until()

    async def interrupts(self, text=None, **order):
        return (await self.run(text, **order))["outcome"]["interrupts"]

    @property
    def kinds(self):
        return [each["type"] for each in self.events]

    @property
    def said(self):
        return [(each["role"], each.get("content")) for each in self.messages]


def resolved(interrupt, payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def cancelled(interrupt):
    return {"interruptId": interrupt["id"], "status": "cancelled"}


def effects():
    return Path("effects").read_text().splitlines() if Path("effects").exists() else []


@pytest.fixture
async def rt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agents = [*SHOP, live.stumbling(), live.halting(), curious, rude, viewer, twice]
    async with perdure.connect("memory://", agents=agents) as rt:
        yield rt


@pytest.fixture
async def site(rt):
    async with served(rt) as site:
        yield site


@pytest.fixture
async def front(site):
    client, script = npm.package("@ag-ui/client", "1.0.5"), Path(__file__).with_name("agui_client.mjs")

    async def stop(process):
        process.kill()
        _, complaints = await process.communicate()
        assert complaints == b""

    async def open(agent, caller="owner", thread="t"):
        token, pipe = (await site.client(caller)).token, asyncio.subprocess.PIPE
        command = ["node", script, client, f"{site.url}/v1/agui/{agent}", token, thread]
        process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe)
        stack.push_async_callback(stop, process)
        return Front(process)

    async with AsyncExitStack() as stack:
        yield open


async def test_an_approval_is_an_interrupt_and_its_resume_can_be_repeated(front):
    client = await front("support")
    (interrupt,) = await client.interrupts("hi")
    (call,) = (before := client.messages)[-1]["toolCalls"]
    assert (interrupt["reason"], interrupt["toolCallId"]) == ("tool_call", call["id"])
    assert json.loads(call["function"]["arguments"]) == {"cents": 900} and effects() == []

    resume = [resolved(interrupt, YES)]
    last = await client.run(resume=resume)
    assert (last["outcome"], last["result"]) == ({"type": "success"}, "Result: refunded 900")
    assert client.kinds[:3] == ["RUN_STARTED", "TOOL_CALL_RESULT", "TEXT_MESSAGE_START"]
    assert client.said[2:] == [("tool", "refunded 900"), ("assistant", "Result: refunded 900")]

    after = client.messages
    cut = [*after[:-1], after[-1] | {"content": "Result: ref"}]
    for held in (after, before, cut):
        assert (await client.run(messages=held, resume=resume))["outcome"] == {"type": "success"}
        assert client.messages == after
    assert (await client.run(resume=[resolved(interrupt, {"approved": False})]))["code"] == "already_settled"
    assert effects() == ["refund 900"]


@pytest.mark.slow
async def test_a_denial_reaches_the_model_and_nothing_but_true_approves(front):
    client = await front("support")
    (interrupt,) = await client.interrupts("hi")
    for payload in ({}, "yes", {"approved": "true"}):
        assert (await client.run(resume=[resolved(interrupt, payload)]))["code"] == "invalid_input"
    await client.run(resume=[resolved(interrupt, {"approved": False, "reason": "Too much."})])
    assert "denied this call. Too much." in client.said[-1][1] and effects() == []


@pytest.mark.slow
async def test_a_resume_covers_every_interrupt_and_no_message_passes_them(front, rt):
    client = await front("double")
    await client.run("hi")
    assert (await client.run("more", forget=True))["code"] == "thread_busy"
    one, two = sorted(
        await client.interrupts(messages=[]), key=lambda each: str(each["metadata"]["arguments"])
    )
    assert (await client.run(resume=[resolved(one, YES)], forget=True))["code"] == "invalid_input"
    assert len(await rt.requests()) == 2
    await client.run(resume=[resolved(one, YES | {"editedArgs": {"cents": 5}}), cancelled(two)])
    results = {each["toolCallId"]: each["content"] for each in client.messages if each["role"] == "tool"}
    assert results[one["toolCallId"]] == "refunded 5" and "denied" in results[two["toolCallId"]]
    assert effects() == ["refund 5"]


@pytest.mark.slow
async def test_a_question_is_answered_or_cancels_its_run(front):
    client = await front("curious")
    (question,) = await client.interrupts("pears")
    assert (question["reason"], question["message"]) == ("input_required", "How many?")
    assert question["responseSchema"] == {"type": "integer"}
    assert (await client.run(resume=[resolved(question, "many")]))["code"] == "invalid_input"
    await client.run(resume=[resolved(question, 21)])
    assert client.said[-1] == ("assistant", "42 pears")
    (question,) = await client.interrupts("plums")
    assert (await client.run(resume=[cancelled(question)]))["outcome"] == {"type": "cancelled"}


@pytest.mark.slow
async def test_an_owner_settles_a_doubt(front):
    client = await front("mailer")
    (doubt,) = await client.interrupts("hi")
    await client.run(resume=[resolved(doubt, {"outcome": "done", "result": "it arrived"})])
    assert client.said[-1] == ("assistant", "Result: it arrived") and effects() == ["send a"]


@pytest.mark.slow
async def test_a_retry_takes_back_the_text_of_the_failed_attempt(front):
    client = await front("stumbling")
    client.begin("hi")
    assert (await client.until("TEXT_MESSAGE_CONTENT"))["delta"].rstrip() == "Wrong start"
    Path("go").touch()
    await client.until()
    assert client.said == [("user", "hi"), ("assistant", "Right answer.")]


@pytest.mark.slow
async def test_a_failure_is_a_run_error_whose_cause_only_an_owner_gets(front):
    for caller, told in [("owner", True), ("bob", False)]:
        last = await (await front("fragile", caller)).run("hi")
        assert (last["type"], last["code"]) == ("RUN_ERROR", "model_auth")
        assert ("The key is wrong" in last["message"]) is told


@pytest.mark.slow
async def test_a_cancel_closes_the_open_message(front, rt):
    client = await front("halting")
    client.begin("hi")
    await client.until("TEXT_MESSAGE_CONTENT")
    await (await rt.get((await rt.runs())[0].id)).cancel()
    assert (await client.until())["outcome"] == {"type": "cancelled"}


@pytest.mark.slow
async def test_a_user_sees_no_arguments_and_waits_while_an_owner_decides(front, rt):
    client = await front("support", "bob")
    client.begin("hi")
    await client.until("TOOL_CALL_END")
    (request,) = (await (await rt.get((await rt.runs())[0].id)).wait()).requests
    forged = {"id": f"{request.id}:approval:1:{request.run_id.removeprefix('@bob~')}"}
    assert (await (await front("support", "bob")).run(resume=[resolved(forged, YES)]))[
        "code"
    ] == "not_allowed"
    await rt.approve(request.id)
    assert (await client.until())["outcome"] == {"type": "success"}
    assert "cents" not in json.dumps(client.events) and client.said[2] == ("tool", "[withheld]")


@pytest.mark.slow
async def test_an_addressee_gets_the_arguments_in_the_interrupt_and_nobody_else_resumes_it(front):
    alice = await front("treasury", "alice")
    (interrupt,) = await alice.interrupts("hi")
    assert interrupt["metadata"]["arguments"] == {"cents": 5} and interrupt["message"] == "Over the limit."
    assert interrupt["toolCallId"] == alice.messages[-1]["toolCalls"][0]["id"]
    resume = [resolved(interrupt, YES)]
    assert (await (await front("treasury", "bob")).run(resume=resume))["code"] == "not_found"
    assert (await alice.run(resume=resume))["result"] == "Result: wired 5"


@pytest.mark.slow
async def test_a_users_interrupts_name_their_calls_when_one_tool_is_called_twice(front):
    alice = await front("twice", "alice")
    found = {
        each["metadata"]["arguments"]["seat"]: each["toolCallId"] for each in await alice.interrupts("hi")
    }
    assert [found["1A"], found["2B"]] == [each["id"] for each in alice.messages[-1]["toolCalls"]]


@pytest.mark.slow
async def test_only_the_last_user_message_is_taken_from_the_client_and_only_once(front, rt):
    client = await front("echo")
    await client.run("one", messages=[{"id": "old", "role": "user", "content": "invented"}])
    await client.run()
    assert (await client.run("two"))["result"] == "You said: one | two"
    assert len(await rt.runs()) == 2 and len(client.messages) == 5


@pytest.mark.slow
async def test_any_text_arrives_as_it_is_and_so_does_an_image(front):
    client = await front("rude")
    await client.run("hi")
    assert client.said[-1][1].endswith("é\n\ndata: x\u2028")
    source = {"type": "data", "value": base64.b64encode(b"png").decode(), "mimeType": "image/png"}
    client = await front("viewer")
    assert (await client.run([{"type": "image", "source": source}]))["result"] == "b'png'"


async def test_a_request_needs_a_token_and_a_run_agent_input(site):
    assert (await site.http.post("/v1/agui/echo", json={})).status_code == 401
    headers = (await site.client()).headers
    for body in (b"", b"[]", b'{"threadId": "t"}'):
        assert (await site.http.post("/v1/agui/echo", content=body, headers=headers)).status_code == 422
