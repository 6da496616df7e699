"""`A2A`, against the SDK's own server and against another Perdure."""

import json
import logging
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

import perdure
from perdure import Agent, ConfigError, Context, Image, Text, ToolFailed, workflow
from perdure.capabilities import A2A
from perdure.testing import FunctionModel, ScriptedModel, call, crash_test
from tests.capabilities.foreign_agent import foreign_agent
from tests.serving import depot
from tests.serving.served import served
from tests.serving.test_a2a import deployment
from tests.serving.test_serve import launch
from tests.support.proxy import Proxy
from tests.support.waiting import eventually, kinds, logged, reaches

TOKEN = "tok-3f9a1c77d2b04e58"


@pytest.fixture
async def foreign():
    async with foreign_agent() as agent:
        yield agent


def relay_to(remote):
    @workflow(augments=[remote])
    async def relay(ctx: Context, message):
        try:
            return await ctx.call(remote.tool, message=message)
        except ToolFailed as error:
            return f"{error.type}: {error.message}"

    return relay


@asynccontextmanager
async def calling(url, **options):
    """A runtime whose workflow `relay` calls the agent at this URL."""
    relay = relay_to(A2A(url, **options))
    async with perdure.connect("memory://", agents=[relay], settings={"poll": 0.05}) as rt:
        yield rt


@asynccontextmanager
async def perdure_agent(name, tmp_path, monkeypatch):
    """The depot's runtime, the URL of one of its agents, and Alice's headers for it."""
    monkeypatch.chdir(tmp_path)
    async with perdure.connect("memory://", agents=depot.AGENTS) as rt, served(rt) as site:
        yield rt, f"{site.url}/a2a/{name}", (await site.client("alice")).headers


async def the_request(run, kind):
    [request] = (await run.wait()).requests
    assert request.kind == kind, request
    return request


async def test_a_model_is_told_what_the_card_says_and_gets_the_result(foreign):
    remote = A2A(foreign.url, name="courier", approval=True)
    clerk = Agent("clerk", model=ScriptedModel([call("courier", message="it"), "Done."]), augments=[remote])
    async with perdure.connect("memory://", agents=[clerk]) as rt:
        run = await rt.start(clerk, "Go")
        approval = await the_request(run, "approval")
        assert foreign.heard == []
        await rt.approve(approval.id)
        assert await run.result() == "Done."
        prompt = await run.prompt()
        assert prompt.tools[0].description == "Delivers things.\nTracking: Finds a parcel."
        assert prompt.messages[-1].blocks[0].text == "Did it"
        assert (await rt.health())["A2A courier"].ok


async def test_a_result_is_text_data_or_blocks(foreign):
    async with calling(foreign.url) as rt:
        runs = [await rt.start("relay", each) for each in ("chat", "data", "picture")]
        chat, data, picture = [await each.result() for each in runs]
    assert (chat, json.dumps(data)) == ("Hello", '{"count": 2}')
    assert picture == [Text("Look"), Image(b"\x00\xff", "image/png")]


@pytest.mark.parametrize("binding, version", [("JSONRPC", "1.0"), ("HTTP+JSON", "1.0"), ("JSONRPC", "0.3")])
async def test_its_question_goes_to_the_runs_caller(binding, version):
    async with foreign_agent(binding, version) as foreign, calling(foreign.url, name="courier") as rt:
        run = await rt.start("relay", "ask", caller=perdure.Caller("alice"))
        question = await the_request(run, "question")
        assert (question.prompt, question.to) == ("A2A courier asks: Which city?", "alice")
        await rt.answer(question.id, "Oslo")
        assert await run.result() == "Did Oslo"
        assert foreign.heard == ["ask", "Oslo"]


async def test_a_long_task_parks_the_run_and_another_worker_follows_it_through_an_outage(
    foreign, tmp_path, clock
):
    def connect():
        agents = [relay_to(A2A(foreign.url))]
        return perdure.connect(f"sqlite:///{tmp_path}/db", agents=agents, clock=clock)

    async def later(run, reason):
        await clock.advance(3600)
        state = await run.state()
        return reason in f"{state.status} {state.reason}"

    async with connect() as rt:
        run = await rt.start("relay", "slow", id="r")
        await reaches(run, "waiting", "the task")
    async with connect() as rt:
        run = await rt.get("r")
        before = await kinds(run)
        foreign.statuses = {"GetTask": 503}
        await eventually(lambda: later(run, "HTTP 503"))
        foreign.statuses = {}
        await eventually(lambda: later(run, "the task"))
        assert await kinds(run) == before
        foreign.go_on.set()
        await eventually(lambda: later(run, "completed"))
        assert await run.result() == "Did slow"
    assert foreign.heard == ["slow"]


async def test_cancelling_the_run_cancels_the_task(foreign):
    async with calling(foreign.url) as rt:
        run = await rt.start("relay", "slow")
        await reaches(run, "waiting", "the task")
        await run.cancel()
        await reaches(run, "cancelled")
        await eventually(lambda: foreign.cancelled)


async def test_a_lost_reply_is_looked_up_and_the_message_is_never_sent_again(foreign):
    with Proxy(foreign.url) as proxy:
        async with calling(proxy.url) as rt:
            proxy.cut_after(b"SendMessage")
            run = await rt.start("relay", "ask")
            question = await the_request(run, "question")
            proxy.cut_after(b"SendMessage")
            await rt.answer(question.id, "Oslo")
            assert await run.result() == "Did Oslo"

            foreign.statuses = {"ListTasks": 501}
            proxy.cut_after(b"SendMessage")
            doubt = await the_request(await rt.start("relay", "this"), "doubt")
            assert "lists no task with the message" in doubt.prompt
    assert (proxy.cuts, foreign.heard) == (3, ["ask", "Oslo", "this"])


@pytest.mark.slow
async def test_a_retry_finds_the_task_that_had_failed_unseen_and_sends_only_what_it_cannot_find(foreign):
    with Proxy(foreign.url) as proxy:
        async with calling(proxy.url) as rt:
            for message, listing, result in [("fail", {}, "RemoteTaskFailed"), ("it", None, "Did it")]:
                foreign.statuses = {"ListTasks": 501}
                proxy.cut_after(b"SendMessage")
                run = await rt.start("relay", message)
                doubt = await the_request(run, "doubt")
                foreign.statuses = foreign.statuses if listing is None else listing
                await rt.resolve(doubt.id, "retry")
                assert (await run.result()).startswith(result)
    assert foreign.heard == ["fail", "it", "it"]


async def test_a_retry_of_a_cancelled_call_starts_no_second_task_until_the_first_is_known_to_have_failed(
    tmp_path, monkeypatch
):
    async with perdure_agent("breaker", tmp_path, monkeypatch) as (theirs, url, headers):
        with Proxy(url) as proxy:
            model = FunctionModel(
                lambda said: "Sorry." if len(depot.ledger()) == 2 else call("ask_breaker", message="tea")
            )
            clerk = Agent("clerk", model=model, augments=[A2A(proxy.url, headers=headers)])
            async with perdure.connect("memory://", agents=[clerk]) as rt:
                proxy.hold_after(b"SendMessage")
                first = await rt.start(clerk, "Go", thread="t")
                await eventually(lambda: theirs.runs(status="failed"))
                await first.cancel()
                proxy.cut()
                await reaches(first, "cancelled")
                await rt.resolve((await rt.requests())[0].id, "retry")
                second = await rt.start(clerk, "Go", thread="t")
                doubt = await the_request(second, "doubt")
                assert "The task of A2A breaker failed" in doubt.prompt and depot.ledger() == ["paid tea"]
                await rt.resolve(doubt.id, "retry")
                assert await second.result() == "Sorry."


async def test_an_answer_that_may_have_arrived_and_a_forgotten_task_are_in_doubt(foreign):
    async with calling(foreign.url) as rt:
        runs = [await rt.start("relay", "ask") for _ in range(2)]
        questions = [await the_request(each, "question") for each in runs]
        foreign.statuses = {"Oslo": 502}
        await rt.answer(questions[0].id, "Oslo")
        await reaches(runs[0], "blocked")
        assert "no reply to an answer" in (await the_request(runs[0], "doubt")).prompt
        await foreign.forget()
        await rt.answer(questions[1].id, "Bern")
        await reaches(runs[1], "blocked")
        assert "cannot be followed" in (await the_request(runs[1], "doubt")).prompt


@pytest.mark.slow
def test_no_crash_makes_a_server_that_does_not_deduplicate_hear_a_message_twice():
    remotes, heard = [], []

    async def setup():
        async with foreign_agent() as foreign:
            remotes[:] = [A2A(foreign.url)]
            foreign.heard = heard
            heard.clear()
            yield

    @workflow
    async def relay(ctx: Context):
        return await ctx.call(remotes[0].tool, message="ask")

    points = crash_test(
        relay,
        setup=setup,
        answer="Oslo",
        resolve=lambda doubt: ("done", "by hand") if heard else "retry",
        check=lambda outcome: heard == ["ask", "Oslo"] or (heard, outcome.output) == (["ask"], "by hand"),
    )
    assert "after committing timer.started #2" in points


async def test_a_model_that_tries_a_failed_task_again_needs_a_persons_word(tmp_path, monkeypatch):
    async with perdure_agent("breaker", tmp_path, monkeypatch) as (_, url, headers):
        replies = [call("ask_breaker", message="tea"), call("ask_breaker", message="Tea"), "Sorry."]
        clerk = Agent("clerk", model=ScriptedModel(replies), augments=[A2A(url, headers=headers)])
        async with perdure.connect("memory://", agents=[clerk]) as rt:
            run = await rt.start(clerk, "Go")
            doubt = await the_request(run, "doubt")
            assert "The task of A2A breaker failed" in doubt.prompt
            assert depot.ledger() == ["paid tea"]
            await rt.resolve(doubt.id, "retry")
            assert await run.result() == "Sorry."
            assert depot.ledger() == ["paid tea", "paid Tea"]


async def test_another_perdure_gets_each_message_again_after_a_lost_reply(tmp_path, monkeypatch):
    async with perdure_agent("surveyor", tmp_path, monkeypatch) as (theirs, url, headers):
        with Proxy(url) as proxy:
            async with calling(proxy.url, headers=headers) as rt:
                proxy.cut_after(b"SendMessage")
                run = await rt.start("relay", "Go")
                first = await the_request(run, "question")
                assert first.schema == {"type": "integer"}
                proxy.cut_after(b"SendMessage")
                await rt.answer(first.id, 3)
                second = await the_request(run, "question")
                assert second.prompt == "A2A surveyor asks: And how many more?"
                await rt.answer(second.id, 2**60 + 1)
                assert await run.result() == [3, 2**60 + 1]
        assert (proxy.cuts, len(await theirs.runs())) == (2, 1)


async def test_a_cancel_during_a_question_withdraws_it_on_both_sides(tmp_path, monkeypatch):
    async with (
        perdure_agent("shipper", tmp_path, monkeypatch) as (theirs, url, headers),
        calling(url, headers=headers) as rt,
    ):
        run = await rt.start("relay", "tea")
        await the_request(run, "question")
        await run.cancel()
        await reaches(run, "cancelled")
        await reaches(await theirs.get((await theirs.runs())[0].id), "cancelled")
        assert ([each.kind for each in await rt.requests()], await theirs.requests()) == (["doubt"], [])


async def test_a_remote_approval_is_waited_for_and_never_asked_here(tmp_path, monkeypatch):
    async with (
        perdure_agent("guard", tmp_path, monkeypatch) as (theirs, url, headers),
        calling(url, headers=headers) as rt,
    ):
        run = await rt.start("relay", "tea")
        assert (await reaches(run, "waiting", "a permission at A2A guard")).requests == ()
        await theirs.approve((await theirs.requests())[0].id)
        assert await run.result() == "released"


async def test_a_question_for_the_remote_owners_goes_to_ours():
    @workflow
    async def refunder(ctx: Context, _: str) -> bool:
        return await ctx.ask("May it be refunded?", bool)

    async with (
        perdure.connect("memory://", agents=[refunder]) as theirs,
        served(theirs) as site,
        calling(f"{site.url}/a2a/refunder", headers=(await site.client()).headers) as rt,
    ):
        run = await rt.start("relay", "tea", caller=perdure.Caller("bob"))
        question = await the_request(run, "question")
        with pytest.raises(perdure.NotAllowed):
            await rt.answer(question.id, True, by=perdure.Caller("bob"))
        await rt.answer(question.id, True)
        assert await run.result() is True


async def test_a_message_that_is_refused_or_turned_away_leaves_no_doubt(tmp_path, monkeypatch):
    async with perdure_agent("counter", tmp_path, monkeypatch) as (_, url, headers):
        given = {}
        async with calling(url, headers=lambda: given) as rt:
            assert not (await rt.health())["A2A counter"].ok
            assert (await rt.run("relay", "Hi")).startswith("NotExecuted: A2A counter answered HTTP 401")
            given.update(headers)
            assert (await rt.run("relay", "Hi")).startswith("InvalidInput: A2A counter says: The input")
            assert await rt.run("relay", {"item": "tea", "count": 2}) == {"item": "tea", "count": 2}
    async with calling(url) as rt:
        assert (await rt.run("relay", "Hi")).startswith("NotExecuted: A2A counter cannot be reached")


async def test_a_reply_that_is_too_large_is_not_read(foreign, monkeypatch):
    monkeypatch.setattr("perdure.capabilities.a2a.remote.MAX_REPLY", 2000)
    async with calling(foreign.url) as rt:
        assert "over 2,000 bytes" in (await the_request(await rt.start("relay", "x" * 2000), "doubt")).prompt


async def test_credentials_reach_the_agent_and_no_log(foreign, own_log):
    own_log.set_level(logging.DEBUG, "perdure")
    own_log.set_level(logging.DEBUG, "httpx2")
    async with calling(foreign.url, headers={"Authorization": f"Bearer {TOKEN}"}) as rt:
        runs = [await rt.start("relay", each) for each in ("token", "fail")]
        assert await runs[0].result() == "It is [secret]"
        assert "No van for [secret]" in await runs[1].result()
        assert TOKEN not in repr([await logged(each) for each in runs]) + own_log.text
    assert foreign.tokens == {f"Bearer {TOKEN}"}


@pytest.mark.parametrize(
    "url, options, why",
    [
        ("example.com", {}, "needs a URL"),
        ("http://127.0.0.1:x", {}, "needs a URL"),
        (f"http://127.0.0.1/?key={TOKEN}", {}, "headers="),
        (f"http://me:{TOKEN}@127.0.0.1", {}, "headers="),
        ("http://127.0.0.1", {"headers": {"Authorization": TOKEN + "\n"}}, "one line"),
        ("http://127.0.0.1", {"name": "two words"}, "letters"),
    ],
)
def test_a_mistake_is_named_without_its_secret(url, options, why):
    with pytest.raises(ConfigError, match=why) as raised:
        A2A(url, **options)
    assert TOKEN not in str(raised.value)


@asynccontextmanager
async def buying(database):
    """A worker of the other deployment, until it is killed at the end of the block."""
    process = await launch(database, "worker", str(Path(__file__).with_name("buyer.py")))
    try:
        yield
    finally:
        process.kill()
        await process.communicate()


@pytest.mark.slow
async def test_two_deployments_are_killed_in_a_call_and_the_payment_is_made_once(
    tmp_path, monkeypatch, cached_bytecode
):
    monkeypatch.chdir(tmp_path)
    theirs = {"url": f"sqlite:///{tmp_path}/theirs.db", "token": "the-depots-token"}
    ours = {"url": f"sqlite:///{tmp_path}/ours.db"}
    Path("hang").touch()
    async with (
        perdure.connect(**ours, worker=False, settings={"poll": 0.05}) as rt,
        AsyncExitStack() as stack,
    ):
        # Both die while the depot is inside its payment, and the buyer has not heard that there is a task.
        async with deployment(theirs) as url:
            proxy = stack.enter_context(Proxy(str(url)))
            proxy.hold_after(b"SendMessage")
            monkeypatch.setenv("DEPOT", f"{proxy.url}/a2a/shipper")
            run = await rt.start("buyer", "Buy tea.")
            async with buying(ours):
                await eventually(depot.ledger)
        assert (await kinds(run))[-1] == "tool.started"
        Path("hang").unlink()
        async with buying(ours):
            await reaches(run, "waiting", "A2A shipper to take requests again")
            async with deployment(theirs, url.port):
                await rt.answer((await the_request(run, "question")).id, "Oslo")
                assert await run.result() == "tea goes to Oslo"
    async with perdure.connect(theirs["url"]) as rt:
        assert len(await rt.runs()) == 1
    assert depot.ledger() == ["paid tea"]
