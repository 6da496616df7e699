"""The gateway's methods for operators: the search, a run's offers, and edits of schedules."""

import asyncio
import signal
import sys
from contextlib import aclosing

import pytest
from pydantic import BaseModel, SecretStr

import perdure
from perdure import Agent, Caller, Context, OutcomeUnknown, tool, workflow
from perdure.fabric.views import stats
from perdure.serving import Gateway, Identity
from perdure.serving.gateway import search
from perdure.testing import ScriptedModel


class Login(BaseModel):
    user: str
    password: SecretStr


@tool
def wire(cents: int) -> str:
    raise OutcomeUnknown("The bank did not answer.")


@workflow
async def echo(ctx: Context, words: str) -> str:
    if words == "fail":
        raise ValueError("No.")
    return await ctx.call(wire, cents=5) if words == "wire" else words


@workflow
async def sync(ctx: Context, login: Login) -> None:
    pass


@pytest.fixture
async def rt():
    async with perdure.connect("memory://", agents=[echo, sync]) as rt:
        yield rt


def session(rt, caller="owner"):
    identity = Identity("default", Caller(caller, "owner" if caller == "owner" else "user"))
    return Gateway(rt).session(identity, "http")


async def found(who, q, **more):
    return [each["id"] for each in (await who.call("runs.search", q=q, **more))["items"]]


async def test_a_search_finds_whole_names_among_all_runs_and_parts_among_the_newest(rt, monkeypatch):
    monkeypatch.setattr(search, "NEWEST", 2)
    owner, alice = session(rt), session(rt, "alice")
    await rt.run(echo, "one", id="old", thread="desk", caller=Caller("bob"), metadata={"claim": "C-1"})
    await alice.call("runs.start", agent="echo", input="two", id="mine", thread="desk")
    await rt.run(sync, Login(user="ann", password="hunter2"), id="new", metadata={"claim": "C-2"})

    for words in ("old", "bob", "claim=C-1", "C-1"):
        assert await found(owner, words) == ["old"], words
    assert await found(owner, "MIN") == ["@alice~mine"]
    assert await found(owner, "ol") == []
    assert await found(owner, "desk") == ["@alice~mine", "old"]
    assert await found(owner, "desk", after="@alice~mine") == ["old"]
    assert await found(owner, "bob", caller="alice") == []
    assert await found(alice, "desk") == ["mine"]
    for words in ("old", "bob", "claim=C-1", "C-1"):
        assert await found(alice, words) == [], words
    [row] = (await owner.call("runs.search", q="new"))["items"]
    assert "user: ann" in row["preview"]
    assert "hunter2" not in row["preview"]


async def test_a_run_offers_only_what_would_be_accepted(rt):
    owner = session(rt)

    async def offers(id):
        run = await owner.call("runs.inspect", id=id)
        return {name.removeprefix("can_") for name, value in run.items() if name.startswith("can_") and value}

    await (await rt.start(echo, "fail", id="failed", thread="t")).wait()
    assert await offers("failed") == {"resume", "rewind", "record"}
    run = await rt.start(echo, "wire", id="doubt", thread="t")
    [doubt] = (await run.wait()).requests
    assert await offers("failed") == {"record"}
    assert await offers("doubt") == {"cancel", "signal"}
    await run.cancel(force=True)
    assert await offers("doubt") == {"record"}
    await rt.resolve(doubt.id, "failed", result="Not at the bank")
    assert await offers("doubt") == {"rewind", "record"}
    [late] = (await owner.call("runs.inspect", id="doubt"))["late_decisions"]
    assert (late["id"], late["outcome"]) == (doubt.id, "failed")
    assert (late["by"], late["reason"]) == ("owner", "Not at the bank")


async def test_a_user_learns_only_the_names_of_signals_that_they_may_send():
    @workflow
    async def listen(ctx: Context) -> None:
        await asyncio.gather(ctx.receive("open"), ctx.receive("private"))

    async with perdure.connect("memory://", agents=[listen]) as rt:
        alice = Gateway(rt, signals=["open"]).session(Identity("default", Caller("alice", "user")), "http")
        await alice.call("runs.start", agent="listen", id="r")
        names = []
        async with aclosing(alice.stream("r")) as events:
            while len(names) < 2:
                if (event := await anext(events))["kind"] == "signal.awaited":
                    names.append(event["data"].get("name"))
    assert names == ["open", None]


async def test_an_edit_keeps_a_schedules_caller_and_never_replaces_a_secret_by_its_mask(rt):
    owner = session(rt)
    await rt.schedule("hers", echo, "old", cron="0 3 * * *", caller=Caller("alice"))
    await rt.schedule("login", sync, Login(user="ann", password="hunter2"), cron="0 3 * * *")
    await owner.call("schedules.edit", name="hers", cron="0 4 * * *", input="new", overlap="queue")
    await owner.call("schedules.edit", name="login", tz="Asia/Tokyo")
    hers, login = await rt.schedules()
    assert (hers.caller, hers.input, hers.next_at.hour, hers.thread) == ("alice", "new", 4, "schedule:hers")
    assert (login.cron, login.tz) == ("0 3 * * *", "Asia/Tokyo")
    for wrong, message in [
        ({"name": "login", "input": {"user": "bo", "password": "**********"}}, "Python object"),
        ({"name": "hers", "cron": "soon"}, "cron"),
        ({"name": "hers", "input": {"no": "text"}}, "input of workflow"),
    ]:
        with pytest.raises(perdure.InvalidInput, match=message):
            await owner.call("schedules.edit", wrong)
    assert await rt.schedules() == [hers, login]


async def test_agents_say_what_they_take_and_which_tools_ask_for_approval():
    def pay(cents: int) -> None: ...

    tools = [tool(pay, name="a", approval=True), tool(pay, name="b", approval=lambda cents: cents > 5), wire]
    async with perdure.connect(
        "memory://", agents=[Agent("x", model=ScriptedModel([]), tools=tools), sync]
    ) as rt:
        agent, flow = (await session(rt).call("agents.list"))["items"]
    assert [each["approval"] for each in agent["tools"]] == ["always", "sometimes", "never"]
    assert flow["input_schema"]["required"] == ["user", "password"]


async def test_of_two_who_add_a_schedule_of_one_name_one_is_refused(rt):
    def add(words, **more):
        return session(rt).call(
            "schedules.set", name="s", agent="echo", input=words, cron="0 3 * * *", **more
        )

    words = ["one", "two"]
    outcomes = await asyncio.gather(*(add(each, replace=False) for each in words), return_exceptions=True)
    [refusal] = [each for each in outcomes if each != {}]
    assert isinstance(refusal, perdure.Conflict)
    assert [each.input for each in await rt.schedules()] == [words[outcomes.index({})]]
    await add("three")
    assert [each.input for each in await rt.schedules()] == ["three"]


async def test_failures_are_counted_beyond_the_runs_that_the_figures_read(rt, monkeypatch):
    monkeypatch.setattr(stats, "MAX_RUNS", 1)
    for words in ("fail", "fail", "wire", "fine"):
        await (await rt.start(echo, words)).wait()
    owner = session(rt)
    assert (await owner.call("stats.get"))["truncated"]
    assert (await owner.call("stats.failures"))["items"] == [{"code": "error", "runs": 2}]
    assert (await owner.call("stats.failures", agent="sync"))["items"] == []


EDITS_AND_DIES = """
import asyncio, os, signal, sys
import perdure
from perdure.serving import Gateway, Identity

def then_die(write):
    async def last_write(*given):
        await write(*given)
        os.kill(os.getpid(), signal.SIGKILL)
    return last_write

async def main():
    async with perdure.connect(sys.argv[1], worker=False) as rt:
        register = type(rt._store.backend.register)
        register.put, register.remove = then_die(register.put), then_die(register.remove)
        owner = Gateway(rt).session(Identity("default", perdure.Caller("owner", "owner")), "http")
        await owner.call("schedules.edit", name="nightly", cron="0 4 * * *", input="new", overlap="queue")

asyncio.run(main())
"""


@pytest.mark.slow
async def test_a_gateway_that_is_killed_after_its_first_write_has_made_the_whole_edit_of_a_schedule(tmp_path):
    url = f"sqlite:///{tmp_path}/runs.db"
    async with perdure.connect(url, worker=False) as rt:
        await rt.schedule("nightly", "echo", "old", cron="0 3 * * *")
        gateway = await asyncio.create_subprocess_exec(sys.executable, "-c", EDITS_AND_DIES, url)
        assert await gateway.wait() == -signal.SIGKILL
        [edited] = await rt.schedules()
    assert (edited.input, edited.next_at.hour, edited.overlap) == ("new", 4, "queue")
