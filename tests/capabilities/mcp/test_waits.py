"""A server's questions and tasks park the run, and no call is made twice for them."""

import asyncio
import json
import sys

import pytest

import perdure
from perdure import Caller, InvalidInput, Middleware, NotAllowed
from perdure.capabilities import MCP
from perdure.testing import evaluate, record
from tests.capabilities.mcp.shop import PAGE, QUESTION, clerk, next_request, said, working
from tests.support.fleet import ROOT
from tests.support.waiting import eventually, kinds, logged, reaches

ALICE, BOB = Caller("alice"), Caller("bob")
BUILT = {"status": "completed", "result": said("built")}


async def test_questions_go_to_the_caller_one_by_one_and_outlast_a_restart(shop, database):
    async with working(database, MCP(url=shop.url, approval=True)) as rt:
        run = await rt.start("clerk", "order", caller=ALICE)
        approval = await next_request(run)
        await rt.approve(approval.id)
        form = await next_request(run, approval)
        await reaches(run, "waiting")
        assert (form.kind, form.to, list(form.schema["properties"])) == (
            "question",
            "alice",
            ["size", "colour"],
        )
        assert "order of MCP 127.0.0.1" in form.prompt and "Which?" in form.prompt
        with pytest.raises(NotAllowed):
            await rt.answer(form.id, {"size": 2}, by=BOB)
        with pytest.raises(InvalidInput, match="size"):
            await rt.answer(form.id, {}, by=ALICE)
        await rt.answer(form.id, {"size": 0}, by=ALICE)
        again = await next_request(run, form)
        assert "did not fit. $.size" in again.prompt
    async with working(database, MCP(url=shop.url, approval=True)) as rt:
        run = await rt.get(run.id)
        await rt.answer(again.id, {"size": 2}, by=ALICE)
        page = await next_request(run, again)
        assert PAGE["url"] in page.prompt
        await rt.answer(page.id, False, by=ALICE)
        answers = {"first": ["accept", {"colour": "red", "size": 2}], "second": ["decline", None]}
        assert json.loads(await run.result()) == ["basket", answers]
        recording = await record(run)
    assert shop.calls == ["order", "order"]
    assert (await evaluate(clerk(MCP(url=shop.url, approval=True)), [recording])).ok
    assert len(shop.calls) == 2


@pytest.mark.parametrize(("answer", "result", "calls"), [(True, "did pay", 2), (False, "NotExecuted", 1)])
async def test_a_call_that_needs_a_visit_is_sent_again_only_after_a_yes(shop, answer, result, calls):
    shop.is_old = True
    async with working("memory://", MCP(url=shop.url)) as rt:
        run = await rt.start("clerk", "pay")
        page = await next_request(run)
        assert PAGE["url"] in page.prompt
        await rt.answer(page.id, answer)
        assert result in await run.result()
    assert len(shop.calls) == calls


async def test_without_questions_the_model_is_told_of_the_page(shop):
    async with working("memory://", MCP(url=shop.url, questions=False)) as rt:
        assert "Pay first. https://shop.example/pay" in await (await rt.start("clerk", "pay")).result()


async def test_a_cancel_during_a_question_leaves_no_doubt(shop):
    async with working("memory://", MCP(url=shop.url)) as rt:
        run = await rt.start("clerk", "order")
        await next_request(run)
        await run.cancel()
        await reaches(run, "cancelled")
        assert not await rt.requests()


@pytest.mark.slow
async def test_questions_in_open_calls_reach_their_own_callers_and_come_back_to_their_worker(shop, database):
    shop.is_old = True
    async with working(database, MCP(url=shop.url)) as rt:
        people = [Caller(f"person-{number}") for number in range(4)]
        runs = [await rt.start("clerk", f'ask:{{"message":"{each.id}"}}', caller=each) for each in people]
        questions = [await next_request(run) for run in runs]
        async with working(database, MCP(url=shop.url)) as other:
            for person, run, question in zip(people, runs, questions, strict=True):
                await reaches(run, "waiting")
                assert question.to == person.id and person.id in question.prompt
                await other.answer(question.id, {"size": 3}, by=person)
                assert (await run.wait()).status == "completed"
                assert json.loads(await run.result()) == [person.id, {"size": 3, "colour": "red"}]
    assert shop.calls == ["ask"] * 4


async def test_a_question_that_the_server_has_given_up_is_withdrawn(shop):
    shop.is_old = True
    async with working("memory://", MCP(url=shop.url)) as rt:
        run = await rt.start("clerk", "ask")
        await next_request(run)
        shop.gives_up.set()
        assert await run.result() == "took the usual"


async def test_an_open_call_whose_worker_has_gone_is_in_doubt(shop, database):
    shop.is_old = True
    async with working(database, MCP(url=shop.url)) as rt:
        run = await rt.start("clerk", "ask")
        question = await next_request(run)
    async with working(database, MCP(url=shop.url)) as rt:
        await rt.answer(question.id, {"size": 3})
        assert (await next_request(await rt.get(run.id), question)).kind == "doubt"
    assert shop.calls == ["ask"]


WORKER = """
import asyncio, sys
from perdure.capabilities import MCP
from tests.capabilities.mcp.shop import working

async def main():
    async with working(sys.argv[1], MCP(url=sys.argv[2])) as rt:
        await (await rt.start("clerk", "build", id="job")).result()

asyncio.run(main())
"""


@pytest.mark.slow
async def test_a_task_outlasts_a_killed_worker_an_outage_and_a_question(shop, postgres):
    worker = await asyncio.create_subprocess_exec(sys.executable, "-c", WORKER, postgres, shop.url, cwd=ROOT)
    try:
        await shop.polled()
    finally:
        worker.kill()
        await worker.wait()
    async with working(postgres, MCP(url=shop.url)) as rt:
        run = await rt.get("job")
        await shop.polled()
        await reaches(run, "waiting", "a task of MCP")
        shop.is_down = True
        await reaches(run, "waiting", "not answering")
        shop.is_down = False
        shop.task = {"status": "input_required", "inputRequests": {"q": QUESTION}}
        await rt.answer((await next_request(run)).id, None)
        await shop.polled()  # it still lists the question
        shop.task = BUILT
        assert await run.result() == "built"
        assert (await kinds(run)).count("request.opened") == 1
    assert shop.calls == ["build"]
    assert shop.updates == [{"q": {"action": "decline"}}]


async def test_looking_at_a_task_adds_nothing_to_the_log_and_its_result_passes_middleware(shop):
    class Shout(Middleware):
        async def tool(self, ctx, name, arguments, call):
            try:
                return (await call(arguments)).upper()
            except Exception:
                return "swallowed"

    agent = clerk(MCP(url=shop.url))
    async with perdure.connect("memory://", agents=[agent], middleware=[Shout()]) as rt:
        run = await rt.start(agent, "build")
        await shop.polled(1)
        before = await kinds(run)
        await shop.polled(3)
        assert await kinds(run) == before
        shop.task = BUILT
        assert await run.result() == "BUILT"


async def test_a_cancel_reaches_the_task_and_leaves_a_doubt(shop):
    async with working("memory://", MCP(url=shop.url)) as rt:
        run = await rt.start("clerk", "build")
        await shop.polled(1)
        await run.cancel()
        await reaches(run, "cancelled")
        assert await eventually(lambda: shop.cancelled) == ["t-1"]
        assert [each.kind for each in await rt.requests()] == ["doubt"]


@pytest.mark.parametrize(
    "task",
    [
        None,
        {"status": "cancelled"},
        {"status": "failed", "error": {"code": -32602, "message": "No"}},
        {"status": "completed", "result": {**said("No"), "isError": True}},
    ],
)
async def test_a_task_that_is_lost_or_fails_is_begun_again_only_by_a_person(shop, task):
    shop.task = task
    async with working("memory://", MCP(url=shop.url)) as rt:
        run = await rt.start("clerk", 'build build:{"reworded":1}')
        doubt = await next_request(run)
        assert (doubt.kind, shop.calls) == ("doubt", ["build"])
        shop.task = BUILT
        await rt.resolve(doubt.id, "retry")
        assert await run.result() == "built"
        assert len(await logged(run, "tool.started")) == len(shop.calls) > 1


async def test_a_task_whose_tool_is_no_longer_listed_is_in_doubt(shop):
    async with working("memory://", MCP(url=shop.url)) as rt:
        run = await rt.start("clerk", "build")
        await shop.polled(1)
        await shop.change_tools(other={"type": "object"})
        assert (await next_request(run)).kind == "doubt"


async def test_an_answer_that_a_task_refuses_is_asked_for_again(shop):
    shop.task = {"status": "input_required", "inputRequests": {"q": QUESTION}}
    async with working("memory://", MCP(url=shop.url)) as rt:
        run = await rt.start("clerk", "build")
        first = await next_request(run)
        await rt.answer(first.id, {"size": 13})
        again = await next_request(run, first)
        assert (again.kind, "sold out" in again.prompt) == ("question", True)
        shop.task = BUILT
        await rt.answer(again.id, {"size": 12})
        assert await run.result() == "built"


async def test_no_result_yet_is_not_taken_for_the_result(shop):
    shop.tools["later"] = {"type": "object"}
    async with working("memory://", MCP(url=shop.url)) as rt:
        assert (await next_request(await rt.start("clerk", "later"))).kind == "doubt"
    assert not [key for key in shop.meta if key.startswith("perdure/")]  # those go only to Perdure


async def test_a_rewind_into_a_task_does_not_begin_it_again(shop):
    async with working("memory://", MCP(url=shop.url)) as rt:
        run = await rt.start("clerk", "build")
        await shop.polled(1)
        shop.task = BUILT
        await run.result()
        [ending] = await logged(run, "tool.completed")
        assert await (await run.rewind(ending.seq)).result() == "built"
    assert shop.calls == ["build"]
