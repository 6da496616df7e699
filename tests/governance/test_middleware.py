"""Middleware around live calls, and the hooks at a run's start and end."""

import asyncio
from dataclasses import replace

import pytest

import perdure
from perdure import Agent, Middleware, RunFailed, Stopped, Text, tool
from perdure.testing import ScriptedModel, call, check_replay
from tests.governance import logic
from tests.support.waiting import logged


class Notes(Middleware):
    def __init__(self, name, notes):
        self.name, self.notes = name, notes

    async def model(self, meta, request, call):
        self.notes.append(f"{self.name} model")
        return await call(request)

    async def tool(self, ctx, name, arguments, call):
        self.notes.append(f"{self.name} {name}")
        return await call(arguments)

    async def on_start(self, meta, input):
        self.notes.append(f"{self.name} start {input}")

    def on_end(self, meta, status, output):
        self.notes.append(f"{self.name} {status} {output}")


def payer(paid, *middleware, approval=False):
    @tool(approval=approval)
    async def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    return Agent(
        "bot", model=ScriptedModel([call("pay", cents=5), "Done"]), tools=[pay], middleware=middleware
    )


def around_tools(fn):
    class Layer(Middleware):
        async def tool(self, ctx, name, arguments, call):
            return await fn(arguments, call)

    return Layer()


@logic
async def test_layers_nest_in_order_and_a_replay_fires_none_again(connect):
    notes = []
    bot, outer = payer([], Notes("agent", notes), approval=True), [Notes("runtime", notes)]
    async with connect(bot, middleware=outer) as rt:
        [request] = (await (await rt.start(bot, "Go", id="r")).wait()).requests
    async with connect(bot, middleware=outer) as rt:
        await rt.approve(request.id)
        await (run := await rt.get("r")).result()
        await check_replay(run)
    steps = [
        f"{who} {step}" for step in ("start Go", "model", "pay", "model") for who in ("runtime", "agent")
    ]
    assert notes == [*steps, "agent completed Done", "runtime completed Done"]


async def test_a_start_hook_can_fail_the_run_and_an_end_hook_cannot(caplog):
    class Strict(Middleware):
        def on_start(self, meta, input):
            if input == "bad":
                raise Stopped("Not here.", "screened")

        async def on_end(self, meta, status, output):
            raise RuntimeError(f"broken at {status}")

    async with perdure.connect("memory://", agents=[bot := payer(paid := [], Strict())]) as rt:
        with pytest.raises(RunFailed, match="Not here") as caught:
            await rt.run(bot, "bad")
        assert caught.value.code == "screened" and not paid
        assert await rt.run(bot, "good") == "Done"
    assert "broken at failed" in caplog.text and "broken at completed" in caplog.text


@pytest.mark.parametrize("live", [True, False])
async def test_readers_of_the_stream_end_with_the_text_that_middleware_wrote(live):
    listening, heard = asyncio.Event(), asyncio.Event()

    class Mask(Middleware):
        if live:
            live_text = True

        async def model(self, meta, request, call):
            await listening.wait()
            response = await call(request)
            if live:
                await heard.wait()
            return replace(response, blocks=(Text("The code is ****"),))

    bot = Agent("bot", model=ScriptedModel(["The code is 1234"]), middleware=[Mask()])
    async with perdure.connect("memory://", agents=[bot]) as rt:
        run, text, ever = await rt.start(bot, "Go"), "", ""
        async for event in run.stream():
            listening.set()
            if event.kind == "text.delta":
                text, ever = text + event.data["text"], ever + event.data["text"]
            elif event.kind == "text.reset":
                text = ""
            if "1234" in text:
                heard.set()
        assert text == await run.result() == "The code is ****"
        assert ("1234" in ever) == live and "1234" not in str([each.data for each in await logged(run)])


async def rewrite(arguments, call):
    return (await call({"cents": 6})).upper()


async def twice(arguments, call):
    await call(arguments)
    return await call(arguments)


async def unreachable(arguments, call):
    raise ConnectionError("The checker is down.")


@pytest.mark.parametrize(
    "fn, approval, payments, told",
    [
        (rewrite, False, [6], "PAID"),
        (rewrite, True, [], "after they were approved"),
        (twice, False, [5], "do not repeat it"),
        (unreachable, False, [], "checker is down"),
    ],
)
async def test_middleware_can_rewrite_a_call_but_not_break_its_guarantees(fn, approval, payments, told):
    bot = payer(paid := [], around_tools(fn), approval=approval)
    async with perdure.connect("memory://", agents=[bot]) as rt:
        run = await rt.start(bot, "Go", thread="t")
        if approval:
            await rt.approve((await run.wait()).requests[0].id)
        assert (await run.wait()).status == "completed" or approval
        await run.result()
        assert told in (await rt.history(bot, "t"))[2].text and paid == payments


async def test_model_middleware_that_returns_nothing_is_named():
    class Forgetful(Middleware):
        async def model(self, meta, request, call):
            await call(request)

    async with perdure.connect("memory://", agents=[bot := payer([], Forgetful())]) as rt:
        with pytest.raises(RunFailed, match=r"Forgetful\.model must return"):
            await rt.run(bot, "Go")


async def test_stopped_from_tool_middleware_fails_the_call_and_the_model_is_told():
    async def stop(arguments, call):
        raise Stopped("Not here.", "screened")

    async with perdure.connect("memory://", agents=[bot := payer(paid := [], around_tools(stop))]) as rt:
        assert await rt.run(bot, "Go", thread="t") == "Done"
        assert "Not here." in (await rt.history(bot, "t"))[2].text and not paid
