"""Tools of LangChain, OpenAI Agents and Pydantic AI, and tools made from a JSON Schema, in our agents."""

import threading
import uuid
from functools import partial
from typing import Annotated

import agents
import langchain_core.tools as langchain
import pydantic_ai
import pytest
from langchain.tools import InjectedState, ToolRuntime
from langchain_core.messages import ToolMessage
from pydantic import AfterValidator, Field, SecretStr

import perdure
from perdure import Agent, ConfigError, Image, ToolContext, ToolFailed, tool, workflow
from perdure.testing import FunctionModel, call
from tests.support.waiting import logged, reaches


def of_langchain(fn):
    made = langchain.tool(fn)
    made.handle_tool_error = made.handle_validation_error = True
    return made


FRAMEWORKS = {
    "langchain": of_langchain,
    "openai-agents": agents.function_tool,
    "pydantic-ai": pydantic_ai.Tool,
}
each_framework = pytest.mark.parametrize("make", FRAMEWORKS.values(), ids=list(FRAMEWORKS))


def agent_with(tools, *calls):
    """Makes the calls in turn, and answers with what it was told."""

    def reply(messages):
        told = [message.text for message in messages if message.role == "tool"]
        return calls[len(told)] if len(told) < len(calls) else " | ".join(told)

    return Agent("a", model=FunctionModel(reply), tools=tools)


async def outcome(agent, **options):
    async with perdure.connect("memory://", agents=[agent], **options) as rt:
        run = await rt.start(agent, "go")
        state = await run.wait()
        return await run.result() if state.status == "completed" else state.status


@each_framework
async def test_a_model_is_shown_the_tool_and_told_which_argument_is_wrong(make):
    threads = []

    def pay(to: str, cents: int = 5) -> dict:
        """Pay somebody."""
        threads.append(threading.current_thread().name)
        return {"to": to, "cents": cents}

    calls = call("pay", to="ann", cents="many"), call("pay", to="ann", hidden=1), call("pay", to="ann")
    agent = agent_with([make(pay)], *calls)
    spec = agent.tools["pay"].spec
    assert (spec.description, list(spec.schema["properties"])) == ("Pay somebody.", ["to", "cents"])
    wrong, unknown, paid = (await outcome(agent)).split(" | ")
    assert "cents: Input should be a valid integer" in wrong
    assert "no parameter 'hidden'" in unknown
    assert paid == '{"to": "ann", "cents": 5}'
    assert threads == ["AnyIO worker thread"]  # the worker's own, which it does not leave while they run


@each_framework
@pytest.mark.parametrize(
    ("error", "status", "payments"),
    [(TimeoutError(), "blocked", 1), (KeyError("receipt"), "blocked", 1), (ValueError("Who?"), None, 2)],
)
async def test_no_framework_hides_an_error_from_the_rules_of_once(make, error, status, payments):
    paid = []

    async def pay(to: str) -> str:
        """Pay somebody."""
        paid.append(to)
        if len(paid) == 1:
            raise error
        return "paid"

    result = await outcome(agent_with([make(pay)], call("pay", to="an"), call("pay", to="ann")))
    assert len(paid) == payments
    assert result == status or result.endswith("Who? | paid")


def lost_reply(kind):
    def pay(to: str) -> str:
        """Pay somebody."""
        try:
            raise TimeoutError
        except TimeoutError:
            raise kind("Try again.") from None

    return pay


def wrapped_by_hand(inner):
    async def invoke(context, arguments):
        return await inner.on_invoke_tool(context, arguments)

    return agents.FunctionTool(inner.name, "", inner.params_json_schema, invoke)


@pytest.mark.parametrize(
    "foreign",
    [
        of_langchain(lost_reply(langchain.ToolException)),
        agents.function_tool(lost_reply(RuntimeError), failure_error_function=lambda context, error: "Sorry"),
        wrapped_by_hand(agents.function_tool(lost_reply(RuntimeError))),
        pydantic_ai.Tool(lost_reply(pydantic_ai.ModelRetry)),
    ],
)
async def test_a_lost_reply_behind_a_frameworks_own_error_is_a_doubt(foreign):
    assert await outcome(agent_with([foreign], call("pay", to="ann"))) == "blocked"


@pytest.mark.parametrize(
    ("make", "kind"), [(of_langchain, langchain.ToolException), (pydantic_ai.Tool, pydantic_ai.ModelRetry)]
)
async def test_a_frameworks_own_way_to_correct_a_model_is_a_correction(make, kind):
    def pay(to: str) -> str:
        """Pay somebody."""
        if to != "ann":
            raise kind("Who?")
        return "paid"

    result = await outcome(agent_with([make(pay)], call("pay", to="an"), call("pay", to="ann")))
    assert result.endswith("Who? | paid")


@pytest.mark.parametrize("result", ["no pair", (ToolMessage("Failed", tool_call_id="", status="error"), 1)])
async def test_langchains_complaint_about_a_result_is_no_correction(result):
    @langchain.tool(response_format="content_and_artifact")
    def pay(to: str):
        """Pay somebody."""
        return result

    assert await outcome(agent_with([pay], call("pay", to="an"), call("pay", to="ann"))) == "blocked"


@each_framework
async def test_an_approval_sees_the_values_that_the_tool_gets_and_may_edit_them(make):
    def pay(to: str, cents: int = 500) -> str:
        """Pay somebody."""
        return f"{cents} to {to}"

    ours = tool(make(pay), name="send", approval=lambda to, cents: cents > 100)
    agent = agent_with([ours], call("send", to="bob", cents="7"), call("send", to="ann"))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        run = await rt.start(agent, "go")
        await reaches(run, "waiting")
        [request] = await rt.requests()
        assert request.arguments == {"to": "ann", "cents": 500}
        await rt.approve(request.id, arguments={"to": "ann", "cents": 200})
        assert (await run.result()).startswith("7 to bob | 200 to ann")


@each_framework
async def test_every_attempt_gets_one_generated_default_and_a_validator_applies_once(make):
    seen = []

    def pay(
        cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)],
        key: str = Field(default_factory=lambda: uuid.uuid4().hex),
    ) -> int:
        """Pay somebody."""
        seen.append(key)
        if len(seen) == 1:
            raise TimeoutError
        return cents

    ours = tool(make(pay), effect="idempotent", retries=1)
    agent = agent_with([ours], call("pay", cents=3))
    agent.retries = perdure.Retry(initial=0.001)
    assert await outcome(agent) == "300"
    assert seen[0] == seen[1]


def refund(cents: int) -> str:
    return "refunded"


async def large(context, arguments, call_id):
    return arguments["cents"] > 100


async def unless_staff(context, arguments, call_id):
    return context.context is not None


@pytest.mark.parametrize(
    ("foreign", "expected"),
    [
        (pydantic_ai.Tool(refund, requires_approval=True), "waiting"),
        (agents.function_tool(refund, needs_approval=True), "waiting"),
        (agents.function_tool(refund, needs_approval=unless_staff), "waiting"),
        (agents.function_tool(refund, needs_approval=large), "refunded"),
        (agents.function_tool(refund, is_enabled=False), "NotExecuted: refund is not enabled."),
        (pydantic_ai.Tool(refund, prepare=lambda ctx, it: None), "NotExecuted: refund is not available."),
    ],
)
async def test_a_tools_own_rules_still_hold(foreign, expected):
    assert await outcome(agent_with([tool(foreign, approval=False)], call("refund", cents=5))) == expected


async def test_guardrails_stop_a_call_and_withhold_a_result():
    verdict = agents.ToolGuardrailFunctionOutput
    looked_up = []

    @agents.tool_input_guardrail
    def not_bob(data):
        return verdict.reject_content("Not Bob.") if "bob" in data.context.tool_arguments else verdict.allow()

    @agents.tool_output_guardrail
    def no_pin(data):
        return verdict.reject_content("It has a PIN.")

    @agents.function_tool(tool_input_guardrails=[not_bob], tool_output_guardrails=[no_pin])
    def card(name: str) -> str:
        looked_up.append(name)
        return "1234"

    told = await outcome(agent_with([card], call("card", name="bob"), call("card", name="ann")))
    assert looked_up == ["ann"]
    assert "Not Bob." in told and "It has a PIN." in told and "1234" not in told


async def test_each_frameworks_context_holds_the_deps_and_a_workflow_gets_plain_values():
    @langchain.tool
    def first(runtime: ToolRuntime[str], n: int) -> list:
        """One."""
        return [runtime.context, n]

    @agents.function_tool
    def second(context: agents.RunContextWrapper, n: int) -> list:
        return [context.context, n]

    def third(context: pydantic_ai.RunContext[str], n: int) -> list:
        return [context.deps, n]

    @workflow
    async def flow(ctx, _: str) -> list:
        return [await ctx.call(each, n=1) for each in (first, second, pydantic_ai.Tool(third))]

    assert await outcome(flow, deps="db") == [["db", 1]] * 3


@pytest.mark.parametrize(
    ("make", "picture"),
    [
        (of_langchain, [{"type": "image", "base64": "UE5H", "mime_type": "image/png"}]),
        (agents.function_tool, agents.ToolOutputImage(image_url="data:image/png;base64,UE5H")),
        (pydantic_ai.Tool, pydantic_ai.BinaryContent(b"PNG", media_type="image/png")),
    ],
)
async def test_a_picture_reaches_the_model_as_one(make, picture):
    def look():
        """Look."""
        return picture

    def reply(messages):
        if len(messages) == 1:
            return call("look")
        return str(messages[-1].blocks[0].content == (Image(b"PNG", "image/png"),))

    assert await outcome(Agent("a", model=FunctionModel(reply), tools=[make(look)])) == "True"


@langchain.tool
def needs_state(state: Annotated[dict, InjectedState]) -> str:
    """Reads the graph's state."""


@pytest.mark.parametrize(
    ("foreign", "way_out"),
    [
        (needs_state, "injected parameter state"),
        (agents.Agent("helper").as_tool("helper", ""), "perdure.durable"),
        (agents.WebSearchTool(), "HostedTool"),
        (pydantic_ai.FunctionToolset([refund]), "toolset.tools"),
        (pydantic_ai.Tool(refund, sequential=True), "sequential"),
    ],
)
def test_what_cannot_work_here_is_refused_by_name(foreign, way_out):
    with pytest.raises(ConfigError, match=way_out):
        agent_with([foreign])


SCHEMA = {
    "type": "object",
    "properties": {"order-id": {"type": "string"}, "ctx": {"type": "integer", "minimum": 1}},
    "required": ["order-id"],
}


async def test_a_tool_from_a_schema_gets_only_arguments_that_meet_it():
    def send(context: ToolContext, /, path, admin=False, **arguments):
        return [path, admin, context.attempt, arguments]

    made = tool(partial(send, path="/refund"), name="refund", description="Refund.", schema=SCHEMA)
    order = {"order-id": "7"}
    wrong = [{}, {**order, "ctx": 0}, {**order, "admin": True}, {**order, "path": "/"}]
    agent = agent_with([tool(made, effect="read")], *(call("refund", **each) for each in [*wrong, order]))
    assert agent.tools["refund"].spec == made.spec
    assert (made.spec.description, made.spec.schema) == ("Refund.", SCHEMA)
    *refused, done = (await outcome(agent)).split(" | ")
    assert all(each.startswith("InvalidArguments") for each in refused)
    assert done == '["/refund", false, 1, {"order-id": "7"}]'


async def test_a_secret_reaches_a_tool_from_a_schema_and_not_the_log():
    made = tool(lambda **arguments: arguments["order-id"] == "hunter2", name="check", schema=SCHEMA)

    @workflow
    async def flow(ctx) -> bool:
        with pytest.raises(ToolFailed, match="minimum"):
            await ctx.call(made, **{"order-id": "7", "ctx": 0})
        return await ctx.call(made, **{"order-id": SecretStr("hunter2")})

    async with perdure.connect("memory://", agents=[flow]) as rt:
        run = await rt.start(flow)
        assert await run.result() is True
        assert "hunter2" not in repr(await logged(run))


@pytest.mark.parametrize(
    ("fn", "schema", "problem"),
    [
        (lambda **arguments: None, {"type": "array"}, '"type": "object"'),
        (lambda **arguments: None, {"properties": {"a": {"type": "text"}}}, "cannot be used"),
        (lambda **arguments: None, {"properties": {"a": {"$ref": "#/nowhere"}}}, "cannot be used"),
        (lambda order: None, SCHEMA, "cannot be called"),
    ],
)
def test_a_schema_that_cannot_work_is_refused_at_once(fn, schema, problem):
    with pytest.raises(ConfigError, match=problem):
        tool(fn, name="t", schema=schema)
