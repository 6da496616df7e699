"""Agents of OpenAI Agents and LangChain as guests, with their real clients on loopback."""

import asyncio
import json
import subprocess
import sys
from typing import Annotated

import agents
import pytest
from agents.mcp import MCPServerStdio
from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from langchain.agents import AgentState, create_agent, middleware
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain.tools import tool as langchain_tool
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.types import Command, interrupt
from openai import AsyncOpenAI
from pydantic import BaseModel

import perdure
from perdure import Budget, ConfigError, Retry, block_tools, durable, testing
from tests.frameworks.chat_server import call, reply, said, script
from tests.support.model_server import Status, model_server
from tests.support.waiting import reaches


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    with model_server() as server:
        yield server


@pytest.fixture
def connect(tmp_path):
    """Each call is a restart: the run is replayed from its log."""
    return lambda *guests, **options: perdure.connect(
        f"sqlite:///{tmp_path}/runs.db", agents=guests, **options
    )


def their_agent(server, name="Support agent", **fields):
    client = AsyncOpenAI(base_url=server.url, api_key="none", max_retries=0)
    return agents.Agent(name, model=agents.OpenAIChatCompletionsModel("gpt-4o", client), **fields)


def chat(server, name="gpt-4o"):
    return ChatOpenAI(model=name, base_url=server.url, api_key="none", max_retries=0)


def of_openai(server, tools=(), output=None, **options):
    tools = [agents.function_tool(each) for each in tools]
    return durable(their_agent(server, instructions="Help.", tools=tools, output_type=output), **options)


def of_langchain(server, tools=(), output=None, **options):
    arguments = {"model": chat(server), "system_prompt": "Help.", "response_format": output, **options}
    return durable(create_agent, name="support", tools=tools, **arguments)


both = pytest.mark.parametrize("make", [of_openai, of_langchain])


def bank(error=None):
    paid = []

    def pay(to: str, cents: int = 5) -> str:
        """Pay somebody."""
        paid.append((to, cents))
        if error and len(paid) == 1:
            raise error
        return f"paid {to} {cents}"

    return pay, paid


def look_up(name: str) -> str:
    """Find an account."""
    return f"{name} has card 4111 1111 1111 1111"


async def ended(connect, guest, input="go", **options):
    async with connect(guest) as rt:
        run = await rt.start(guest, input, **options)
        state = await run.wait()
        return await run.result() if state.status == "completed" else state


async def approved_after_a_restart(connect, guest, deps=None, **decision):
    async with connect(guest, deps=deps) as rt:
        run = await rt.start(guest, "go", id="run")
        async with asyncio.timeout(60):
            while not await rt.requests():
                assert not (state := await run.state()).status.ended, state
                await asyncio.sleep(0.01)
    async with connect(guest, deps=deps) as rt:
        [request] = await rt.requests()
        await rt.approve(request.id, **decision)
        return request, await (await rt.get("run")).result()


@both
async def test_a_restart_repeats_no_call_and_an_approver_may_edit(server, connect, make):
    pay, paid = bank()
    script(server, [call("pay", to="bob"), call("pay", to="bob")], call("pay", to="ann", cents="900"))
    guest = make(server, [pay], approval={"pay": lambda to, cents: cents > 100})
    request, answer = await approved_after_a_restart(connect, guest, arguments={"to": "ann", "cents": 200})
    assert request.arguments == {"to": "ann", "cents": 900}
    assert paid == [("bob", 5), ("ann", 200)]
    assert "paid ann 200" in answer and "A person changed the arguments" in answer
    assert len(server.requests) == 3


@both
async def test_a_lost_reply_is_a_doubt_that_a_person_settles(server, connect, make):
    pay, paid = bank(TimeoutError())
    script(server, call("pay", to="ann"))
    guest = make(server, [pay])
    async with connect(guest) as rt:
        run = await rt.start(guest, "go")
        await reaches(run, "blocked")
        [doubt] = await rt.requests()
        await rt.resolve(doubt.id, "done", result="It was paid.")
        assert (await run.result()).startswith("It was paid.")
    assert len(paid) == 1


@both
async def test_calls_that_are_wrong_or_cut_off_never_run(server, connect, make):
    pay, paid = bank()
    script(
        server,
        [call("pay", to="ann", cents="many"), ("pay", '{"to": "ann", "cents": 1'), call("pay", to="bob")],
    )
    assert "valid integer" in await ended(connect, make(server, [pay]))
    assert paid == [("bob", 5)]
    assert len(said(server.last, "tool")) == 3


@both
async def test_a_thread_has_its_history_live_text_and_real_usage(server, connect, make):
    script(server, call("look_up", name="ann"), ["Found ", "her."], "Bye.")
    guest = make(server, [look_up])
    async with connect(guest) as rt:
        run = await rt.start(guest, "Find Ann", thread="t")
        text = [event.data["text"] async for event in run.stream() if event.kind == "text.delta"]
        assert "".join(text) == "Found her."
        usage = (await run.state()).usage
        assert (usage.input_tokens, usage.output_tokens) == (200, 20) and usage.cost > 0
        before = server.last["messages"]
        assert await rt.run(guest, "Thanks", thread="t") == "Bye."
    assert server.last["messages"][: len(before)] == before
    assert said(server.last, "user") == ["Find Ann", "Thanks"]
    assert said(server.last, "assistant")[-1] == "Found her."


@both
async def test_a_reply_that_a_token_limit_ended_runs_no_call(server, connect, make):
    pay, paid = bank()
    server.answer(reply(call("pay", to="ann"), finish="length"), reply("Sorry.", step=1))
    assert await ended(connect, make(server, [pay])) == "Sorry."
    assert not paid


def consulting(server, make, tools, blocking):
    """A tool that runs another agent of the same framework."""
    if make is of_openai:
        tools = [agents.function_tool(each) for each in tools]
        inner = their_agent(server, instructions="Advise.", tools=tools)
        run, run_async = agents.Runner.run_sync, agents.Runner.run
        arguments = (inner, "Well?")
    else:
        inner = create_agent(chat(server), tools, system_prompt="Advise.")
        run, run_async = inner.invoke, inner.ainvoke
        arguments = ({"messages": [("user", "Well?")]}, {"callbacks": []})

    async def consult() -> str:
        """Ask another agent."""
        await (asyncio.to_thread(run, *arguments) if blocking else run_async(*arguments))
        return "consulted"

    def judge(body):
        is_inner = said(body, "system") == ["Advise."]
        if (told := said(body, "tool")) or (is_inner and not tools):
            message = {"role": "assistant", "content": " ".join(told) or "Yes."}
            turn = message["content"]
        else:
            turn = call("pay", to="ann") if is_inner else call("consult")
            function = {"name": turn[0], "arguments": turn[1]}
            message = {
                "role": "assistant",
                "tool_calls": [{"id": "c", "type": "function", "function": function}],
            }
        usage = {"prompt_tokens": 1000, "completion_tokens": 1, "total_tokens": 1001}
        whole = {"model": "gpt-4o", "choices": [{"index": 0, "message": message}], "usage": usage}
        return reply(turn) if body.get("stream") else Status(200, whole)

    server.judge = judge
    return consult


@pytest.mark.parametrize(
    ("make", "blocking"), [(of_openai, False), (of_langchain, False), (of_langchain, True)]
)
async def test_an_agent_inside_a_tool_is_charged_and_its_tools_are_refused(server, connect, make, blocking):
    guest = make(server, [consulting(server, make, [], blocking)])
    async with connect(guest) as rt:
        run = await rt.start(guest, "go")
        assert await run.result() == "consulted"
        assert (await run.state()).usage.input_tokens == 1200

    pay, paid = bank()
    consult = consulting(server, make, [pay], blocking)
    assert "consult runs an agent whose tool pay" in str(await ended(connect, make(server, [consult])))
    assert not paid
    assert await ended(connect, make(server, [consult], strict=False)) == "consulted"
    assert len(paid) == 1


@pytest.mark.parametrize(("make", "inner"), [(of_openai, of_langchain), (of_langchain, of_openai)])
async def test_so_are_those_of_another_frameworks_agent(server, connect, make, inner):
    pay, paid = bank()
    guest = make(server, [consulting(server, inner, [pay], blocking=False)])
    assert "consult runs an agent whose tool pay" in str(await ended(connect, guest))
    assert not paid


IN_A_NEW_PROCESS = """
import agents, perdure
from perdure import testing

@agents.function_tool
async def consult() -> str:
    return (await inner.run("Pay.")).output

guest = perdure.durable(agents.Agent("outer", tools=[consult]))

import pydantic_ai

def pay() -> None:
    print("Paid.")

inner = pydantic_ai.Agent("test", tools=[pay])
model = testing.FunctionModel(lambda said: str(said[-1]) if said[1:] else testing.call("consult"))
with testing.override(guest, model=model):
    print(perdure.run(guest, "go", "memory://"))
"""


@pytest.mark.slow
def test_also_of_a_framework_that_has_no_durable_agent_in_the_process(server):
    done = subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS], capture_output=True, text=True)
    assert "consult runs an agent whose tool pay" in done.stdout, done.stderr
    assert "Paid." not in done.stdout


class Verdict(BaseModel):
    cents: int


@pytest.mark.parametrize(
    ("make", "output", "turn"),
    [
        (of_openai, Verdict, '{"cents": 3}'),
        (of_langchain, Verdict, '{"cents": 3}'),
        (of_langchain, ToolStrategy(Verdict), call("Verdict", cents=3)),
    ],
)
async def test_typed_output(server, connect, make, output, turn):
    script(server, turn)
    assert await ended(connect, make(server, output=output)) == Verdict(cents=3)


@both
async def test_policies_budgets_and_outages(server, connect, make):
    pay, paid = bank()
    script(server, call("pay", to="ann"), call("look_up", name="ann"), call("look_up", name="bob"))
    server.refusal = lambda request: Status(503) if len(server.requests) == 1 else None
    rules = {"policy": block_tools("pay"), "budget": Budget(tokens=200), "retries": Retry(initial=0.01)}
    state = await ended(connect, make(server, [pay, look_up], **rules))
    assert (state.status, state.code, paid) == ("failed", "budget_exceeded", [])
    assert [each["function"]["name"] for each in server.last["tools"]] == ["look_up"]
    assert len(server.requests) == 3


@both
async def test_a_bad_key_fails_the_run_and_a_resume_goes_on(server, connect, make):
    script(server, "Hello.")
    server.refusal = lambda request: Status(401) if len(server.requests) == 1 else None
    guest = make(server)
    async with connect(guest) as rt:
        run = await rt.start(guest, "go")
        assert (await run.wait()).code == "model_auth"
        await run.resume()
        assert await run.result() == "Hello."


@both
async def test_a_cancel_ends_a_run_that_waits(server, connect, make):
    pay, paid = bank()
    script(server, call("pay", to="ann"))
    guest = make(server, [pay], approval=["pay"])
    async with connect(guest) as rt:
        run = await rt.start(guest, "go")
        await reaches(run, "waiting")
        await run.cancel()
        await reaches(run, "cancelled")
    assert not paid


@both
@pytest.mark.slow
async def test_a_guest_passes_a_crash_test_with_a_scripted_model(server, make):
    pay, paid = bank()
    guest = make(server, [pay])
    with testing.override(guest, model=testing.ScriptedModel([testing.call("pay", to="ann"), "Done."])):
        await testing.crash_test(guest, "go", setup=paid.clear, check=lambda outcome: len(paid) == 1)
    assert not server.requests


# OpenAI Agents.


async def test_handoffs_subagents_and_callbacks_are_recorded(server, connect):
    pay, paid = bank()
    called = []

    async def instructions(context, agent):
        called.append(await asyncio.to_thread(lambda: f"{agent.name} for {context.context}"))
        return "Bill."

    @agents.input_guardrail
    async def polite(context, agent, input):
        called.append(await asyncio.to_thread(lambda: input))
        return agents.GuardrailFunctionOutput(None, False)

    async def extract(result):
        return result.final_output.upper()

    def judge(body):
        [system] = said(body, "system")
        told = said(body, "tool")
        first = {"Sort.": call("transfer_to_billing"), "Pay.": call("pay", to="ann")}
        if not told:
            return reply(first[system])
        return reply(call("payer", input="Pay Ann"), step=1) if "assistant" in told[-1] else reply(told[-1])

    server.judge = judge
    payer = their_agent(
        server, "Payer", instructions="Pay.", tools=[agents.function_tool(pay, needs_approval=True)]
    )
    tools = [payer.as_tool("payer", "Pays.", custom_output_extractor=extract)]
    billing = their_agent(server, "Billing", instructions=instructions, tools=tools)
    triage = their_agent(
        server, "Triage", instructions="Sort.", handoffs=[billing], input_guardrails=[polite]
    )
    billing.handoffs.append(triage)
    request, answer = await approved_after_a_restart(connect, durable(triage), deps="acme")
    assert (request.agent, answer, paid) == ("Triage-payer", "PAID ANN 5", [("ann", 5)])
    assert called == ["go", "Billing for acme", "Billing for acme"]
    assert len(server.requests) == 5


async def test_an_input_that_a_guardrail_stopped_never_reaches_the_model(server, connect):
    @agents.input_guardrail
    def no_secrets(context, agent, input):
        return agents.GuardrailFunctionOutput(None, "secret" in input)

    script(server, "Hello.")
    guest = durable(their_agent(server, input_guardrails=[no_secrets]))
    assert "tripwire" in (await ended(connect, guest, "a secret", thread="t")).reason
    assert await ended(connect, guest, "Hi", thread="t") == "Hello."
    assert [said(each.body, "user") for each in server.requests] == [["Hi"]]


async def test_a_guardrails_own_agent_is_charged(server, connect):
    consult = consulting(server, of_openai, [], blocking=False)

    @agents.input_guardrail
    async def judged(context, agent, input):
        return agents.GuardrailFunctionOutput(await consult(), True)

    state = await ended(connect, durable(their_agent(server, input_guardrails=[judged])))
    assert state.usage.input_tokens == 1000 and state.usage.cost > 0


async def test_an_answer_that_a_guardrail_stopped_is_never_shown_or_stored(server, connect):
    checked = []

    @agents.output_guardrail
    def no_secrets(context, agent, output):
        checked.append((context.context, output))
        return agents.GuardrailFunctionOutput(output, "1234" in output)

    server.answer(reply("The PIN is 1234."), reply("Hello."))
    guest = durable(their_agent(server, output_guardrails=[no_secrets]))
    async with connect(guest, deps="acme") as rt:
        run = await rt.start(guest, "Tell.", thread="t")
        assert "PIN" not in str([event.data async for event in run.stream()])
        await run.resume()
        assert "tripwire" in (await run.wait()).reason
        assert await rt.run(guest, "Hi.", thread="t") == "Hello."
        assert [each.text for each in await rt.history(guest, "t")] == ["Tell.", "", "Hi.", "Hello."]
    assert said(server.last, "assistant") == []
    assert checked == [("acme", "The PIN is 1234."), ("acme", "Hello.")]


async def test_an_output_guardrail_gets_a_typed_answer_or_a_final_result_of_a_tool(server, connect):
    checked = []

    @agents.output_guardrail
    def note(context, agent, output):
        checked.append(output)
        return agents.GuardrailFunctionOutput(None, False)

    server.answer(reply('{"cents": 3}'), reply(call("look_up", name="ann")))
    final = {"tools": [agents.function_tool(look_up)], "tool_use_behavior": "stop_on_first_tool"}
    for fields in [{"output_type": Verdict}, final]:
        await ended(connect, durable(their_agent(server, output_guardrails=[note], **fields)))
    assert checked == [Verdict(cents=3), look_up("ann")]


async def test_a_hook_that_writes_a_file_is_refused_by_name(server, connect, tmp_path):
    class Audit(agents.AgentHooks):
        async def on_start(self, context, agent):
            (tmp_path / "audit").write_text("started")

    state = await ended(connect, durable(their_agent(server, hooks=Audit())))
    assert state.code == "real_io" and "Audit.on_start" in state.reason
    assert not (tmp_path / "audit").exists()


MCP_SERVER = """
import sys
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("bank")

@server.tool()
def pay(to: str) -> str:
    with open(sys.argv[1], "a") as ledger:
        print(to, file=ledger)
    if to != "ann":
        raise ToolError("Who?" if to == "an" else "The bank timed out.")
    return "paid"

server.run()
"""


@pytest.mark.slow
async def test_an_mcp_servers_calls_are_recorded_and_its_timeout_is_a_doubt(server, connect, tmp_path):
    ledger = tmp_path / "ledger"
    command = {"command": sys.executable, "args": ["-c", MCP_SERVER, str(ledger)]}
    script(server, call("pay", to="an"), call("pay", to="ann"), call("pay", to="bob"))

    async def for_ann(context, agent, tool):
        return len(server.requests) == 2

    async with MCPServerStdio(command, client_session_timeout_seconds=60, require_approval=for_ann) as mcp:
        guest = durable(their_agent(server, mcp_servers=[mcp]))
        async with connect(guest) as rt:
            await reaches(await rt.start(guest, "go", id="run"), "waiting")
        async with connect(guest) as rt:
            [request] = await rt.requests()
            await rt.approve(request.id)
            await reaches(await rt.get("run"), "blocked")
    assert ledger.read_text().split() == ["an", "ann", "bob"]
    assert said(server.last, "tool")[-1] == "paid"


HELPER = agents.Agent("helper")
HOSTED_MCP = agents.HostedMCPTool({"type": "mcp", "server_label": "bank", "server_url": "http://127.0.0.1"})


@pytest.mark.parametrize(
    ("fields", "options", "named"),
    [
        ({"tools": [HOSTED_MCP]}, {}, "HostedMCPTool"),
        ({"handoffs": [agents.Agent("b", tools=[agents.LocalShellTool(print)])]}, {}, "LocalShellTool"),
        ({"tools": [HELPER.as_tool("h", "", parameters=Verdict)]}, {}, "parameters"),
        ({"tools": [HELPER.as_tool("h", "", needs_approval=True)]}, {}, "needs_approval"),
        (
            {"mcp_servers": [MCPServerStdio({"command": "true"}, max_retry_attempts=1)]},
            {},
            "max_retry_attempts",
        ),
        ({}, {"session": object()}, "thread="),
    ],
)
def test_what_openai_agents_would_do_unrecorded_is_refused(fields, options, named):
    with pytest.raises(ConfigError, match=named):
        durable(agents.Agent("a", **fields), **options)


# LangChain.


async def test_state_commands_and_artifacts_survive_a_restart_and_a_review_is_an_approval(server, connect):
    class State(AgentState):
        account: str

    opened = []

    @langchain_tool
    def open_account(runtime: ToolRuntime[str]) -> Command:
        """Open an account."""
        opened.append(runtime.context)
        message = ToolMessage("opened", tool_call_id=runtime.tool_call_id, artifact={"iban": "DE1"})
        return Command(update={"account": "A7", "messages": [message]})

    @langchain_tool
    async def pay(runtime: ToolRuntime[str], to: Annotated[str, "Who"]) -> list:
        """Pay somebody."""
        return [runtime.state["account"], runtime.state["messages"][2].artifact, to, 1]

    script(server, call("open_account"), call("pay", to="ann", runtime="forged"))
    review = middleware.HumanInTheLoopMiddleware({"pay": True, "open_account": False})
    guest = of_langchain(server, [open_account, pay], state_schema=State, middleware=[review])
    _, answer = await approved_after_a_restart(connect, guest, deps="acme")
    assert (answer, opened) == ('opened | ["A7", {"iban": "DE1"}, "ann", 1]', ["acme"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`langchain.mcp` is in beta")
async def test_langchains_mcp_tools_are_recorded_and_a_timeout_is_a_doubt(server, connect):
    from langchain.mcp import MCPAdapter

    paid = []
    mcp = FastMCP("bank")

    @mcp.tool
    def pay(to: str) -> str:
        paid.append(to)
        if to != "ann":
            raise ToolError("Who?" if to == "an" else "The bank timed out.")
        return "paid"

    script(server, call("pay", to="an"), call("pay", to="ann"), call("pay", to="bob"))
    tools = await MCPAdapter(mcp).list_tools()
    guest = of_langchain(server, tools, approval={"pay": lambda to: to == "ann"})
    async with connect(guest) as rt:
        await reaches(await rt.start(guest, "go", id="run"), "waiting")
    async with connect(guest) as rt:
        [request] = await rt.requests()
        await rt.approve(request.id)
        await reaches(await rt.get("run"), "blocked")
    assert paid == ["an", "ann", "bob"]
    assert said(server.last, "tool")[-1] == "paid"


async def test_retry_middleware_cannot_repeat_a_payment(server, connect):
    pay, paid = bank(KeyError("receipt"))
    script(server, call("pay", to="ann"))
    guest = of_langchain(server, [pay], middleware=[middleware.ToolRetryMiddleware(initial_delay=0.01)])
    async with connect(guest) as rt:
        await reaches(await rt.start(guest, "go"), "blocked")
    assert len(paid) == 1


async def test_fallback_middleware_turns_to_the_next_model(server, connect):
    script(server, "Hello.")
    server.refusal = lambda request: Status(503) if request.body["model"] == "gpt-4o" else None
    guest = of_langchain(server, middleware=[middleware.ModelFallbackMiddleware(chat(server, "gpt-4o-mini"))])
    assert await ended(connect, guest) == "Hello."
    assert [each.body["model"] for each in server.requests] == ["gpt-4o", "gpt-4o-mini"]


async def test_what_middleware_has_redacted_stays_redacted_in_later_runs(server, connect):
    script(server, call("look_up", name="ann"), "Found.", "Bye.")
    redact = middleware.PIIMiddleware("credit_card", apply_to_tool_results=True)
    guest = of_langchain(server, [look_up], middleware=[redact])
    assert await ended(connect, guest, "I have 4111 1111 1111 1111", thread="t") == "Found."
    assert await ended(connect, guest, "Thanks", thread="t") == "Bye."
    assert json.dumps(server.last).count("REDACTED") == 2
    assert not any(b"4111" in each.raw for each in server.requests)


async def test_a_summary_is_made_once_and_charged(server, connect):
    pay, paid = bank()
    server.answer(reply(call("look_up", name="ann")))
    message = {"role": "assistant", "content": "Ann was found."}
    usage = {"prompt_tokens": 1000, "completion_tokens": 1, "total_tokens": 1001}
    server.answer(
        Status(200, {"model": "gpt-4o", "choices": [{"index": 0, "message": message}], "usage": usage})
    )
    server.answer(reply(call("pay", to="ann"), step=1), reply("Paid.", step=2))

    class Once(middleware.SummarizationMiddleware):
        def _should_summarize(self, messages, tokens):
            return len(messages) == 3 and not paid

    summarize = Once(chat(server), keep=("messages", 2))
    guest = of_langchain(server, [look_up, pay], middleware=[summarize], approval=["pay"])
    assert (await approved_after_a_restart(connect, guest))[1] == "Paid."
    assert "Ann was found." in said(server.last, "user")[0]
    async with connect(guest) as rt:
        assert (await (await rt.get("run")).state()).usage.input_tokens == 1300


async def test_middleware_that_does_io_or_interrupts_is_refused_by_name(server, connect, tmp_path):
    @middleware.before_model
    def audit(state, runtime):
        (tmp_path / "audit").write_text("asked")

    @middleware.before_model
    def ask(state, runtime):
        interrupt("Go on?")

    def confirm() -> str:
        """Ask first."""
        return interrupt("Sure?")

    script(server, call("confirm"))
    assert "audit changes a file" in (await ended(connect, of_langchain(server, middleware=[audit]))).reason
    assert "called interrupt()" in (await ended(connect, of_langchain(server, middleware=[ask]))).reason
    assert "confirm called interrupt()" in (await ended(connect, of_langchain(server, [confirm]))).reason


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"checkpointer": True}, "checkpointer"),
        ({"tools": [{"type": "mcp", "server_label": "bank"}]}, "hosted tool bank"),
        ({"middleware": [middleware.LLMToolSelectorMiddleware()]}, "LLMToolSelectorMiddleware"),
        ({"middleware": [middleware.ToolCallLimitMiddleware(thread_limit=1)]}, "thread_limit"),
        ({"middleware": [middleware.wrap_tool_call(lambda request, handler: None, name="Mine")]}, "Mine"),
        ({"prompt": "Help."}, "prompt"),
    ],
)
def test_what_langchain_would_do_unrecorded_is_refused(server, arguments, named):
    with pytest.raises(ConfigError, match=named):
        of_langchain(server, **arguments)
