"""Messages to a thread that is busy."""

import asyncio

import pytest

import perdure
from perdure import Agent, Caller, Conflict, Context, NotAllowed, RunCancelled, ThreadBusy, tool, workflow
from perdure.fabric.commands import control
from perdure.infrastructure.serving_factory import open_backend
from perdure.kernel import Unavailable
from perdure.testing import FunctionModel, call, settle


class Gate:
    def __init__(self):
        self.reached, self.open = asyncio.Event(), asyncio.Event()

    async def hold(self):
        self.reached.set()
        await self.open.wait()


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def bot(gate):
    """It calls the tool that it is told to, and answers with all that it has been told."""

    @tool(effect="read")
    async def slow() -> str:
        await gate.hold()
        return "ok"

    @tool(approval=True)
    async def pay() -> str:
        return "paid"

    async def reply(messages):
        if messages[-1].text in ("slow", "pay"):
            return call(messages[-1].text)
        if messages[-1].text == "think":
            await gate.hold()
        return "+".join(each.text for each in messages if each.role == "user")

    return Agent("bot", model=FunctionModel(reply), tools=[slow, pay])


@pytest.mark.parametrize("first, between", [("slow", ["assistant", "tool"]), ("think", ["assistant"])])
async def test_steering_is_heard_once_before_the_next_model_call(connect, bot, gate, first, between):
    async with connect(bot) as rt:
        run = await rt.start(bot, first, thread="t")
        await gate.reached.wait()
        for _ in ("unread", "read"):
            for _ in range(2):
                assert (await rt.start(bot, "more", thread="t", busy="steer", id="s")).id == run.id
            with pytest.raises(Conflict, match="another input"):
                await rt.start(bot, "other", thread="t", busy="steer", id="s")
            gate.open.set()
            assert await run.result() == f"{first}+more"
        assert [each.role for each in await rt.history(bot, "t")] == ["user", *between, "user", "assistant"]


async def test_a_model_call_does_not_overtake_steering_that_is_being_fetched(bot, gate, monkeypatch):
    async with open_backend("memory://") as backend:
        fetch, unread = Gate(), backend.inbox.unread

        async def slow_at_first(*args):
            if not fetch.reached.is_set():
                await fetch.hold()
            return await unread(*args)

        async with perdure.connect(backend, agents=[bot]) as rt:
            run = await rt.start(bot, "slow", thread="t")
            async for event in run.events():  # a commit that was still to come would show the mail as well
                if event.kind == "tool.started":
                    break
            monkeypatch.setattr(backend.inbox, "unread", slow_at_first)
            await rt.start(bot, "more", thread="t", busy="steer")
            await fetch.reached.wait()
            gate.open.set()
            async for event in run.events():
                if event.kind == "tool.completed":  # the next model call has been asked for by then
                    fetch.open.set()
            roles = [each.role for each in await rt.history(bot, "t")]
            assert roles == ["user", "assistant", "tool", "user", "assistant"]


async def test_steering_withdraws_approvals_unless_it_has_less_trust(connect, bot):
    async with connect(bot) as rt:
        run = await rt.start(bot, "pay", thread="t")
        await run.wait()
        for busy in ("steer", "interrupt"):
            with pytest.raises(NotAllowed, match=f"less trust .* cannot {busy}"):
                await rt.start(bot, "no", thread="t", busy=busy, caller=Caller("guest"))
        assert len(await rt.runs()) == 1
        queued = await rt.start(bot, "later", thread="t", id="queued")
        await rt.start(bot, "later", thread="t", id="queued", busy="interrupt", caller=Caller("guest"))
        await queued.cancel()
        assert await rt.tenant("other").run(bot, "hi", thread="t", busy="steer") == "hi"
        assert len(await rt.requests()) == 1
        assert await rt.run(bot, "stop", thread="t", busy="steer") == "pay+stop"
        assert "withdrawn" in (await rt.history(bot, "t"))[2].text


async def test_steering_a_thread_with_only_a_delayed_run_starts_a_run(connect, bot):
    async with connect(bot) as rt, asyncio.timeout(10):
        await rt.start(bot, "later", thread="t", delay=3600)
        assert await rt.run(bot, "now", thread="t", busy="steer") == "now"


async def test_many_steering_at_once_are_all_heard(connect, bot):
    async with connect(bot) as rt:
        await asyncio.gather(*(rt.run(bot, str(n), thread="t", busy="steer") for n in range(10)))
        assert sorted((await rt.history(bot, "t"))[-1].text.split("+")) == list("0123456789")


async def test_an_interrupt_cancels_all_that_are_ahead(connect, bot, gate):
    async with connect(bot) as rt:
        ahead = [await rt.start(bot, each, thread="t") for each in ("slow", "queued")]
        await gate.reached.wait()
        await rt.start(bot, "unheard", thread="t", busy="steer")
        assert (await rt.run(bot, "now", thread="t", busy="interrupt")).endswith("+now")
        for run in ahead:
            with pytest.raises(RunCancelled, match="interrupted"):
                await run.result()
        assert [each.data["input"] for each in await rt.dead_letters()] == ["unheard"]


async def test_an_interrupt_is_whole_though_its_client_dies_after_one_commit(connect, bot, monkeypatch):
    async def dies(*_):
        raise SystemError

    monkeypatch.setattr(control, "cancel_ahead", dies)
    async with connect(bot, worker=False) as client:
        async with connect(bot) as rt:
            asking = await client.start(bot, "pay", thread="t")
            await asking.wait()
        queued = await client.start(bot, "queued", thread="t")
        with pytest.raises(SystemError):
            await client.start(bot, "stop", thread="t", busy="interrupt", id="stop")
        assert await client.requests() == []
    async with connect(bot) as rt:
        assert (await (await rt.get("stop")).result()).endswith("+stop")
        for run in (asking, queued):
            with pytest.raises(RunCancelled, match="interrupted"):
                await (await rt.get(run.id)).result()


@pytest.mark.parametrize(
    "busy, statuses",
    [
        ("queue", ["queued", "waiting"]),
        ("reject", ["waiting"]),
        ("steer", ["completed"]),
        ("interrupt", ["completed", "cancelled"]),
    ],
)
async def test_a_workflow_writes_to_another_agents_thread(connect, bot, busy, statuses):
    @workflow
    async def write(ctx: Context) -> str:
        try:
            id = (await ctx.start(bot, "hello", detach=True, thread="t", busy=busy)).id
        except ThreadBusy:
            id = "busy"
        await ctx.sleep(0.01)
        return id

    async with connect(bot, write) as rt:
        await (await rt.start(bot, "pay", thread="t")).wait()
        id = await rt.run(write)
        await settle(rt)
        runs = await rt.runs(agent=bot, thread="t")
        assert [each.status for each in runs] == statuses
        assert id == ("busy" if busy == "reject" else runs[0].id)


async def test_a_start_that_lands_after_its_input_has_steered_is_not_heard_again(bot, gate):
    class Delaying:
        """The first commit that starts the run "late" times out, while another run takes the thread."""

        held = None

        def __getattr__(self, name):
            return getattr(inner, name)

        async def commit(self, commits):
            if self.held is None and commits[0].run_id == "late":
                self.held = commits
                await worker.start(bot, "slow", thread="t", id="first")
                await gate.reached.wait()
                raise Unavailable("The call timed out.")
            return await inner.commit(commits)

    async with (
        open_backend("memory://") as inner,
        perdure.connect(inner, agents=[bot]) as worker,
        perdure.connect(network := Delaying(), worker=False) as client,
    ):
        steered = await client.start("bot", "and this", thread="t", id="late", busy="steer")
        gate.open.set()
        assert steered.id == "first" and "and this" in await steered.result()
        await inner.commit(network.held)
        with pytest.raises(RunCancelled, match="steered run first"):
            await (await client.get("late")).result()
