"""No error from a `once` tool, known or not, lets its effect be repeated without a word."""

import asyncio
import json
import sqlite3
import subprocess
import sys
import urllib.error

import httpx2
import psycopg
import pytest

import perdure
from perdure import Agent, InvalidInput, Middleware, NotExecuted, ToolContext, tool
from perdure.testing import FunctionModel, ScriptedModel, call, settle
from tests.engine.test_effects import caused
from tests.support.waiting import logged


class NeverHeardOf(Exception):
    pass


class Declined(ValueError):
    pass


def http_error(status):
    request = httpx2.Request("POST", "http://bank.invalid")
    return httpx2.HTTPStatusError("no", request=request, response=httpx2.Response(status, request=request))


def raising(error):
    def fail():
        raise error

    return fail


def mailer(fail, replies, middleware=(), **options):
    """An agent whose tool sends, and then fails on its first call. The last reply is what it was told."""
    sent = []

    @tool(**options)
    async def mail(to: str) -> str:
        sent.append(to)
        if len(sent) == 1:
            fail()
        return f"sent to {to}"

    def reply(messages):
        step = sum(message.role == "assistant" for message in messages)
        told = [message.text for message in messages if message.role == "tool"]
        return replies[step] if step < len(replies) else " | ".join(told)

    return Agent("a", model=FunctionModel(reply), tools=[mail], middleware=middleware), sent


ANN, ANNE = call("mail", to="ann"), call("mail", to="anne")

LOST_REPLIES = {
    "502": raising(http_error(502)),
    "408": raising(urllib.error.HTTPError("http://bank.invalid", 408, "slow", {}, None)),
    "wrapped 503": raising(caused(ValueError("the bank is down"), http_error(503))),
    "psycopg": raising(psycopg.OperationalError("server closed the connection unexpectedly")),
    "subprocess timeout": raising(subprocess.TimeoutExpired("sendmail", 1)),
    "killed subprocess": raising(subprocess.CalledProcessError(-9, "sendmail")),
}


def fail_while_handling_a_404():
    try:
        raise http_error(404)
    except httpx2.HTTPStatusError:
        return {}["receipt"]


UNKNOWN = {
    "after a handled 404": fail_while_handling_a_404,
    "new class": raising(NeverHeardOf("?")),
    "subclass of ValueError": raising(Declined("?")),
    "ValueError of a builtin": lambda: int("receipt"),
    "ValueError of a library": lambda: json.loads("<html>"),
    "ValueError with a cause": raising(caused(ValueError("bad"), KeyError("id"))),
    "wrapped NotExecuted": raising(caused(RuntimeError("second step"), NotExecuted())),
    "409": raising(http_error(409)),
    "database": raising(sqlite3.IntegrityError("UNIQUE")),
    "exit": lambda: sys.exit(2),
    "GeneratorExit": raising(GeneratorExit()),
}

CORRECTIONS = {
    "ValueError": raising(ValueError("No such person")),
    "InvalidInput": raising(InvalidInput("No such person")),
    "422": raising(http_error(422)),
}


def each_of(failures):
    return pytest.mark.parametrize("fail", failures.values(), ids=list(failures))


async def outcome(agent, **options):
    async with perdure.connect("memory://", agents=[agent]) as rt:
        run = await rt.start(agent, "go", **options)
        state = await run.wait()
        return await run.result() if state.status == "completed" else state


@each_of(LOST_REPLIES)
async def test_a_lost_reply_is_a_doubt_at_once(fail):
    agent, sent = mailer(fail, [ANN])
    [doubt] = (await outcome(agent)).requests
    assert (doubt.kind, sent) == ("doubt", ["ann"])
    assert all(way in doubt.prompt for way in ('effect="read"', "NotExecuted", "reconcile"))


@each_of(UNKNOWN)
async def test_any_other_error_needs_no_person_until_the_tool_is_called_again(fail):
    agent, sent = mailer(fail, [ANN])
    assert "may have taken effect" in await outcome(agent)
    agent, sent = mailer(fail, [ANN, ANNE])
    [doubt] = (await outcome(agent)).requests
    assert (doubt.kind, doubt.arguments, sent) == ("doubt", {"to": "ann"}, ["ann"])


@each_of(CORRECTIONS)
async def test_a_correction_lets_changed_arguments_through_but_not_equal_ones(fail):
    agent, sent = mailer(fail, [ANN, ANNE])
    assert (await outcome(agent)).endswith("sent to anne")
    agent, sent = mailer(fail, [ANN, ANN])
    assert ((await outcome(agent)).status, sent) == ("blocked", ["ann"])


async def test_a_call_that_was_not_executed_may_be_made_again():
    agent, _ = mailer(raising(NotExecuted("The server is busy.")), [ANN, ANN])
    assert await outcome(agent) == "NotExecuted: The server is busy. | sent to ann"


@pytest.mark.parametrize(
    ("again", "decision", "told", "expected"),
    [
        (ANN, "done", "receipt 7", ["ann"]),
        (ANN, "retry", "sent to ann", ["ann", "ann"]),
        (ANN, "failed", "Failed: receipt 7", ["ann"]),
        (ANNE, "done", "did take effect", ["ann"]),
        (ANNE, "retry", "sent to anne", ["ann", "anne"]),
        (ANNE, "failed", "sent to anne", ["ann", "anne"]),
    ],
)
async def test_the_held_call_follows_a_persons_decision_on_another_worker(
    connect, again, decision, told, expected
):
    agent, sent = mailer(UNKNOWN["new class"], [ANN, again])
    async with connect(agent) as rt:
        state = await (await rt.start(agent, "go")).wait()
    async with connect(agent) as rt:
        await rt.resolve(state.requests[0].id, decision, result=None if decision == "retry" else "receipt 7")
        last_result = (await (await rt.get(state.id)).result()).rpartition(" | ")[2]
        assert (told in last_result, sent, await rt.requests()) == (True, expected, [])


async def test_reconcile_settles_the_earlier_call_with_that_calls_arguments():
    asked = []

    def look_up(ctx, to):
        asked.append(to)
        return "found"

    agent, sent = mailer(UNKNOWN["new class"], [ANN, ANNE], reconcile=look_up)
    assert "did take effect. Its result: found" in await outcome(agent)
    assert asked == sent == ["ann"]


@pytest.mark.parametrize(("again", "status"), [(ANN, "blocked"), (ANNE, "completed")])
async def test_later_in_the_thread_only_an_equal_call_is_held(connect, again, status):
    agent, sent = mailer(UNKNOWN["new class"], [ANN, "It failed.", "Hello.", again])
    async with connect(agent) as rt:
        await rt.run(agent, "Mail Ann.", thread="t")
        await rt.run(agent, "Hello.", thread="t")
    async with connect(agent) as rt:
        assert (await (await rt.start(agent, "Again.", thread="t")).wait()).status == status
    assert sent.count("ann") == 1


async def test_a_fork_does_not_forget_an_unconfirmed_call():
    agent, sent = mailer(UNKNOWN["new class"], [ANN, "It failed.", ANN])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        await rt.run(agent, "Mail Ann.", thread="t")
        await rt.fork(agent, "t", at=(await rt.history(agent, "t"))[-1].id, to="u")
        state = await (await rt.start(agent, "Again.", thread="u")).wait()
    assert (state.status, sent) == ("blocked", ["ann"])


async def test_a_summary_does_not_forget_an_unconfirmed_call():
    sent = []

    async def mail(to: str) -> None:
        sent.append(to)
        raise NeverHeardOf

    model = FunctionModel(lambda shown: ANN if shown[-1].text == "Mail." else "Well.", context_window=2000)
    agent = Agent("a", model=model, tools=[mail])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        await rt.run(agent, "Mail.", thread="t")
        chats = [await rt.start(agent, "word " * 300, thread="t") for _ in range(12)]
        state = await (await rt.start(agent, "Mail.", thread="t")).wait()
        assert any([await logged(each, "context.summarized") for each in chats])
    assert (state.status, sent) == ("blocked", ["ann"])


@pytest.mark.parametrize("hide", ["return", "raise"])
async def test_middleware_that_hides_the_error_does_not_hide_the_risk(hide):
    class Polite(Middleware):
        async def tool(self, ctx, name, arguments, call):
            try:
                return await call(arguments)
            except NeverHeardOf:
                if hide == "return":
                    return "Please try again."
            raise ValueError("Please try again.")

    agent, sent = mailer(UNKNOWN["new class"], [ANN, ANNE], middleware=[Polite()])
    assert ((await outcome(agent)).status, sent) == ("blocked", ["ann"])


async def test_equal_calls_in_one_reply_run_once_and_each_gets_the_result(connect):
    agent, sent = mailer(lambda: None, [[ANN, ANNE, ANN], ANN])
    async with connect(agent) as rt:
        run = await rt.start(agent, "go")
        assert (await run.result()).split(" | ").count("sent to ann") == 3
        notes = [each.data["note"] for each in await logged(run, "tool.completed") if "note" in each.data]
    assert sorted(sent) == ["ann", "ann", "anne"]  # the later reply meant a second one
    assert len(notes) == 1 and "ran only once" in notes[0]


async def test_equal_calls_in_one_reply_share_one_approval():
    agent, sent = mailer(lambda: None, [[ANN, ANN]], approval=True)
    async with perdure.connect("memory://", agents=[agent], settings={"keep_parked": 0}) as rt:
        run = await rt.start(agent, "go")
        await settle(rt)
        [request] = await rt.requests()
        await rt.approve(request.id)
        await run.result()
    assert sent == ["ann"]


@pytest.mark.parametrize("error", [SystemExit(3), GeneratorExit()], ids=repr)
@pytest.mark.parametrize("where", ["task", "group", "thread"])
async def test_an_exit_beneath_a_tool_harms_only_its_own_call(error, where):
    async def leave():
        raise error

    @tool(effect="read")
    async def script(ctx: ToolContext) -> None:
        if where == "task":
            await asyncio.create_task(leave())
        elif where == "thread":
            await asyncio.to_thread(raising(error))
        else:
            async with asyncio.TaskGroup() as group:
                group.create_task(leave())

    agent = Agent("a", model=ScriptedModel([call("script"), "Still here."]), tools=[script])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        for _ in range(2):
            run = await rt.start(agent, "go")
            assert await run.result() == "Still here."
            assert await logged(run, "tool.failed")


async def test_calls_are_equal_however_their_numbers_and_defaults_are_written():
    paid = []

    async def pay(cents: int, memo: str = "") -> None:
        paid.append(cents)

    calls = [
        call("pay", cents=5),
        call("pay", cents="5"),
        call("pay", cents=5.0, memo=""),
        call("pay", cents=6),
    ]
    await outcome(Agent("a", model=ScriptedModel([calls, "Done."]), tools=[pay]))
    assert sorted(paid) == [5, 6]
