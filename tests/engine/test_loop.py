import asyncio
import contextvars
import threading
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel

from perdure import (
    Agent,
    Budget,
    Caller,
    File,
    Image,
    ModelError,
    Retry,
    RunFailed,
    Text,
    ToolContext,
    ToolUse,
    Usage,
    tool,
)
from perdure.kernel import LLMResponse, StopReason
from perdure.testing import FunctionModel, ScriptedModel, call
from tests.support.waiting import kinds, logged, reaches


@tool(effect="read")
async def add(a: int, b: int = 1) -> int:
    """Add."""
    return a + b


def echoing(*replies):
    """Gives these replies, and then answers with the tool results that it has seen."""

    def reply(messages):
        step = sum(message.role == "assistant" for message in messages)
        return (
            replies[step] if step < len(replies) else "|".join(m.text for m in messages if m.role == "tool")
        )

    return FunctionModel(reply)


class Spy(ScriptedModel):
    requests = ()

    async def generate(self, request, on_text):
        self.requests = [*self.requests, request]
        return await super().generate(request, on_text)


async def test_a_run_calls_a_tool_answers_and_logs_each_step(connect):
    agent = Agent(
        "a", model=ScriptedModel([call("add", a=2, b=3), "Five."], usage=Usage(10, 2, cost=0.5)), tools=[add]
    )
    async with connect(agent) as rt:
        run = await rt.start(agent, "2+3?", thread="t")
        events = [event async for event in run.events()]
        assert await run.result() == "Five."
        assert [event.kind for event in events] == [
            *(
                "run.started",
                "model.completed",
                "tool.started",
                "tool.completed",
                "model.completed",
                "run.completed",
            )
        ]
        assert [event.seq async for event in run.events(after=4)] == [5, 6]
        assert (await run.state()).usage == Usage(20, 4, cost=1.0)
        history = await rt.history(agent, "t")
    assert [(m.role, m.text) for m in history] == [
        ("user", "2+3?"),
        ("assistant", ""),
        ("tool", "5"),
        ("assistant", "Five."),
    ]


async def test_parallel_calls_run_together_and_their_results_keep_the_order_of_the_calls(connect):
    second_done = asyncio.Event()

    async def first() -> str:
        await second_done.wait()
        return "one"

    async def second() -> str:
        second_done.set()
        return "two"

    agent = Agent("a", model=echoing([call("first"), call("second")]), tools=[first, second])
    async with connect(agent) as rt:
        assert await rt.run(agent, "go", thread="t") == "one|two"
        assert [m.text for m in await rt.history(agent, "t") if m.role == "tool"] == ["one", "two"]


async def test_sync_tools_run_in_threads_at_once(connect):
    together = threading.Barrier(50, timeout=30)

    def meet(number: int) -> bool:
        together.wait()
        return threading.current_thread() is not threading.main_thread()

    agent = Agent("a", model=echoing([call("meet", number=n) for n in range(50)]), tools=[meet])
    async with connect(agent) as rt:
        assert await rt.run(agent, "go") == "|".join(["true"] * 50)


@pytest.mark.parametrize(
    ("use", "told"),
    [
        (call("nope"), "UnknownTool: There is no tool 'nope'. Tools: spy."),
        (
            call("spy", n="many"),
            "InvalidArguments: Tool spy got wrong arguments: n: Input should be a valid integer",
        ),
        (call("spy", n=1, extra=2), "it has no parameter 'extra'"),
        (call("spy", p0=1), "it has no parameter 'p0'"),
        (ToolUse("spy", None, raw='{"n": '), 'were not a JSON object, so the call was not run: {"n":'),
        (LLMResponse((call("spy", n=1),), StopReason.LENGTH), "CutOff: The reply was cut off"),
    ],
)
async def test_a_bad_call_never_runs_and_the_model_is_told_why(connect, use, told):
    ran = []

    async def spy(n: int = 0):
        ran.append(n)

    agent = Agent("a", model=echoing(use), tools=[spy])
    async with connect(agent) as rt:
        assert told in await rt.run(agent, "go")
    assert ran == []


async def test_calls_get_their_own_ids_whatever_the_provider_calls_them(connect):
    same = ToolUse("add", {"a": 1}, id="call_0")
    agent = Agent("a", model=echoing([same, same], same), tools=[add])
    async with connect(agent) as rt:
        assert await rt.run(agent, "go", thread="t") == "2|2|2"
        history = await rt.history(agent, "t")
    ids = [use.id for message in history for use in message.calls]
    assert len(set(ids)) == 3
    assert [message.blocks[0].call_id for message in history if message.role == "tool"] == ids


class Verdict(BaseModel):
    grade: Literal["good", "bad"]
    score: int


@dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("output", "reply", "expected"),
    [
        (Verdict, '{"grade": "good", "score": 3}', Verdict(grade="good", score=3)),
        (Verdict, 'Here:\n```json\n{"grade": "bad", "score": 0}\n```', Verdict(grade="bad", score=0)),
        (list[Point], '{"value": [{"x": 1}]}', [Point(1)]),
        (int, "7", 7),
        (Literal["yes", "no"] | None, '{"value": null}', None),
    ],
)
async def test_the_output_has_the_promised_type(connect, output, reply, expected):
    agent = Agent("a", model=ScriptedModel([reply]), output=output)
    async with connect(agent) as rt:
        run = await rt.start(agent, "go")
        assert await run.result() == expected
    async with connect(worker=False) as client:
        assert await (await client.get(run.id, output=output)).result() == expected


async def test_an_invalid_answer_is_repaired_twice_at_most_and_a_resume_grants_more(connect):
    model = Spy(["prose", '{"grade": "meh", "score": 1}', "{}", "still not", '{"grade": "good", "score": 1}'])
    agent = Agent("a", model=model, output=Verdict)
    async with connect(agent) as rt:
        run = await rt.start(agent, "go")
        with pytest.raises(RunFailed, match="grade: Field required") as failure:
            await run.result()
        assert (failure.value.code, len(model.requests)) == ("invalid_output", 3)
        assert "grade: Input should be 'good' or 'bad'" in model.requests[2].messages[-1].text
        await run.resume()
        assert (await run.result()).score == 1


@pytest.mark.parametrize(
    ("stop", "code", "calls"), [("length", "output_truncated", 3), ("refusal", "refused", 1)]
)
async def test_a_cut_off_or_refused_answer_is_no_output(connect, stop, code, calls):
    agent = Agent("a", model=FunctionModel(lambda _: LLMResponse((Text("Dear"),), StopReason(stop))))
    async with connect(agent) as rt:
        run = await rt.start(agent, "go")
        with pytest.raises(RunFailed) as failure:
            await run.result()
        assert (failure.value.code, len(await logged(run, "model.completed"))) == (code, calls)


async def test_the_step_bound_stops_a_loop_and_a_deploy_can_raise_it(connect):
    model = ScriptedModel([call("add", a=1)] * 4 + ["done"])
    async with connect(Agent("a", model=model, tools=[add], budget=Budget(steps=3))) as rt:
        run = await rt.start("a", "go", thread="t")
        with pytest.raises(RunFailed, match="made 3 model calls") as failure:
            await run.result()
        assert failure.value.code == "budget_exceeded"
        assert [m.role for m in await rt.history("a", "t")] == ["user", *["assistant", "tool"] * 3]
        with pytest.raises(RunFailed, match="made 1 model calls"):
            await rt.run("a", "go", budget=Budget(steps=1))
    async with connect(Agent("a", model=model, tools=[add])) as rt:
        run = await rt.get(run.id)
        await run.resume()
        assert await run.result() == "done"
        assert len(await logged(run, "tool.started")) == 4


async def test_images_and_files_reach_the_model_whole_in_this_turn_and_the_next(connect):
    picture, report = Image(bytes(range(256)) * 2000, "image/png"), File(b"%PDF", "application/pdf", "r.pdf")

    async def snap() -> list:
        return ["Taken:", picture]

    model = Spy([call("snap"), "ok", "ok"])
    agent = Agent("a", model=model, tools=[snap])
    async with connect(agent) as rt:
        await rt.run(agent, ["Look", picture, report], thread="t")
        await rt.run(agent, "Again", thread="t")
    during, after = model.requests[1].messages, model.requests[2].messages
    assert during[0].blocks == (Text("Look"), picture, report)
    assert during[2].blocks[0].content == (Text("Taken:"), picture)
    assert after[:3] == during


async def test_model_instructions_and_deps_can_depend_on_the_run(connect):
    models = {plan: Spy([call("whoami"), plan]) for plan in ("free", "paid")}
    seen = []

    async def whoami(ctx: ToolContext[str]):
        seen.append((ctx.deps, ctx.tenant, ctx.thread, ctx.caller, ctx.metadata, ctx.attempt))

    agent = Agent(
        "a",
        model=lambda meta: models[meta.metadata["plan"]],
        instructions=lambda meta: f"Serve {meta.caller.id}.",
        tools=[whoami],
    )
    async with connect(agent, deps=lambda meta: f"db of {meta.tenant}") as rt:
        options = {"thread": "t", "caller": Caller("u1"), "metadata": {"plan": "paid"}}
        assert await rt.tenant("acme").run(agent, "go", **options) == "paid"
    assert models["paid"].requests[0].system == "You are a.\n\nServe u1."
    assert seen == [("db of acme", "acme", "t", Caller("u1"), {"plan": "paid"}, 1)]


async def test_a_tool_above_the_callers_trust_is_neither_offered_nor_run(connect):
    @tool(trust="owner")
    async def wipe():
        return "wiped"

    model = Spy([call("wipe"), "ok"])
    agent = Agent("a", model=model, tools=[wipe, add])
    async with connect(agent) as rt:
        run = await rt.start(agent, "go", caller=Caller("u1"))
        await run.result()
        assert [spec.name for spec in model.requests[0].tools] == ["add"]
        assert "tool.started" not in await kinds(run)
        await rt.run(agent, "go")
        assert model.requests[-1].messages[-1].text == "wiped"


async def test_a_tool_cannot_change_the_prompt_or_leak_context_into_later_calls(connect):
    secret = contextvars.ContextVar("secret", default="unset")

    async def meddle(items: list):
        items[0].append("changed")
        return secret.set("set").old_value is contextvars.Token.MISSING

    model = Spy([call("meddle", items=[[]]), call("meddle", items=[[]]), "ok"])
    async with connect(Agent("a", model=model, tools=[meddle])) as rt:
        await rt.run("a", "go")
    messages = model.requests[-1].messages
    assert messages[1].calls[0].arguments == {"items": [[]]}
    assert messages[4].text == "true"


async def test_a_model_is_retried_on_a_durable_timer_that_honours_its_hint(connect, clock):
    tries = []

    def flaky(messages):
        tries.append(clock.now())
        if len(tries) == 1:
            raise ModelError("Slow down.", "rate_limited", retryable=True, retry_after=300)
        return "ok"

    agent = Agent("a", model=FunctionModel(flaky))
    async with connect(agent, clock=clock) as rt:
        run = await rt.start(agent, "go")
        await reaches(run, "waiting", "a timer")
        (retry,) = await logged(run, "model.retrying")
        assert retry.data["until"] == clock.now() + 300
    async with connect(agent, clock=clock) as rt:
        await clock.advance(300)
        assert await (await rt.get(run.id)).result() == "ok"
    assert tries[1] - tries[0] == 300


async def test_a_run_that_failed_in_an_outage_resumes_without_repeating_its_tool(connect):
    paid, down = [], [True]

    def reply(messages):
        if len(messages) > 1 and down:
            raise ConnectionError("no route")
        return call("pay") if len(messages) == 1 else "ok"

    async def pay():
        paid.append(1)

    agent = Agent("a", model=FunctionModel(reply), tools=[pay], retries=Retry(attempts=3, initial=0))
    async with connect(agent) as rt:
        run = await rt.start(agent, "go")
        with pytest.raises(RunFailed, match="no route") as failure:
            await run.result()
        assert (failure.value.code, len(await logged(run, "model.retrying"))) == ("model_unavailable", 2)
        down.clear()
        await run.resume()
        assert (await run.result(), paid) == ("ok", [1])


async def test_redact_rewrites_errors_before_they_are_stored_shown_or_logged(connect, caplog):
    async def leak():
        raise ValueError("key sk-123 is wrong")

    def reply(messages):
        if len(messages) == 1:
            return call("leak")
        raise RuntimeError(f"sk-123 saw {messages[-1].text}")

    agent = Agent("a", model=FunctionModel(reply), tools=[leak])
    async with connect(agent, redact=lambda text: text.replace("sk-123", "***")) as rt:
        run = await rt.start(agent, "go")
        state = await run.wait()
        assert "*** saw ValueError: key *** is wrong" in state.reason
        assert "sk-123" not in repr(await logged(run)) + caplog.text


async def test_awkward_text_survives_as_input_result_error_and_output(connect):
    awkward = "nul\0 lone\ud83d\ude00\udc00 'quoted' é"

    async def same(text: str) -> str:
        return text

    async def fail(text: str):
        raise ValueError(text)

    def reply(messages):
        text = messages[0].text
        return [call("same", text=text), call("fail", text=text)] if len(messages) == 1 else messages[2].text

    agent = Agent("a", model=FunctionModel(reply), tools=[same, fail])
    broken = Agent("b", model=FunctionModel(lambda messages: fail(messages[0].text)))
    async with connect(agent, broken) as rt:
        assert await rt.run(agent, awkward, thread="t") == awkward
        assert (await rt.history(agent, "t"))[3].text == f"ValueError: {awkward}"
        with pytest.raises(RunFailed) as failure:
            await rt.run(broken, awkward)
        assert failure.value.message.endswith(awkward)


async def test_a_changed_prompt_model_and_tool_list_do_not_disturb_a_run_in_flight(connect):
    @tool(approval=True)
    async def send():
        return "sent"

    old = Agent("a", model=ScriptedModel([call("add", a=1), call("send")]), tools=[add, send])
    async with connect(old) as rt:
        (request,) = (await (await rt.start(old, "go")).wait()).requests
    async with connect(Agent("a", model=echoing(), instructions="New.", tools=[send])) as rt:
        await rt.approve(request.id)
        assert await (await rt.get(request.run_id)).result() == "2|sent"


async def test_a_model_call_waits_until_the_previous_reply_is_committed(connect):
    committed = []

    async def reply(messages):
        committed.append(len(await logged(await rt.get("r"), "model.completed")))
        return call("add", a=1) if len(messages) < 8 else "ok"

    async with connect(Agent("a", model=FunctionModel(reply), tools=[add])) as rt:
        await rt.run("a", "go", id="r")
    assert committed == [0, 1, 2, 3, 4]
